import numpy as np

from repertory.protos.data import to_rows
from repertory.protos.proofs import new_token
from repertory.protos.transport import Access

ACCESS = Access(new_token())


def numbered(first, count):
    """Rows in which every column tells the row's number."""
    numbers = np.arange(first, first + count, dtype=np.float32)
    pair = np.column_stack([numbers, -numbers])
    return to_rows(
        {"vector": pair}, numbers[:, None] + 1, numbers, numbers + 2, {"vector": pair + 3}
    )


def numbers_of(rows):
    """Also checks that the columns of each row belong together."""
    for name, column in numbered(0, int(rows["reward"].max()) + 1).items():
        np.testing.assert_array_equal(rows[name], column[rows["reward"].astype(int)])
    return rows["reward"].astype(int)
