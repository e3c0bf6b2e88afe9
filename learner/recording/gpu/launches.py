"""Packs kernels that do not depend on each other into one launch, whatever their shapes.

A small kernel costs a GPU little more than its launch, so the number of those decides the time.
"""

from collections.abc import Sequence

from repertory.learner.recording.compiler.fusion import Hazards, Kernel, TorchStep

# A launch takes 4 KiB of arguments, each an address.
MAX_ARGUMENTS = 500


def pack(plan: Sequence[Kernel | TorchStep]) -> list[list[Kernel] | TorchStep]:
    """In running order. Kernels wait until torch can go no further, and so gather."""
    hazards, needs = Hazards(), {}
    last_draw: set[int] = set()
    for step in plan:
        needs[id(step)] = hazards.of(step.reads, step.writes)
        hazards.note(step, step.reads, step.writes)
        if isinstance(step, TorchStep) and step.operation.is_random:  # They may share a generator.
            needs[id(step)] |= last_draw
            last_draw = {id(step)}
    order: list[list[Kernel] | TorchStep] = []
    done: set[int] = set()
    while waiting := [step for step in plan if id(step) not in done]:
        for step in waiting:
            if isinstance(step, TorchStep) and needs[id(step)] <= done:
                order.append(step)
                done.add(id(step))
        ready = [step for step in waiting if isinstance(step, Kernel) and needs[id(step)] <= done]
        if launch := _first_that_fit(ready):
            order.append(launch)
            done.update(map(id, launch))
    return order


def _first_that_fit(kernels: list[Kernel]) -> list[Kernel]:
    starts = set()
    for count, kernel in enumerate(kernels):
        starts |= {view.start for view in (*kernel.reads, *kernel.stored)}
        if count and len(starts) > MAX_ARGUMENTS:
            return kernels[:count]
    return kernels
