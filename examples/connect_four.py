"""Connect four by self-play, scored against a search. From the repository's root:

python -m examples.connect_four
"""

import numpy as np

import repertory

# A board is one bit for each cell: seven to a column, of which the top one stays empty.
CELLS = np.array([[1 << (7 * column + 5 - row) for column in range(7)] for row in range(6)])
COLUMNS = [0b111111 << 7 * column for column in range(7)]


def has_four(stones):
    pairs = ((stones & stones >> step, step) for step in (1, 6, 7, 8))
    return any(pair & pair >> 2 * step for pair, step in pairs)


def outcomes(own, other, plies):
    """For each open column: above 0 for a forced win within `plies`, below for a forced loss."""
    for column, cells in enumerate(COLUMNS):
        if stone := (own | other) + (1 << 7 * column) & cells:
            if has_four(own | stone):
                yield column, plies
            else:
                replies = outcomes(other, own | stone, plies - 1) if plies > 1 else ()
                yield column, -max((value for _, value in replies), default=0)


def search(observation, rng):
    """Looks four plies ahead, and picks at random among the moves that look best."""
    own, other = (int((CELLS * observation["observation"][..., side]).sum()) for side in (0, 1))
    values = dict(outcomes(own, other, 4))
    return rng.choice([move for move in values if values[move] == max(values.values())])


if __name__ == "__main__":
    result = repertory.train(env="pettingzoo:classic/connect_four-v3", run={"time_limit_s": 600})
    policy = repertory.load_policy(result.run_dir)
    print(repertory.evaluate(policy, 200, opponents=["random", search], opening_moves=4).info)
