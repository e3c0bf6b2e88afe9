"""Writes one function of LLVM IR, as text: its loops, addresses and vector instructions."""

import ctypes
import math
import struct
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from repertory.learner.recording.compiler.expressions import Expr, UnsupportedError
from repertory.learner.recording.compiler.views import View

# A kernel is divided among at most this many threads, and each part has at least this much work, in
# vector instructions. Less would not repay the threads' meeting.
MAX_PARTS, LEAST_PART_WORK = 8, 2**14

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.uint8: "i8",
    torch.bool: "i1",
}
_BITWISE = {"and": "and", "or": "or", "xor": "xor", "eq": "icmp eq", "ne": "icmp ne"}
_INTEGER = _BITWISE | {"add": "add", "sub": "sub", "mul": "mul", "shl": "shl"}
_ORDERS = ("lt", "le", "gt", "ge")
_SIGNED = _INTEGER | {op: f"icmp s{op}" for op in _ORDERS} | {"shr": "ashr", "rem": "srem"}
# `contract` allows fused multiply-adds. No other fast-math flag is used, so NaN is kept.
_FLOAT = {op: f"f{op} contract" for op in ("add", "sub", "mul")} | {"div": "fdiv", "ne": "fcmp une"}
_FLOAT |= {op: f"fcmp o{op}" for op in (*_ORDERS, "eq")}
_FLOAT |= dict.fromkeys(("sqrt", "fabs", "floor", "ceil", "copysign", "pow", "fmuladd"), "call")
_INSTRUCTIONS = {
    torch.float32: _FLOAT,
    torch.float64: _FLOAT,
    torch.int64: _SIGNED,
    torch.int32: _SIGNED,
    torch.uint8: _INTEGER | {op: f"icmp u{op}" for op in _ORDERS},
    torch.bool: _BITWISE | {"add": "or", "mul": "and", "max": "or", "min": "and"},
}
_ANY_DTYPE = ("load", "constant", "product", "select", "cast", "bitcast", "max", "min")


def check_instruction(node: Expr) -> None:
    """Raises `UnsupportedError` unless the node can be written as IR."""
    dtype = node.args[-1].dtype if node.args else node.dtype
    if node.dtype not in TYPES or node.op not in (*_ANY_DTYPE, *_INSTRUCTIONS.get(dtype, ())):
        raise UnsupportedError(f"{node.op} of {dtype}")


class Vector(NamedTuple):
    """An IR value. Scalars are vectors of one lane."""

    name: str
    dtype: torch.dtype
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {TYPES[self.dtype]}>"

    @property
    def suffix(self) -> str:
        """How an intrinsic's name spells the type."""
        kind = "f" if self.dtype.is_floating_point else "i"
        return f"v{self.lanes}{kind}{1 if self.dtype == torch.bool else 8 * self.dtype.itemsize}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


class Index(NamedTuple):
    """A position along an axis: the sum of some loop counters and a constant."""

    counters: tuple[str, ...] = ()
    constant: int = 0

    def plus(self, other: "Index | int") -> "Index":
        other = other if isinstance(other, Index) else Index((), other)
        return Index(self.counters + other.counters, self.constant + other.constant)


# Which part of a kernel is running.
PART = Index(("%part",))


@cache
def first_lanes(count: int, width: int) -> Vector:
    return literals([lane < count for lane in range(width)], torch.bool)


def splat(value: float, dtype: torch.dtype, lanes: int) -> Vector:
    return Vector(f"splat ({_literal(value, dtype)})", dtype, lanes)


def literals(values: Sequence[float], dtype: torch.dtype) -> Vector:
    return Vector(f"<{', '.join(_literal(value, dtype) for value in values)}>", dtype, len(values))


