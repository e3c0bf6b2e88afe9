"""A trained policy, outside training. It starts no Ray, and acting needs no simulator."""

import os
import secrets
from collections import deque
from collections.abc import Hashable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from repertory.actors.envs.action_codec import ActionCodec
from repertory.actors.envs.encoding import FrameStack
from repertory.actors.settings import EnvSettings
from repertory.config.files import read_config
from repertory.config.layers import as_layer
from repertory.config.loading import is_another_env, other_env
from repertory.learner.acting import ActingPolicy
from repertory.learner.valuing import StoredCritic
from repertory.policy_inputs import PolicyInputs
from repertory.protos.data import Arrays
from repertory.protos.spec import STATE
from repertory.protos.support.errors import InputError, warn_once
from repertory.protos.wording import differences
from repertory.store.changes import read_changes
from repertory.store.checkpoints import Checkpoint, latest_checkpoint
from repertory.store.directory import RunDirectory
from repertory.store.policy_file import StoredPolicy, read_policy
from repertory.store.policy_series import PolicySeries

_PEERS_METHODS = ("predict", "compute_single_action", "get_action")


class _Past:
    """What a policy keeps of the episodes of N streams: their stacked frames, and its state."""

    def __init__(self, policy: ActingPolicy, depth: int, count: int) -> None:
        self.observations: deque[Any] = deque(maxlen=depth)
        # After the last action, and before it.
        self.state = self.before = np.zeros((count, policy.state_size), np.float32)
        self._policy, self._stack, self._is_new = policy, FrameStack(depth), True

    def act(self, frames: Arrays, first: np.ndarray) -> np.ndarray:
        obs, self._is_new = self._stack.push(frames, first | self._is_new), False
        if not self._policy.state_size:
            return self._policy.act(obs)
        self.before = self.state * ~first[:, None]
        actions, self.state = self._policy.act_with_state(obs, self.before)
        return actions


class Policy:
    """Takes raw observations, and gives actions in the environment's own space. They are
    deterministic, but for the mixed strategy of a simultaneous game.

    An observation needs no key of `env.critic_only` or `env.ignore`. `run_dir` is where `q` looks
    for a checkpoint. `env_steps` is known for one of a run's earlier policies.
    """

    _batch_past: _Past | None

    def __init__(
        self, stored: StoredPolicy, run_dir: Path | None = None, env_steps: int | None = None
    ) -> None:
        self.stored, self.env_steps = stored, env_steps
        self.acting = ActingPolicy(stored.spec, stored.algo)
        self.acting.load(stored.weights.arrays)
        self.acting.seed(secrets.randbits(62))  # A rival must not foresee a mixed strategy.
        self._run_dir = run_dir
        self._inputs = PolicyInputs(stored.spec.for_policy())
        self._codec = ActionCodec(stored.spec.actions)
        self._depth = stored.spec.frame_stack
        self._has_a_past = self._depth > 1 or stored.algo.has_memory
        self.reset()

    def act(self, obs: Any, mask: Any = None, *, agent: Hashable = None) -> Any:
        """One observation → one action, among those that `mask` allows.

        A mask in the observation is applied without being passed. With many agents and
        `env.frame_stack` or `algo.memory`, `agent` says whose past this goes on from.
        """
        frames = self._inputs.read_one(obs, mask)
        if not self._has_a_past:
            return self._codec.decode_each(self.acting.act(frames))[0]
        if self.stored.spec.is_multi_agent and agent is None:
            raise InputError(
                "each agent has its own stack of frames or memory: pass agent=its name"
            )
        past = self._pasts.setdefault(agent, _Past(self.acting, self._depth, 1))
        past.observations.append(deepcopy(obs))
        return self._codec.decode_each(past.act(frames, np.zeros(1, bool)))[0]

    def act_batch(self, obs: Any, mask: Any = None, *, first: Any = None) -> Any:
        """N observations → N actions, with a first axis on each array as a `VectorEnv` takes them.

        `obs` and `mask` are batched likewise, or are lists. With `env.frame_stack` or
        `algo.memory`, `first` [N] marks the observations that begin an episode.
        """
        frames = self._inputs.read_batch(obs, mask)
        count = len(next(iter(frames.values())))
        if not self._has_a_past:
            return self._codec.decode_batch(self.acting.act(frames))
        is_first = np.zeros(count, bool) if first is None else np.asarray(first, bool)
        past = self._batch_past = self._batch_past or _Past(self.acting, self._depth, count)
        if is_first.shape != (count,) or len(past.state) != count:
            raise InputError(
                "with env.frame_stack or algo.memory, every batch and its `first` must have the "
                "same length until reset() is called"
            )
        return self._codec.decode_batch(past.act(frames, is_first))

    def q(self, obs: Any, action: Any, *, agent: Hashable = None) -> float:
        """The discounted return that the run's last checkpoint expects, in the task's own units.

        `obs` needs its critic-only keys. With `env.frame_stack` or `algo.memory`, its past is what
        `act` was given, and `obs` may be the last of that or the next.
        """
        critic, inputs = self._critic
        past = self._pasts.get(agent) or _Past(self.acting, self._depth, 1)
        history, state = [inputs.read_one(each, None) for each in past.observations], past.before
        frames = inputs.read_one(obs, None)
        if not history or not _are_equal(history[-1], frames):
            history.append(frames)
            state = past.state
        stack = FrameStack(self._depth)
        for place, each in enumerate(history):
            frames = stack.push(each, np.array([place == 0]))
        frames |= {STATE: state} if state.size else {}
        return float(critic.q(frames, self._codec.encode(action))[0])

    def past_selves(self) -> dict[int, Arrays]:
        """The weights in its run's pool of opponents, by their updates."""
        checkpoint = self._checkpoint("past selves", "playing them")
        return {member.updates: arrays for member, arrays in checkpoint.pool}

    @property
    def env(self) -> EnvSettings:
        """The environment on which it is scored, filmed and recorded."""
        if lacking := " and ".join(f"env.{key}" for key in sorted(self.stored.lacking)):
            raise InputError(
                "a policy file holds no env.kwargs, nor those of env.wrappers, and no run "
                f"directory supplies this one's {lacking}. Give them again, with --set"
            )
        return self.stored.env

    def __getattr__(self, name: str) -> NoReturn:
        hint = ". Use act(obs), which is deterministic" * (name in _PEERS_METHODS)
        raise AttributeError(f"a Policy has no {name}{hint}")

    def reset(self) -> None:
        """Call it when an episode begins, if the policy has `env.frame_stack` or `algo.memory`."""
        self._pasts: dict[Hashable, _Past] = {}
        self._batch_past = None

    @cached_property
    def _critic(self) -> tuple[StoredCritic, PolicyInputs]:
        spec, algo = self.stored.spec, self.stored.algo
        if algo.standardize_rewards:
            raise InputError("with algo.standardize_rewards, Q is not in the task's units")
        inputs = PolicyInputs(spec.model_copy(update={"mask": None}))
        return StoredCritic(spec, algo, self._checkpoint("critic", "q").learner), inputs

    def _checkpoint(self, part: str, use: str) -> Checkpoint:
        folder = self._run_dir and RunDirectory(self._run_dir).checkpoints
        checkpoint = latest_checkpoint(folder) if folder else None
        if checkpoint is None or any(differences(checkpoint.spec, self.stored.spec)):
            raise InputError(
                f"a policy file holds no {part}, so {use} needs its run's checkpoint, and there is "
                "none" + (f" in {folder}" if folder else "")
            )
        return checkpoint


