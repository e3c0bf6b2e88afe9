"""A statement: one array assignment, which is one loop nest until it is fused with others."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from repertory.learner.recording.compiler.expressions import Expr
from repertory.learner.recording.compiler.views import Shape, View


@dataclass(frozen=True, eq=False)
class Statement:
    """`target[i] = value[i]` at every position i. The target and every load have one shape.

    With `combine`, values accumulate along the `reduced` axes. A target with no stride along
    them gets the total, and one with a stride gets each running total. A target with a lookup
    accumulates into what it already holds.
    """

    target: View
    value: Expr
    combine: str | None = None
    reduced: frozenset[int] = frozenset()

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

    @cached_property
    def reads(self) -> list[View]:
        views = [each for view in (*self.loads, *self.factors) for each in view.with_indices()]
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
