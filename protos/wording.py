"""An `EnvSpec` in words: how each part is read, and how two specs differ."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from repertory.protos.actions import ActionPart, BoxActions, action_parts, subscripts
from repertory.protos.spec import EnvSpec, Leaf
from repertory.protos.support.errors import InputError, warn_once

MAX_LINES = 6
_MAX_LISTED = 8


def numbers(values: Sequence[float]) -> str:
    """Short, and different for different values."""
    texts = [f"{value + 0:.7g}" for value in values]
    if len(set(texts)) == 1:
        return texts[0]
    if len(texts) > _MAX_LISTED:
        texts[3:] = [f"… #{hashlib.sha256(str(texts).encode()).hexdigest()[:6]}"]
    return f"[{', '.join(texts)}]"


def describe_reading(
    spec: EnvSpec, ignored: Sequence[str] = (), stretched: bool = True
) -> list[str]:
    """A few lines for the start of a run."""
    lines = _abridged([f"{leaf.name}: {_leaf(leaf, stretched)}" for leaf in spec.leaves])
    if ignored:
        lines.append(f"ignored: {', '.join(ignored)}")
    lines += _abridged([f"{name}: {text}" for name, text in _actions(spec).items()])
    if spec.mask:
        lines.append(f"legal actions: from {spec.mask.name}")
    if spec.game:
        lines.append(
            "self-play: the policy takes each seat in turn. An env step is one of its moves"
        )
    elif spec.is_multi_agent:
        lines.append("agents share one policy. An episode's return is the mean over its agents")
    return lines


def differences(found: EnvSpec, expected: EnvSpec) -> Iterator[str]:
    """Those that change what a network is given, or what its actions mean."""
    found = found.read_like(expected)
    for here, there in (
        [{leaf.name: _leaf(leaf) for leaf in spec.leaves} for spec in (found, expected)],
        [_actions(spec) for spec in (found, expected)],
    ):
        if list(here) != list(there):
            yield f"it has {_abridged_names(here, there)}, not {_abridged_names(there, here)}"
        for name in here:
            if there.get(name, here[name]) != here[name]:
                yield f"{name} is {here[name]}, not {there[name]}"
    if found.frame_stack != expected.frame_stack:
        yield f"it stacks {found.frame_stack} frames, not {expected.frame_stack}"
    if found.is_multi_agent != expected.is_multi_agent:
        yield "only one of them has many agents"


def bound_differences(found: EnvSpec, expected: EnvSpec) -> Iterator[str]:
    """Of observations, which are scaled by the values seen and not by their bounds."""
    known = {leaf.path: leaf.bounds for leaf in expected.leaves}
    for leaf in found.leaves:
        if leaf.bounds and (before := known.get(leaf.path)) and before != leaf.bounds:
            yield f"{leaf.name} has the bounds {leaf.bounds}, not {before}"


def require_same_spaces(found: EnvSpec, expected: EnvSpec, owner: str) -> None:
    opening = f"the environment's spaces differ from those of {owner}: "
    if changes := list(differences(found, expected)):
        raise InputError(opening + "; ".join(_abridged(changes)))
    if changes := list(bound_differences(found, expected)):
        warn_once(opening.capitalize() + "; ".join(_abridged(changes)), topic=opening)


def _leaf(leaf: Leaf, stretched: bool = True) -> str:
    shaped = f" of shape {leaf.shape}" if len(leaf.shape) > 1 else ""
    if leaf.kind == "image":
        channels, height, width = leaf.planes
        order = "" if len(leaf.shape) == 2 else " last" if leaf.channels_last else " first"
        scale = (
            "scaled by the values seen" if leaf.is_fitted and stretched else "divided by its bound"
        )
        text = (
            f"a {height}×{width} image with {_count(channels, 'channel')}{order}, "
            f"{leaf.dtype} up to {leaf.peak:g}, {scale}"
        )
    elif leaf.kind == "categorical":
        text = f"{_options(leaf.sizes, leaf.starts, 'category')}{shaped}, one-hot"
    else:
        text = _count(leaf.width, "number" if leaf.kind == "real" else "bit") + shaped
    return text + ", for critics only" * leaf.is_critic_only


def _actions(spec: EnvSpec) -> dict[str, str]:
    return {subscripts("action", path): _action(part) for path, part in action_parts(spec.actions)}


def _action(part: ActionPart) -> str:
    shaped = f" of shape {part.shape}" if len(part.shape) > 1 else ""
    if not isinstance(part, BoxActions):
        return _options(part.choices, part.starts, "discrete action") + shaped
    if not part.amounts:
        return "empty"
    kind = f"rounded to {part.dtype}" if part.is_rounded else part.dtype
    span = f"from {numbers(part.low)} to {numbers(part.high)}"
    return f"{_count(part.amounts, 'continuous action')}{shaped} {span}, {kind}"


def _options(sizes: Sequence[int], starts: Sequence[int], noun: str) -> str:
    lasts = [start + size - 1 for start, size in zip(starts, sizes, strict=True)]
    return f"{_count(len(sizes), noun)} from {numbers(starts)} to {numbers(lasts)}"


def _count(count: int, noun: str) -> str:
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def _abridged(lines: list[str]) -> list[str]:
    if len(lines) <= MAX_LINES:
        return lines
    return [*lines[: MAX_LINES - 1], f"and {len(lines) - MAX_LINES + 1} more"]


def _abridged_names(own: dict[str, str], other: dict[str, str]) -> str:
    """From the first place where the two differ."""
    pairs = enumerate(zip_longest(own, other))
    first = next(place for place, (one, another) in pairs if one != another)
    return ", ".join(_abridged(list(own)[max(0, first - 1) :]))
