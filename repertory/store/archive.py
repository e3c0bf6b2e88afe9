"""The one format of stored arrays: safetensors, with a versioned and checksummed header.

The metadata entry `repertory` is a JSON object: `kind`, `format`, `sha256` and `header`.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from repertory.protos.data import Arrays
from repertory.protos.support.errors import InputError
from repertory.store.contents import MALFORMED
from repertory.store.directory import write_atomically

# Of each kind of archive.
FORMATS = {"replay": 2, "policy": 2, "checkpoint": 2, "demos": 1}


class DamagedFileError(InputError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged, or is not Repertory's: {str(cause)[:300]}")


def write_archive(path: Path, kind: str, header: dict[str, Any], arrays: Arrays) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    envelope = {"kind": kind, "format": FORMATS[kind], "header": header}
    text = json.dumps(envelope | {"sha256": _digest(envelope, arrays)})
    write_atomically(path, safetensors.numpy.save(arrays, {"repertory": text}))


def read_archive(path: Path, kind: str) -> tuple[dict[str, Any], Arrays]:
    try:
        with safe_open(path, "np") as file:
            envelope = json.loads(file.metadata()["repertory"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        digest = envelope.pop("sha256")
        intact = digest == _digest(envelope, arrays)
        found, version = str(envelope["kind"]), int(envelope["format"])
        header = dict(envelope["header"])
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (SafetensorError, *MALFORMED) as error:
        raise DamagedFileError(path, repr(error)) from None
    if not intact:
        raise DamagedFileError(path, "its checksum does not match")
    if version > FORMATS.get(found, 1):
        raise InputError(f"{path} has format {version}: it needs a newer Repertory than this")
    if found != kind:
        raise InputError(f"{path} holds a {found}, not a {kind}")
    return header, arrays


def is_intact(data: bytes) -> bool:
    """Whether these bytes are an archive that matches its checksum."""
    try:
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        envelope = json.loads(header["__metadata__"]["repertory"])
        return envelope.pop("sha256") == _digest(envelope, safetensors.numpy.load(data))
    except (SafetensorError, *MALFORMED):
        return False


def _digest(envelope: dict[str, Any], arrays: Arrays) -> str:
    digest = hashlib.sha256(json.dumps(envelope, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
