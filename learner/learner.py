"""Runs one algorithm on batches from replay."""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from learner.acting import load_tensors, prefixed, seeded_initializers
from learner.algorithm import Algorithm, Batch, Context, Due, Metrics, Outcome
from learner.algorithms import ALGORITHMS
from learner.errors import DivergedError
from learner.precision import Bfloat16Products
from learner.recording.update import Launch, RecordedUpdates
from learner.scaling import ObservationScaler, RewardScaler
from learner.settings import AlgorithmSettings
from learner.sizes import MAX_RECORDING_BYTES, footprint
from learner.sources.source import BatchSource, Survey, importance_weights
from learner.trainable import Follower
from protos.data import Arrays
from protos.rows import OBSERVATION_ROLES, by_role
from protos.spec import EnvSpec

# One graph holds this many updates, so that the GPU does not wait for Python between them.
GPU_LAUNCH_UPDATES = 8


@dataclass(frozen=True)
class _Update:
    """One update, from the draw to the new priorities: all that is recorded.

    It is no method of the learner, which would then be in a reference cycle, and leave its
    graphs and its copy of replay for the garbage collector to free at any moment.
    """

    source: BatchSource
    algorithm: Algorithm
    average: Follower
    scaler: ObservationScaler
    reward_scale: Tensor
    beta: Tensor
    generator: torch.Generator
    bf16: bool

    def __call__(self, due: Due) -> Outcome:
        rows, chances = self.source.draw(self.generator)
        fields = by_role(rows)
        fields |= {role: self.scaler(fields[role]) for role in OBSERVATION_ROLES}
        fields["reward"] = reward = fields["reward"] * self.reward_scale
        weight = (
            torch.ones_like(reward) if chances is None else importance_weights(chances, self.beta)
        )
        with Bfloat16Products() if self.bf16 else nullcontext():
            priorities, metrics = self.algorithm.update(Batch(**fields, weight=weight), due)
        self.source.report(priorities.detach())
        if due.policy:
            self.average.follow()
        return Outcome(priorities.detach(), {name: t.detach() for name, t in metrics.items()})


