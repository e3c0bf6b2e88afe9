"""Self-play with `--env` alone, judged by opponents that training never meets."""

import argparse
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

import repertory
from benchmarks import runs
from benchmarks.report import report, scratch_run

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
GAMES = 1000


def lost_lines(policy: repertory.Policy) -> dict[str, float]:
    """How many lines of play beat it at tic-tac-toe, of all that there are."""

    @cache
    def lost(own: frozenset[int], other: frozenset[int], is_to_move: bool) -> int:
        if any(other.issuperset(line) for line in LINES):
            return 1
        free = [cell for cell in range(9) if cell not in own | other]
        if any(own.issuperset(line) for line in LINES) or not free:
            return 0
        if not is_to_move:
            return sum(lost(own, other | {cell}, True) for cell in free)
        own_cells, other_cells, mask = (np.isin(range(9), [*each]) for each in (own, other, free))
        board = np.stack([own_cells, other_cells], axis=1).reshape(3, 3, 2)
        move = policy.act(
            {"observation": board.astype(np.int8), "action_mask": mask.astype(np.int8)}
        )
        return lost(own | {move}, other, False)

    empty: frozenset[int] = frozenset()
    return {"lost as first": lost(empty, empty, True), "lost as second": lost(empty, empty, False)}


def against_search(policy: repertory.Policy) -> dict[str, float]:
    name = "examples.connect_four:search"
    info = repertory.evaluate(policy, GAMES // 2, opponents=[name], opening_moves=4).info
    return {
        "wins against random": repertory.evaluate(policy, GAMES).info["wins/random"],
        "points against four plies": info[f"wins/{name}"] + info[f"draws/{name}"] / 2,
    }


def against_fixed_replies(policy: repertory.Policy) -> dict[str, float]:
    """It sees the opponent's last move, or 3 at first. So a fixed reply may be one move, or one for
    each that the opponent has just made."""
    moves = policy.act_batch(np.repeat(range(4), 20 * GAMES)).reshape(4, -1)
    shares = np.array([np.bincount(each, minlength=3) / len(each) for each in moves])
    payoffs = shares @ np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]])
    return {"against one move": payoffs.diagonal().min(), "against any reply": payoffs.min()}


# Each one's environment, further arguments, seconds, and judge.
TASKS: dict[str, tuple[str, list[str], float, Callable[[repertory.Policy], dict[str, float]]]] = {
    "tic-tac-toe": ("classic/tictactoe-v3", [], 180, lost_lines),
    "connect-four": ("classic/connect_four-v3", [], 1200, against_search),
    "rock-paper-scissors": (
        "classic/rps-v2",
        ["--set", "selfplay.enabled=true"],
        60,
        against_fixed_replies,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--stretch", type=float, default=1, help="times the seconds")
    options, more = parser.parse_known_args()
    rows: list[dict[str, Any]] = []
    for name in options.tasks:
        env, own, seconds, judge = TASKS[name]
        for seed in options.seeds:
            limit = ["--time-limit", f"{seconds * options.stretch:g}", "--seed", str(seed)]
            runs.train(
                ["--env", f"pettingzoo:{env}", *own, *limit, *more], run_dir := scratch_run(name)
            )
            summary = runs.summary(run_dir)
            row = {"game": name, "seed": seed, **{k: summary[k] for k in ("env_steps", "updates")}}
            rows.append(row | judge(repertory.load_policy(run_dir)))
    report("self-play", rows)


if __name__ == "__main__":
    main()
