"""A policy as one ONNX file: raw observations in, actions in the environment's units out."""

import logging
import math
import os
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from repertory.actors.envs.action_codec import middle_and_radius
from repertory.learner.torch_state import torch_defaults
from repertory.policy import Policy
from repertory.protos.actions import ActionPart, BoxActions, action_columns, action_parts, dotted
from repertory.protos.spec import MASK, STATE, VECTOR, EnvSpec, Leaf
from repertory.protos.support.errors import InputError
from repertory.protos.support.extras import require
from repertory.store.directory import write_output

OPSET = 18
MASK_INPUT, NEXT_STATE = "action_mask", "next_state"


class _Deployed(nn.Module):
    """Does in tensors what `actors.envs` does in arrays, around the policy's network."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._spec = policy.stored.spec.for_policy()
        self.scaler, self.network = policy.acting.scaler, policy.acting.network
        self._acting = policy.acting

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        spec, mask_leaves = self._spec, _mask_leaves(self._spec)
        state = {STATE: inputs[-1]} if self._acting.state_size else {}
        vector, images, mask = [], [], list(inputs[len(spec.leaves) : len(inputs) - len(state)])
        for leaf, values in zip(spec.leaves, inputs, strict=False):
            values = (values if spec.frame_stack > 1 else values[:, None]).float()
            flat = values.reshape(values.shape[0], spec.frame_stack, -1)
            if leaf.kind == "image":
                planes = values.movedim(-1, -3) if leaf.channels_last else values
                images.append(planes.reshape(values.shape[0], -1, *leaf.planes[1:]))
            else:
                vector.append(_one_hot(leaf, flat) if leaf.sizes else flat)
            if leaf in mask_leaves:
                mask.append(flat[:, -1])
        obs = dict(zip(spec.images, images, strict=True))
        if vector:
            obs[VECTOR] = torch.cat(vector, dim=2).flatten(1)
        if mask:
            obs[MASK] = torch.cat(mask, dim=1)
        action, *next_state = self._acting.outputs(obs | state, 0.0)
        table = action.reshape(action.shape[0], -1)
        return [
            _decode(part, table[:, columns]).reshape(table.shape[0], *part.shape)
            for _, part, columns in action_columns(spec.actions)
            if part.size
        ] + next_state


def _mask_leaves(spec: EnvSpec) -> list[Leaf]:
    """The leaves of the observation that make up its action mask, with an entry for each option.
    Where there are none, a mask is an input of its own."""
    if spec.mask is None or spec.mask.place != "obs":
        return []
    path = spec.mask.path
    leaves = [leaf for leaf in spec.leaves if leaf.path[: len(path)] == path]
    keys = [leaf.path[len(path) :] for leaf in leaves]
    parts = [key for key, part in action_parts(spec.actions) if part.choices]
    is_in_order = len(leaves) == 1 or len(parts) == 1 or keys == parts
    is_whole = sum(math.prod(leaf.shape) for leaf in leaves) == sum(spec.actions.choices)
    return leaves if is_in_order and is_whole else []


def _one_hot(leaf: Leaf, values: Tensor) -> Tensor:
    """[B, frames, elements] → [B, frames, leaf.width]."""
    columns = [
        (element, float(start + offset))
        for element, (start, size) in enumerate(zip(leaf.starts, leaf.sizes, strict=True))
        for offset in range(size)
    ]
    elements, categories = map(torch.tensor, zip(*columns, strict=True))
    return (values.index_select(2, elements) == categories).float()


def _decode(part: ActionPart, values: Tensor) -> Tensor:
    """Its columns of an internal action → the environment's units."""
    if not isinstance(part, BoxActions):
        return values.long() + torch.tensor(part.starts)
    middle, radius = (torch.tensor(each.tolist()) for each in middle_and_radius(part))
    scaled = (middle + radius * values).clamp(torch.tensor(part.low), torch.tensor(part.high))
    return scaled.round().long() if part.is_rounded else scaled


def output_names(policy: Policy) -> list[str]:
    """One for each array of the action, and with memory, the next state."""
    parts = action_parts(policy.stored.spec.actions)
    names = [dotted("action", *path) for path, part in parts if part.size]
    return names + [NEXT_STATE] * bool(policy.acting.state_size)


def export_onnx(policy: Policy, path: str | os.PathLike[str]) -> dict[str, str]:
    """Writes the model, and returns a description of each of its inputs by name.

    There is one input for each array of the observation, `obs` or `obs.KEY.KEY`, with a batch
    axis first. With `env.frame_stack`, the frames follow on a second axis, oldest first. An action
    mask that is not among them is the input `action_mask`. With `algo.memory`, `state` takes zeros
    at an episode's start, and after that the last output `next_state`.
    """
    require("onnx", "onnxscript")
    spec = policy.stored.spec.for_policy()
    frames = (spec.frame_stack,) if spec.frame_stack > 1 else ()
    inputs = {
        dotted("obs", *leaf.path): (leaf.dtype, (*frames, *leaf.shape)) for leaf in spec.leaves
    }
    if spec.mask and not _mask_leaves(spec):
        inputs[MASK_INPUT] = "float32", (sum(spec.actions.choices),)
    if size := policy.acting.state_size:
        inputs[STATE] = "float32", (size,)
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    try:
        logger.setLevel(logging.ERROR)  # It warns of torchvision's absence, among other things.
        with warnings.catch_warnings(action="ignore"), torch_defaults():
            examples = [
                torch.zeros(2, *shape, dtype=getattr(torch, dtype))
                for dtype, shape in inputs.values()
            ]
            program = torch.onnx.export(
                _Deployed(policy).eval(),
                (examples,),
                input_names=list(inputs),
                output_names=output_names(policy),
                dynamic_shapes=([{0: torch.export.Dim("batch")}] * len(inputs),),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot export this policy's network: {cause}") from None
    finally:
        logger.setLevel(level)
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with this machine's paths in them.
    write_output(Path(path), model.SerializeToString())
    return {
        name: f"{dtype} [{', '.join(map(str, ('batch', *shape)))}]"
        for name, (dtype, shape) in inputs.items()
    }
