"""Builds what `env.id` names."""

import inspect
import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from repertory.actors.envs.batched.shapes import as_vector_env, is_batch
from repertory.actors.envs.closing import close_or_warn, closed_on_error
from repertory.actors.envs.dm_adapter import DmEnvAdapter, is_dm_env
from repertory.actors.envs.multi_agent import is_multi_agent
from repertory.actors.envs.offscreen import prepare_offscreen
from repertory.actors.envs.pixels import Pixels
from repertory.actors.envs.repeat import ActionRepeat
from repertory.actors.envs.suites import (
    find_in_pettingzoo,
    make_batch,
    prepare_suite,
    quieten_mujoco,
)
from repertory.actors.envs.wrappers import extend_time_limits
from repertory.actors.settings import REMOTE, EnvSettings, Wrapper
from repertory.protos.support import arguments, definitions
from repertory.protos.support.errors import InputError, nearest, users_frames
from repertory.protos.support.extras import missing_extra
from repertory.protos.support.references import find_callable, import_module, users_modules_first

# Stricter than for settings, since many unrelated ids share a few letters.
_NEAR_ID = 0.8


def locate(env_id: str) -> str | Callable[..., Any]:
    """A registered Gymnasium id, or a factory. Nothing is built."""
    module, _, name = env_id.rpartition(":")
    if env_id == REMOTE:
        raise InputError(
            "this run had only outside actors or data sets, and no environment: give --env"
        )
    if module == "__main__" and callable(defined := definitions.find(env_id)):
        return defined
    if module:
        imported = import_module(module, "env.id")
        if name not in gym.registry and hasattr(imported, name.partition(".")[0]):
            return find_callable(env_id, "env.id")
    elif factory := prepare_suite(name):
        return factory
    if name not in gym.registry and isinstance(spec := definitions.find(env_id), EnvSpec):
        gym.registry[spec.id] = spec  # The driver's script has registered it.
    if module == "__main__" and name not in gym.registry and not re.search(r"-v\d+$", name):
        raise definitions.missing(env_id, "env.id")
    if name not in gym.registry and (factory := find_in_pettingzoo(name)):
        return factory
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == name]
    if versions and name not in gym.registry:
        return max(versions, key=lambda spec: spec.version or 0).id
    try:
        return gym.spec(name).id
    except gym.error.Error as error:
        is_unknown = type(error) in (gym.error.NameNotFound, gym.error.NamespaceNotFound)
        cause = _explain_unknown(name, bool(module)) if is_unknown else error
        also = f" Nor does module {module!r} define {name!r}." if module else ""
        raise InputError(f"env.id {env_id!r}: {cause}{also}") from None


def _source(settings: EnvSettings) -> str | Callable[..., Any]:
    """Locating it may import a simulator, which chooses there and then how it will draw."""
    if settings.pixels:
        prepare_offscreen()
    return locate(settings.id)


def context_names(settings: EnvSettings) -> set[str]:
    """The parameters of a factory that `env.kwargs` leaves to be filled for each copy."""
    if isinstance(source := _source(settings), str):
        return set()
    return inspect.signature(source).parameters.keys() - settings.kwargs.keys()


def import_env_modules(settings: EnvSettings) -> None:
    """Imports all that `make_env` would, as far as that can be known."""
    source = _source(settings)
    for wrapper in settings.wrappers:
        find_callable(wrapper.id, "env.wrappers")
    if isinstance(source, str) and ":" in settings.id:
        entry_point = gym.spec(source).entry_point
        if isinstance(entry_point, str):
            import_module(entry_point.partition(":")[0], "env.id")


def make_env(settings: EnvSettings, count: int = 1, **context: Any) -> Any:
    """A Gymnasium `Env` or `VectorEnv`, or one of PettingZoo's. A factory gets those items of
    `context` that it names as parameters. Each call gives kwargs of its own, for the callee to
    change. `count` is for a batched simulator that is named by its id."""
    if settings.pixels:
        context["render_mode"] = "rgb_array"
    source = _source(settings)
    try:
        with users_modules_first() if ":" in settings.id else nullcontext():
            if isinstance(source, str) and settings.atari:
                env = _make_atari(source, settings, count, context)
            elif isinstance(source, str):
                env = _make_registered(source, settings, context)
            elif source is make_batch:
                env = make_batch(
                    settings.id, count, context["seed"], _batch_kwargs(settings, context)
                )
            else:
                env = _make_from_factory(source, settings, context)
        with closed_on_error(env):
            env = _repeated_and_drawn(env, settings)
        for wrapper in settings.wrappers:
            with closed_on_error(env):
                env = _wrapped(env, wrapper)
        with closed_on_error(env):
            return as_vector_env(env) if is_batch(env) else env
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise missing_extra(error) from None


def _wrapped(env: Any, wrapper: Wrapper) -> Any:
    wrap, label = find_callable(wrapper.id, "env.wrappers"), f"env.wrappers: {wrapper.id}"
    kwargs = arguments.for_call(wrap, wrapper.kwargs, label)
    _check_arguments(wrap, label, env, **kwargs)
    try:
        return wrap(env, **kwargs)
    except (AssertionError, TypeError, ValueError) as error:
        # Gymnasium's wrappers check their arguments so, often with no message.
        raise InputError(f"{label} raised {error!r}{users_frames(error)}") from None


