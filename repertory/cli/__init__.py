"""The `repertory` command. Each command imports what it needs, so the quick ones stay quick."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from repertory.backends.ray.launch import SHARED_RAY_VARIABLE, cancel_launch, launch_early
from repertory.protos.support.errors import RunFailedError


def main(arguments: Sequence[str] | None = None) -> None:
    # gRPC's own log repeats, with less context, errors that are reported here anyway.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # As this imports `protos`, it also sets variables that the fork server must inherit.
    from repertory.protos.support import references
    from repertory.protos.support.errors import InputError

    # The user's modules may lie in the current directory.
    references.first_folders[:] = [str(Path.cwd())]
    sys.path.append(str(Path.cwd()))

    try:
        if _may_embed_ray(sys.argv[1:] if arguments is None else arguments):
            launch_early()
        from repertory.cli.app import app

        app(arguments, prog_name="repertory")
    except InputError as error:
        _fail(str(error), 2)
    except RunFailedError as error:
        _fail(str(error), 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        cancel_launch()
        gc.freeze()  # Or Python's exit would walk through every object, several times.


def _may_embed_ray(arguments: Sequence[str]) -> bool:
    """A guess, since parsing takes imports that the workers' own should overlap."""
    flags = {argument.partition("=")[0] for argument in arguments}
    elsewhere = flags & {"--inline", "--address", "-h", "--help"}
    is_given_one = os.environ.get("RAY_ADDRESS") or os.environ.get(SHARED_RAY_VARIABLE)
    return list(arguments[:1]) == ["train"] and not (elsewhere or is_given_one)


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)
