"""Lets a convolution make its float input from bytes itself, an image at a time.

A batch of float images would pass through memory three times. One image stays in the cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import torch

from repertory.learner.recording.compiler.expressions import Expr, Statement
from repertory.learner.recording.compiler.fusion import TorchStep, writes_of
from repertory.learner.recording.compiler.ir import MAX_PARTS
from repertory.learner.recording.compiler.views import Buffer, View

# A smaller item is no image. A larger one would not stay in the cache.
MIN_ITEM_BYTES, MAX_ITEM_BYTES = 4096, 2**19

Step = Statement | TorchStep


def with_prologues(steps: Sequence[Step]) -> list[Step]:
    """Statements that nothing else needs are left for `fuse` to drop."""
    return [_staged(step, steps[:place]) or step for place, step in enumerate(steps)]


def _staged(product: Step, earlier: Sequence[Step]) -> Statement | None:
    """Its items are along its first axis."""
    if isinstance(product, TorchStep) or not product.has_windows:
        return None
    left = product.factors[0]
    items = left.shape[0]

    def can_stage(view: View) -> bool:
        return _is_itemwise(view, items) and _is_made_by_item(view.buffer, items, earlier)

    if not can_stage(left):
        return None
    staged, chosen, overwritten = {left.buffer}, list[Statement](), [product.target]
    for step in reversed(earlier):
        overwritten += writes_of(step)
        if isinstance(step, Statement) and step.target.buffer in staged:
            chosen.insert(0, step)
            staged |= {view.buffer for view in step.reads if can_stage(view)}
            sources = [view for view in step.reads if view.buffer not in staged]
            if any(source.overlaps(view) for source in sources for view in overwritten):
                return None
    reads = [view for step in chosen for view in step.reads]
    is_apart = all(_is_itemwise(view, items) for view in reads if view.buffer in staged)
    if not (is_apart and any(view.dtype == torch.uint8 for view in reads)):
        return None
    return _with_prologue(product, chosen, staged, items)


def _is_itemwise(view: View, items: int) -> bool:
    """Whether each of `items` equal parts of its first axis keeps to that part of its buffer."""
    if not (view.buffer and view.shape) or view.shape[0] % items or view.buffer.size_bytes % items:
        return False
    parts, item_bytes = _by_item(view, items), view.buffer.size_bytes // items
    is_apart = parts.strides[0] * view.dtype.itemsize == item_bytes
    return is_apart and parts.narrow(0, 0, 1).extent()[1] <= item_bytes


def _is_made_by_item(buffer: Buffer | None, items: int, earlier: Sequence[Step]) -> bool:
    if not (buffer and buffer.is_scratch):
        return False
    writers = [step for step in earlier if any(v.buffer is buffer for v in writes_of(step))]
    return MIN_ITEM_BYTES <= buffer.size_bytes // items <= MAX_ITEM_BYTES and all(
        isinstance(step, Statement)
        and not (step.factors or step.combine or step.target.lookup)
        and _is_itemwise(step.target, items)
        for step in writers
    )


def _by_item(view: View, items: int) -> View:
    return view.split(0, view.shape[0] // items)


def _with_prologue(
    product: Statement, chosen: list[Statement], staged: set[Buffer | None], items: int
) -> Statement:
    """The prologue's axes are the kernel's part, the item, and then the statement's own."""

    @cache
    def stage_of(buffer: Buffer) -> Buffer:
        return Buffer(buffer.size_bytes // items * MAX_PARTS)

    def moved(view: View) -> View:
        if view.buffer and view.buffer in staged:
            strides = view.strides[1], 0, *view.strides[2:]
            view = view._replace(buffer=stage_of(view.buffer), strides=strides)
        lookup = view.lookup and view.lookup._replace(indices=moved(view.lookup.indices))
        return view._replace(lookup=lookup)

    def change(view: View) -> View:
        parts = _by_item(view, items)
        own = [axis for axis in range(1, len(parts.shape)) if parts.shape[axis] > 1]
        return moved(parts.pick([0, *own]).expand((MAX_PARTS, items, *parts.pick(own).shape)))

    left, right = product.factors
    stage = moved(left.expand((MAX_PARTS, *left.shape)))
    # The product's position along its first axis is then the part's number.
    factors = stage.pick([0, *range(2, len(stage.shape))]), right
    value = _replaced(product.value, lambda n: factors if n.op == "product" else n.detail)
    prologue = tuple(each.rearranged(change, frozenset()) for each in chosen)
    return replace(product, value=value, prologue=prologue)


def _replaced(value: Expr, detail: Callable[[Expr], object]) -> Expr:
    args = tuple(_replaced(arg, detail) for arg in value.args)
    return Expr(value.op, value.dtype, value.shape, args, detail(value))