def _repeated_and_drawn(env: Any, settings: EnvSettings) -> Any:
    """In this order, so that there is one picture for each decision."""
    asked = {"env.action_repeat": settings.action_repeat > 1, "env.pixels": settings.pixels}
    for key in filter(asked.get, asked) if is_batch(env) or is_multi_agent(env) else ():
        kind = "a VectorEnv" if is_batch(env) else "many agents"
        raise InputError(f"{key} cannot go with {kind}. Do it in the factory")
    if settings.action_repeat > 1:
        env = ActionRepeat(env, settings.action_repeat, settings.info_sums)
    return Pixels(env, settings.pixels) if settings.pixels else env


def _explain_unknown(name: str, has_module: bool) -> str:
    stems = {known.rpartition("-v")[0] or known for known in gym.registry}
    if near := nearest(name.rpartition("-v")[0] or name, stems, _NEAR_ID):
        return f"no such id is registered. Did you mean: `{near}`?"
    advice = f" If importing a module registers it, then in --env or env.id write module:{name}"
    return "no such id is registered." + advice * (not has_module)


def _make_registered(env_id: str, settings: EnvSettings, context: dict[str, Any]) -> Any:
    render_mode, entry_point = context.get("render_mode"), gym.spec(env_id).entry_point
    creator: Any = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    own = arguments.for_call(creator or gym.make, settings.kwargs, "env.kwargs")
    kwargs: dict[str, Any] = {"disable_env_checker": True, **own}
    if "gymnasium.envs.mujoco" in str(entry_point):
        quieten_mujoco()
        if render_mode and not any("camera" in key for key in kwargs):
            kwargs["camera_name"] = "track"  # From the default camera, the robot walks out of view.
        if settings.pixels:
            kwargs = {"width": settings.pixels, "height": settings.pixels} | kwargs
    parameters: Any = inspect.signature(creator).parameters if creator else {}
    modes = getattr(creator, "metadata", {}).get("render_modes", ())
    if render_mode and ("render_mode" in parameters or render_mode in modes):
        kwargs["render_mode"] = render_mode
    if "copy_index" in parameters:
        kwargs.setdefault("copy_index", context["copy_index"])
    if settings.max_episode_steps:
        kwargs["max_episode_steps"] = settings.max_episode_steps
    try:
        return gym.make(env_id, **kwargs)
    except TypeError as error:
        # Gymnasium appends every kwarg to the constructor's error, and one may be a key.
        cause, has_kwargs, _ = str(error).partition(" was raised from")
        if "argument" in cause and any(repr(key) in cause for key in (*kwargs, *parameters)):
            raise InputError(f"env.kwargs: {cause}") from None
        if "must inherit from the gymnasium.Env" in cause or "gym.Env" in cause:
            raise InputError(f"env.id: {cause}") from None
        if has_kwargs and error.__context__:
            raise error.__context__ from None
        raise


def _make_atari(env_id: str, settings: EnvSettings, count: int, context: dict[str, Any]) -> Any:
    from ale_py import AtariEnv

    from repertory.actors.envs.batched.atari import Atari

    _check_arguments(AtariEnv, "env.kwargs", **gym.spec(env_id).kwargs | settings.kwargs)
    return Atari(env_id, count, **_batch_kwargs(settings, context))


def _batch_kwargs(settings: EnvSettings, context: dict[str, Any]) -> dict[str, Any]:
    ours = {
        "render_mode": context.get("render_mode"),
        "max_episode_steps": settings.max_episode_steps,
    }
    kwargs = {key: value for key, value in ours.items() if value}
    return kwargs | arguments.for_call(make_batch, settings.kwargs, "env.kwargs")


def _make_from_factory(
    factory: Callable[..., Any], settings: EnvSettings, context: dict[str, Any]
) -> Any:
    parameters = inspect.signature(factory).parameters
    # PettingZoo's factories take `**kwargs`, and all of its environments a `render_mode`.
    passes_on = ("render_mode",) * bool(re.search(r":parallel_env$|^pettingzoo\.", settings.id))
    kwargs = {name: value for name, value in context.items() if name in (*parameters, *passes_on)}
    kwargs |= arguments.for_call(factory, settings.kwargs, "env.kwargs")
    _check_arguments(factory, f"env.kwargs: {settings.id}", **kwargs)
    env = _adapt(factory(**kwargs), settings.id)
    if settings.max_episode_steps is None or is_multi_agent(env):
        return env
    if is_batch(env):
        close_or_warn(env)
        raise InputError("env.max_episode_steps cannot limit a VectorEnv: set it in the factory")
    extend_time_limits(env, settings.max_episode_steps)
    return gym.wrappers.TimeLimit(env, settings.max_episode_steps)


def _adapt(env: Any, env_id: str) -> Any:
    if isinstance(env, gym.Env) or is_batch(env):
        return env
    if is_dm_env(env):
        return DmEnvAdapter(env)
    if is_multi_agent(env):
        return env
    is_old = any(kind.__module__.partition(".")[0] == "gym" for kind in type(env).__mro__)
    advice = ". It is from the old package `gym`: subclass gymnasium.Env" if is_old else ""
    raise InputError(
        f"env.id: {env_id} returned {type(env).__name__}, not a Gymnasium Env or VectorEnv, a "
        f"PettingZoo ParallelEnv or AECEnv, or a dm_env.Environment{advice}"
    )


def _check_arguments(
    function: Callable[..., Any], label: str, /, *args: Any, **kwargs: Any
) -> None:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"{label}: {error}") from None
