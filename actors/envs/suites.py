"""Simulator suites that Gymnasium's registry does not know until it is told."""

import inspect
import logging
import os
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import gymnasium as gym

from repertory.actors.settings import BATCHED_SUITES, batched_suite
from repertory.protos.support.errors import InputError
from repertory.protos.support.extras import missing_extra, require

logger = logging.getLogger(__name__)


def make_batch(env_id: str, num_envs: int, seed: int, kwargs: dict[str, Any]) -> Any:
    """The library is imported only now, since that takes seconds."""
    suite, _, task = env_id.partition("/")
    for key in kwargs.keys() & {"num_envs", "seed"}:
        own = "actors.envs" if key == "num_envs" else "--seed"
        raise InputError(f"env.kwargs: the {key} of {env_id} is set by {own}")
    if suite == "envpool":
        kwargs["seed"] = seed
    else:
        kwargs.pop("render_mode", None)
    # Or the first process to use a card takes three quarters of its memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module, _, name = BATCHED_SUITES[suite].maker.partition(":")
    return getattr(_require(f"{__package__}.batched.{module}"), name)(task, num_envs, **kwargs)


def prepare_suite(env_id: str) -> Callable[..., Any] | None:
    """Registers the id's suite with Gymnasium, or returns a factory if it is of another kind."""
    suite, _, task = env_id.partition("/")
    if batched := batched_suite(env_id):
        require(batched.package)
        return make_batch
    if suite == "ALE":
        _require("ale_py").ALEInterface.setLoggerMode(_require("ale_py").LoggerMode.Error)
    elif suite == "MinAtar" and not any(name.startswith("MinAtar/") for name in gym.registry):
        _require("minatar.gym").register_envs()
    elif suite == "dm_control":
        return _dm_control(task.removesuffix("-v0"))
    elif suite == "bsuite":
        return _bsuite(task.removesuffix("-v0"))
    return None


def find_in_pettingzoo(env_id: str) -> Callable[..., Any] | None:
    """A factory, if a module that is imported has put the id in PettingZoo's registry."""
    pettingzoo = sys.modules.get("pettingzoo")
    kinds = [k for k in ("parallel", "aec") if env_id in getattr(pettingzoo, f"{k}_registry", ())]
    if pettingzoo is None or not kinds:
        return None

    def make(render_mode: str | None = None, **kwargs: Any) -> Any:
        drawing = {"render_mode": render_mode} if render_mode else {}
        return pettingzoo.make(kinds[0], env_id, **drawing, **kwargs)

    return make


def quieten_mujoco() -> None:
    """MuJoCo repeats a model's warnings for each copy, and logs them to the current directory."""
    _require("mujoco").set_mju_user_warning(_warn_once)


@lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    logger.warning("MuJoCo: %s", message)


def _require(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise missing_extra(error) from None


def _dm_control(name: str) -> Callable[..., Any]:
    if "DISPLAY" not in os.environ:
        os.environ.setdefault("MUJOCO_GL", "disable")  # Or the import looks for a screen.
    suite = _require("dm_control.suite")
    domain, _, task = name.partition("-")
    task = task.replace("-", "_")  # Papers write finger-turn-hard.
    if (domain, task) not in suite.ALL_TASKS:
        known = suite.TASKS_BY_DOMAIN.get(domain) or suite.TASKS_BY_DOMAIN
        raise InputError(f"env.id: dm_control has no {name!r}. It has: {', '.join(known)}")

    def make(seed: int, **kwargs: Any) -> Any:
        return suite.load(domain, task, task_kwargs={"random": seed, **kwargs})

    return make


def _bsuite(name: str) -> Callable[..., Any]:
    bsuite, settings = _require("bsuite.bsuite"), _require("bsuite.sweep").SETTINGS
    full_name = name if "/" in name else f"{name}/0"
    if full_name not in settings:
        known = ", ".join(bsuite.EXPERIMENT_NAME_TO_ENVIRONMENT)
        raise InputError(f"env.id: bsuite has no {name!r}. It has: {known}")
    load = bsuite.EXPERIMENT_NAME_TO_ENVIRONMENT[full_name.partition("/")[0]]
    kwargs = dict(settings[full_name])
    if "seed" in inspect.signature(load).parameters:
        kwargs.pop("seed", None)  # Each copy gets its own.
    return partial(load, **kwargs)
