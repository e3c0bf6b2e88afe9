"""Simulators that are pure JAX functions of a state: gymnax and MuJoCo Playground."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode

from repertory.actors.envs.batched.base import Batch
from repertory.protos.support.errors import InputError, nearest

# For one copy. Key → (state, obs).
Reset = Callable[[Any], tuple[Any, Any]]
# (Key, state, action) → (state, obs, reward, terminated, info). It knows no time limit.
Step = Callable[[Any, Any, Any], tuple[Any, Any, Any, Any, Any]]

_NO_LIMIT = 2**31 - 1


class FunctionalBatch(Batch):
    """Maps one copy's functions over all copies. It leaves the libraries' own resets out, which
    lose an episode's last observation, and may go back to one and the same first state."""

    def __init__(
        self,
        reset: Reset,
        step: Step,
        own_spaces: tuple[Space[Any], Space[Any]],
        num_envs: int,
        max_episode_steps: int,
    ) -> None:
        super().__init__(num_envs, *own_spaces, AutoresetMode.DISABLED, max_episode_steps)
        self.episode_length_buf = np.zeros(num_envs, np.int64)
        self._limit = max_episode_steps
        self._key, self._state = jax.random.PRNGKey(0), None
        self._obs: Any = None

        def split(key: Any) -> tuple[Any, Any]:
            keys = jax.random.split(key, num_envs + 1)
            return keys[0], keys[1:]

        def reset_some(key: Any, state: Any, which: Any) -> Any:
            key, keys = split(key)
            fresh, obs = jax.vmap(reset)(keys)

            def choose(new: Any, old: Any) -> Any:
                if old.shape[:1] != which.shape:  # MuJoCo Warp has arrays that all copies share.
                    return old
                chosen = which.reshape(-1, *[1] * (old.ndim - 1))
                return jnp.where(chosen, new, old).astype(old.dtype)

            return key, fresh if state is None else jax.tree.map(choose, fresh, state), obs

        def step_all(key: Any, state: Any, actions: Any) -> Any:
            key, keys = split(key)
            return key, *jax.vmap(step)(keys, state, actions)

        self._reset, self._step = jax.jit(reset_some), jax.jit(step_all)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._key = jax.random.PRNGKey(seed)
        which = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        self._key, self._state, obs = self._reset(self._key, self._state, which)
        self.episode_length_buf[which] = 0
        if which.all():
            return _on_host(obs), {}
        self._obs = jax.tree.map(
            lambda new, old: np.where(which, new.T, old.T).T, _on_host(obs), self._obs
        )
        return self._obs, {}

    def step(self, actions: Any) -> Any:
        self._key, self._state, *results = self._step(self._key, self._state, actions)
        self._obs, reward, terminated, info = _on_host(results)
        self.episode_length_buf += 1
        return self._obs, reward, terminated != 0, self.episode_length_buf >= self._limit, info


def gymnax_by_name(name: str, num_envs: int, **kwargs: Any) -> FunctionalBatch:
    """`kwargs` are the task's parameters, or else its constructor's arguments."""
    import gymnax

    _require_known(name, gymnax.registered_envs, "gymnax")
    if "max_episode_steps" in kwargs:
        kwargs["max_steps_in_episode"] = kwargs.pop("max_episode_steps")
    fields = {field.name for field in dataclasses.fields(gymnax.make(name)[1])}
    changes = {key: kwargs.pop(key) for key in fields & kwargs.keys()}
    try:
        env, params = gymnax.make(name, **kwargs)
    except TypeError as error:
        raise InputError(
            f"env.kwargs: {error}. Its parameters: {', '.join(sorted(fields))}"
        ) from None
    return from_gymnax(env, params.replace(**changes), num_envs)


def from_gymnax(env: Any, params: Any, num_envs: int) -> FunctionalBatch:
    from gymnax.environments.spaces import gymnax_space_to_gym_space

    limit = int(params.max_steps_in_episode)

    def reset(key: Any) -> tuple[Any, Any]:
        obs, state = env.reset_env(key, params)
        return state, obs

    def step(key: Any, state: Any, action: Any) -> Any:
        obs, state, reward, done, info = env.step_env(key, state, action, params)
        if not hasattr(env, "is_truncated"):  # Before version 1, `done` includes the time limit.
            endless = params.replace(max_steps_in_episode=_NO_LIMIT)
            done = jnp.logical_and(done, (state.time < limit) | env.is_terminal(state, endless))
        return state, obs, reward, done, info

    observations, actions = env.observation_space(params), env.action_space(params)
    own_spaces = gymnax_space_to_gym_space(observations), gymnax_space_to_gym_space(actions)
    return FunctionalBatch(reset, step, own_spaces, num_envs, limit)


def playground_by_name(name: str, num_envs: int, **kwargs: Any) -> FunctionalBatch:
    """`kwargs` override the task's config."""
    from mujoco_playground import registry

    _require_known(name, registry.ALL_ENVS, "MuJoCo Playground")
    config = registry.get_default_config(name)
    if "max_episode_steps" in kwargs:
        kwargs["episode_length"] = kwargs.pop("max_episode_steps")
    if "impl" in config and jax.default_backend() == "cpu":
        kwargs.setdefault("impl", "jax")  # MuJoCo Warp is for GPUs.
    try:
        config.lock().update_from_flattened_dict(kwargs)
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"env.kwargs: {error}") from None
    return from_playground(registry.load(name, config), config.episode_length, num_envs)


def from_playground(env: Any, episode_length: int, num_envs: int) -> FunctionalBatch:
    def reset(key: Any) -> tuple[Any, Any]:
        return (state := env.reset(key)), state.obs

    def step(key: Any, state: Any, action: Any) -> Any:
        state = env.step(state, action)
        return state, state.obs, state.reward, state.done, state.metrics

    def space_of(size: Any) -> Space[Any]:
        if isinstance(size, Mapping):
            return spaces.Dict({key: space_of(each) for key, each in size.items()})
        return spaces.Box(-np.inf, np.inf, size if isinstance(size, tuple) else (size,))

    own_spaces = space_of(env.observation_size), spaces.Box(-1, 1, (env.action_size,))
    return FunctionalBatch(reset, step, own_spaces, num_envs, episode_length)


def _on_host(tree: Any) -> Any:
    return jax.tree.map(np.asarray, tree)


def _require_known(name: str, known: Any, library: str) -> None:
    if name not in known:
        near = nearest(name, known)
        hint = f"Did you mean: `{near}`?" if near else f"It has: {', '.join(known)}"
        raise InputError(f"env.id: {library} has no {name!r}. {hint}")
