"""Adders, which turn the steps of environments into transitions for the replay buffer."""

from typing import Protocol

from repertory.actors.envs.environments import Step
from repertory.protos.data import Rows


class Adder(Protocol):
    """Collects the steps of N environments, and gives out the transitions that they have completed.

    while acting:
        adder.add(envs.step(policy.act(envs.obs)))
        if it is time to send:
            writer.write(adder.take())
    writer.write(adder.take(drain=True))
    """

    def add(self, step: Step) -> None: ...

    def take(self, drain: bool = False) -> Rows:
        """`drain` also completes the transitions that still wait for later steps."""
        ...
