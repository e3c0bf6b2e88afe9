"""Makes sure that an embedded Ray's processes end with the run, even when the driver is killed.

`ray.shutdown` does not wait for workers or their children, and once the head is dead, agents and
starting workers go on calling it for a minute. So this file also runs as a small process that
waits for the driver to end, and then kills whatever inherited the run's mark.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_VARIABLE = "REPERTORY_EMBEDDED_RAY"
_WAIT_S = 10.0


@contextmanager
def reaping() -> Iterator[dict[str, str]]:
    """Gives the environment variables that mark a process and its descendants."""
    mark = os.urandom(16).hex()
    # A session of its own keeps it from the terminal's signals.
    command = [sys.executable, "-P", __file__, mark]
    reaper = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        # Without the second, Ray's process titles overwrite the environment.
        yield {_VARIABLE: mark, "SPT_NOENV": "1"}
    finally:
        with suppress(subprocess.TimeoutExpired):
            # A line, since a child that the driver has forked would hold the pipe open.
            reaper.communicate(b"\n", timeout=2 * _WAIT_S)


def _reap(mark: str) -> None:
    import psutil

    deadline, doomed = time.monotonic() + _WAIT_S, set()
    while time.monotonic() < deadline:
        running = False
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                # A dying process has no environment any more.
                if process in doomed or process.environ().get(_VARIABLE) == mark:
                    doomed.add(process)
                    process.kill()
                    running |= process.status() != psutil.STATUS_ZOMBIE
        if not running:
            return
        time.sleep(0.02)


if __name__ == "__main__":
    sys.stdin.readline()
    _reap(sys.argv[1])
