"""Noise processes of unit scale. Each call returns [N, A], independent for each element."""

import numpy as np


class GaussianNoise:
    def __init__(self, shape: tuple[int, int], rng: np.random.Generator) -> None:
        self._shape = shape
        self._rng = rng

    def __call__(self) -> np.ndarray:
        return self._rng.standard_normal(self._shape)

    def reset(self, envs: np.ndarray) -> None:
        """There is nothing to forget."""


class HeldNoise:
    """Gaussian noise, each sample held for k ≤ `max_steps` steps with probability ∝ 1/k²."""

    def __init__(self, shape: tuple[int, int], rng: np.random.Generator, max_steps: int) -> None:
        self._rng = rng
        self._draws = np.zeros(shape, np.float32)
        self._steps_left = np.zeros(shape[0], np.int64)
        weights = np.arange(1, max_steps + 1) ** -2.0
        self._cumulative = weights.cumsum() / weights.sum()

    def __call__(self) -> np.ndarray:
        is_spent, rng = self._steps_left == 0, self._rng
        fresh = rng.standard_normal(self._draws.shape, np.float32)
        self._draws = np.where(is_spent[:, None], fresh, self._draws)
        further_steps = self._cumulative.searchsorted(rng.random(len(is_spent)))
        self._steps_left = np.where(is_spent, further_steps, self._steps_left - 1)
        return self._draws

    def reset(self, envs: np.ndarray) -> None:
        self._steps_left[envs] = 0


class OrnsteinUhlenbeckNoise:
    """x ← (1 − θ)·x + ε, from 0 in each episode."""

    def __init__(self, shape: tuple[int, int], rng: np.random.Generator, theta: float) -> None:
        self._state = np.zeros(shape)
        self._rng = rng
        self._theta = theta

    def __call__(self) -> np.ndarray:
        self._state *= 1 - self._theta
        self._state += self._rng.standard_normal(self._state.shape)
        return self._state.copy()

    def reset(self, envs: np.ndarray) -> None:
        self._state[envs] = 0


class PinkNoise:
    """Unit variance, with power that falls as 1/frequency. Each episode gets a new sequence."""

    LENGTH = 1024

    def __init__(self, shape: tuple[int, int], rng: np.random.Generator) -> None:
        self._rng = rng
        self._sequences = np.zeros((*shape, self.LENGTH))
        self._cursor = np.full(shape[0], self.LENGTH)
        frequencies = np.fft.rfftfreq(self.LENGTH).clip(min=1 / self.LENGTH)
        gains = frequencies**-0.5
        self._gains = gains / np.linalg.norm(np.fft.irfft(gains))

    def __call__(self) -> np.ndarray:
        spent = self._cursor == self.LENGTH
        if spent.any():
            white = self._rng.standard_normal(self._sequences[spent].shape)
            self._sequences[spent] = np.fft.irfft(np.fft.rfft(white) * self._gains)
            self._cursor[spent] = 0
        noise = self._sequences[np.arange(len(self._cursor)), :, self._cursor]
        self._cursor += 1
        return noise

    def reset(self, envs: np.ndarray) -> None:
        self._cursor[envs] = self.LENGTH
