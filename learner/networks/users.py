"""Builds the user's own networks, and refuses those that could not be trained or published."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from repertory.learner.footprint import UserWeights
from repertory.learner.settings import AlgorithmSettings, CriticSettings
from repertory.learner.sizes import body_outputs, critic_outputs, encoded
from repertory.learner.torch_state import seeded_initializers
from repertory.protos.spec import EnvSpec, Shapes
from repertory.protos.support.errors import InputError, users_frames
from repertory.protos.support.references import find_callable, users_modules_first


def import_networks(settings: AlgorithmSettings) -> None:
    """Before anything that such an import could disturb, by seeding or by torch's defaults."""
    for key in "policy", "critic":
        if reference := getattr(settings, key, None):
            find_callable(reference, f"algo.{key}")


def user_module(
    reference: str, setting: str, shapes: Shapes, outputs: int, *sizes: int
) -> nn.Module:
    """Calls `factory(shapes, *sizes, outputs)` and tries the module on a blank batch."""
    factory = find_callable(reference, setting)
    try:
        with users_modules_first():
            module = factory(dict(shapes), *sizes, outputs)
        shape = tuple(_try(module, shapes, sizes, torch.zeros).shape)
    except Exception as error:
        raise InputError(
            f"{setting}: {reference} failed on observations of shapes {shapes}: {error!r}"
            + users_frames(error)
        ) from None
    if shape != (2, outputs):
        raise InputError(f"{setting}: {reference} must return [B, {outputs}], not {list(shape)}")
    return module


def count_user_weights(spec: EnvSpec, settings: AlgorithmSettings) -> UserWeights:
    """Builds each of the user's modules once, and drops it."""
    counts = {}
    for key, build, _ in _recipes(spec, settings):
        with seeded_initializers(0):
            counts[key] = sum(parameter.numel() for parameter in build().parameters())
    return UserWeights(**counts)


def check_user_networks(spec: EnvSpec, settings: AlgorithmSettings) -> None:
    """Every process builds its own copy, and gets only the `state_dict`. So two builds must share
    nothing that is trained, and be one function once they have the same state."""
    for key, build, run in _recipes(spec, settings):
        opening = f"algo.{key}: {getattr(settings, key)}"
        with seeded_initializers(0):
            first, second = build(), build()
            shared = {parameter.data_ptr() for parameter in second.parameters()}
            for name, parameter in first.named_parameters():
                if parameter.requires_grad and parameter.numel() and parameter.data_ptr() in shared:
                    raise InputError(
                        f"{opening} shares the parameter {name} with other networks, and each has "
                        "its own optimiser and targets. Build new layers in each call, or freeze "
                        "the shared ones with requires_grad_(False)"
                    )
            for name in _unregistered(first, nn.Module | nn.Parameter):
                raise InputError(
                    f"{opening} keeps layers in `{name}`, where torch does not know of them, so "
                    "they would be neither trained nor saved. Use nn.ModuleList, nn.ModuleDict or "
                    "nn.ParameterList"
                )
            second.load_state_dict(first.state_dict())
        if not torch.allclose(run(first), run(second), atol=1e-5, equal_nan=True):
            suspects = " or ".join(f"`{name}`" for name in _unregistered(first, Tensor))
            if suspects or torch.allclose(run(first), run(first), atol=1e-5, equal_nan=True):
                raise InputError(
                    f"{opening} depends on random values that are not in its state_dict"
                    f"{suspects and f', perhaps {suspects}'}, so each process would have other "
                    "ones. Keep them with register_buffer, or in an nn.ModuleList"
                )


_Recipe = tuple[str, Callable[[], nn.Module], Callable[[nn.Module], Tensor]]


def _recipes(spec: EnvSpec, settings: AlgorithmSettings) -> Iterator[_Recipe]:
    """For each of the user's networks: its key, how to build it, and how to run it."""
    spec = encoded(spec, settings)

    def recipe(key: str, shapes: Shapes, outputs: int, *sizes: int) -> _Recipe:
        def run(module: nn.Module) -> Tensor:
            with seeded_initializers(0):
                return _try(module, shapes, sizes, torch.rand)

        reference = getattr(settings, key)
        return key, partial(user_module, reference, f"algo.{key}", shapes, outputs, *sizes), run

    if settings.policy:
        yield recipe("policy", spec.shapes, body_outputs(spec, settings))
    if isinstance(settings, CriticSettings) and settings.critic:
        outputs = critic_outputs(spec, settings)
        yield recipe("critic", spec.critic_shapes, outputs, spec.actions.amounts)


def _try(
    module: nn.Module, shapes: Shapes, sizes: tuple[int, ...], fill: Callable[..., Tensor]
) -> Tensor:
    """On a batch of two."""
    obs = {name: fill(2, *shape) for name, shape in shapes.items()}
    with torch.no_grad(), _evaluating(module):
        return module(obs, *(fill(2, size) for size in sizes))


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Afterwards each part is in the mode that the user left it in."""
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for part, is_training in modes.items():
            part.training = is_training


def _unregistered(module: nn.Module, kind: Any) -> Iterator[str]:
    """The plain attributes that hold such an object, with tensors that the module does not list."""
    known = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}

    def holds(value: Any, depth: int = 0) -> bool:
        if isinstance(value, kind):
            own = value.parameters() if isinstance(value, nn.Module) else [value]
            return any(id(t) not in known and (kind is Tensor or t.requires_grad) for t in own)
        items = value.values() if isinstance(value, dict) else value
        is_container = isinstance(value, list | tuple | set | dict)
        return is_container and depth < 4 and any(holds(item, depth + 1) for item in items)

    for prefix, part in module.named_modules():
        for name, value in vars(part).items():
            if name not in ("_modules", "_parameters") and holds(value):
                yield f"{prefix}.{name}".lstrip(".")
