"""Run on a test host: writes what its link carries to a file, until standard input closes."""

import select
import socket
import sys
from pathlib import Path

ALL_PROTOCOLS = socket.htons(3)

if __name__ == "__main__":
    with (
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW, ALL_PROTOCOLS) as link,
        Path(sys.argv[1]).open("wb") as file,
    ):
        link.setsockopt(socket.SOL_SOCKET, 33, 2**26)  # SO_RCVBUFFORCE, so that none is dropped.
        link.bind(("eth0", 0))
        print("ready", flush=True)
        while link in select.select([link, sys.stdin], [], [])[0]:
            file.write(link.recv(2**17))
