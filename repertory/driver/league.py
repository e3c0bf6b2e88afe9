"""The league of a game: a bounded pool of past policies, with their ratings."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from repertory.actors.envs.episodes import PAST_UPDATES, Episodes
from repertory.config.plan import Workload
from repertory.protos.data import Arrays, Weights, with_opponents
from repertory.store.checkpoints import PastPolicy

RATING = "rating"
# Past policies in one evaluation, and versions of the weights for which actors keep the same one.
MET_AT_ONCE, VERSIONS_EACH = 4, 4
# The weight, in training's draw, of one that the learner always beats. One that wins all has 1.
LEAST_WEIGHT = 0.02


class League:
    """Each policy that is evaluated joins, with the rating that its games give it. Ratings are on
    Elo's scale, with random play at 0, and stay as they were given."""

    def __init__(self, plan: Workload, pool: Iterable[tuple[PastPolicy, Arrays]]) -> None:
        self._size, self._seed = plan.selfplay.pool_size, plan.run.seed
        self._pool = {member.updates: (member, arrays) for member, arrays in pool}
        self._for_training: Weights | None = None
        self._thin()

    @property
    def pool(self) -> tuple[tuple[PastPolicy, Arrays], ...]:
        return tuple(self._pool.values())

    def for_training(self, weights: Weights) -> Weights:
        """With one past policy, drawn as in AlphaStar: the more it wins, the likelier."""
        if not self._pool:
            return weights
        if self._for_training is None or self._for_training.version != weights.version:
            chances = np.array([(1 - m.points) ** 2 + LEAST_WEIGHT for m, _ in self.pool])
            rng = np.random.default_rng([self._seed, weights.version // VERSIONS_EACH])
            self._for_training = self._with(
                weights, [rng.choice([*self._pool], p=chances / chances.sum())]
            )
        return self._for_training

    def for_evaluation(self, weights: Weights) -> Weights:
        """With the past policies that have waited longest for a match."""
        others = [member for member, _ in self.pool if member.updates != weights.updates]
        others.sort(key=lambda member: (member.met_at, -member.updates))
        return self._with(weights, [member.updates for member in others[:MET_AT_ONCE]])

    def record(self, weights: Weights, episodes: Episodes) -> float | None:
        """Returns their rating, unless they have played only the user's opponents."""
        results = [(0.0, points)] if len(points := _points(episodes, "random")) else []
        for updates, (member, arrays) in self._pool.items():
            games = episodes[episodes.info.get(PAST_UPDATES, np.full(len(episodes), -1)) == updates]
            if len(points := _points(games, "past")):
                results.append((member.rating, points))
                news = {"points": float(points.mean()), "met_at": weights.updates}
                self._pool[updates] = member.model_copy(update=news), arrays
        rating = likeliest_rating(results) if results else None
        newcomer = PastPolicy(updates=weights.updates, rating=rating or 0)
        self._pool.setdefault(weights.updates, (newcomer, weights.arrays))
        self._thin()
        return rating

    def _with(self, weights: Weights, chosen: Iterable[int]) -> Weights:
        past = {int(updates): self._pool[updates][1] for updates in chosen}
        return replace(weights, arrays=with_opponents(weights.arrays, past))

    def _thin(self) -> None:
        """Keeps them spread over the run, and closer together towards its present."""
        while len(updates := np.sort([*self._pool])) > self._size:
            gaps = (updates[2:] - updates[:-2]) / (updates[-1] - updates[1:-1] + updates[-1] / 8)
            del self._pool[int(updates[1 + gaps.argmin()])]


def likeliest_rating(results: list[tuple[float, np.ndarray]]) -> float:
    """From each opponent's rating and the points [games] taken from it. One more draw against each
    keeps a clean sweep finite."""
    ratings = np.array([rating for rating, _ in results])
    games = np.array([len(points) + 1 for _, points in results])
    taken = sum(points.sum() + 0.5 for _, points in results)
    tried = np.arange(round(ratings.min()) - 2400, round(ratings.max()) + 2401)
    expected = (games / (1 + 10 ** ((ratings - tried[:, None]) / 400))).sum(1)
    return float(tried[abs(expected - taken).argmin()])


def _points(episodes: Episodes, opponent: str) -> np.ndarray:
    wins, draws = (
        episodes.info.get(f"{kind}/{opponent}", np.zeros(0)) for kind in ("wins", "draws")
    )
    return (wins + draws / 2)[~np.isnan(wins)]
