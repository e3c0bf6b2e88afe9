"""Trains on the Ray cluster that this script is run on, or fails if there is none.

    ray submit CLUSTER.yaml deploy/train.py -- TRAIN_ARGUMENTS
    ray job submit --working-dir . -- python deploy/train.py TRAIN_ARGUMENTS

Both start it in the home directory or in a temporary one, so a relative run directory lies
under the home directory on the head node.
"""

import os
import sys

from repertory.cli import main

if __name__ == "__main__":
    os.environ["REPERTORY_RUNS_IN"] = os.environ.get("REPERTORY_RUNS_IN") or "~"
    # First, so that an --address among the arguments wins.
    main(["train", "--address", os.environ.get("RAY_ADDRESS") or "auto", *sys.argv[1:]])