def _literal(value: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return _whole_literal(value, dtype)
    # Not cached, since a cache would take -0.0 for 0.0.
    rounded = ctypes.c_float(value).value if dtype == torch.float32 else value
    return f"{TYPES[dtype]} 0x{struct.pack('>d', rounded).hex()}"


@lru_cache(4096)
def _whole_literal(value: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return f"i1 {int(bool(value))}"
    bits = 8 * dtype.itemsize
    return f"i{bits} {(int(value) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)}"


class Division(NamedTuple):
    """How far a kernel can be divided among threads."""

    most_parts: int = 1
    work: int = 0


def parts_for(work: float, blocks: int) -> int:
    return max(1, min(MAX_PARTS, blocks, int(work // LEAST_PART_WORK)))


class Function:
    """`i1 kernel(ptr table, i64 part, i64 parts)`. The table holds the address of each of
    `arguments`, so the code suits any memory. The result is true if an index was out of range.

    It may be called in parts, side by side, as far as its `division` allows.
    """

    def __init__(self) -> None:
        self.division = Division()
        self.arguments: list[View] = []
        self._entry: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, None] = {}
        self._known: dict[str, str] = {}
        self._count = 0
        self._fault = self.variable(splat(False, torch.bool, 1))

    def text(self) -> str:
        """Ends the function, whose name is `@kernel`."""
        fault = self.emit(f"extractelement {self.get(self._fault)}, i32 0")
        lines = "\n".join([*self._entry, *self._body, f"ret i1 {fault}"])
        heading = "define i1 @kernel(ptr %table, i64 %part, i64 %parts) nounwind"
        return "\n".join([*self._declarations, f"{heading} {{\n{lines}\n}}"])

    def emit(self, instruction: str, pure: bool = True) -> str:
        """Returns the result's name. A pure instruction that is already in scope is reused."""
        if pure and instruction in self._known:
            return self._known[instruction]
        name = self._known[instruction] = self._name()
        self._body.append(f"{name} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        self._body.append(instruction)

    def call(self, returns: str, intrinsic: str, *args: object, pure: bool = True) -> str:
        """Each argument prints as its type and its name."""
        types = ", ".join(a.type if isinstance(a, Vector) else str(a).split()[0] for a in args)
        self._declarations[f"declare {returns} @llvm.{intrinsic}({types})"] = None
        instruction = f"call {returns} @llvm.{intrinsic}({', '.join(map(str, args))})"
        if returns == "void":
            self.do(instruction)
            return ""
        return self.emit(instruction, pure)

    def _name(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    # Control flow

    def loop(self, stop: int, step: int = 1) -> Iterator[Index]:
        """Yields once: what the caller then writes is the body, run for `range(0, stop, step)`."""
        if stop <= step:
            yield from [Index()] * (stop > 0)
        else:
            yield from self._loop(0, stop, step)

    def _loop(self, start: int | str, stop: int | str, step: int) -> Iterator[Index]:
        """It runs at least once."""
        counter = self.variable(splat(0, torch.int64, 1))
        if start:
            self.do(f"store i64 {start}, ptr {counter.name}")
        head, after = self._name(), self._name()
        self.do(f"br label {head}\n{head[1:]}:")
        outer = dict(self._known)
        position = self.emit(f"load i64, ptr {counter.name}", pure=False)
        yield Index((position,))
        following = self.emit(f"add nuw nsw i64 {position}, {step}")
        self.do(f"store i64 {following}, ptr {counter.name}")
        goes_on = self.emit(f"icmp ult i64 {following}, {stop}")
        self.do(f"br i1 {goes_on}, label {head}, label {after}\n{after[1:]}:")
        self._known = outer

    def blocks(self, length: int, size: int) -> Iterator[tuple[Index, int]]:
        """A loop over whole blocks, and then the shorter last one: each block's start and size."""
        whole, rest = length - length % size, length % size
        yield from ((start, size) for start in self.loop(whole, size))
        if rest:
            yield Index((), whole), rest

    def shared_blocks(
        self, length: int, size: int, work: float, outer: Index, outers: int
    ) -> Iterator[tuple[Index, int]]:
        """As `blocks`, but only this part's, if the kernel's `work` is worth dividing. Within a
        loop at `outer` of `outers`, the blocks of all its rounds are dealt out together."""
        each, whole = math.ceil(length / size), length - length % size
        most_parts = max(self.division.most_parts, parts_for(work, each * outers))
        self.division = Division(most_parts, int(work))
        if parts_for(work, MAX_PARTS) == 1:
            yield from self.blocks(length, size)
            return
        dealt = self.emit(f"mul i64 {outer.counters[0] if outer.counters else 0}, {each}")

        def bound(part: str) -> str:
            """Where that part begins, from this round's start."""
            block = self.emit(f"udiv i64 {self.emit(f'mul i64 {part}, {each * outers}')}, %parts")
            return self.emit(f"mul i64 {self.emit(f'sub i64 {block}, {dealt}')}, {size}")

        start, stop = bound("%part"), bound(self.emit("add i64 %part, 1"))
        if whole:
            first = self.call("i64", "smax.i64", f"i64 {start}", "i64 0")
            end = self.call("i64", "smin.i64", f"i64 {stop}", f"i64 {whole}")
            for _ in self.when(self.emit(f"icmp slt i64 {first}, {end}")):
                yield from ((at, size) for at in self._loop(first, end, size))
        if whole < length:
            tests = f"icmp sle i64 {start}, {whole}", f"icmp sgt i64 {stop}, {whole}"
            for _ in self.when(self.emit("and i1 {}, {}".format(*map(self.emit, tests)))):
                yield Index((), whole), length - whole

    def when(self, condition: str) -> Iterator[None]:
        """Yields once: what the caller then writes runs only if the condition holds."""
        inside, after, outer = self._name(), self._name(), dict(self._known)
        self.do(f"br i1 {condition}, label {inside}, label {after}\n{inside[1:]}:")
        yield
        self.do(f"br label {after}\n{after[1:]}:")
        self._known = outer

    def variable(self, first: Vector) -> Vector:
        """A mutable value, for `get` and `set`. LLVM keeps it in a register."""
        variable = first._replace(name=self._name())
        self._entry.append(f"{variable.name} = alloca {first.type}")
        self.set(variable, first)
        return variable

    def get(self, variable: Vector) -> Vector:
        return variable._replace(
            name=self.emit(f"load {variable.type}, ptr {variable.name}", False)
        )

    def set(self, variable: Vector, value: Vector) -> None:
        self.do(f"store {value}, ptr {variable.name}")

    def fault_if(self, condition: Vector) -> None:
        self.set(self._fault, self.apply("or", self.get(self._fault), self.fold("or", condition)))

    # Addresses

    def argument(self, view: View) -> str:
        """The address of the view's first element."""
        if (start := view.start) not in self.arguments:
            place = len(self.arguments)
            self.arguments.append(start)
            self._entry.append(f"%slot{place} = getelementptr ptr, ptr %table, i64 {place}")
            self._entry.append(f"%arg{place} = load ptr, ptr %slot{place}")
        return f"%arg{self.arguments.index(start)}"

    # Arithmetic

    def apply(self, op: str, *args: Vector) -> Vector:
        """An elementwise op of `expressions.py`."""
        x = args[-1]
        if op == "select":
            return x._replace(name=self.emit(f"select {args[0]}, {args[1]}, {x}"))
        if op in ("max", "min") and x.dtype != torch.bool:
            wins = self.apply("gt" if op == "max" else "lt", *args)
            if x.dtype.is_floating_point:
                wins = self.apply("or", wins, self.apply("ne", args[0], args[0]))
            return self.apply("select", wins, *args)
        instruction = _INSTRUCTIONS[x.dtype][op]
        if instruction == "call":
            return x._replace(name=self.call(x.type, f"{op}.{x.suffix}", *args))
        name = self.emit(f"{instruction} {args[0]}, {x.name}")
        return Vector(name, torch.bool if "cmp" in instruction else x.dtype, x.lanes)

    def convert(self, x: Vector, dtype: torch.dtype, bitwise: bool = False) -> Vector:
        result, is_signed = x._replace(dtype=dtype), x.dtype.is_signed
        if dtype == x.dtype:
            return x
        if bitwise:
            instruction = "bitcast"
        elif x.dtype.is_floating_point and dtype.is_floating_point:
            instruction = "fpext" if dtype == torch.float64 else "fptrunc"
        elif x.dtype.is_floating_point:
            # NaN becomes 0. As an index it is then harmless, and shows in the values beside it.
            x = self.apply("select", self.apply("eq", x, x), x, splat(0, x.dtype, x.lanes))
            whole = self.emit(f"fptosi {x} to <{x.lanes} x i64>")
            frozen = self.emit(f"freeze <{x.lanes} x i64> {whole}")
            return self.convert(Vector(frozen, torch.int64, x.lanes), dtype)
        elif dtype.is_floating_point:
            instruction = "sitofp" if is_signed else "uitofp"
        elif dtype.itemsize < x.dtype.itemsize:
            instruction = "trunc"
        else:
            instruction = "sext" if is_signed else "zext"
        return result._replace(name=self.emit(f"{instruction} {x} to {result.type}"))

    def shuffle(self, x: Vector, y: Vector, lanes: Sequence[int]) -> Vector:
        """Picks from the lanes of x followed by those of y."""
        name = self.emit(f"shufflevector {x}, {y}, {literals(lanes, torch.int32)}")
        return Vector(name, x.dtype, len(lanes))

    def broadcast(self, x: Vector, lanes: int) -> Vector:
        return x if x.lanes == lanes else self.shuffle(x, x, [0] * lanes)

    def fold(self, op: str, x: Vector) -> Vector:
        """Combines the lanes, pairwise."""
        while (half := x.lanes // 2) > 0:
            halves = (self.shuffle(x, x, range(start, start + half)) for start in (0, half))
            x = self.apply(op, *halves)
        return x
