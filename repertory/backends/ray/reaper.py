"""Makes sure that an embedded Ray's processes end with the run, even when the driver is killed.

`ray.shutdown` does not wait for workers or their children, and once the head is dead, agents and
starting workers go on calling it for a minute. So this file also runs as a small process that
waits for the driver to end, and then kills whatever inherited the run's mark.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress

_VARIABLE = "REPERTORY_EMBEDDED_RAY"
_WAIT_S = 10.0


class Reaper:
    def __init__(self) -> None:
        self._mark = os.urandom(16).hex()
        # Marks a process and its descendants. Without the second, Ray's titles overwrite the first.
        self.environment = {_VARIABLE: self._mark, "SPT_NOENV": "1"}
        # A session of its own keeps it from the terminal's signals.
        command = [sys.executable, "-P", __file__, self._mark]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)

    def close(self) -> None:
        """A driver that is alive does the work itself, which is quicker."""
        _reap(self._mark)
        with self._process:
            self._process.kill()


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
        time.sleep(0.005)


if __name__ == "__main__":
    sys.stdin.read()
    _reap(sys.argv[1])
