"""Turns a Minari data set into transitions, by the same encoding and adder as an actor's steps."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from repertory.actors.adders import Adder
from repertory.actors.datasets.origin import UNREADABLE, check_origin, open_dataset
from repertory.actors.envs.action_codec import ActionCodec
from repertory.actors.envs.dm_adapter import DISCOUNT
from repertory.actors.envs.encoding import each_leaf
from repertory.actors.envs.environments import Step
from repertory.actors.envs.episodes import Episodes, task_code
from repertory.actors.envs.notes import task_of
from repertory.actors.envs.observer import Observer, item_of
from repertory.actors.envs.simulator import EXECUTED_ACTION
from repertory.actors.envs.spaces import describe
from repertory.actors.settings import EnvSettings
from repertory.protos.data import Arrays, Rows, count_bytes
from repertory.protos.spec import MASK, TASK, EnvSpec, MaskSource
from repertory.protos.support.errors import InputError
from repertory.protos.wording import differences

# Where a data set keeps a mask that its environment gives by a method.
RECORDED_MASK = "action_mask"
# Episodes are cut into pieces of this many steps at most, which an adder takes side by side.
PIECE_STEPS, MAX_PIECES, PIECES_BYTES = 1024, 256, 64 * 2**20

# Some steps of one episode. The first axis of each array is time, in place of the streams.
Piece = Step


class Dataset:
    """A Minari data set. `name` is its folder, or else its id in Minari's local store. Without
    `spec`, it takes the one that its spaces and its first observation give."""

    def __init__(self, name: str, settings: EnvSettings, spec: EnvSpec | None = None) -> None:
        self._source = open_dataset(name)
        self.steps = int(self._source.total_steps)
        if not self.steps:
            raise InputError("it holds no steps")
        space = self._source.observation_space
        found = describe(space, self._source.action_space, settings)
        spec = spec or self._with_mask(found, settings)
        # An episode of a data set is one agent's.
        if changes := list(differences(found, spec.model_copy(update={"is_multi_agent": False}))):
            raise InputError(f"its spaces differ from the environment's: {'; '.join(changes[:6])}")
        check_origin(name, self._source, settings)
        self.spec = spec
        if spec.mask and spec.mask.place == "method":
            spec = spec.model_copy(update={"mask": MaskSource(place="info", path=(RECORDED_MASK,))})
        elif not spec.mask:
            settings = settings.model_copy(update={"action_masks": False})
        self._observer = Observer(spec, space, settings, is_looking=False)
        self._codec = ActionCodec(spec.actions)
        self._task_key = settings.task_key
        self._results: list[tuple[float, int, bool]] = []

    @property
    def episodes(self) -> Episodes:
        """Those that have been read."""
        returns, lengths, terminated = zip(*self._results, strict=True)
        return Episodes.of(returns, lengths, terminated=terminated)

    def pieces(self) -> Iterator[Piece]:
        index = 0
        try:
            for episode in self._source.iterate_episodes():
                yield from self._pieces_of(episode)
                index += 1
        except (InputError, *UNREADABLE) as error:
            raise InputError(f"in episode {index}, {error}") from None

    def _with_mask(self, spec: EnvSpec, settings: EnvSettings) -> EnvSpec:
        observer = Observer(spec, self._source.observation_space, settings, is_looking=True)
        count = len(episode := self._source[0]) + 1
        observer.read(item_of(episode.observations, 0, count), _info_at(episode, 0), None)
        return observer.spec.model_copy(update={"has_tasks": bool(settings.task_key)})

    def _pieces_of(self, episode: Any) -> Iterator[Piece]:
        if not (count := len(episode)):
            return
        frames, rewards = self._frames(episode), np.asarray(episode.rewards, np.float64).ravel()
        if not all(np.isfinite(values).all() for values in (rewards, *frames.values())):
            raise InputError("an observation or a reward is NaN or infinite")
        if self._task_key:
            infos = (_info_at(episode, time) for time in range(count + 1))
            code = task_code(task_of(infos, self._task_key))
            frames[TASK] = np.full((count + 1, 1), code, np.float32)
        infos = each_leaf(lambda column: column[-count:], episode.infos or {})
        actions = self._codec.encode_batch(infos.get(EXECUTED_ACTION, episode.actions), count)
        continuations = np.where(episode.terminations, 0.0, infos.get(DISCOUNT, 1.0))
        self._results.append((rewards.sum(), count, bool(episode.terminations[-1])))
        for start in range(0, count, PIECE_STEPS):
            times = np.arange(start, min(start + PIECE_STEPS, count))
            yield Step(
                self._stacked(frames, times),
                actions[times],
                rewards[times],
                continuations[times],
                self._stacked(frames, times + 1),
                valid=times >= 0,
                last=times == times[-1],
                dropped=times < 0,
            )

    def _frames(self, episode: Any) -> Arrays:
        """An episode has one more observation than steps."""
        is_final = np.arange(len(episode) + 1) == len(episode)
        if not self.spec.mask:
            return self._observer.read_batch(episode.observations, {}, None, is_final)
        each = (item_of(episode.observations, time, len(is_final)) for time in range(len(is_final)))
        read = self._observer.read
        return self._observer.encode(
            [read(obs, _info_at(episode, t), None, is_final[t]) for t, obs in enumerate(each)]
        )

    def _stacked(self, frames: Arrays, times: np.ndarray) -> Arrays:
        """As a `FrameStack` would give them."""
        earlier = (times[:, None] - np.arange(self.spec.frame_stack)[::-1]).clip(min=0)
        return {
            name: part[times]
            if name in (MASK, TASK)
            else part[earlier].reshape(len(times), -1, *part.shape[2:])
            for name, part in frames.items()
        }


def transitions(pieces: Iterable[Piece], new_adder: Callable[[int], Adder]) -> Iterator[Rows]:
    """`new_adder` takes the number of streams."""
    pieces, adder, streams = iter(pieces), None, 1
    for first in pieces:
        if adder is None:
            piece_bytes = 2 * count_bytes(first.obs) * PIECE_STEPS // len(first.reward)
            adder = new_adder(streams := min(MAX_PIECES, 1 + PIECES_BYTES // piece_bytes))
        for step in _side_by_side([first, *islice(pieces, streams - 1)], streams):
            adder.add(step)
        yield adder.take(drain=True)


def _side_by_side(pieces: list[Piece], streams: int) -> Iterator[Step]:
    """Where a piece has ended, or a stream has none, all is 0, and so not `valid`."""
    length = max(len(piece.reward) for piece in pieces)

    def joined(parts: Any) -> Any:
        if isinstance(parts[0], dict):
            return {name: joined([each[name] for each in parts]) for name in parts[0]}
        whole = np.zeros((length, streams, *parts[0].shape[1:]), parts[0].dtype)
        for stream, part in enumerate(parts):
            whole[: len(part), stream] = part
        return whole

    columns = [joined(parts) for parts in zip(*pieces, strict=True) if parts[0] is not None]
    for time in range(length):
        yield Step(*(each_leaf(lambda part: part[time], each) for each in columns))  # noqa: B023


def _info_at(episode: Any, time: int) -> dict[str, Any]:
    """Some data sets leave out that of the reset."""
    count, infos = len(episode), episode.infos or {}
    late = {k: v for k, v in infos.items() if not isinstance(v, dict) and len(v) == count}
    whole = {key: column for key, column in infos.items() if key not in late}
    return item_of(whole, time, count + 1) | (item_of(late, time - 1, count) if time else {})
