"""A run's history, as `metrics.jsonl` and as TensorBoard events."""

import json
import time
from contextlib import suppress
from pathlib import Path

from repertory.runtime.imports import hidden
from repertory.store.directory import RunDirectory

with hidden("torch"):  # tensorboardX would import it for the sake of a type annotation.
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary

FORMAT = 1


class Journal:
    def __init__(self, directory: RunDirectory) -> None:
        self._file = directory.journal.open("a+b")
        if self._file.tell():
            self._file.seek(-1, 2)
            if self._file.read(1) != b"\n":  # A crash cut the last line short.
                self._file.write(b"\n")
        # The writer without a thread, so that a full disk is an error here and not a hang.
        self._events = EventsWriter(str(directory.path / "events"), f".{time.time_ns()}")

    def write(self, env_steps: int, values: dict[str, float]) -> None:
        record = {"format": FORMAT, "env_steps": env_steps} | values
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        summary = Summary(value=scalars)
        self._events.write_event(Event(wall_time=time.time(), step=env_steps, summary=summary))
        self._events.flush()

    def close(self) -> None:
        for stream in self._file, self._events:
            with suppress(OSError):  # Everything was flushed as it was written, or failed then.
                stream.close()


def read_journal(path: Path) -> list[dict[str, float]]:
    """The records in order, without cut lines or the steps that a resume went back on."""
    records: list[dict[str, float]] = []
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError):
                record = json.loads(line)
                while records and records[-1]["wall_s"] > record["wall_s"]:
                    records.pop()
                records.append(record)
    return records
