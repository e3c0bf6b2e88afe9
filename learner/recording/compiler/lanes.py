"""Evaluates a kernel's statements at one position, for one vector's worth of elements."""

from collections.abc import Sequence

import torch

from repertory.learner.recording.compiler.expressions import Expr, Statement
from repertory.learner.recording.compiler.ir import (
    Function,
    Index,
    Vector,
    first_lanes,
    literals,
    splat,
)
from repertory.learner.recording.compiler.views import View


class Lanes:
    """`count` elements from `position` onwards along `axis`, in vectors of `width` lanes.

    The lanes beyond `count` never touch memory. What a statement assigns is kept in a register,
    where later statements find it, until `flush`.
    """

    def __init__(
        self, function: Function, position: Sequence[Index], axis: int, count: int, width: int
    ) -> None:
        self._function = function
        self._position = position
        self._axis = axis
        self._count = count
        self.width = width
        self.active = first_lanes(count, width)
        self._values: dict[View, Vector] = {}
        self._assigned: dict[View, None] = {}

    def evaluate(self, statement: Statement, product: Vector | None = None) -> Vector:
        values: dict[Expr, Vector] = {}
        for node in statement.nodes:
            args = [values[arg] for arg in node.args]
            values[node] = product if product and node.op == "product" else self._node(node, args)
        return values[statement.value]

    def provide(self, view: View, value: Vector) -> None:
        """What the caller has loaded in its own way."""
        self._values[view] = value

    def assign(self, target: View, value: Vector) -> None:
        self._values[target], self._assigned[target] = value, None

    def flush(self, stored: set[View]) -> None:
        for view in self._assigned:
            if view in stored:
                self.store(view, self._values[view])

    def _node(self, node: Expr, args: list[Vector]) -> Vector:
        function = self._function
        if node.op == "load":
            return self.load(node.view)
        if node.op == "constant":
            return splat(node.detail, node.dtype, self.width)
        if node.op in ("cast", "bitcast"):
            return function.convert(args[0], node.dtype, bitwise=node.op == "bitcast")
        if node.op == "rem":  # The instruction would end the process on 0, and may on −1.
            zero, one = (splat(value, node.dtype, self.width) for value in (0, 1))
            is_zero = function.apply("eq", args[1], zero)
            function.fault_if(function.apply("and", is_zero, self.active))
            is_minus_one = function.apply("eq", args[1], splat(-1, node.dtype, self.width))
            unsafe = function.apply("or", is_zero, is_minus_one)
            args[1] = function.apply("select", unsafe, one, args[1])
        if node.op == "div" and self._count < self.width:
            # LLVM takes 0 / 0 in the idle lanes for 0, and drops the mask that keeps it from a sum.
            args[1] = function.apply(
                "select", self.active, args[1], splat(1, node.dtype, self.width)
            )
        return function.apply(node.op, *args)

    def load(self, view: View) -> Vector:
        if view not in self._values:
            self._values[view] = self._function.broadcast(self._read(view), self.width)
        return self._values[view]

    def _read(self, view: View) -> Vector:
        """One lane, if all would be the same."""
        function, width = self._function, self.width
        if view.buffer is None:
            return self._offsets(view)
        value = splat(0, torch.uint8 if view.dtype == torch.bool else view.dtype, width)
        align = view.dtype.itemsize
        if self._is_every_other(view):
            wide = splat(0, view.dtype, 2 * width)
            arguments = self._pointer(view), f"i32 {align}", self._every_other, wide
            name = function.call(wide.type, f"masked.load.{wide.suffix}.p0", *arguments, pure=False)
            return function.shuffle(wide._replace(name=name), wide, range(0, 2 * width, 2))
        if self._is_scattered(view):
            pointers = self._pointers(view)
            intrinsic = f"masked.gather.{value.suffix}.v{width}p0"
            name = function.call(
                value.type, intrinsic, pointers, f"i32 {align}", self.active, value, pure=False
            )
        elif view.strides[self._axis] == 0 or self._count == width:
            value = value._replace(lanes=width if view.strides[self._axis] else 1)
            name = function.emit(f"load {value.type}, {self._pointer(view)}, align {align}", False)
        else:
            arguments = self._pointer(view), f"i32 {align}", self.active, value
            name = function.call(
                value.type, f"masked.load.{value.suffix}.p0", *arguments, pure=False
            )
        value = value._replace(name=name)
        if view.dtype == torch.bool:
            return function.apply("ne", value, splat(0, value.dtype, value.lanes))
        return value

    def store(self, view: View, value: Vector) -> None:
        function, align = self._function, view.dtype.itemsize
        if view.dtype == torch.bool:
            value = function.convert(value, torch.uint8)
        if self._is_every_other(view):
            wide = function.shuffle(value, value, [lane // 2 for lane in range(2 * self.width)])
            arguments = wide, self._pointer(view), f"i32 {align}", self._every_other
            function.call("void", f"masked.store.{wide.suffix}.p0", *arguments)
        elif self._is_scattered(view) or (view.strides[self._axis] == 0 and self.width > 1):
            scatter = f"masked.scatter.{value.suffix}.v{self.width}p0"
            function.call("void", scatter, value, self._pointers(view), f"i32 {align}", self.active)
        elif self._count == self.width:
            function.do(f"store {value}, {self._pointer(view)}, align {align}")
        else:
            store = f"masked.store.{value.suffix}.p0"
            function.call("void", store, value, self._pointer(view), f"i32 {align}", self.active)

    def prefetch(self, view: View) -> None:
        self._function.call("void", "prefetch.p0", self._pointer(view), "i32 0", "i32 3", "i32 1")

    def _is_scattered(self, view: View) -> bool:
        return self.width > 1 and is_scattered(view, self._axis)

    def _is_every_other(self, view: View) -> bool:
        return self.width > 1 and is_every_other(view, self._axis)

    @property
    def _every_other(self) -> Vector:
        lanes = range(2 * self.width)
        return literals([lane % 2 == 0 and lane < 2 * self._count for lane in lanes], torch.bool)

    def _offset(self, view: View) -> tuple[str, int]:
        """Of the first lane, in elements, without any lookup: a variable and a constant part."""
        function, total, constant = self._function, "0", 0
        for index, stride in zip(self._position, view.strides, strict=True):
            constant += index.constant * stride
            for counter in index.counters if stride else ():
                term = function.emit(f"mul nsw i64 {counter}, {stride}")
                total = term if total == "0" else function.emit(f"add nsw i64 {total}, {term}")
        return total, constant

    def _pointer(self, view: View) -> str:
        """To the first lane."""
        function, pointer = self._function, self._function.argument(view)
        variable, constant = self._offset(view)
        offsets: list[object] = [variable]
        if view.lookup:
            offsets.append(function.emit(f"extractelement {self._looked_up(view)}, i32 0"))
        for offset in *offsets, constant:
            pointer = function.emit(f"getelementptr {_cell(view)}, ptr {pointer}, i64 {offset}")
        return f"ptr {pointer}"

    def _pointers(self, view: View) -> "_Pointers":
        """To every lane."""
        function, stride = self._function, view.strides[self._axis]
        # Gathers take 16 offsets at once only if they have 32 bits.
        dtype = torch.int32 if view.buffer and view.buffer.is_small else torch.int64
        offsets = literals([lane * stride for lane in range(self.width)], dtype)
        if view.lookup:
            further = function.broadcast(self._looked_up(view), self.width)
            offsets = function.apply("add", offsets, function.convert(further, dtype))
        first = self._pointer(view._replace(lookup=None))
        name = function.emit(f"getelementptr {_cell(view)}, {first}, {offsets}")
        return _Pointers(name, dtype, self.width)

    def _offsets(self, view: View) -> Vector:
        function, (variable, constant) = self._function, self._offset(view)
        first = Vector(function.emit(f"bitcast i64 {variable} to <1 x i64>"), torch.int64, 1)
        steps = [constant + lane * view.strides[self._axis] for lane in range(self.width)]
        return function.apply(
            "add", function.broadcast(first, self.width), literals(steps, torch.int64)
        )

    def _looked_up(self, view: View) -> Vector:
        """The offsets that its lookup adds. An index out of range is a fault, and counts as 0."""
        assert view.lookup
        function, (indices, stride, limit) = self._function, view.lookup
        # What this kernel has computed is in a register, and not yet in memory.
        is_wide = indices.strides[self._axis] or indices in self._assigned
        index = self.load(indices) if is_wide else self._read(indices)
        index = function.convert(index, torch.int64)
        zero, end, step = (splat(n, torch.int64, index.lanes) for n in (0, limit, stride))
        is_bad = Vector(function.emit(f"icmp uge {index}, {end.name}"), torch.bool, index.lanes)
        function.fault_if(function.apply("and", is_bad, self.active) if index.lanes > 1 else is_bad)
        return function.apply("mul", function.apply("select", is_bad, zero, index), step)


def is_scattered(view: View, axis: int) -> bool:
    """Whether lanes along this axis need an address each."""
    return view.strides[axis] > 1 or bool(view.lookup and view.lookup.indices.strides[axis])


def is_every_other(view: View, axis: int) -> bool:
    """As in pooling. Two masked vectors are then far quicker than an address for each lane."""
    return view.strides[axis] == 2 and view.dtype == torch.float32 and not view.lookup


def _cell(view: View) -> str:
    return f"i{8 * view.dtype.itemsize}"


class _Pointers(Vector):
    @property
    def type(self) -> str:
        return f"<{self.lanes} x ptr>"
