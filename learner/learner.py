"""Runs one algorithm on batches from the replay buffer."""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from repertory.learner.algorithm import Due, Metrics, Outcome
from repertory.learner.attributes import LOOSE
from repertory.learner.footprint import MAX_RECORDING_BYTES, footprint
from repertory.learner.parts import Parts
from repertory.learner.precision import Bfloat16Products, tf32_products
from repertory.learner.recording.recorded import Recorded
from repertory.learner.settings import AlgorithmSettings
from repertory.learner.sources.source import BatchSource, Columns, Survey, importance_weights
from repertory.learner.validation import validate
from repertory.learner.vitals import Vitals
from repertory.protos.data import Arrays
from repertory.protos.rows import by_role
from repertory.protos.spec import TASK, EnvSpec
from repertory.protos.support.errors import DivergedError

# One graph holds this many updates, so that the GPU does not wait for Python between them.
GPU_LAUNCH_UPDATES = 8
# After this many live ones, the caution of an offline start is down to a quarter.
CAUTIOUS_ENV_STEPS = 20_000

# The updates that one call makes.
Launch = tuple[Due, ...]


@dataclass(frozen=True)
class _Update:
    """A launch of updates, each from its draw to its new priorities: all that is recorded.

    It is no method of the learner, which would then be in a reference cycle, and leave its
    graphs and its copy of replay for the garbage collector to free at any moment.
    """

    source: BatchSource
    parts: Parts
    beta: Tensor
    generator: torch.Generator
    bf16: bool

    def __call__(self, launch: Launch) -> Outcome:
        """The last update's priorities, and the latest value of each metric."""
        outcomes = [self._update(due) for due in launch]
        metrics = {name: value for outcome in outcomes for name, value in outcome.metrics.items()}
        return Outcome(outcomes[-1].priorities, metrics)

    def _update(self, due: Due) -> Outcome:
        rows, chances = self.source.draw(self.generator)
        parts = self.parts
        if chances is None:
            weight = self.beta.new_ones(len(rows["reward"]))
        else:
            weight = importance_weights(chances, self.beta)
        with Bfloat16Products() if self.bf16 else nullcontext():
            errors, metrics = parts.algorithm.update(parts.batch(by_role(rows), weight), due)
        priorities = errors.detach()
        if parts.sequences:
            priorities = parts.sequences.priorities(priorities)
        self.source.report(priorities)
        parts.finish_update(due.policy)
        return Outcome(priorities, {name: t.detach() for name, t in metrics.items()})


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
        fuse: bool = False,
        launch_updates: int | None = None,
    ) -> None:
        self.settings = self._followed = settings
        self.device = device = source.device
        self.updates, self._actions = 0, spec.actions
        self._is_calibrated = False
        self._largest_reward = 0.0
        self._graphs, self._bf16, self._fuse = graphs, bf16, fuse
        self.generator = torch.Generator(device)
        self.generator.manual_seed(seed)
        self._beta = torch.full((), settings.beta, device=device)
        self._parts = parts = Parts(spec, settings, device, self.generator, seed + 1)
        self.algorithm, self.average, self.rewards = parts.algorithm, parts.average, parts.rewards
        self.scaler = parts.scalers["scaler"]
        # The estimate spares an attempt that would fail. The limit also holds for users' networks.
        fits = footprint(spec, settings).recording_bytes <= MAX_RECORDING_BYTES
        check_bytes = 2 * sum(tensor.nbytes for tensor in self.tensors.values())
        self._tape_bytes = MAX_RECORDING_BYTES - check_bytes if fits else 0
        self._metrics: Metrics = {}
        self._vitals = Vitals(spec, parts)
        self.launch_updates = launch_updates or (GPU_LAUNCH_UPDATES if device.type == "cuda" else 1)
        self._long_launch = self._upcoming(self.launch_updates)
        self.draw_from(source)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self._parts.tensors

    def draw_from(self, source: BatchSource) -> None:
        """Records each kind of built-in update on this source, which may still be empty."""
        self.source, self._layout = source, source.layout
        update = _Update(source, self._parts, self._beta, self.generator, self._bf16)
        parts = self._parts
        users_root = (parts.algorithm, parts.averages) if parts.has_users_code else None
        options = self._graphs, "Updates", users_root, self._tape_bytes, self._fuse
        self.update = Recorded(update, self.generator, *options)
        policy_period = self.algorithm.policy_period
        numbers = 1, policy_period, policy_period * self.settings.target_period
        singles: list[Launch] = [(self._due(number),) for number in numbers]
        with tf32_products(self.device):
            self.update.rehearse(dict.fromkeys([*singles, self._long_launch]))

    def drop_source(self) -> None:
        """Frees the source's memory, to make room for the next."""
        del self.source, self.update

    def is_busy(self) -> bool:
        """Whether the device is still at work on updates that `step` has launched."""
        return self.device.type == "cuda" and not torch.cuda.current_stream().query()

    def step(self, max_updates: int = 1) -> int:
        """Makes up to `max_updates` updates, and returns how many: 0 if the buffer is not ready.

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
        with tf32_products(self.device):
            for outcome in self.update.call_each(launches):
                self._metrics |= outcome.metrics
        return made

    def follow_run(
        self, share_left: float, horizon_limit: float | None = None, env_steps: int = 0
    ) -> None:
        """Moves the learning rates on, by the share of the run that is still to come."""
        self._parts.caution.fill_(caution := (1 + env_steps / CAUTIOUS_ENV_STEPS) ** -2)
        if horizon_limit is not None:
            self._parts.horizon.limit_to(horizon_limit)
        self._parts.rates.follow_run(
            share_left, self.updates / self.algorithm.policy_period, caution
        )

    def compare_values(self, realized_q: float, updates: int) -> None:
        """Moves the pessimism on by `updates`, given the mean discounted return of recent steps."""
        pessimism, latest = self._parts.pessimism, self._metrics
        if pessimism.adapts and "entropy" in latest and self.rewards.has_task_units:
            q = self.rewards.in_task_units(latest["q"] - self._entropy_bonus())
            pessimism.follow(q - realized_q, updates)

    def follow_settings(self, settings: AlgorithmSettings) -> None:
        """Takes new values of those that can change in a live run. No update is recorded again."""
        if settings is not self._followed:
            self._followed = settings
            self._parts.rates.follow_settings(settings)
            self.algorithm.follow_settings(settings)

    def _upcoming(self, count: int) -> Launch:
        return tuple(map(self._due, range(self.updates + 1, self.updates + 1 + count)))

    def _due(self, number: int) -> Due:
        policy_updates, remainder = divmod(number, self.algorithm.policy_period)
        targets = remainder == 0 and policy_updates % self.settings.target_period == 0
        return Due(remainder == 0, targets)

    def _observe(self, survey: Survey) -> None:
        """Moves the statistics and the schedules on."""
        fields = by_role(survey.rows)
        if self._parts.sequences:
            fields = self._parts.sequences.real_steps(fields)
        for scaler in self._parts.scalers.values():
            scaler.observe(fields["obs"], survey.stands_for, survey.peaks)
        reward, discount, horizon = fields["reward"], fields["discount"], self._parts.horizon
        tasks = fields["obs"][TASK][:, 0] if TASK in fields["obs"] else None
        self.rewards.observe(reward, discount, survey.stands_for, survey.largest_rewards, tasks)
        doubt = self._doubt(reward, discount, tasks)
        horizon.heed_terminations(discount)
        horizon.grow(survey.stands_for / self.settings.batch_size, doubt)
        self._largest_reward = max([self._largest_reward, *survey.largest_rewards[:1].tolist()])
        progress = min(1, self.updates / self.settings.beta_updates)
        self._beta.fill_(self.settings.beta + (1 - self.settings.beta) * progress)
        self._vitals.observe(fields)
        if not self._is_calibrated:
            discount = horizon(discount)
            self.algorithm.calibrate(self.rewards.unscaled(reward, discount, tasks), discount)
            self._is_calibrated = True

    def _doubt(self, reward: Tensor, discount: Tensor, tasks: Tensor | None) -> Tensor | None:
        """The gap between twin critics, over the mean deviation of these rewards, scaled. It counts
        once for each action, since each is a way for the policy to exploit an error."""
        if (gap := self._metrics.get("critic_gap")) is None:
            return None
        scaled = self.rewards(reward, self._parts.horizon(discount), tasks)
        deviation = (scaled - scaled.mean()).abs().mean()
        return (gap * self._actions.size / deviation).nan_to_num(math.inf)

    def metrics(self) -> dict[str, float]:
        """Of the latest updates, with Q in the environment's units. Waits for the device."""
        for scaler in self._parts.scalers.values():
            scaler.name_outlier()
        values = {name: float(tensor) for name, tensor in self._metrics.items()}
        for name, value in values.items():
            if not math.isfinite(value):
                raise DivergedError(f"{name} after update {self.updates}")
        if "q" in values:
            values["q"] = float(self.rewards.in_task_units(self._metrics["q"]))
        if not values:
            return {}
        gamma = self.settings.gamma
        own = {"lr": self._parts.rates.lr, "largest_reward": self._largest_reward}
        own["gamma"] = self._parts.horizon.gamma if gamma == "auto" else gamma
        own |= {name: float(tensor) for name, tensor in self._vitals.metrics().items()}
        if self._parts.pessimism.adapts:
            own["pessimism"] = float(self._parts.pessimism.share)
        own |= self._value_limits()
        return {name: value for name, value in own.items() if math.isfinite(value)} | values

    def validate(self, rows: Columns) -> dict[str, float]:
        """Its errors on these transitions. Waits for the device."""
        found = validate(self._parts, self._actions, rows, self.generator)
        return {name: float(tensor) for name, tensor in found.items()}

    def _entropy_bonus(self) -> Tensor:
        """The part of Q that is paid for entropy, in scaled rewards."""
        latest = self._metrics
        return self._parts.horizon.backups * latest.get("temperature", 0) * latest.get("entropy", 0)

    def _value_limits(self) -> dict[str, float]:
        """How much of Q may be a bonus for entropy, and the size that no true Q could pass: that,
        with the largest reward at every step."""
        if not (self._largest_reward and self.rewards.has_task_units):
            return {}
        bonus = abs(float(self._entropy_bonus() / self.rewards.scale))
        most = self._largest_reward * float(self._parts.horizon.backups)
        return {"q_bonus": bonus, "q_bound": most + bonus}

    def weights(self) -> Arrays:
        """What an `ActingPolicy` loads."""
        return self._download(self._parts.published) | self._parts.published_attributes

    def state(self) -> Arrays:
        random_state = {f"rng.{self.device.type}": self.generator.get_state().numpy()}
        counters = {"updates": np.array(self.updates)}
        return self._download(self.tensors) | self._parts.attributes | random_state | counters

    def restore(self, state: Arrays) -> None:
        """Continues from `state`. Random state carries over only within a kind of device."""
        self._parts.load(state, with_moments=True)
        if (random_state := state.get(f"rng.{self.device.type}")) is not None:
            self.generator.set_state(torch.tensor(random_state))
        self.updates = int(state["updates"])
        self._is_calibrated = self.updates > 0

    def trained_elements(self) -> Arrays:
        """For each network with an optimiser, which elements of its parameters are not frozen."""
        return self._parts.trained_elements()

    def adopt_networks(self, state: Arrays) -> None:
        """Starts from another run's networks and statistics, with fresh optimisers."""
        self._parts.load(state, with_moments=False)
        self._is_calibrated = int(state["updates"]) > 0

    def _download(self, tensors: dict[str, Tensor]) -> Arrays:
        arrays = {name: tensor.to("cpu", copy=True).numpy() for name, tensor in tensors.items()}
        for name, array in arrays.items():
            if not (np.isfinite(array).all() or name.endswith(f".{LOOSE}")):
                raise DivergedError(f"{name} after update {self.updates}")
        return arrays
