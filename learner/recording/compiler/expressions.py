"""Array expressions: what lowering rules are written in. They broadcast as tensors do."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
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
    | `product` | two views, [..., M, K] and [..., K, N] | their matrix product |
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
