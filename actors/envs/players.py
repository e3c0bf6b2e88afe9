"""The players in a game's other seats: chance, a policy, or the user's function."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from repertory.actors.envs.action_codec import ActionCodec
from repertory.actors.envs.encoding import FrameStack
from repertory.actors.envs.observer import Observed, Observer
from repertory.actors.exploration.explorer import Explorer
from repertory.actors.settings import ExplorationSettings
from repertory.protos.data import Arrays, concatenate
from repertory.protos.spec import MASK
from repertory.protos.support.errors import InputError


@dataclass
class Seat:
    """What a policy keeps of one game, as one of its agents."""

    stack: FrameStack | None = None
    state: np.ndarray | None = None


class Turn(NamedTuple):
    """A move that one agent of one game has to make."""

    env: Any
    agent: Hashable
    obs: Any
    info: Mapping[str, Any]
    observed: Observed
    seat: Seat
    # Whether noise takes the place of a policy's own move.
    is_random: bool


class Room:
    """What the players of a simulator's `copies` games share."""

    def __init__(self, observer: Observer, copies: int, rng: np.random.Generator) -> None:
        self.observer, self.copies, self.rng = observer, copies, rng
        self.codec = ActionCodec(observer.spec.actions)
        self._explorer = Explorer(ExplorationSettings(), observer.spec.actions, copies, rng)

    def frames(self, turns: list[Turn]) -> Arrays:
        return self.observer.encode([turn.observed for turn in turns])

    def padded(self, part: np.ndarray) -> np.ndarray:
        """To a row for each game, since a compiled policy takes batches of one size."""
        return part[np.arange(self.copies) % len(part)]

    def random_actions(self, frames: Arrays, count: int) -> np.ndarray:
        mask = self.padded(frames[MASK]) if MASK in frames else None
        return self._explorer.random_actions(mask)[:count]


class Player(Protocol):
    def moves(self, turns: list[Turn], room: Room) -> list[Any]:
        """An action for each, in the environment's own form."""
        ...


class RandomPlayer:
    def moves(self, turns: list[Turn], room: Room) -> list[Any]:
        return room.codec.decode_each(room.random_actions(room.frames(turns), len(turns)))


class PolicyPlayer:
    """`policy` is as actors/policy_state.py has it."""

    def __init__(self, policy: Any, noise_scale: float = 0.0) -> None:
        self._policy, self._noise_scale = policy, noise_scale

    def moves(self, turns: list[Turn], room: Room) -> list[Any]:
        frames, count, policy = room.frames(turns), len(turns), self._policy
        if (depth := room.observer.spec.frame_stack) > 1:
            frames = concatenate(
                [_stacked(t.seat, frames, at, depth) for at, t in enumerate(turns)]
            )
        obs, states = {name: room.padded(part) for name, part in frames.items()}, None
        if policy.state_size:
            blank = np.zeros(policy.state_size, np.float32)
            before = np.array([blank if t.seat.state is None else t.seat.state for t in turns])
            actions, states = policy.act_with_state(obs, room.padded(before), self._noise_scale)
        else:
            actions = policy.act(obs, self._noise_scale)
        actions = actions[:count]
        if (is_random := np.array([turn.is_random for turn in turns])).any():
            actions[is_random] = room.random_actions(frames, count)[is_random]
        for turn, state, action in zip(
            turns, () if states is None else states, actions, strict=False
        ):
            state[-action.size :], turn.seat.state = action, state
        return room.codec.decode_each(actions)


def _stacked(seat: Seat, frames: Arrays, row: int, depth: int) -> Arrays:
    is_first, seat.stack = seat.stack is None, seat.stack or FrameStack(depth)
    own = {name: part[row : row + 1] for name, part in frames.items()}
    return seat.stack.push(own, np.array([is_first]))


class UsersPlayer:
    """A function from an observation to an action. It also gets those of `mask`, `info`, `agent`,
    `env` and `rng` that it names."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self._named = list(inspect.signature(function).parameters)[1:]

    def moves(self, turns: list[Turn], room: Room) -> list[Any]:
        masks = room.frames(turns).get(MASK, [None] * len(turns))
        return [self._move(turn, mask, room) for turn, mask in zip(turns, masks, strict=True)]

    def _move(self, turn: Turn, mask: np.ndarray | None, room: Room) -> Any:
        known = {"mask": mask, "info": turn.info, "agent": turn.agent, "env": turn.env}
        known |= {"rng": room.rng}
        action = self._function(turn.obs, **{k: known[k] for k in self._named if k in known})
        root, actions = f"the action of {self._name}", room.observer.spec.actions
        chosen = room.codec.encode(action, root).ravel()[actions.amounts :].astype(int)
        if mask is not None and not mask[chosen + np.cumsum((0, *actions.choices[:-1]))].all():
            raise InputError(f"{root} is {action}, which the mask does not allow")
        return action


@dataclass(frozen=True)
class Lineup:
    """Who plays the other seats: for each game, one of `players`, drawn by its share."""

    players: Mapping[str, Player] = field(default_factory=lambda: {"random": RandomPlayer()})
    shares: tuple[float, ...] = (1.0,)
    # The most that an opponent's ε may be, and the most random moves with which a game opens.
    noise: float = 0.0
    opening_moves: int = 0
    # Whether results are reported, and the updates behind the past policy that they are against.
    is_scored: bool = False
    past_updates: int | None = None
