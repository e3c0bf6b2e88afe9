"""With `REPERTORY_SHOW_KERNELS=1`, prints each kernel's source and time. `llvm` adds its IR."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

from repertory.learner.recording.compiler.expressions import Expr, Statement
from repertory.learner.recording.compiler.fusion import Kernel, TorchStep
from repertory.learner.recording.compiler.views import Buffer, View

TIMED_REPLAYS = 20


def wanted_listing() -> str:
    value = os.environ.get("REPERTORY_SHOW_KERNELS", "").strip().lower()
    return "" if value == "0" else value


class TimedSteps:
    """Makes the calls one by one, and prints their median times after `TIMED_REPLAYS` rounds."""

    def __init__(self, calls: Sequence[Callable[[], Any]], sources: Sequence[str]) -> None:
        self._calls, self._sources = calls, sources
        self._rounds: list[list[float]] = []

    def __call__(self) -> None:
        times = []
        for call in self._calls:
            started = time.perf_counter()
            call()
            times.append(1e6 * (time.perf_counter() - started))
        if len(self._rounds) < TIMED_REPLAYS:
            self._rounds.append(times)
            if len(self._rounds) == TIMED_REPLAYS:
                print(self._report(), file=sys.stderr, flush=True)

    def _report(self) -> str:
        times = [median(each) for each in zip(*self._rounds, strict=True)]
        lines = [f"A tape of {len(times)} steps takes {sum(times):.1f} µs:"]
        for micros, source in zip(times, self._sources, strict=True):
            lines.append(f"{micros:9.1f} µs  " + source.replace("\n", "\n" + " " * 14))
        return "\n".join(lines)


def describe(plan: Sequence[Kernel | TorchStep]) -> list[str]:
    """Each step as text. Tensors are t0, t1, … and scratch is s2, s3, …, with offsets."""
    numbers: dict[Buffer, int] = {}

    def name(view: View) -> str:
        if view.buffer is None:
            return "position"
        number = numbers.setdefault(view.buffer, len(numbers))
        text = f"{'s' if view.buffer.is_scratch else 't'}{number}"
        text += f"+{view.offset}" if view.offset else ""
        return f"{text}[{name(view.lookup.indices)}]" if view.lookup else text

    def assignment(statement: Statement) -> str:
        texts: dict[Expr, str] = {}
        shared: list[str] = []
        uses = [arg for node in statement.nodes for arg in node.args]
        for node in statement.nodes:
            if node.op in ("load", "constant"):
                texts[node] = name(node.view) if node.op == "load" else f"{node.detail:.7g}"
                continue
            args = map(name, node.detail) if node.op == "product" else map(texts.get, node.args)
            texts[node] = f"{node.op}({', '.join(map(str, args))})"
            if uses.count(node) > 1:
                shared.append(f"v{len(shared)} = {texts[node]}; ")
                texts[node] = f"v{len(shared) - 1}"
        target = name(statement.target) + f" {statement.combine or ''}="
        return f"\n  {''.join(shared)}{target} {texts[statement.value]}"

    def source(step: Kernel | TorchStep) -> str:
        if isinstance(step, TorchStep):
            writes, reads = (", ".join(map(name, views)) for views in (step.writes, step.reads))
            return f"torch\n  {writes} = {step.operation.op}({reads})"
        first, over = step.statements[0], sorted(step.reduced)
        heading = f"kernel {list(first.shape)}" + (f", reducing axes {over}" if over else "")
        heading += f", inner length {first.factors[1].shape[-2]}" if first.factors else ""
        heading += "".join(map(assignment, first.prologue))
        return heading + "".join(map(assignment, step.statements))

    return [source(step) for step in plan]
