"""Turns a missing optional package into the command that installs it."""

import re
import shlex
from importlib import metadata
from importlib.util import find_spec

from repertory.protos.support.errors import InputError, users_frames

_EXTRA_OF_PACKAGE = {
    "ale_py": "atari",
    "av": "video",
    "box2d": "box2d",
    "bsuite": "bsuite",
    "dm_control": "dm-control",
    "envpool": "envpool",
    "gymnax": "gymnax",
    "h5py": "minari",
    "matplotlib": "plot",
    "minari": "minari",
    "minatar": "minatar",
    "mlflow": "mlflow",
    "mujoco": "mujoco",
    "mujoco_playground": "playground",
    "onnx": "onnx",
    "onnxscript": "onnx",
    "opencv": "atari",
    "pettingzoo": "pettingzoo",
    "pygame": "video",
    "wandb": "wandb",
}


def require(*packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise missing_extra(ImportError(f"{package} is not installed"))


def missing_extra(cause: Exception) -> InputError:
    """Names the install command, if the cause mentions a package of one of our extras."""
    words = re.findall(r"\w+", str(cause).lower())
    if named := [word for word in words if word in _EXTRA_OF_PACKAGE]:
        # Several extras bring pygame, and Gymnasium goes on to name the one that it is for.
        owner = next((word for word in named if word != "pygame"), "pygame")
        return InputError(f"this needs {named[0]}. Run: {_command(_EXTRA_OF_PACKAGE[owner])}")
    return InputError(f"{cause}{users_frames(cause) if isinstance(cause, ImportError) else ''}")


def _command(extra: str) -> str:
    in_checkout = f'pip install ".[{extra}]"'
    try:
        declared = metadata.requires("repertory") or []
    except metadata.PackageNotFoundError:
        return f"{in_checkout} in Repertory's checkout"
    # The packages by their own names, which works however Repertory was installed.
    marker = re.compile(rf"extra == ['\"]{extra}['\"]")
    needed = [line.partition(";")[0].strip() for line in declared if marker.search(line)]
    return f"pip install {shlex.join(needed)} (or {in_checkout} in Repertory's checkout)"
