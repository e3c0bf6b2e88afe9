"""The commands that give other programs TLS: `certificate` and `ray-tls`."""

import shlex
import socket
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

from repertory.cli.control import Run
from repertory.protos.support.errors import InputError

# Every node must arrive at the same authority, and Ray's tokens are too random to need a salt.
_RAY_SALT = b"repertory-ray-ca"


def certificate(run: Run) -> None:
    """Print the certificate of a live run or shard, once it has proved that it knows the token.

    A gRPC client of your own can trust it, for the name `repertory`, until that server ends.
    """
    from repertory.control.client import RunClient

    if (pem := RunClient(run, no_tls=True).certificate()) is None:
        raise InputError(f"{run} speaks clear text, and has no certificate")
    print(pem.decode(), end="")


def ray_tls(
    hosts: Annotated[
        list[str] | None,
        Argument(metavar="[HOST]...", help="Addresses or names of this node that it cannot see."),
    ] = None,
) -> None:
    """Prepare this node for Ray's own TLS: `ray get-auth-token | repertory ray-tls`.

    Nodes that have the same token then trust each other and nobody else. Source ~/.ray/tls/env
    before `ray start`, and wherever a program joins the cluster.
    """
    import psutil

    from repertory.protos import proofs
    from repertory.store.directory import write_atomically

    token = "" if sys.stdin.isatty() else sys.stdin.readline(4096).strip()
    if len(token) < 32:
        raise InputError("ray-tls needs Ray's token, of 32 characters or more, on standard input")
    own = (
        entry.address.partition("%")[0]
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    )
    names = dict.fromkeys(["localhost", socket.gethostname(), *own, *(hosts or ())])
    node = proofs.issue_certificate(token, _RAY_SALT, names)
    files = {
        "RAY_TLS_CA_CERT": ("ca.pem", proofs.make_certificate(token, _RAY_SALT).certificate),
        "RAY_TLS_SERVER_CERT": ("certificate.pem", node.certificate),
        "RAY_TLS_SERVER_KEY": ("key.pem", node.private_key),
    }
    # Nodes may share a home directory, so each has its own folder, and the script finds it.
    root, host = Path.home() / ".ray" / "tls", socket.gethostname()
    (root / host).mkdir(parents=True, exist_ok=True)
    folder = f'{shlex.quote(str(root))}/"$(uname -n)"'
    lines = [f"if [ -d {folder} ]; then", "  export RAY_USE_TLS=1"]
    for variable, (name, pem) in files.items():
        write_atomically(root / host / name, pem, mode=0o600)
        lines.append(f"  export {variable}={folder}/{name}")
    write_atomically(root / "env", "\n".join([*lines, "fi\n"]).encode(), suffix=f".{host}")
    print(f"Wrote {root / 'env'}")
