"""Array expressions, which broadcast as tensors do, and the statements that assign them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from repertory.learner.recording.compiler.views import Shape, View

Axes = int | Iterable[int] | None
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class UnsupportedError(Exception):
    """An operation has no compiled form, so torch will run it."""


def _operator(op: str, reflected: bool = False) -> Callable[["Expr", "Operand"], "Expr"]:
    return lambda own, other: apply(op, other, own) if reflected else apply(op, own, other)


@dataclass(eq=False, slots=True)
class Expr:
    """A node of an expression graph. These ops are not elementwise:

    | op | `detail` | |
    |---|---|---|
    | `load` | the `View` | |
    | `constant` | the number | |
    | `product` | two views, [..., M, K] and [..., K, N] | the first's M and K may be several axes |
    | `reduce` | the combining op, and the axes | it keeps them, at length 1 |
    | `stored` | | its argument, computed once and kept in memory |
    """

    op: str
    dtype: torch.dtype
    shape: Shape
    args: tuple["Expr", ...] = ()
    detail: Any = None

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __le__, __gt__, __ge__ = (_operator(op) for op in COMPARISONS[:4])
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> "Expr":
        return self * -1

    def __bool__(self) -> bool:
        raise UnsupportedError("the rule takes a number where the call has a tensor")

    @property
    def view(self) -> View:
        assert self.op == "load"
        return self.detail

    def to(self, dtype: torch.dtype) -> "Expr":
        if dtype == self.dtype:
            return self
        return self.ne(0) if dtype == torch.bool else Expr("cast", dtype, self.shape, (self,))

    def reinterpret(self, dtype: torch.dtype) -> "Expr":
        return Expr("bitcast", dtype, self.shape, (self,))

    def stored(self) -> "Expr":
        return Expr("stored", self.dtype, self.shape, (self,))

    def axes(self, axes: Axes) -> list[int]:
        """From a `dim` argument, where None or an empty list means all."""
        given = [axes] if isinstance(axes, int) else list(axes or range(len(self.shape)))
        return [axis % len(self.shape) for axis in given if self.shape]

    def reduce(self, combine: str, axes: Axes) -> "Expr":
        axes = self.axes(axes)
        shape = tuple(1 if axis in axes else length for axis, length in enumerate(self.shape))
        return Expr("reduce", self.dtype, shape, (self,), (combine, axes))

    def sum(self, axes: Axes) -> "Expr":
        return self.reduce("add", axes)

    def mean(self, axes: Axes) -> "Expr":
        return (self * (1 / np.prod([self.shape[axis] for axis in self.axes(axes)]))).sum(axes)

    def nodes(self) -> list["Expr"]:
        """Each once, after its arguments."""
        visited: dict[Expr, None] = {}
        self._visit(visited)
        return list(visited)

    def _visit(self, visited: dict["Expr", None]) -> None:
        for arg in self.args:
            if arg not in visited:
                arg._visit(visited)
        visited[self] = None


Operand = Expr | float


def load(view: View) -> Expr:
    return Expr("load", view.dtype, view.shape, detail=view)


def constant(value: Operand, dtype: torch.dtype) -> Expr:
    return value if isinstance(value, Expr) else Expr("constant", dtype, (), detail=value)


def iota(shape: Shape, axis: int) -> Expr:
    """Each element's position along one axis."""
    strides = tuple(int(each == axis) for each in range(len(shape)))
    return load(View(None, torch.int64, 0, shape, strides))


def apply(op: str, *operands: Operand) -> Expr:
    """An elementwise op. Numbers take the dtype of the other operands, which must agree."""
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    if len(dtypes) != 1:
        raise UnsupportedError(f"{op} of {dtypes}")
    (dtype,) = dtypes
    if op == "mul" and not isinstance(operands[1], Expr) and operands[1] == 1:
        return constant(operands[0], dtype)
    args = tuple(constant(operand, dtype) for operand in operands)
    return Expr(op, torch.bool if op in COMPARISONS else dtype, _broadcast(args), args)


def where(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    (dtype,) = {each.dtype for each in (chosen, otherwise) if isinstance(each, Expr)}
    args = condition, constant(chosen, dtype), constant(otherwise, dtype)
    return Expr("select", dtype, _broadcast(args), args)


def _broadcast(args: tuple[Expr, ...]) -> Shape:
    shapes = {arg.shape for arg in args if arg.shape}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


@dataclass(frozen=True, eq=False)
class Statement:
    """One array assignment, which is one loop nest until it is fused with others:
    `target[i] = value[i]` at every position i. The target and every load have one shape.

    With `combine`, values accumulate along the `reduced` axes. A target with no stride along
    them gets the total, and one with a stride gets each running total. A target with a lookup
    accumulates into what it already holds. A product's `prologue` makes its left operand, for one
    position along the first axis at a time.
    """

    target: View
    value: Expr
    combine: str | None = None
    reduced: frozenset[int] = frozenset()
    prologue: tuple["Statement", ...] = ()

    @property
    def shape(self) -> Shape:
        return self.target.shape

    @cached_property
    def nodes(self) -> list[Expr]:
        return self.value.nodes()

    @cached_property
    def loads(self) -> list[View]:
        return [node.view for node in self.nodes if node.op == "load"]

    @cached_property
    def factors(self) -> tuple[View, ...]:
        """The two operands of its matrix product, if it has one."""
        return next((node.detail for node in self.nodes if node.op == "product"), ())

    @property
    def has_windows(self) -> bool:
        """Whether it is a product whose left operand is no plain matrix."""
        return bool(self.factors) and len(self.factors[0].shape) > len(self.factors[1].shape)

    @cached_property
    def operands(self) -> list[View]:
        """What its product reads."""
        return [*self.factors, *(view for each in self.prologue for view in each.reads)]

    @cached_property
    def reads(self) -> list[View]:
        views = [each for view in (*self.loads, *self.operands) for each in view.with_indices()]
        return [*views, self.target.lookup.indices] if self.target.lookup else views

    @cached_property
    def cost(self) -> int:
        """Instructions for each element."""
        return sum(bool(node.args) for node in self.nodes)

    def rearranged(self, change: Callable[[View], View], reduced: frozenset[int]) -> "Statement":
        """The same assignment over other axes."""
        copies: dict[Expr, Expr] = {}
        for node in self.nodes:
            detail = change(node.view) if node.op == "load" else node.detail
            args = tuple(copies[arg] for arg in node.args)
            copies[node] = Expr(node.op, node.dtype, (), args, detail)
        return Statement(change(self.target), copies[self.value], self.combine, reduced)
