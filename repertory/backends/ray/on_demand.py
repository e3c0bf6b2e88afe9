"""Starts a server only once something calls its port. The caller must try again, as Ray does.

python -SP on_demand.py PORT PROGRAM ARGS
"""

import os
import socket
import sys
from contextlib import suppress

if __name__ == "__main__":
    _, port, *command = sys.argv
    with suppress(OSError), socket.create_server(("127.0.0.1", int(port))) as listener:
        listener.accept()[0].close()
    os.execv(command[0], command)
