"""The `repertory` command. Each command imports what it needs, so the quick ones stay quick."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from repertory.errors import RunFailedError
from repertory.shadowing import find_shadow


def main(arguments: Sequence[str] | None = None) -> None:
    if problem := find_shadow():
        _fail(problem, 2)
    # gRPC's own log repeats, with less context, errors that are reported here anyway.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # As for `python script.py`: the user's modules may lie in the current directory.
    sys.path.append(str(Path.cwd()))

    from protos.errors import InputError
    from repertory.cli.app import app

    try:
        app(arguments, prog_name="repertory")
    except InputError as error:
        _fail(str(error), 2)
    except RunFailedError as error:
        _fail(str(error), 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)