def load_policy(
    path: str | os.PathLike[str], best: bool = False, *, at: float | None = None, env: Any = None
) -> Policy:
    """`path` is a run directory or a policy file. `best` takes the best-scoring, not the last,
    and `at` the last that was kept from no later than this many env steps.

    `env` changes where it is scored and filmed: an id, a class or function, or `env` settings.
    """
    file, env_steps = Path(path).expanduser(), None
    if at is not None:
        if best or not file.is_dir():
            raise InputError("--at needs a run directory, and cannot go with --best")
        env_steps, file = PolicySeries(RunDirectory(file).checkpoints).at(at)
    elif file.is_dir():
        file = RunDirectory(file).best if best else RunDirectory(file).policy
    if not file.is_file():
        raise InputError(f"there is no policy at {file}")
    stored, folder = read_policy(file), file.absolute().parent
    if stored.lacking:
        is_in_series = folder.parts[-2:] == ("checkpoints", "policies")
        stored = _with_arguments(
            stored, RunDirectory(folder.parents[1] if is_in_series else folder)
        )
    if env:
        given = as_layer({"env": env})["env"]
        other, lacking = other_env(stored.env, env), stored.lacking.difference(given)
        if is_another_env(stored.env.id, other.id):
            lacking -= {"kwargs"}
        stored = replace(stored, env=other, lacking=lacking)
    # An earlier policy's critic is gone.
    return Policy(stored, folder if at is None else None, env_steps)


def _with_arguments(stored: StoredPolicy, run: RunDirectory) -> StoredPolicy:
    """With those that its run's environment had at the time, if the run is there."""
    if not run.holds_a_run():
        return stored
    try:
        values = read_config(run.config).values
        for record in reversed(read_changes(run)):
            if record.invocation > stored.invocation:
                values |= record.replaced
        if values.get("env.id") != stored.env.id:
            return stored
        found = {key: values[f"env.{key}"] for key in stored.lacking if f"env.{key}" in values}
        env = other_env(stored.env, found)
    except InputError as error:  # It can still act.
        warn_once(f"The run cannot supply the policy's env.kwargs: {error}")
        return stored
    return replace(stored, env=env, lacking=stored.lacking.difference(found))


def _are_equal(one: Mapping[str, np.ndarray], other: Mapping[str, np.ndarray]) -> bool:
    return all(np.array_equal(one[name], other[name]) for name in one)
