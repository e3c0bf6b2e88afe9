"""Watches for the faults of an environment for which an episode is dropped."""

import numpy as np

from repertory.actors.envs.simulator import SimulatorStep
from repertory.protos.data import Arrays
from repertory.protos.spec import MASK, EnvSpec

MAX_DROPS_IN_A_ROW = 5
# An episode that lasted this long shows that the environment mostly works.
HEALTHY_EPISODE_STEPS = 10_000
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class FaultyEpisodesError(RuntimeError):
    """An environment keeps producing episodes that must be dropped."""


class FaultWatch:
    """Watches the streams of `copies` environments. A fault in one drops its whole episode."""

    def __init__(self, spec: EnvSpec, copies: int, streams_each: int) -> None:
        self._streams_each = streams_each
        self._needs_an_option = bool(spec.mask) and not spec.actions.amounts
        self._drops = np.zeros(copies, np.int64)
        self._bad_starts: dict[str, np.ndarray] = {}

    def admit(self, frames: Arrays, first: np.ndarray) -> Arrays:
        """Checks first observations. The next step drops a bad one's episode, and until then the
        policy must not see NaN."""
        self._bad_starts = {}
        if not np.count_nonzero(first):
            return frames
        if self._needs_an_option and (stuck := first & ~frames[MASK].any(axis=1)).any():
            self._bad_starts["first action mask allows nothing"] = stuck
        if not _are_moderate(*frames.values()) and (bad := _non_finite(frames, len(first))).any():
            self._bad_starts["first observation is NaN or infinite"] = bad
            return {name: np.nan_to_num(part, posinf=0, neginf=0) for name, part in frames.items()}
        return frames

    def find(
        self, result: SimulatorStep, lengths: np.ndarray, lines: list[str]
    ) -> np.ndarray | None:
        """Which copies [E] have a fault in this step, unless all is well. Each adds a line."""
        is_sound = _are_moderate(result.reward, result.continuation, *result.frames.values())
        faults = self._bad_starts | ({} if is_sound else _non_finite_fields(result))
        if self._needs_an_option:
            stuck = result.acted & ~result.done & ~result.frames[MASK].any(axis=1)
            if stuck.any():
                faults["action mask allows nothing, though the episode goes on"] = stuck
        if not faults:
            return None
        by_copy = {
            text: (streams & result.acted).reshape(-1, self._streams_each).any(axis=1)
            for text, streams in faults.items()
        }
        is_faulty: np.ndarray = np.logical_or.reduce(list(by_copy.values()))
        for copy in np.flatnonzero(is_faulty):
            fault = next(text for text, copies in by_copy.items() if copies[copy])
            lines.append(f"env {copy}, step {lengths[copy]}: the {fault}")
            is_healthy = lengths[copy] >= HEALTHY_EPISODE_STEPS
            self._drops[copy] = 0 if is_healthy else self._drops[copy] + 1
            if self._drops[copy] >= MAX_DROPS_IN_A_ROW:
                raise FaultyEpisodesError(f"{lines[-1]}, in {MAX_DROPS_IN_A_ROW} episodes in a row")
        return is_faulty

    def forgive(self, copies: np.ndarray) -> None:
        """Each has finished a sound episode."""
        self._drops[copies] = 0


def _are_moderate(*arrays: np.ndarray) -> bool:
    """Nearly always all is well, so that is checked in bulk, by NumPy's cheapest call."""
    squares = 0.0
    for each in arrays:
        squares += float(np.vdot(each, each)) if each.dtype.kind == "f" else 0
    return squares < _FLOAT32_MAX


def _non_finite_fields(result: SimulatorStep) -> dict[str, np.ndarray]:
    return {
        "observation is NaN or infinite": _non_finite(result.frames, len(result.reward)),
        "reward is NaN or infinite": ~(np.abs(result.reward) <= _FLOAT32_MAX),
        "discount is NaN or infinite": ~np.isfinite(result.continuation),
    }


def _non_finite(frames: Arrays, size: int) -> np.ndarray:
    bad = np.zeros(size, bool)
    for part in frames.values():
        if part.dtype.kind == "f":
            bad |= ~np.isfinite(part).reshape(size, -1).all(axis=1)
    return bad
