"""Turns a policy's actions into exploring ones."""

import numpy as np

from actors.exploration.noise import GaussianNoise, OrnsteinUhlenbeckNoise, PinkNoise
from actors.settings import ExplorationSettings
from protos.spec import BoxActions, DiscreteActions


class Explorer:
    def __init__(
        self,
        settings: ExplorationSettings,
        actions: BoxActions | DiscreteActions,
        envs: int,
        rng: np.random.Generator,
    ) -> None:
        self._settings = settings
        self._actions = actions
        self._rng = rng
        self._shape = (envs, actions.size)
        self._noise: GaussianNoise | OrnsteinUhlenbeckNoise | PinkNoise
        if settings.kind == "ou":
            self._noise = OrnsteinUhlenbeckNoise(self._shape, rng, settings.ou_theta)
        elif settings.kind == "pink":
            self._noise = PinkNoise(self._shape, rng)
        else:
            self._noise = GaussianNoise(self._shape, rng)
        self._drawn_scales = np.zeros(envs)
        self.begin_episodes(np.ones(envs, bool))

    def begin_episodes(self, envs: np.ndarray) -> None:
        self._noise.reset(envs)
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

    def random_actions(self) -> np.ndarray:
        if isinstance(self._actions, DiscreteActions):
            return self._rng.integers(self._actions.size, size=self._shape[0])
        return self._rng.uniform(-1, 1, self._shape).astype(np.float32)

    def perturb(self, actions: np.ndarray, env_steps: int, multiplier: float) -> np.ndarray:
        if self._settings.kind == "none":
            return actions
        scales = self.scales(env_steps) * multiplier
        if self._settings.kind == "epsilon":
            swap = self._rng.random(len(actions)) < scales
            return np.where(swap, self.random_actions().T, actions.T).T
        noise = scales[:, None] * self._noise()
        if self._settings.blend_env_steps:
            policy_share = min(1, env_steps / self._settings.blend_env_steps)
            actions, noise = policy_share * actions, (1 - policy_share) * noise
        return (actions + noise).clip(-1, 1).astype(np.float32)
