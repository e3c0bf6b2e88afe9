"""A policy as one ONNX file: raw observations in, actions in the environment's units out."""

import logging
import os
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from protos.spec import VECTOR, BoxActions, Leaf
from protos.support.errors import InputError
from protos.support.extras import require
from repertory.policy import Policy
from repertory.store.directory import write_output

OPSET = 18


class _Deployed(nn.Module):
    """Does in tensors what `actors.encoding` does in arrays, around the policy's network."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._spec = policy.stored.spec
        self.scaler, self.network = policy.acting.scaler, policy.acting.network
        self._generator = torch.Generator()

    def forward(self, leaves: list[Tensor]) -> Tensor:
        spec = self._spec
        vector, images = [], []
        for leaf, values in zip(spec.leaves, leaves, strict=True):
            values = (values if spec.frame_stack > 1 else values[:, None]).float()
            if leaf.kind == "image":
                planes = values.movedim(-1, -3) if leaf.channels_last else values
                images.append(planes.reshape(values.shape[0], -1, *leaf.planes[1:]))
            else:
                flat = values.reshape(values.shape[0], spec.frame_stack, -1)
                vector.append(_one_hot(leaf, flat) if leaf.sizes else flat)
        obs = dict(zip(spec.images, images, strict=True))
        if vector:
            obs[VECTOR] = torch.cat(vector, dim=2).flatten(1)
        action = self.network.act(self.scaler(obs), 0.0, self._generator)
        if not isinstance(spec.actions, BoxActions):
            return action + spec.actions.start
        low, high = torch.tensor(spec.actions.low), torch.tensor(spec.actions.high)
        scaled = ((high + low) / 2 + (high - low) / 2 * action).maximum(low).minimum(high)
        return scaled.reshape(action.shape[0], *spec.actions.shape)


def _one_hot(leaf: Leaf, values: Tensor) -> Tensor:
    """[B, frames, elements] → [B, frames, leaf.width]."""
    columns = [
        (element, float(start + offset))
        for element, (start, size) in enumerate(zip(leaf.starts, leaf.sizes, strict=True))
        for offset in range(size)
    ]
    elements, categories = map(torch.tensor, zip(*columns, strict=True))
    return (values.index_select(2, elements) == categories).float()


def export_onnx(policy: Policy, path: str | os.PathLike[str]) -> dict[str, str]:
    """Writes the model, and returns a description of each of its inputs by name.

    There is one input for each array of the observation, `obs` or `obs.KEY.KEY`, with a batch
    axis first. With `env.frame_stack`, the frames follow on a second axis, oldest first.
    """
    require("onnx", "onnxscript")
    spec = policy.stored.spec
    frames = (spec.frame_stack,) if spec.frame_stack > 1 else ()
    examples = {
        ".".join(map(str, ("obs", *leaf.path))): torch.zeros(
            2, *frames, *leaf.shape, dtype=getattr(torch, leaf.dtype)
        )
        for leaf in spec.leaves
    }
    batch = torch.export.Dim("batch")
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    try:
        logger.setLevel(logging.ERROR)  # It warns of torchvision's absence, among other things.
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Deployed(policy).eval(),
                (list(examples.values()),),
                input_names=list(examples),
                output_names=["action"],
                dynamic_shapes=([{0: batch}] * len(examples),),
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
        name: f"{leaf.dtype} [{', '.join(map(str, ('batch', *frames, *leaf.shape)))}]"
        for name, leaf in zip(examples, spec.leaves, strict=True)
    }