class Learner:
    """It lives on its source's device. One recording holds up to `launch_updates` updates."""

    def __init__(
        self,
        spec: EnvSpec,
        settings: AlgorithmSettings,
        source: BatchSource,
        *,
        seed: int,
        graphs: bool = True,
        bf16: bool = False,
        launch_updates: int | None = None,
    ) -> None:
        self.settings = settings
        self.device = device = source.device
        self.updates = 0
        self._is_calibrated = False
        self._graphs, self._bf16 = graphs, bf16
        # The `meta` device, on which tests look for stray CPU tensors, has no generator.
        self.generator = torch.Generator("cpu" if device.type == "meta" else device)
        self.generator.manual_seed(seed)
        self.scaler = ObservationScaler(spec, settings.normalize_obs).to(device)
        self.rewards = RewardScaler(settings.scale_rewards, device)
        self._beta = torch.full((), settings.beta, device=device)
        context = Context(spec, device, self.generator, self.rewards.scale)
        with seeded_initializers(seed + 1):
            self.algorithm = ALGORITHMS[settings.name].algorithm(settings, context)
        self.average = Follower(self.algorithm.policy, settings.average_rate)

        parts = {name: p for name, p in vars(self.algorithm).items() if hasattr(p, "tensors")}
        parts |= {"average": self.average, "scaler": self.scaler, "rewards": self.rewards}
        self.tensors = prefixed(**{name: part.tensors() for name, part in parts.items()})
        # The estimate spares an attempt that would fail. The limit also holds for users' networks.
        fits = footprint(spec, settings).recording_bytes <= MAX_RECORDING_BYTES
        check_bytes = 2 * sum(tensor.nbytes for tensor in self.tensors.values())
        self._tape_bytes = MAX_RECORDING_BYTES - check_bytes if fits else 0
        self._metrics: Metrics = {}
        self.launch_updates = launch_updates or (GPU_LAUNCH_UPDATES if device.type == "cuda" else 1)
        self._long_launch = self._upcoming(self.launch_updates)
        self.draw_from(source)

    def draw_from(self, source: BatchSource) -> None:
        """Records each kind of update on this source, which need not have any rows yet."""
        self.source, self._layout = source, source.layout
        parts = self.algorithm, self.average, self.scaler, self.rewards.scale, self._beta
        update = _Update(source, *parts, self.generator, self._bf16)
        state = [*self.tensors.values(), *source.state]
        self.update = RecordedUpdates(update, state, self.generator, self._graphs, self._tape_bytes)
        policy_period = self.algorithm.policy_period
        numbers = 1, policy_period, policy_period * self.settings.target_period
        singles: list[Launch] = [(self._due(number),) for number in numbers]
        self.update.record(dict.fromkeys([*singles, self._long_launch]))

    def drop_source(self) -> None:
        """Frees the source's memory, to make room for the next."""
        del self.source, self.update

    def is_busy(self) -> bool:
        """Whether the device is still at work on updates that `step` has launched."""
        return self.device.type == "cuda" and not torch.cuda.current_stream().query()

    def step(self, max_updates: int = 1) -> int:
        """Makes up to `max_updates` updates, and returns how many: 0 if replay is not ready.

        The results do not depend on how updates are divided among calls.
        """
        made = self.source.ready(max_updates)
        if self.source.layout != self._layout:
            self.draw_from(self.source)
        if survey := self.source.take_survey(self.generator):
            self._observe(survey)
        goal, long_launch = self.updates + made, self._long_launch
        launches = []
        while self.updates < goal:
            launch = self._upcoming(min(len(long_launch), goal - self.updates))
            if launch != long_launch:
                launch = launch[:1]
            launches.append(launch)
            self.updates += len(launch)
        self._metrics |= self.update(launches)
        return made

    def _upcoming(self, count: int) -> Launch:
        return tuple(map(self._due, range(self.updates + 1, self.updates + 1 + count)))

    def _due(self, number: int) -> Due:
        policy_updates, remainder = divmod(number, self.algorithm.policy_period)
        targets = remainder == 0 and policy_updates % self.settings.target_period == 0
        return Due(remainder == 0, targets)

    def _observe(self, survey: Survey) -> None:
        """Moves the statistics and the schedules on."""
        fields = by_role(survey.rows)
        self.scaler.observe(fields.get("obs", {}), survey.stands_for)
        self.rewards.observe(fields["reward"], survey.stands_for, survey.peak_reward)
        progress = min(1, self.updates / self.settings.beta_updates)
        self._beta.fill_(self.settings.beta + (1 - self.settings.beta) * progress)
        if not self._is_calibrated:
            self.algorithm.calibrate(fields["reward"], fields["discount"])
            self._is_calibrated = True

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
        # New `optimizer_kwargs` may add a moment, which then starts at zero, or drop one.
        self._load(state, left_out=set(filter(_is_moment, self.tensors.keys() ^ state.keys())))
        if (random_state := state.get(f"rng.{self.device.type}")) is not None:
            self.generator.set_state(torch.tensor(random_state))
        self.updates = int(state["updates"])
        self._is_calibrated = self.updates > 0

    def adopt_networks(self, state: Arrays) -> None:
        """Starts from another run's networks and statistics, with fresh optimisers."""
        self._load(state, left_out=set(filter(_is_moment, self.tensors.keys() | state.keys())))
        self._is_calibrated = int(state["updates"]) > 0

    def _load(self, state: Arrays, left_out: set[str]) -> None:
        left_out = left_out | {name for name in state if name.startswith(("rng.", "updates"))}
        load_tensors(
            {name: tensor for name, tensor in self.tensors.items() if name not in left_out},
            {name: array for name, array in state.items() if name not in left_out},
        )
        self.algorithm.reapply_settings()

    def _download(self, tensors: dict[str, Tensor]) -> Arrays:
        arrays = {name: tensor.to("cpu", copy=True).numpy() for name, tensor in tensors.items()}
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise DivergedError(f"{name} after update {self.updates}")
        return arrays


def _is_moment(name: str) -> bool:
    return ".optimizer." in name
