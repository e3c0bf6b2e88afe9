"""Memory: a GRU that the critic trains, and whose state the policy and the critic both read.

A state is [B, S]: the GRU's, then 1 if there has been an action, and then that action.
"""

import torch
from torch import Tensor, nn

from repertory.learner.networks.choices import Choices
from repertory.learner.networks.layers import Dense, Observation, normalized
from repertory.learner.networks.pixels import EncodedPolicy, SharedEncoder
from repertory.learner.settings import AlgorithmSettings
from repertory.learner.sizes import feature_count
from repertory.protos.spec import STATE, VECTOR, EnvSpec


class Memory(nn.Module):
    """Replaces what a policy sees by one vector: its features, and then the GRU's state.

    Calling it makes one step, from the observation's part `state`.
    """

    def __init__(self, spec: EnvSpec, settings: AlgorithmSettings) -> None:
        super().__init__()
        self.size = size = settings.memory_size
        self._amounts = spec.actions.amounts
        self.choices = Choices(spec.actions) if spec.actions.choices else None
        self.features = SharedEncoder(spec, settings)
        inputs = feature_count(spec) + 1 + self._amounts + sum(spec.actions.choices)
        self.embed = Dense(inputs, size, settings.initializer)
        self.from_input = Dense(size, 3 * size, settings.initializer)
        self.from_state = Dense(size, 3 * size, settings.initializer)
        # Units start out holding their values for 1 to `sequence_length` steps (Tallec and
        # Ollivier, 2018). From the usual bias of 0, a gradient halves with each step back.
        with torch.no_grad():
            self.from_input.bias[size : 2 * size].uniform_(1, settings.sequence_length).log_()

    def forward(self, obs: Observation) -> Observation:
        obs = self.features(obs)
        hidden, last_action = obs[STATE][:, : self.size], obs[STATE][:, self.size :]
        hidden = self.advance(hidden, self.drive(obs[VECTOR], last_action))
        others = {name: part for name, part in obs.items() if name != STATE}
        return others | {VECTOR: torch.cat([obs[VECTOR], hidden], dim=1)}

    def drive(self, features: Tensor, last_action: Tensor) -> Tensor:
        """The inputs' share of the gates, which needs no loop over time. → [B, 3 × size]."""
        has_acted, action = last_action[:, :1], last_action[:, 1:]
        parts = [features, has_acted]
        if self._amounts:
            parts.append(action[:, : self._amounts] * has_acted)
        if self.choices:
            parts.append(self.choices.one_hot(action[:, self._amounts :].long()) * has_acted)
        return self.from_input(normalized(self.embed(torch.cat(parts, dim=1))).relu())

    def advance(self, hidden: Tensor, drive: Tensor) -> Tensor:
        """One step of the GRU (Cho et al., 2014). → [B, size]."""
        reset, keep, fresh = drive.chunk(3, dim=1)
        own_reset, own_keep, own_fresh = self.from_state(hidden).chunk(3, dim=1)
        fresh = torch.addcmul(fresh, (reset + own_reset).sigmoid(), own_fresh).tanh()
        return torch.addcmul(fresh, (keep + own_keep).sigmoid(), hidden - fresh)


class RecurrentPolicy(EncodedPolicy):
    """A policy behind its memory, as it is published."""

    encoder: Memory

    def act_with_state(
        self, obs: Observation, noise_scale: float, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """`obs` has the state. Returns the actions and the next state."""
        obs = self.encoder(obs)
        action = self.head.act(obs, noise_scale, generator)
        hidden = obs[VECTOR][:, -self.encoder.size :]
        taken = action.reshape(hidden.shape[0], -1).float()
        return action, torch.cat([hidden, torch.ones_like(hidden[:, :1]), taken], dim=1)
