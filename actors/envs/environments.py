"""A batch of environments in Repertory's own terms, with its episodes accounted for."""

import math
from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from repertory.actors.envs.action_codec import ActionCodec
from repertory.actors.envs.batched.base import stagger
from repertory.actors.envs.closing import closed_on_error
from repertory.actors.envs.copies import Copies, Purpose, draw_seed
from repertory.actors.envs.encoding import FrameStack
from repertory.actors.envs.env_list import EnvList
from repertory.actors.envs.episodes import Episodes
from repertory.actors.envs.factory import context_names
from repertory.actors.envs.faults import FaultWatch
from repertory.actors.envs.games import GameSimulator
from repertory.actors.envs.goals import GoalStep, assess_goals
from repertory.actors.envs.multi_agent import MultiAgentSimulator
from repertory.actors.envs.notes import EpisodeNotes
from repertory.actors.envs.observer import Observer
from repertory.actors.envs.players import Lineup
from repertory.actors.envs.simulator import EXECUTED_ACTION, Simulator, SimulatorStep
from repertory.actors.envs.spaces import privileged_keys
from repertory.actors.envs.vector import VectorSimulator
from repertory.actors.envs.wrappers import declared_step_limit
from repertory.actors.settings import EnvSettings
from repertory.protos.data import Arrays
from repertory.protos.spec import TASK, EnvSpec, Task
from repertory.protos.support.errors import InputError, warn_once
from repertory.protos.wording import require_same_spaces

_TRAINING = Purpose()
# An episode of this many steps, with no declared limit, is taken for endless.
ENDLESS_STEPS = 10_000


class Step(NamedTuple):
    """One step of N streams. Every array is [N, ...]."""

    obs: Arrays
    action: np.ndarray  # the one that was executed
    reward: np.ndarray
    continuation: np.ndarray  # 0 on termination, else 1 or the environment's own discount
    next_obs: Arrays
    valid: np.ndarray  # whether it is a transition: not a reset, a fault, or without an agent
    last: np.ndarray  # the stream went no further, for whatever reason
    dropped: np.ndarray  # its episode has a fault
    goals: Mapping[int, GoalStep] = {}  # of each valid stream, with `keeps_goals`
    state: np.ndarray | None = None  # that of a policy with memory, before it acted


class Expected(NamedTuple):
    """The spec that environments must have, and whose it is."""

    spec: EnvSpec
    owner: str


