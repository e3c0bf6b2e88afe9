"""Replays updates from recordings: CUDA graphs on a GPU, tapes on the CPU."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from repertory.learner.algorithm import Due, Metrics, Outcome
from repertory.learner.recording.cuda import capture
from repertory.learner.recording.draws import MAX_AHEAD
from repertory.learner.recording.tape import Replay, TapeFullError, find_target, record

logger = logging.getLogger(__name__)

# Recorded kernels round in their own way, and Adam makes a whole step of a gradient that is only
# rounding noise. So the error is summed over a network, and may be this share of its change.
TOLERANCE = 0.1
# Of the values themselves, for those that hardly change.
ROUNDING = 1e-6
# The check compares this many elements at a time, so that it makes no more copies of the state.
_CHECK_ELEMENTS = 2**20
_TOO_LARGE = "eager torch, since a recording would take too much memory"

Step = Callable[[], Outcome]
# The updates that one call makes.
Launch = tuple[Due, ...]


class RecordedUpdates:
    """Runs `update`, which changes `state` and draws from `generator`, from recordings.

    Each recording is checked against eager updates when it is first used. If one cannot be made
    or fails the check, all updates run eagerly. An outcome's tensors are overwritten by the next
    launch of its kind. A tape keeps at most `max_tape_bytes` of intermediate results.
    """

    def __init__(
        self,
        update: Callable[[Due], Outcome],
        state: list[Tensor],
        generator: torch.Generator,
        enabled: bool,
        max_tape_bytes: float = math.inf,
    ) -> None:
        self.enabled = enabled
        self._update = update
        self._state = state
        self._generator = generator
        self._device = state[0].device
        self._unchecked: dict[Launch, Step] = {}
        self._checked: dict[Launch, Step] = {}
        on_gpu = self._device.type == "cuda"
        self._target, self._method = (None, "CUDA graphs") if on_gpu else find_target()
        self._max_tape_bytes = math.inf if on_gpu else max_tape_bytes
        self._eager_method = "eager torch"

    @property
    def method(self) -> str:
        """How updates run, in words that follow "as"."""
        return self._method if self.enabled else self._eager_method

    def record(self, launches: Iterable[Launch]) -> None:
        """Changes no state. It needs no data, so it can be done while replay warms up."""
        self._unchecked, self._checked = {}, {}
        if not self.enabled:
            return
        with self._or_eagerly():
            if self._max_tape_bytes <= 0:
                raise TapeFullError
            for launch in launches:
                eager = partial(_run, self._update, launch)
                with self._undone():
                    # Recording on another batch than the check's exposes baked-in values.
                    self._generator.manual_seed(0)
                    self._unchecked[launch] = self._record(eager)

    def __call__(self, launches: Sequence[Launch]) -> Metrics:
        """Makes them in order, and returns the latest value of each metric."""
        for launch in [each for each in self._unchecked if each in launches]:
            self._check_or_drop_all(launch)
        metrics: Metrics = {}
        for start in range(0, len(launches), MAX_AHEAD):
            steps = [self._step(launch) for launch in launches[start : start + MAX_AHEAD]]
            queues = [step.draws for step in steps if isinstance(step, Replay) and step.draws]
            for queue in queues if len(queues) == len(steps) else ():
                queue.push()
            for step in steps:
                metrics |= step().metrics
        return metrics

    def check_again(self) -> None:
        """Each recording is checked once more, when it is next used."""
        self._unchecked, self._checked = self._unchecked | self._checked, {}

    def give_up(self, cause: str) -> None:
        """From here on, all updates run eagerly."""
        if self.enabled:
            logger.warning("Updates run eagerly, and slower: cannot replay them (%s)", cause)
        self._drop_recordings()

    def _drop_recordings(self) -> None:
        self.enabled, self._unchecked, self._checked = False, {}, {}

    def _step(self, launch: Launch) -> Step:
        return self._checked.get(launch) or partial(_run, self._update, launch)

    def _check_or_drop_all(self, launch: Launch) -> None:
        if replay := self._unchecked.pop(launch, None):
            with self._or_eagerly():
                self._check(replay, partial(_run, self._update, launch))
                self._checked[launch] = replay

    def _record(self, eager: Step) -> Step:
        if self._device.type == "cuda":
            return partial(_replay, *capture(eager, self._generator))
        return record(eager, self._target, self._max_tape_bytes)

    def _check(self, replay: Step, eager: Step) -> None:
        with self._undone():
            wanted = [tensor.clone() for tensor in (eager().priorities, *self._state)]
        excess: dict[int, float] = defaultdict(float)
        with self._undone() as before:
            found = [replay().priorities, *self._state]
            before = [torch.zeros_like(wanted[0]), *before]
            for old, want, got in zip(before, wanted, found, strict=True):
                if want.isfinite().all():  # Otherwise training has diverged, and will say so.
                    excess[got.untyped_storage().data_ptr()] += _excess(old, want, got)
        if not all(error <= 0 for error in excess.values()):
            raise RuntimeError("a replayed update differs from an eager one")

    @contextmanager
    def _undone(self) -> Iterator[list[Tensor]]:
        """Gives the copies from which it then restores the state."""
        saved = [tensor.clone() for tensor in self._state]
        random_state = self._generator.get_state()
        # Users' modules may draw from torch's own generator, for dropout.
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            try:
                yield saved
            finally:
                self._generator.set_state(random_state)
                for tensor, copy in zip(self._state, saved, strict=True):
                    tensor.copy_(copy)

    @contextmanager
    def _or_eagerly(self) -> Iterator[None]:
        try:
            yield
        except TapeFullError:
            self._eager_method = _TOO_LARGE
            self._drop_recordings()
        except Exception as error:
            self.give_up(str(error))


def _excess(old: Tensor, wanted: Tensor, found: Tensor) -> float:
    """By how much the summed error exceeds what is allowed for the change from `old`."""
    total = 0.0
    pieces = (tensor.flatten().split(_CHECK_ELEMENTS) for tensor in (old, wanted, found))
    for piece in zip(*pieces, strict=True):
        before, want, got = (values.double() for values in piece)
        allowed = TOLERANCE * (want - before).abs() + ROUNDING * want.abs()
        total += float(((got - want).abs() - allowed).sum())
    return total


def _run(update: Callable[[Due], Outcome], launch: Launch) -> Outcome:
    """The last update's priorities, and the latest value of each metric."""
    outcomes = [update(due) for due in launch]
    metrics = {name: value for outcome in outcomes for name, value in outcome.metrics.items()}
    return Outcome(outcomes[-1].priorities, metrics)


def _replay(run: Callable[[], None], outcome: Outcome) -> Outcome:
    run()
    return outcome
