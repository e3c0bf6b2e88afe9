"""Builds what `env.id` names."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import VectorEnv

from actors.envs.dm_adapter import DmEnvAdapter, is_dm_env
from actors.envs.suites import prepare_suite, quieten_mujoco
from actors.settings import EnvSettings
from protos.support.errors import InputError
from protos.support.extras import missing_extra
from protos.support.references import find_callable, import_module


def locate(env_id: str) -> str | Callable[..., Any]:
    """A registered Gymnasium id, or a factory. Nothing is built."""
    module, _, name = env_id.rpartition(":")
    if module:
        imported = import_module(module, "env.id")
        if name not in gym.registry and hasattr(imported, name.partition(".")[0]):
            return find_callable(env_id, "env.id")
    elif factory := prepare_suite(name):
        return factory
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == name]
    if versions and name not in gym.registry:
        return max(versions, key=lambda spec: spec.version or 0).id
    try:
        return gym.spec(name).id
    except gym.error.Error as error:
        also = f" Nor does module {module!r} define {name!r}." if module else ""
        raise InputError(f"env.id {env_id!r}: {error}{also}") from None


def make_env(settings: EnvSettings, **context: Any) -> gym.Env | VectorEnv:
    """A factory gets those items of `context` that it names as parameters."""
    source = locate(settings.id)
    try:
        if isinstance(source, str):
            env = _make_registered(source, settings, context.get("render_mode"))
        else:
            env = _make_from_factory(source, settings, context)
        for wrapper in settings.wrappers:
            wrap = find_callable(wrapper.id, "env.wrappers")
            _check_arguments(wrap, f"env.wrappers: {wrapper.id}", env, **wrapper.kwargs)
            env = wrap(env, **wrapper.kwargs)
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise missing_extra(error) from None
    return env


def _make_registered(env_id: str, settings: EnvSettings, render_mode: str | None) -> Any:
    kwargs: dict[str, Any] = {"disable_env_checker": True, **settings.kwargs}
    if "gymnasium.envs.mujoco" in str(gym.spec(env_id).entry_point):
        quieten_mujoco()
        if render_mode and not any("camera" in key for key in kwargs):
            kwargs["camera_name"] = "track"  # From the default camera, the robot walks out of view.
    if render_mode and _can_draw(env_id, render_mode):
        kwargs["render_mode"] = render_mode
    if settings.max_episode_steps:
        kwargs["max_episode_steps"] = settings.max_episode_steps
    try:
        return gym.make(env_id, **kwargs)
    except TypeError as error:
        if "argument" not in str(error):
            raise
        raise InputError(f"env.kwargs: {error}") from None


def _can_draw(env_id: str, render_mode: str) -> bool:
    creator: Any = gym.spec(env_id).entry_point
    creator = load_env_creator(creator) if isinstance(creator, str) else creator
    parameters = inspect.signature(creator).parameters
    modes = getattr(creator, "metadata", {}).get("render_modes", ())
    return "render_mode" in parameters or render_mode in modes


def _make_from_factory(
    factory: Callable[..., Any], settings: EnvSettings, context: dict[str, Any]
) -> Any:
    parameters = inspect.signature(factory).parameters
    kwargs = {name: value for name, value in context.items() if name in parameters}
    kwargs |= settings.kwargs
    _check_arguments(factory, f"env.kwargs: {settings.id}", **kwargs)
    env = factory(**kwargs)
    if not isinstance(env, gym.Env | VectorEnv):
        if not is_dm_env(env):
            raise InputError(
                f"env.id: {settings.id} returned {type(env).__name__}, not a Gymnasium Env, a "
                "VectorEnv or a dm_env.Environment"
            )
        env = DmEnvAdapter(env)
    if settings.max_episode_steps is None:
        return env
    if isinstance(env, VectorEnv):
        raise InputError("env.max_episode_steps cannot limit a VectorEnv: set it in the factory")
    return gym.wrappers.TimeLimit(env, settings.max_episode_steps)


def _check_arguments(
    function: Callable[..., Any], label: str, /, *args: Any, **kwargs: Any
) -> None:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"{label}: {error}") from None