class Environments:
    """`copies` environments, which give `size` streams of experience: one for each agent.

    Finished episodes gather until the caller takes them, and so does a line for each dropped one
    in `faults`. An episode is cut at `max_episode_steps`. In an evaluation without that, only one
    that might never end is cut.
    """

    def __init__(
        self,
        settings: EnvSettings,
        count: int,
        rng: np.random.Generator,
        purpose: Purpose = _TRAINING,
        expected: Expected | None = None,
        max_episode_steps: int | None = None,
        build_s: float = math.inf,
    ) -> None:
        self._settings = settings
        self.info_keys = *settings.reported_keys, *filter(None, [settings.task_key])
        self._rng = rng
        is_alone = settings.one_per_process and not settings.named_copies
        self._built = Copies(settings, 1 if is_alone else count, rng, purpose, build_s)
        with closed_on_error(self):
            self._simulator, self.spec = self._connect(expected)
        self.copies = self._simulator.copies
        self.batch = self._simulator if isinstance(self._simulator, VectorSimulator) else None
        # Whether `count` went unheeded, since a factory chose the number.
        self.has_own_count = bool(self.batch) and not settings.named_copies
        is_list = isinstance(self._simulator, EnvList)
        # Whether `step` can restart some copies and leave the others.
        self.restarts_singly = self.batch.restarts_singly if self.batch else is_list
        self.size = self.copies * self._simulator.streams_each
        self.fps: float | None = getattr(self._built.envs[0], "metadata", {}).get("render_fps")
        self.obs: Arrays = {}
        self.env_steps = self.finished_episodes = 0
        self._finished: list[Episodes] = []
        self.faults: list[str] = []
        # Which copies [copies] have ended an episode in the last step, for whatever reason.
        self.has_ended = np.zeros(self.copies, bool)
        self.keeps_goals = False
        self.notes = EpisodeNotes(settings, self._simulator)
        self._codec = ActionCodec(self.spec.actions)
        self._stack = FrameStack(settings.frame_stack)
        self._watch = FaultWatch(self.spec, self.copies, self._simulator.streams_each)
        usual_cap = evaluation_cap(self._built.envs[0], settings) if purpose.evaluation else None
        self._cap = max_episode_steps or usual_cap
        self._no_copy, self._no_stream = np.zeros(self.copies, bool), np.zeros(self.size, bool)
        self._returns = np.zeros(self.copies)
        # Of the episodes under way.
        self.lengths = np.zeros(self.copies, np.int64)
        limit = self.batch and not purpose.evaluation and declared_step_limit(self.batch.env)
        self._stagger_steps = limit if self.copies > 1 else None
        # The copies whose episodes began with their clocks set ahead, while there are any.
        self._is_staggered: np.ndarray | None = None

    def reset(self) -> None:
        frames = self._simulator.reset([draw_seed(self._rng) for _ in range(self.copies)])
        self._returns[:] = self.lengths[:] = 0
        self._finished.clear()
        self.notes.begin(np.arange(self.copies))
        self._observe(frames, np.ones(self.size, bool))
        if (
            self.batch
            and (steps := self._stagger_steps)
            and stagger(self.batch.env, steps, self._rng)
        ):
            self._is_staggered = np.ones(self.copies, bool)

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """At once, and so also in the episodes under way."""
        self._built.attributes.set(attributes)

    def play_against(self, lineup: Lineup) -> None:
        """For a game. Until then, its other seats play at random."""
        assert isinstance(self._simulator, GameSimulator)
        self._simulator.lineup = lineup

    def take_episodes(self) -> Episodes:
        finished, self._finished = self._finished, []
        return Episodes.join(finished)

    def suspend(self, copies: np.ndarray) -> None:
        """Leaves these environments [E] out of every step until `reset`, if the simulator can."""
        self._simulator.suspend(copies)

    def step(self, actions: np.ndarray, restart: np.ndarray | None = None) -> Step:
        """The episodes of the copies to `restart` [E] then end unscored, as if truncated."""
        obs, result = self.obs, self._simulator.step(actions)
        next_obs, progress = self._stack.peek(result.frames), result.episodes
        self.lengths += progress.acted
        if (is_faulty := self._watch.find(result, self.lengths, self.faults)) is None:
            counts, valid, dropped = progress.acted, result.acted, self._no_stream
            self._returns += progress.reward
        else:
            counts, dropped = (
                progress.acted & ~is_faulty,
                is_faulty.repeat(self._simulator.streams_each),
            )
            valid = result.acted & ~dropped
            self._returns += np.where(counts, progress.reward, 0)
        self.env_steps += int(np.count_nonzero(valid))
        ended, abandon = progress.done, self._no_copy
        if is_faulty is not None or self._cap:
            ended = counts & (ended | (self.lengths >= (self._cap or np.inf)))
            abandon = (ended & ~progress.done) | (is_faulty is not None and is_faulty)
        if restart is not None:
            abandon = abandon | (restart & counts & ~ended)
        if result.lost is not None:
            valid = valid & ~result.lost
        scored = ended
        if (is_staggered := self._is_staggered) is not None:
            # The first observation may show the clock as it was before it was set.
            valid = valid & ~(is_staggered & (self.lengths == 1))
            scored = ended & ~(is_staggered & (result.continuation != 0))
            is_staggered &= ~(ended | abandon)
            self._is_staggered = is_staggered if is_staggered.any() else None
        if (notes := self.notes).is_needed:
            notes.add(progress, self.lengths)
        if self.spec.has_tasks:
            obs, next_obs = obs | {TASK: notes.codes}, next_obs | {TASK: notes.codes}
        if np.count_nonzero(scored):
            self._finish(scored.nonzero()[0], result)
        # Before the next episodes begin, which may overwrite what the environments returned.
        if result.executed:
            actions = self._as_executed(actions, result.executed, valid)
        goals = self._goal_steps(valid) if self.keeps_goals else {}
        frames, first = self._simulator.carry_on(result, abandon)
        last = result.done | first
        self.has_ended = progress.done | abandon if self.spec.is_multi_agent else last
        if np.count_nonzero(self.has_ended):
            self._returns[self.has_ended] = self.lengths[self.has_ended] = 0
        if notes.is_needed:
            notes.begin((self.has_ended if self.spec.is_multi_agent else first).nonzero()[0])
        self._observe(frames, first)
        reward, continuation = result.reward, result.continuation
        return Step(obs, actions, reward, continuation, next_obs, valid, last, dropped, goals)

    def of_each_stream(self) -> list[Any]:
        """The environment that each stream comes from."""
        envs = self._built.envs
        return [envs[stream * len(envs) // self.size] for stream in range(self.size)]

    def render(self) -> Any:
        """The first environment's picture, if it draws arrays."""
        if getattr(env := self._built.envs[0], "render_mode", None) != "rgb_array":
            return None
        picture = env.render()
        return picture[0] if isinstance(picture, tuple | list) else picture

    def task(self) -> Task:
        """It may step a goal environment, so `reset` must follow."""
        env = self._built.envs[0]
        return Task(
            self.spec,
            _episode_limit(env, self._settings),
            assess_goals(env, self.spec),
            self.copies if self.has_own_count else None,
            privileged_keys(self._built.observation_space) if self.batch else (),
            bool(self.batch and self.batch.is_on_gpu()),
            not context_names(self._settings).isdisjoint({"worker_index", "env_index"}),
            self._built.attributes.kinds(),
        )

    def close(self) -> None:
        self._built.close()

    def _connect(self, expected: Expected | None) -> tuple[Simulator, EnvSpec]:
        settings, envs, spec = self._settings, self._built.envs, self._built.spec
        if expected:
            require_same_spaces(spec, *expected)
            settled = {"mask": expected.spec.mask, "game": spec.game or expected.spec.game}
            spec = spec.read_like(expected.spec).model_copy(update=settled)
        observer = Observer(spec, self._built.observation_space, settings, not expected)
        simulator: Simulator
        if spec.game:
            simulator = GameSimulator(list(envs), observer, settings.max_episode_steps, self._rng)
        elif spec.is_multi_agent:
            simulator = MultiAgentSimulator(list(envs), observer, settings.max_episode_steps)
        elif isinstance(envs[0], VectorEnv):
            mode = settings.autoreset_mode
            assumed_mode = AutoresetMode[mode.upper()] if mode else None
            simulator = VectorSimulator(envs[0], observer, assumed_mode)
        else:
            simulator = EnvList(list(envs), observer)
        if not expected and spec.actions.choices:  # Only a reset shows whether there is a mask.
            simulator.reset([0] * simulator.copies)
        if observer.spec.mask and settings.action_repeat > 1:
            raise InputError(
                "env.action_repeat cannot go with an action mask, since an action may be illegal "
                "when it is repeated"
            )
        return simulator, observer.spec

    def _as_executed(
        self, actions: np.ndarray, executed: Mapping[int, Any], valid: np.ndarray
    ) -> np.ndarray:
        actions = actions.copy()
        for stream, action in executed.items():
            if valid[stream] and action is not None:
                actions[stream] = self._codec.encode(action, f"info[{EXECUTED_ACTION!r}]")[0]
        return actions

    def _goal_steps(self, valid: np.ndarray) -> dict[int, GoalStep]:
        streams = np.flatnonzero(valid).tolist()
        return {each: GoalStep.copied_from(*self._simulator.returned(each)) for each in streams}

    def _observe(self, frames: Arrays, first: np.ndarray) -> None:
        self.obs = self._stack.push(self._watch.admit(frames, first), first)

    def _finish(self, copies: np.ndarray, result: SimulatorStep) -> None:
        settings, simulator = self._settings, self._simulator
        returns, lengths = self._returns[copies] / simulator.agents(copies), self.lengths[copies]
        is_done = result.episodes.done[copies]
        is_terminated = is_done & result.episodes.terminated[copies]
        reported = self.notes.report(copies)
        self._finished.append(
            Episodes(copies, returns, lengths, ~is_done, is_terminated, *reported)
        )
        self.finished_episodes += len(copies)
        self._watch.forgive(copies)
        if limit := settings.max_episode_steps:
            is_early = is_done & ~is_terminated & (lengths * settings.action_repeat < limit)
            for length in lengths[is_early][:1]:
                warn_once(
                    f"The environment itself truncated an episode after {length:,} steps. Its own "
                    f"limit comes before env.max_episode_steps ({limit:,})",
                    topic="own limit",
                )


def evaluation_cap(env: Any, settings: EnvSettings) -> int:
    return max(ENDLESS_STEPS, _episode_limit(env, settings) or 0)


def _episode_limit(env: Any, settings: EnvSettings) -> int | None:
    """In env steps, if one is declared."""
    limit = settings.max_episode_steps or declared_step_limit(env)
    return limit and math.ceil(limit / settings.action_repeat)


def read_task(settings: EnvSettings) -> Task:
    """Builds one environment, only to read its spaces, its limit, its goals and any action mask."""
    with closing(Environments(settings, 1, np.random.default_rng(0))) as envs:
        return envs.task()
