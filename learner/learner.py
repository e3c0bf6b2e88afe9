"""Runs one algorithm on batches from replay."""

import math

import numpy as np
import torch
from torch import Tensor

from learner.acting import load_tensors, prefixed, seeded_initializers
from learner.algorithm import Batch, Context, Due, Metrics, Outcome
from learner.algorithms import ALGORITHMS
from learner.feed import DivergedError, Feed, Replay
from learner.graphs import GraphedUpdate
from learner.layers import Observation
from learner.scaling import ObservationScaler, RewardScaler
from learner.settings import AlgorithmSettings
from learner.trainable import Follower
from protos.data import Arrays, blank_rows
from protos.spec import EnvSpec


class Learner:
    def __init__(
        self,
        spec: EnvSpec,
        settings: AlgorithmSettings,
        replay: Replay,
        *,
        seed: int,
        prioritized: bool = False,
        device: str = "cpu",
        graphs: bool = True,
    ) -> None:
        self.settings = settings
        self.device = torch.device(device)
        self.updates = 0
        self._is_calibrated = False
        self.generator = torch.Generator(self.device).manual_seed(seed)
        self.scaler = ObservationScaler(spec, settings.normalize_obs).to(self.device)
        self.rewards = RewardScaler(settings.scale_rewards, self.device)
        context = Context(spec, self.device, self.generator, self.rewards.scale)
        with seeded_initializers(seed + 1):
            self.algorithm = ALGORITHMS[settings.name].algorithm(settings, context)
        self.average = Follower(self.algorithm.policy, settings.average_rate)

        parts = {name: p for name, p in vars(self.algorithm).items() if hasattr(p, "tensors")}
        parts |= {"average": self.average, "scaler": self.scaler, "rewards": self.rewards}
        self.tensors = prefixed(**{name: part.tensors() for name, part in parts.items()})
        self._feed = Feed(replay, blank_rows(spec, settings.batch_size), prioritized, self.device)
        inputs, state = list(self._feed.inputs.values()), list(self.tensors.values())
        self.update = GraphedUpdate(self._update, inputs, state, self.generator, graphs)
        self._metrics: Metrics = {}

    def step(self) -> bool:
        """Makes one update, or returns False if no batch has arrived."""
        if not self._feed and not self._refill():
            return False
        self._feed.advance()
        self.updates += 1
        policy_updates, remainder = divmod(self.updates, self.algorithm.policy_period)
        targets = remainder == 0 and policy_updates % self.settings.target_period == 0
        outcome = self.update(Due(policy=remainder == 0, targets=targets))
        self._feed.report(outcome.priorities)
        self._metrics |= outcome.metrics
        return True

    def _refill(self) -> bool:
        progress = min(1, self.updates / self.settings.beta_updates)
        columns = self._feed.refill(beta=self.settings.beta + (1 - self.settings.beta) * progress)
        if columns is None:
            return False
        self.scaler.observe(_observation(columns, "obs."))
        self.rewards.observe(columns["reward"])
        if not self._is_calibrated:
            self.algorithm.calibrate(columns["reward"], columns["discount"])
            self._is_calibrated = True
        return True

    def _update(self, due: Due) -> Outcome:
        inputs = self._feed.inputs
        batch = Batch(
            obs=self.scaler(_observation(inputs, "obs.")),
            action=inputs["action"],
            reward=inputs["reward"] * self.rewards.scale,
            discount=inputs["discount"],
            next_obs=self.scaler(_observation(inputs, "next_obs.")),
            weight=inputs["weight"],
        )
        priorities, metrics = self.algorithm.update(batch, due)
        if due.policy:
            self.average.follow()
        return Outcome(priorities.detach(), {name: t.detach() for name, t in metrics.items()})

    def metrics(self) -> dict[str, float]:
        """Of the latest updates, with Q in the environment's units. Waits for the device."""
        values = {name: float(tensor) for name, tensor in self._metrics.items()}
        for name, value in values.items():
            if not math.isfinite(value):
                raise DivergedError(f"{name} after update {self.updates}")
        if "q" in values:
            values["q"] /= float(self.rewards.scale)
        return values

    def weights(self) -> Arrays:
        """What an `ActingPolicy` loads."""
        return self._download(prefixed(policy=self.average.tensors(), scaler=self.scaler.tensors()))

    def state(self) -> Arrays:
        random_state = {f"rng.{self.device.type}": self.generator.get_state().numpy()}
        return self._download(self.tensors) | random_state | {"updates": np.array(self.updates)}

    def restore(self, state: Arrays) -> None:
        """Continues from `state`. Random state carries over only within a kind of device."""
        tensors = {name: a for name, a in state.items() if not name.startswith(("rng.", "updates"))}
        load_tensors(self.tensors, tensors)
        if (random_state := state.get(f"rng.{self.device.type}")) is not None:
            self.generator.set_state(torch.tensor(random_state))
        self.updates = int(state["updates"])
        self._is_calibrated = self.updates > 0

    def adopt_networks(self, state: Arrays) -> None:
        """Starts from another run's networks and statistics, with fresh optimisers."""

        def is_network(name: str) -> bool:
            return ".optimizer." not in name and not name.startswith(("rng.", "updates"))

        tensors = {name: tensor for name, tensor in self.tensors.items() if is_network(name)}
        load_tensors(tensors, {name: a for name, a in state.items() if is_network(name)})
        self._is_calibrated = int(state["updates"]) > 0

    def _download(self, tensors: dict[str, Tensor]) -> Arrays:
        arrays = {name: tensor.to("cpu", copy=True).numpy() for name, tensor in tensors.items()}
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise DivergedError(f"{name} after update {self.updates}")
        return arrays


def _observation(columns: dict[str, Tensor], prefix: str) -> Observation:
    return {n.removeprefix(prefix): column for n, column in columns.items() if n.startswith(prefix)}
