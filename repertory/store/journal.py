"""A run's history, as `metrics.jsonl` and as TensorBoard events."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from pydantic_core import from_json

from repertory.protos.support.interpreter import hidden
from repertory.store.directory import RunDirectory, open_log

with hidden("torch"):  # tensorboardX would import it for the sake of a type annotation.
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary

FORMAT = 1
OFFLINE_UPDATES = "offline_updates"


def position(record: Mapping[str, float]) -> int:
    """A record's place on a chart's axis: its env steps, after any updates that were offline."""
    return int(record["env_steps"] + record.get(OFFLINE_UPDATES, 0))


class Journal:
    """Appends records to a run's journal, and flushes each as it is written."""

    def __init__(self, directory: RunDirectory) -> None:
        self._file = open_log(directory.journal)
        # The writer without a thread, so that a full disk is an error here and not a hang.
        self._events = EventsWriter(str(directory.path / "events"), f".{time.time_ns()}")

    def write(self, env_steps: int, values: dict[str, float]) -> None:
        record = {"format": FORMAT, "env_steps": env_steps} | values
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        event = Event(wall_time=time.time(), step=position(record), summary=Summary(value=scalars))
        self._events.write_event(event)
        self._events.flush()

    def close(self) -> None:
        for stream in self._file, self._events:
            with suppress(OSError):  # Everything was flushed as it was written, or failed then.
                stream.close()


def parse_records(lines: Iterable[bytes]) -> Iterator[dict[str, float]]:
    """Every whole record, one at a time. Where `wall_s` falls, a resume went back to that time."""
    for line in lines:
        try:
            record = from_json(line)  # Several times quicker than the json module.
        except ValueError:  # A crash cut it short.
            continue
        if isinstance(record, dict) and isinstance(record.get("wall_s"), int | float):
            yield record


def read_journal(path: Path) -> list[dict[str, float]]:
    """All records at once, without cut lines or the steps that a resume went back on."""
    records: list[dict[str, float]] = []
    with suppress(FileNotFoundError), path.open("rb") as file:
        for record in parse_records(file):
            while records and records[-1]["wall_s"] > record["wall_s"]:
                records.pop()
            records.append(record)
    return records
