"""The process that sends one run's journal to one tracker: `python -m ...follower NAME DIR`.

The driver writes how the run ended to its input. If that closes with nothing, the driver has died.
"""

import itertools
import json
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from repertory.config.files import read_config
from repertory.monitor.trackers.clients import CLIENTS, Client, Tracked
from repertory.monitor.trackers.sink import LAST_WAIT_S, position_file, sent_bytes
from repertory.store.directory import RunDirectory, write_atomically
from repertory.store.journal import parse_records

SEND_EVERY_S, RETRY_AFTER_S = 2.0, 5.0
RECORDS_AT_ONCE = 50
# They say nothing of learning, and may hold credentials.
_PRIVATE_SECTIONS = ("cluster.", "checkpoint.", "metrics.")


class Follower:
    """Keeps its place in the journal on disk, so that a resume sends only what is missing."""

    def __init__(self, name: str, directory: RunDirectory) -> None:
        self._name = name
        self._directory = directory
        self._client: Client | None = None
        self._has_ended = threading.Event()
        self._status = "lost"

    def play(self) -> None:
        threading.Thread(target=self._await_end, daemon=True).start()
        while True:
            is_last = self._has_ended.is_set()
            try:
                client = self._client = self._client or CLIENTS[self._name](self._tracked())
                while self._send_some(client):
                    pass
                if is_last:
                    client.finish(self._status)
                    return
            except Exception:
                traceback.print_exc()
                if is_last:
                    sys.exit(1)
                self._has_ended.wait(RETRY_AFTER_S)
            self._has_ended.wait(SEND_EVERY_S)

    def _tracked(self) -> Tracked:
        values = read_config(self._directory.config).values
        settings = {key: v for key, v in values.items() if not key.startswith(_PRIVATE_SECTIONS)}
        settings["env.kwargs"] = _without_text(settings.get("env.kwargs", {}))
        for wrapper in settings.get("env.wrappers", ()):
            wrapper["kwargs"] = _without_text(wrapper.get("kwargs", {}))
        return Tracked(self._directory, str(self._directory.contents().identity()), settings)

    def _send_some(self, client: Client) -> bool:
        """Returns whether there was anything."""
        start = sent_bytes(self._directory, self._name)
        with self._directory.journal.open("rb") as file:
            file.seek(start)
            lines = [line for line in itertools.islice(file, RECORDS_AT_ONCE) if line[-1:] == b"\n"]
        records = [
            {key: value for key, value in record.items() if key != "format" and value is not None}
            for record in parse_records(lines)
        ]
        if records:
            client.send(records)
        if lines:
            position = json.dumps({"sent_bytes": start + sum(map(len, lines))}).encode()
            write_atomically(position_file(self._directory, self._name), position, durable=False)
        return bool(lines)

    def _await_end(self) -> None:
        self._status = os.read(0, 100).decode() or self._status
        self._has_ended.set()
        time.sleep(LAST_WAIT_S)
        os.killpg(0, signal.SIGKILL)  # With whatever the client has started.


def _without_text(value: Any) -> Any:
    """Text in kwargs may be a key or a password. Numbers are what runs are compared by."""
    if isinstance(value, dict):
        return {key: _without_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_text(item) for item in value]
    return value if isinstance(value, int | float | None) else "(hidden)"


if __name__ == "__main__":
    os.nice(10)
    Follower(sys.argv[1], RunDirectory(Path(sys.argv[2]))).play()
