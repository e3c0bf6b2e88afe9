"""Lines up a game's opponents, for training and for evaluation."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import numpy as np

from repertory.actors.envs.players import Lineup, Player, PolicyPlayer, RandomPlayer, UsersPlayer
from repertory.actors.evaluator import Match
from repertory.actors.settings import EvalSettings, SelfPlaySettings
from repertory.config.plan import Workload
from repertory.learner.acting import ActingPolicy, RolloutPolicy
from repertory.protos.data import Arrays
from repertory.protos.support.references import find_callable


class Opponents:
    """`new_policy` builds a network for past or present weights to be loaded into."""

    def __init__(self, settings: SelfPlaySettings, new_policy: Callable[[], ActingPolicy]) -> None:
        self._settings, self._new_policy = settings, new_policy

    @classmethod
    def compiled(cls, plan: Workload, rng: np.random.Generator) -> "Opponents":
        def new_policy() -> ActingPolicy:
            seed = int(rng.integers(2**62))
            return RolloutPolicy(plan.spec, plan.algo, seed, plan.learner.graphs)

        return cls(plan.selfplay, new_policy)

    def for_training(self, own: Arrays, past: Mapping[int, Arrays]) -> Lineup:
        settings = self._settings
        self._present.load(own)
        self._past.load(next(iter(past.values()), own))
        players = {"self": PolicyPlayer(self._present, 1.0), "past": PolicyPlayer(self._past, 1.0)}
        shares = 1 - settings.past_share, settings.past_share
        return Lineup(players, shares, settings.opponent_noise, settings.opening_moves)

    def matches(self, settings: EvalSettings, past: Mapping[int, Arrays]) -> Iterator[Match]:
        """Each must be played before the next is asked for. With no past policy to play, and no
        other opponent, random play stands in."""
        for name in [each for each in settings.opponents if each != "past"] or ["random"] * (
            not past
        ):
            yield (
                Lineup(
                    {name: named_player(name)}, opening_moves=settings.opening_moves, is_scored=True
                ),
                1,
            )
        for updates, arrays in past.items() if "past" in settings.opponents else ():
            self._past.load(arrays)
            players, moves = {"past": PolicyPlayer(self._past)}, self._settings.opening_moves
            yield (
                Lineup(players, opening_moves=moves, is_scored=True, past_updates=updates),
                1 / len(past),
            )

    @cached_property
    def _present(self) -> ActingPolicy:
        return self._new_policy()

    @cached_property
    def _past(self) -> ActingPolicy:
        return self._new_policy()


def named_player(name: str) -> Player:
    if name == "random":
        return RandomPlayer()
    return UsersPlayer(find_callable(name, "eval.opponents"), name)
