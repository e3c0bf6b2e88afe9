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
