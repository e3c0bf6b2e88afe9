"""Calls an environment's `reset` and `step`, and names the breach where one leaves the API."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any

from repertory.actors import heartbeat
from repertory.actors.envs.encoding import from_tensor
from repertory.protos.support.errors import InputError, modules_in

_RESET_TAKES = "reset must take the keywords seed and options, as in Gymnasium's API"
_RESET_RETURNS = "reset must return (obs, info), with a dict for info"
_STEP_RETURNS = "step must return five values: (obs, reward, terminated, truncated, info)"


def reset(env: Any, **arguments: Any) -> tuple[Any, Mapping[str, Any]]:
    heartbeat.beat()
    try:
        result = env.reset(**arguments)
    except (TypeError, ValueError) as error:
        is_call = bool(re.search("unexpected keyword argument .(seed|options)", str(error)))
        if _is_in_a_library(error) and (is_call or "unpack" in str(error)):
            raise InputError(
                f"the environment's {_RESET_TAKES if is_call else _RESET_RETURNS} ({error})"
            ) from None
        raise
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not is_pair or not isinstance(result[1], Mapping | None):
        raise InputError(f"the environment's {_RESET_RETURNS}, not {_sketch(result)}")
    return result[0], result[1] or {}


def step(env: Any, action: Any) -> tuple[Any, Any, Any, Any, Mapping[Any, Any]]:
    heartbeat.beat()
    try:
        result = env.step(action)
    except (TypeError, ValueError) as error:
        if "unpack" in str(error) and _is_in_a_library(error):
            raise InputError(f"the environment's {_STEP_RETURNS} ({error})") from None
        raise
    try:
        obs, reward, terminated, truncated, info = result
    except (TypeError, ValueError):
        raise InputError(f"the environment's {_STEP_RETURNS}, not {_sketch(result)}") from None
    if type(info) is not dict and not isinstance(info, Mapping | None):
        raise InputError(f"the environment's step must give a dict for info, not {_sketch(info)}")
    return obs, reward, terminated, truncated, info or {}


def as_number(value: Any, name: str) -> float:
    """A reward or a flag, which may come as an array or tensor of one element."""
    if isinstance(value, float | int):
        return value
    try:
        value = from_tensor(value)
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError):
        raise InputError(
            f"the environment's step must give one value for {name}, not {reprlib.repr(value)}"
        ) from None


def _is_in_a_library(error: Exception) -> bool:
    """Whether it is a wrapper, or this module, that has tripped, and not the user's own code."""
    return modules_in(error)[-1].startswith(("gymnasium.", "pettingzoo.", __name__))


def _sketch(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(type(item).__name__ for item in value[:8])})"
    return f"one {type(value).__name__}"
