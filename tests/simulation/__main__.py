"""Plays many seeded fault schedules, or one of them again."""

import argparse
import gc
import logging
import re
import sys
import time
from collections import Counter

from tests.simulation.schedules import play_seed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many schedules")
    parser.add_argument("--first", type=int, default=0, help="the first one's seed")
    parser.add_argument("--seed", type=int, help="only this one, with its faults and its log")
    args = parser.parse_args()
    if args.seed is not None:
        logging.basicConfig(level=logging.INFO, format="%(message)s")
        play_seed(args.seed, verbose=True)
        return
    logging.disable()
    gc.freeze()  # Or each full collection goes through all that was imported.
    gc.set_threshold(50_000)
    endings, broken = Counter(), 0
    for seed in range(args.first, args.first + args.seeds):
        try:
            for world in play_seed(seed):
                if world.refusal:
                    words = f"refused: {world.refusal}"
                else:
                    status = world.statuses[-1] if not world.is_driver_dead else None
                    words = status and f"{status.status}: {status.reason}"
                endings[
                    re.sub(r"\S*/tmp\S*|[\d,.]*\d", "_", words or "the driver was killed")[:72]
                ] += 1
        except AssertionError as error:
            broken += 1
            print(error, flush=True)
    for ending, count in endings.most_common():
        print(f"{count:6} {ending}")
    print(f"{broken} of {args.seeds} schedules broke an invariant")
    print(f"{time.process_time() / args.seeds:.3f} CPU seconds for each")
    sys.exit(bool(broken))


main()
