"""Stands in for `python SCRIPT ARGS`: has the fork server run the script, or else runs it itself.

    python -S -P fork_client.py ADDRESS SCRIPT ARGS

It starts once for each worker, so it imports little.
"""

import marshal
import os
import socket
import struct
import sys

# A server that is this slow has a cold disk, and an ordinary start will be no slower.
WAIT_S = 30.0


def interpreter() -> bytes:
    """A fork can stand in only for a process that would load the same code."""
    read_at_start = (os.environ.get(name, "") for name in ("PYTHONPATH", "LD_LIBRARY_PATH"))
    return os.fsencode("\0".join([sys.executable, *read_at_start]))


def is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("3I", credentials)[1] == os.geteuid())


def _hand_over(connection: socket.socket, address: str, command: list[str]) -> bool:
    """The fork speaks first, so a client that gives up has asked for nothing."""
    connection.settimeout(WAIT_S)
    try:
        connection.connect(f"\0{address}")
        if not is_own_user(connection) or connection.recv(2**17) != interpreter():
            return False
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(marshal.dumps((command, dict(os.environ), os.getcwd())))  # noqa: PTH109
        connection.shutdown(socket.SHUT_WR)
    except OSError:
        return False
    return True


def main(address: str, *command: str) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        if _hand_over(connection, address, list(command)):
            # Whoever started this process takes its end for the script's.
            connection.settimeout(None)
            connection.recv(1)
            return
    os.execv(sys.executable, [sys.executable, "-u", *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
