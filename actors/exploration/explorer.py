"""Turns a policy's actions into exploring ones."""

import numpy as np

from repertory.actors.exploration.noise import (
    GaussianNoise,
    HeldNoise,
    OrnsteinUhlenbeckNoise,
    PinkNoise,
)
from repertory.actors.settings import ExplorationSettings
from repertory.protos.actions import Actions, DiscreteActions
from repertory.protos.data import Arrays
from repertory.protos.spec import NOISE


class Explorer:
    """Adds exploration noise to a policy's actions. Additive noise moves only continuous actions.
    Wherever it takes a `mask` [N, S], it picks only legal options."""

    def __init__(
        self, settings: ExplorationSettings, actions: Actions, envs: int, rng: np.random.Generator
    ) -> None:
        self._settings = settings
        self._rng = rng
        sizes = settings.scale, settings.final_scale, settings.scale_range, settings.blend_env_steps
        self.adds_noise = settings.kind != "none" and any(sizes)
        self.swaps_actions = self.adds_noise and settings.kind == "epsilon"
        self._is_one_choice = isinstance(actions, DiscreteActions)
        self._sizes = np.array(actions.choices, np.int64)
        self._shape = (envs, actions.amounts)
        self._noise: GaussianNoise | HeldNoise | OrnsteinUhlenbeckNoise | PinkNoise
        if settings.kind == "ou":
            self._noise = OrnsteinUhlenbeckNoise(self._shape, rng, settings.ou_theta)
        elif settings.kind == "pink":
            self._noise = PinkNoise(self._shape, rng)
        elif settings.hold_steps > 1:
            self._noise = HeldNoise(self._shape, rng, settings.hold_steps)
        else:
            self._noise = GaussianNoise(self._shape, rng)
        is_held = settings.hold_steps > 1 and actions.amounts
        self._policy_noise = HeldNoise(self._shape, rng, settings.hold_steps) if is_held else None
        self._drawn_scales = np.zeros(envs)
        self.begin_episodes(np.ones(envs, bool))

    def begin_episodes(self, envs: np.ndarray) -> None:
        self._noise.reset(envs)
        if self._policy_noise:
            self._policy_noise.reset(envs)
        if self._settings.scale_range:
            low, high = np.log(self._settings.scale_range)
            self._drawn_scales[envs] = np.exp(self._rng.uniform(low, high, envs.sum()))

    def scales(self, env_steps: int) -> np.ndarray:
        """Each environment's σ or ε [N], when the whole run has made `env_steps`."""
        settings = self._settings
        if settings.scale_range:
            return self._drawn_scales
        scale = settings.scale
        if settings.final_scale is not None:
            scale += (settings.final_scale - scale) * min(1, env_steps / settings.decay_env_steps)
        return np.full(self._shape[0], scale)

    def for_policy(self, obs: Arrays) -> Arrays:
        """With held noise, adds the draws that a stochastic policy is to use in this step."""
        return obs | {NOISE: self._policy_noise()} if self._policy_noise else obs

    def random_actions(self, mask: np.ndarray | None = None) -> np.ndarray:
        amounts = self._rng.uniform(-1, 1, self._shape).astype(np.float32)
        if not len(self._sizes):
            return amounts
        choices = self._random_choices(mask)
        if self._shape[1]:
            return np.concatenate([amounts, choices], axis=1, dtype=np.float32)
        return choices[:, 0] if self._is_one_choice else choices

    def perturb(
        self, actions: np.ndarray, env_steps: int, multiplier: float, mask: np.ndarray | None = None
    ) -> np.ndarray:
        if not self.adds_noise:
            return actions
        count = self._shape[1]
        if self.swaps_actions:
            scales = self.scales(env_steps) * multiplier
            # Several discrete actions are swapped one by one, which shows what each is worth.
            draws = self._rng.random(len(actions) if count else actions.shape)
            return np.where(scales > draws.T, self.random_actions(mask).T, actions.T).T
        policy_share, noise = self.additive(env_steps, multiplier)
        parts = (policy_share * actions[:, :count] + noise).clip(-1, 1), actions[:, count:]
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def additive(self, env_steps: int, multiplier: float) -> tuple[float, np.ndarray]:
        """One step's factor on the policy's continuous actions, and the noise [N, A] to add."""
        noise = (self.scales(env_steps) * multiplier)[:, None] * self._noise()
        if not self._settings.blend_env_steps:
            return 1, noise
        policy_share = min(1, env_steps / self._settings.blend_env_steps)
        return policy_share, (1 - policy_share) * noise

    def _random_choices(self, mask: np.ndarray | None) -> np.ndarray:
        """[N, P], each uniform over its legal options. One that has none takes its first."""
        envs, sizes = self._shape[0], self._sizes
        if mask is None:
            return self._rng.integers(sizes, size=(envs, len(sizes)))
        starts = sizes.cumsum() - sizes
        counts = np.add.reduceat(mask, starts, axis=1, dtype=np.int64)
        # Each pick is a rank among all the legal options, in the order of the flattened mask.
        ranks = counts.cumsum().reshape(counts.shape) - counts
        ranks += self._rng.integers(np.maximum(counts, 1))
        options = np.append(np.nonzero(mask)[1], 0)[ranks]
        return np.where(counts > 0, options - starts, 0)
