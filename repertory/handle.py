"""A handle with which Python steers a live run, from its callback or from another process."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
from pydantic_core import PydanticSerializationError, to_jsonable_python

from repertory.config.layers import Layer, as_layer, merge, parse_assignments
from repertory.protos.support import arguments
from repertory.protos.support.errors import InputError


class Channel(Protocol):
    """The way to the run."""

    def status(self) -> dict[str, Any]: ...

    def change(self, asked: Layer) -> None: ...

    def pause(self, is_paused: bool) -> None: ...

    def stop(self) -> None: ...


class RunHandle:
    """A live run, as `connect` gives it, and as a callback finds it in `report.run`."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def status(self) -> dict[str, Any]:
        """The keys of `summary.json`."""
        return self._channel.status()

    def set(self, *settings: str | Mapping[str, Any], **sections: Any) -> None:
        """Changes settings: all of them, or with `InputError`, none. These say the same:

        run.set(algo={"lr": 1e-4}), run.set({"algo.lr": 1e-4}) and run.set("algo.lr=1e-4")
        """
        layers = (
            parse_assignments([each]) if isinstance(each, str) else _by_section(each)
            for each in (*settings, sections)
        )
        self._channel.change(_as_json(merge(*layers)))

    def scale(self, actors: int | Literal["auto"]) -> None:
        """Sets the number of actors, which may be 0."""
        self.set(actors={"count": actors})

    def pause(self) -> None:
        """Saves the run, and holds it and its time limit until `resume`."""
        self._channel.pause(True)

    def resume(self) -> None:
        self._channel.pause(False)

    def stop(self) -> None:
        """Asks the run to save and end, and does not wait for that."""
        self._channel.stop()


def connect(
    run: str | os.PathLike[str],
    *,
    certificate: str | os.PathLike[str] | None = None,
    no_tls: bool = False,
) -> RunHandle:
    """`run` is a run directory, or the HOST:PORT of a live run whose token is in `REPERTORY_TOKEN`.
    The other two are as for the commands."""
    from repertory.control.client import RunClient

    return RunHandle(RunClient(os.fspath(run), Path(certificate) if certificate else None, no_tls))


def _by_section(given: Mapping[str, Any]) -> Layer:
    """Its keys are sections, or whole names such as `algo.lr`."""
    layers = []
    for path, value in given.items():
        section, *keys = str(path).split(".", 2)
        for key in reversed(keys):
            value = {key: value}
        layers.append(as_layer({section: value}))
    return merge(*layers)


def _as_json(layer: Layer) -> Layer:
    try:
        for own in layer.values():
            if isinstance(given := own.get("attributes"), Mapping):
                # A number that a curriculum has computed stays readable in the run's files.
                plain = {k: v.item() if isinstance(v, np.number) else v for k, v in given.items()}
                own["attributes"] = arguments.encode(plain)
        return to_jsonable_python(layer, fallback=lambda value: value.tolist())
    except (AttributeError, ValueError, PydanticSerializationError) as error:
        raise InputError(f"the change holds a value that cannot be sent: {error}") from None
