"""Drops statements that nothing needs, and fuses the rest into as few kernels as it can."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from repertory.learner.recording.compiler.expressions import Statement
from repertory.learner.recording.compiler.views import Buffer, View
from repertory.learner.recording.operations import Operation

# A product repeats its epilogue's code for each of its registers, so only short ones pay.
MAX_EPILOGUE_COST = 8
# Beyond this a loop runs out of registers.
MAX_LOOP_COST = 160


class TorchStep(NamedTuple):
    """An operation with no compiled form."""

    operation: Operation
    reads: list[View]
    writes: list[View]


@dataclass
class Kernel:
    """Statements of one shape that share a loop nest. If the first is a matrix product, the
    others are its epilogue. Only the targets in `stored` reach memory."""

    statements: list[Statement]
    stored: set[View] = field(default_factory=set)

    @property
    def reads(self) -> list[View]:
        return [view for statement in self.statements for view in statement.reads]

    @property
    def writes(self) -> list[View]:
        return [statement.target for statement in self.statements]

    @property
    def reduced(self) -> frozenset[int]:
        return frozenset().union(*(statement.reduced for statement in self.statements))

    def accepts(self, new: Statement) -> bool:
        first, cost = self.statements[0], new.cost + sum(each.cost for each in self.statements)
        if new.shape != first.shape or new.factors or new.target.lookup or first.target.lookup:
            return False
        if first.factors and (new.reduced or cost > MAX_EPILOGUE_COST):
            return False
        if cost > MAX_LOOP_COST or (new.reduced and self.reduced not in (set(), new.reduced)):
            return False
        return all(
            _meet_elementwise(old, new) and _meet_elementwise(new, old) for old in self.statements
        )


def _meet_elementwise(writer: Statement, other: Statement) -> bool:
    """Whether `other` touches what `writer` writes only at the position that is being written."""
    target = writer.target
    if any(factor.overlaps(target) for factor in other.operands):
        return False
    touched = [view for view in (*other.reads, other.target) if view.overlaps(target)]
    return all(view == target and not writer.reduced for view in touched)


def writes_of(step: Statement | TorchStep) -> list[View]:
    return step.writes if isinstance(step, TorchStep) else [step.target]


def fuse(
    steps: Sequence[Statement | TorchStep], seen: Sequence[View] = ()
) -> list[Kernel | TorchStep]:
    """Each statement joins the first kernel that can take it, no earlier than those it needs.
    `seen` is scratch that is read afterwards."""
    order: list[Kernel | TorchStep] = []
    hazards = Hazards()
    after_torch = 0
    for step in _needed(steps, {view.buffer for view in seen}):
        reads, writes = step.reads, writes_of(step)
        needs = hazards.of(reads, writes)
        last = max((place for place, each in enumerate(order) if id(each) in needs), default=-1)
        home: Kernel | TorchStep
        if isinstance(step, TorchStep):
            # As early as it can be, so that runs of compiled code stay long. Torch's steps keep
            # their order, since they may share a generator.
            after_torch = max(after_torch, last + 1) + 1
            order.insert(after_torch - 1, home := step)
        else:
            home = _join(step, order, last)
        hazards.note(home, reads, writes)
    _mark_stores(order, {view.buffer for view in seen})
    return order


def _join(statement: Statement, order: list[Kernel | TorchStep], last_needed: int) -> Kernel:
    for place in range(max(last_needed, 0), len(order)):
        kernel = order[place]
        if not isinstance(kernel, Kernel) or not kernel.accepts(statement):
            continue
        # Unless they share data, joining would only lengthen the life of buffers.
        shared = {*kernel.reads, *kernel.writes}.intersection(statement.reads)
        if place == last_needed or not statement.shape or any(all(v.strides) for v in shared):
            kernel.statements.append(statement)
            return kernel
    order.append(kernel := Kernel([statement]))
    return kernel


class Hazards:
    """Which kernels and torch steps have read and written each buffer so far."""

    def __init__(self) -> None:
        self._uses: dict[Buffer | None, list[tuple[View, bool, int]]] = defaultdict(list)

    def note(self, user: object, reads: list[View], writes: list[View]) -> None:
        for views, is_write in (reads, False), (writes, True):
            for view in views:
                self._uses[view.buffer].append((view, is_write, id(user)))

    def of(self, reads: list[View], writes: list[View]) -> set[int]:
        """The ids of those that must come before a step with these reads and writes."""
        return {
            user
            for views, is_write in ((reads, False), (writes, True))
            for view in views
            for earlier, was_write, user in self._uses[view.buffer]
            if (is_write or was_write) and earlier.overlaps(view)
        }


def _needed(
    steps: Sequence[Statement | TorchStep], read: set[Buffer | None]
) -> list[Statement | TorchStep]:
    needed = []
    for step in reversed(steps):
        if isinstance(step, TorchStep) or _is_seen(step.target, read):
            needed.append(step)
            read.update(view.buffer for view in step.reads)
    return needed[::-1]


def _mark_stores(order: list[Kernel | TorchStep], read: set[Buffer | None]) -> None:
    """A value that only its own kernel uses stays in a register."""
    for step in reversed(order):
        if isinstance(step, Kernel):
            step.stored = {view for view in step.writes if _is_seen(view, read)}
        read.update(view.buffer for view in step.reads)


def _is_seen(target: View, read_later: set[Buffer | None]) -> bool:
    assert target.buffer
    return not target.buffer.is_scratch or target.buffer in read_later
