"""The one way in which the learner, the actors and the evaluator compile, check and fall back."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from repertory.learner.recording.cuda import capture
from repertory.learner.recording.operations import tensors
from repertory.learner.recording.playback import (
    MAX_AHEAD,
    NotReplayableError,
    Replay,
    compile_tape,
    find_target,
)
from repertory.learner.recording.python_state import PythonState, Slot
from repertory.learner.recording.reach import LiteralReads
from repertory.learner.recording.tape import SavedState, Tape, UsersTape
from repertory.learner.torch_state import torch_defaults
from repertory.protos.support.errors import warn_once

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

# Recorded kernels round in their own way, and Adam makes a whole step of a gradient that is only
# rounding noise. So the error is summed over a network, and may be this share of its change.
TOLERANCE = 0.1
# Of the values themselves, for those that hardly change.
ROUNDING = 1e-6
# For a result whose terms cancel, such as a mean of advantages.
RESULT_FLOOR = 1e-3
# Calls between two checks of users' code. The last gap repeats. A check costs about 50 replays.
CHECK_GAPS = (0, 256, 2048, 8192)
# A first call may fill a cache, and a script may set a value once. Such code is recorded anew.
MAX_SETBACKS = 5
# The check compares this many elements at a time, so that it makes no more copies of the state.
_CHECK_ELEMENTS = 2**20
_TOO_LARGE = "eager torch, since a recording would take too much memory"


class _NotFusedError(Exception):
    """Fused kernels fail on this GPU, where a plain graph may not."""


class _Trace(NamedTuple):
    """One eager call. `slots` are where it has left tensors for Python to find."""

    tape: Tape
    result: Any
    slots: list[Slot]
    transcript: list[str]


@dataclass
class _Recording:
    replay: Replay[Any]  # Its result is the call's, and then the tensor of each slot.
    slots: list[Slot]
    transcript: list[str]
    uses: int = 0
    next_check: float = 0

    def __call__(self) -> Any:
        self.uses += 1
        result, kept = self.replay()
        for slot, tensor in zip(self.slots, kept, strict=True) if kept else ():
            slot.holder[slot.key] = tensor
        return result


class Recorded(Generic[K, T]):
    """Calls `function(key)`, from a recording for each key: a CUDA graph, or a compiled tape.

    A check is a real eager call, which is undone and replayed. If anything is amiss, the eager
    call stands. So users' code, which is all that `users_root` leads to, is never run for a trial
    that would move its Python state on. A result is overwritten by the next call with its key.

    With `fuse`, a graph holds the tape's fused kernels, for as long as those pass the checks.
    """

    def __init__(
        self,
        function: Callable[[K], T],
        generator: torch.Generator,
        enabled: bool,
        subject: str,
        users_root: object = None,
        max_tape_bytes: float = math.inf,
        fuse: bool = False,
    ) -> None:
        self.enabled = enabled
        self._function, self._generator, self._subject = function, generator, subject
        self._users_root = users_root
        self._python: PythonState | None = None
        self._recordings: dict[K, _Recording] = {}
        self._setbacks = 0
        self._on_gpu = generator.device.type == "cuda"
        self._target, self._method = (None, "CUDA graphs") if self._on_gpu else find_target()
        self.is_fused = fuse and enabled and self._on_gpu
        self._max_tape_bytes = max_tape_bytes if self.is_fused or not self._on_gpu else 0
        self._eager_method = "eager torch"
        if enabled and max_tape_bytes <= 0 and not self._on_gpu:
            self.enabled, self._eager_method = False, _TOO_LARGE

    @property
    def method(self) -> str:
        """How the calls run, in words that follow "as"."""
        recorded = self._method + " of fused kernels" * self.is_fused
        return recorded if self.enabled else self._eager_method

    def rehearse(self, keys: Iterable[K]) -> None:
        """Records our own code ahead of its first call, and changes nothing."""
        for key in keys:
            if self.enabled and self._users_root is None:
                trace = self._trace(key)
                self._try(partial(self._record, key, trace))
                trace.tape.before.restore()

    @torch_defaults()
    def start(self, key: K) -> T:
        """An eager call of our own code. Its recording replaces all others."""
        if not self.enabled:
            return self._function(key)
        self._recordings.clear()
        self._try(partial(self._record, key, trace := self._trace(key)))
        return trace.result

    def __call__(self, key: K) -> T:
        recording = self._recordings.get(key)
        if recording and recording.uses < recording.next_check:
            return recording()
        return self._checked_call(key) if self.enabled else self._function(key)

    def call_each(self, keys: Sequence[K]) -> Iterator[T]:
        """In order. Users' code is called by this alone, since it may have been changed since."""
        if keys and self._python and (cause := self._python.change()):
            self._set_back(cause)
        for start in range(0, len(keys), MAX_AHEAD):
            some = keys[start : start + MAX_AHEAD]
            known = [each for each in map(self._recordings.get, some) if each]
            draws = [r.replay.draws for r in known if r.uses + len(some) <= r.next_check]
            if len(draws) == len(some) and all(draws):
                for queue in filter(None, draws):
                    queue.push()
            yield from map(self, some)

    @torch_defaults()
    def _checked_call(self, key: K) -> T:
        trace = self._trace(key)
        after = trace.tape.before.now()
        for tensor in tensors([trace.result, [slot.tensor for slot in trace.slots]]):
            after.add(tensor)
        if self._try(partial(self._check, key, trace, after)):
            return self._recordings[key].replay.result[0]
        after.restore()
        for slot in trace.slots:
            slot.holder[slot.key] = slot.tensor
        return trace.result

    def _trace(self, key: K) -> _Trace:
        max_bytes = 0 if key in self._recordings else self._max_tape_bytes
        if self._users_root is None:
            with Tape(max_bytes) as tape:
                return _Trace(tape, self._function(key), [], [])
        python = self._python = self._python or PythonState(self._users_root)
        held = python.outlets()
        with UsersTape(max_bytes, self._generator.device) as tape, python.watching():
            result = self._function(key)
        tape.note("their result", result)
        for changed, _ in tape.before.storages.values():
            if array := python.array_within(changed):
                tape.obstacle = tape.obstacle or f"{array} shares its memory with a tensor"
        if found := python.find_outlets():
            self._recordings.clear()  # They may read those tensors.
        slots = []
        for slot in *held, *found:
            now = slot.holder.get(slot.key)
            is_new = isinstance(now, Tensor) and tape.has_made(now)
            if tape.has_used(slot.tensor) or not (is_new or now is slot.tensor):
                tape.obstacle = tape.obstacle or f"{slot.label} is replaced, not changed in place"
            elif is_new:
                slots.append(slot._replace(tensor=slot.holder[slot.key]))
        return _Trace(tape, result, slots, tape.transcript)

    def _record(self, key: K, trace: _Trace) -> None:
        tape, result, slots, transcript = trace
        if tape.obstacle:
            raise NotReplayableError(tape.obstacle)
        if self.is_fused:
            replay = _fuse(tape, (result, [slot.tensor for slot in slots]), self._generator)
        elif self._on_gpu:

            def run() -> tuple[T, list[Tensor]]:
                return self._function(key), [slot.holder[slot.key] for slot in slots]

            launch, outputs = capture(run, self._generator)
            replay = Replay([launch], outputs)
        elif tape.is_full:
            raise MemoryError
        else:
            replay = compile_tape(tape, (result, [slot.tensor for slot in slots]), self._target)
        self._recordings[key] = _Recording(replay, slots, transcript)

    def _check(self, key: K, trace: _Trace, after: SavedState) -> None:
        """Leaves the replay's results in place of the eager call's."""
        tape, before = trace.tape, trace.tape.before
        if cause := tape.obstacle or (self._python and self._python.change()):
            raise NotReplayableError(cause)
        wanted = [tensor.detach().clone() for tensor in tensors(trace.result)]
        if key not in self._recordings:
            self._record(key, trace)
            if isinstance(tape, UsersTape) and tape.has_literals:
                self._refuse_literal_reads(key, before)
        recording = self._recordings[key]
        _require_same(trace.transcript, recording.transcript)
        before.restore()
        found = tensors(recording())
        excesses = [
            _excess(torch.zeros_like(want), want, got) - RESULT_FLOOR
            for want, got in zip(wanted, found, strict=True)
        ]
        for storage, (now, old) in before.storages.items():
            excesses.append(_excess(old, after.storages[storage][1], now))
        if not all(excess <= 0 for excess in excesses):
            kind = _NotFusedError if self.is_fused else NotReplayableError
            raise kind("a replay differs from the eager call")
        gap = next((gap for gap in CHECK_GAPS if recording.uses <= gap + 1), CHECK_GAPS[-1])
        recording.next_check = recording.uses + gap if self._python else math.inf

    def _refuse_literal_reads(self, key: K, before: SavedState) -> None:
        before.restore()
        with LiteralReads() as reads:
            self._function(key)
        if reads.found:
            raise NotReplayableError("torch.tensor() reads tensors' values. torch.stack() does not")

    def _try(self, step: Callable[[], None]) -> bool:
        try:
            step()
        except _NotFusedError as error:
            self.is_fused, self._max_tape_bytes, self._recordings = False, 0, {}
            warn_once(f"{self._subject} run as plain CUDA graphs: cannot fuse them ({error})")
        except MemoryError:
            self._eager_method = _TOO_LARGE
            self.enabled, self._recordings, self._python = False, {}, None
        except Exception as error:
            self._set_back(str(error), may_pass=isinstance(error, NotReplayableError))
        else:
            return True
        return False

    def _set_back(self, cause: str, may_pass: bool = True) -> None:
        self._recordings, self._python = {}, None
        self._setbacks += 1
        if self._setbacks >= MAX_SETBACKS or not may_pass:
            self.enabled = False
            warn_once(f"{self._subject} run eagerly, and slower: cannot replay them ({cause})")


