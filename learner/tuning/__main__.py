"""`repertory gpu`, for a machine that lacks the other commands' libraries."""

import argparse
import sys
from pathlib import Path

from repertory.learner.tuning import MAX_TIME_S
from repertory.learner.tuning.command import tune
from repertory.protos.support.errors import InputError, RunFailedError

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Check, time and tune this machine's GPU.")
    parser.add_argument("--out", type=Path, help="also write the config to this file")
    parser.add_argument("--time-limit", type=float, default=MAX_TIME_S, help="in seconds")
    options = parser.parse_args()
    try:
        tune(options.out, options.time_limit)
    except (InputError, RunFailedError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
