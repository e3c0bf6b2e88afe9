"""Unrolls memory over a batch of sequences, and hands the algorithm their steps as transitions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from repertory.learner.algorithm import Batch
from repertory.learner.networks.layers import Observation
from repertory.learner.networks.memory import Memory
from repertory.protos.rows import SequenceLayout
from repertory.protos.spec import VECTOR

# A sequence's priority is this share of its largest error, and the rest of its mean, as in R2D2.
LARGEST_ERROR_SHARE = 0.9


class Sequences:
    """Turns sequences into transitions to learn from. `fields` are by role, as protos/rows.py
    describes a sequence's."""

    def __init__(self, layout: SequenceLayout, memory: Memory, device: torch.device) -> None:
        self._layout, self._memory = layout, memory
        self._times = torch.arange(layout.length, device=device)

    def transitions(
        self, fields: dict[str, Any], weight: Tensor, scale: Callable[[Observation], Observation]
    ) -> Batch:
        """B sequences → B × length transitions. A short sequence repeats its steps to fill its
        share, at a lower weight, so that no loss needs a mask."""
        layout, count = self._layout, len(weight)
        obs = self._memory.features(scale(self._flattened(fields["obs"])))
        obs[VECTOR] = torch.cat([obs[VECTOR], self._unroll(obs[VECTOR], fields)], dim=1)

        steps = fields["steps"].clamp(min=1)[:, None]
        real = steps.clamp(max=layout.length)
        times = self._times % real
        firsts = torch.arange(count, device=weight.device)[:, None] * layout.observations
        now = (firsts + layout.burn_in + times).flatten()
        then = (firsts + layout.burn_in + torch.minimum(times + layout.n_step, steps)).flatten()
        return Batch(
            obs={name: part.index_select(0, now) for name, part in obs.items()},
            action=fields["action"].flatten(0, 1).index_select(0, now),
            reward=fields["reward"].gather(1, times).flatten(),
            discount=fields["discount"].gather(1, times).flatten(),
            next_obs={name: part.detach().index_select(0, then) for name, part in obs.items()},
            weight=(weight[:, None] * real / layout.length).expand_as(times).flatten(),
        )

    def priorities(self, errors: Tensor) -> Tensor:
        """[B × length] → [B]."""
        errors = errors.view(-1, self._layout.length)
        return torch.lerp(errors.mean(1), errors.amax(1), LARGEST_ERROR_SHARE)

    def real_steps(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The observations, rewards and discounts [N, ...] without padding, for statistics."""
        layout, is_real = self._layout, self._times < fields["steps"][:, None]
        obs = {}
        for name, part in self._flattened(fields["obs"]).items():
            own = part.unflatten(0, (-1, layout.observations))[:, layout.burn_in : -layout.n_step]
            obs[name] = own[is_real[: len(own)]]
        return {"obs": obs} | {role: fields[role][is_real] for role in ("reward", "discount")}

    def _flattened(self, obs: Observation) -> Observation:
        """Each part as [B × observations, ...]."""
        return {
            name: part.reshape(len(part) * self._layout.observations, -1, *part.shape[2:])
            if part.ndim == 4
            else part.flatten(0, 1)
            for name, part in obs.items()
        }

    def _unroll(self, features: Tensor, fields: dict[str, Any]) -> Tensor:
        """The GRU's state after each observation. → [B × observations, size]."""
        layout, memory, has_past = self._layout, self._memory, fields["has_past"][:, None]
        hidden, first_action = fields["state"][:, : memory.size], fields["state"][:, memory.size :]
        actions = fields["action"].reshape(len(hidden), layout.observations, -1)[:, :-1].float()
        has_acted = torch.ones_like(actions[..., :1])
        has_acted[:, : layout.burn_in] = has_past[:, None]
        last_actions = torch.cat([first_action[:, None], torch.cat([has_acted, actions], 2)], 1)
        drives = memory.drive(features, last_actions.flatten(0, 1)).unflatten(0, (len(hidden), -1))
        states = []
        for time, drive in enumerate(drives.unbind(1)):
            if time == layout.burn_in:  # What came before an episode's start is only padding.
                hidden = hidden * has_past
            with torch.set_grad_enabled(0 <= time - layout.burn_in < layout.length):
                hidden = memory.advance(hidden, drive)
            states.append(hidden)
        return torch.stack(states, dim=1).flatten(0, 1)