def _fuse(tape: Tape, result: T, generator: torch.Generator) -> Replay[T]:
    if tape.is_full:
        raise _NotFusedError("it would take too much memory")
    try:
        from repertory.learner.recording.gpu.program import FusedProgram

        program = FusedProgram(tape.operations, tensors(result))
        launch, _ = capture(program, generator)
    except Exception as error:
        raise _NotFusedError(str(error).partition("\n")[0]) from None
    return Replay([launch], result, memory=program)


def _require_same(transcript: list[str], recorded: list[str]) -> None:
    """A difference comes from something that is not watched, so no new recording would be safe."""
    if transcript != recorded:
        pairs = zip(transcript, recorded, strict=False)
        step = next((now for now, then in pairs if now != then), transcript[-1]).split("'")[1]
        raise RuntimeError(f"they are not the same each time, from {step} on")


@torch.no_grad()
def _excess(old: Tensor, wanted: Tensor, found: Tensor) -> float:
    """By how much the summed error exceeds what is allowed for the change from `old`."""
    total = 0.0
    pieces = (tensor.flatten().split(_CHECK_ELEMENTS) for tensor in (old, wanted, found))
    for piece in zip(*pieces, strict=True):
        before, want, got = (each if each.is_complex() else each.double() for each in piece)
        allowed = TOLERANCE * (want - before).abs() + ROUNDING * want.abs()
        # What is not finite is so on purpose, or training has diverged and will say so.
        total += float(((got - want).abs() - allowed).where(allowed.isfinite(), 0).sum())
    return total
