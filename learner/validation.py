"""What can be known of a policy with no environment: its errors on episodes that were held out."""

from contextlib import suppress
from typing import cast

import torch
from torch import Tensor

from repertory.learner.algorithm import Batch, Metrics
from repertory.learner.networks import PolicyNetwork
from repertory.learner.parts import Parts
from repertory.learner.sources.source import Columns
from repertory.protos.actions import Actions
from repertory.protos.rows import by_role
from repertory.protos.support.errors import InputError


def validate(parts: Parts, actions: Actions, rows: Columns, generator: torch.Generator) -> Metrics:
    """`action_distance` is the root mean square of the published policy's distance from the logged
    actions, in half-ranges, where another discrete option counts as 1. `td_error` is the mean size
    of the Bellman error, in the task's units."""
    weight, random_state = rows["reward"].new_ones(len(rows["reward"])), generator.get_state()
    policy = cast(PolicyNetwork, parts.average.module)
    with torch.no_grad():
        batch = parts.batch(by_role(rows), weight)
        chosen = policy.act(batch.obs, 0.0, generator)
        apart = (chosen - batch.action).float().reshape(len(chosen), -1)
        apart[:, actions.amounts :].sign_()
        found = {"action_distance": _mean(apart.square().mean(1), batch).sqrt()}
        with suppress(InputError):  # The algorithm has no values.
            following = policy.act(batch.next_obs, 0.0, generator)
            target = batch.reward + batch.discount * parts.algorithm.q(batch.next_obs, following)
            errors = (parts.algorithm.q(batch.obs, batch.action) - target).abs()
            found["td_error"] = _mean(errors, batch) / parts.rewards.scale
    generator.set_state(random_state)  # When this is done must not change what is learned.
    return found


def _mean(values: Tensor, batch: Batch) -> Tensor:
    return (values * batch.weight).sum() / batch.weight.sum()
