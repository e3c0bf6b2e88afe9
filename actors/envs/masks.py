"""Finds an environment's action mask, and reads it in any of its usual forms."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from repertory.actors.envs.encoding import as_array, from_tensor
from repertory.protos.actions import Actions, NestedActions, Path
from repertory.protos.spec import MaskSource
from repertory.protos.support.errors import InputError

KEYS = ("action_mask", "action_masks")
METHOD = "action_masks"
_FLOAT = np.dtype(np.float32)


def find_mask(obs: Any, info: Mapping[str, Any], env: Any) -> MaskSource | None:
    """One in the observation comes first, since a policy then needs nothing else."""
    for path in _mask_paths(obs):
        return MaskSource(place="obs", path=path)
    for key in KEYS:
        if info.get(key) is not None:
            return MaskSource(place="info", path=(key,))
    return MaskSource(place="method") if _method(env) else None


def fetch_mask(source: MaskSource, obs: Any, info: Mapping[str, Any], env: Any) -> Any:
    """As the environment gives it, or None if it is not there."""
    if source.place == "method":
        return method() if (method := _method(env)) else None
    value: Any = obs if source.place == "obs" else info
    try:
        for key in source.path:
            value = value[key]
    except (KeyError, IndexError, TypeError):
        return None
    return value


def flatten_mask(mask: Any, actions: Actions, name: str) -> np.ndarray:
    """→ float32 [S]. It may be flat already, or follow the action space as in Gymnasium's
    `sample(mask)`. A part that it leaves out is unrestricted."""
    options = sum(actions.choices)
    if mask is None or not options:
        return np.ones(options, _FLOAT)
    if isinstance(actions, NestedActions) and (by_key := _by_key(mask, actions, name)) is not None:
        parts = [flatten_mask(by_key.get(key), child, name) for key, child in actions.children]
        return np.concatenate(parts)
    flat = _ravel(mask, name)
    if 2 * len(flat) == options and set(actions.choices) == {2}:
        return _expand_bits(flat, is_boolean=np.asarray(from_tensor(mask)).dtype == bool)
    if len(flat) != options:
        raise InputError(
            f"the action mask {name} has {len(flat):,} entries, and the action space has "
            f"{options:,} options. It needs a 1 or 0 for each"
        )
    return flat


def as_bits(masks: np.ndarray, name: str) -> np.ndarray:
    """[N, S] → uint8."""
    bits = masks == 1
    if np.count_nonzero(bits) != np.count_nonzero(masks):
        odd = masks[~bits & (masks != 0)][0]
        raise InputError(
            f"the action mask {name} holds {odd:g}. It needs 1 for a legal option, and else 0"
        )
    return bits.view(np.uint8)


def _mask_paths(obs: Any, path: Path = ()) -> Iterator[Path]:
    if isinstance(obs, Mapping):
        yield from ((*path, key) for key in KEYS if key in obs)
        for key, child in obs.items():
            yield from _mask_paths(child, (*path, key))


def _method(env: Any) -> Callable[[], Any] | None:
    """`action_masks`, behind any wrappers."""
    while env is not None:
        if callable(method := getattr(env, METHOD, None)):
            return method
        if isinstance(env, VectorEnv) and hasattr(env, "call"):
            return partial(_call_each, env) if all(env.call("has_wrapper_attr", METHOD)) else None
        env = None if getattr(env, "unwrapped", env) is env else getattr(env, "env", None)
    return None


def _call_each(env: Any) -> list[Any]:
    return list(env.call(METHOD))


def _by_key(mask: Any, actions: NestedActions, name: str) -> Mapping[Any, Any] | None:
    keys = [key for key, _ in actions.children]
    if isinstance(mask, Mapping):
        if unknown := [key for key in mask if key not in keys]:
            raise InputError(f"the action mask {name} has a key {unknown[0]!r} that no action has")
        return mask
    is_by_part = isinstance(mask, tuple | list) and len(mask) == len(keys)
    if actions.container == "tuple" and is_by_part and not all(map(np.isscalar, mask)):
        return dict(enumerate(mask))
    return None


def _ravel(mask: Any, name: str) -> np.ndarray:
    if isinstance(mask, Mapping):
        raise InputError(f"the action mask {name} is {reprlib.repr(mask)}, not an array")
    is_ragged = isinstance(mask, tuple | list) or getattr(mask, "dtype", None) == np.dtype(object)
    if is_ragged and not all(map(np.isscalar, mask)):
        return np.concatenate([_ravel(part, name) for part in mask])
    return as_array(mask, _FLOAT, f"the action mask {name}").ravel()


def _expand_bits(entries: np.ndarray, is_boolean: bool) -> np.ndarray:
    """One entry for each bit → one for each of its two options.

    Booleans say which bits may be on. Numbers are Gymnasium's: 0 or 1 fixes a bit, and 2 frees it.
    """
    may_be_off = np.ones_like(entries) if is_boolean else entries != 1
    return np.column_stack([may_be_off, np.where(entries == 2, 1, entries)]).ravel()
