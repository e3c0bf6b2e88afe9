"""Users' logs, as tables, into data sets."""

import minari
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import repertory
from repertory import InputError

VALVE = spaces.Box(0, 10, (1,))
NAMES = {"observation": ["level", "flow"], "action": "valve", "episode": "batch", "time": "at"}


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def table(**changes):
    """One batch that ends, and one that is cut. A change is {row: value}."""
    steps = pd.DataFrame(
        {
            "batch": ["a"] * 3 + ["b"] * 4,
            "at": pd.date_range("2026-03-29 01:58", periods=7, freq="min", tz="Europe/Oslo"),
            "level": np.arange(7.0),
            "flow": -np.arange(7.0),
            "valve": np.arange(7.0) + 1,
            "reward": np.arange(7.0) * 10,
            "terminated": np.arange(7) == 2,
            "truncated": np.arange(7) == 6,
        }
    )
    for column, cells in changes.items():
        for row, value in cells.items():
            steps.loc[row, column] = value
    return steps


def create(steps, **options):
    repertory.create_dataset("tank-v0", steps, **{"action_space": VALVE, **NAMES} | options)
    return [
        (e.observations[:, 0].tolist(), e.actions.ravel().tolist(), bool(e.terminations[-1]))
        for e in minari.load_dataset("tank-v0")
    ]


@pytest.mark.parametrize(
    "form",
    [
        lambda steps: steps,
        lambda steps: steps.set_axis(range(70, 0, -10)),
        lambda steps: steps.convert_dtypes(),
        lambda steps: {name: column.tolist() for name, column in steps.items()},
        lambda steps: steps.assign(at=steps["at"].astype(str)),
        lambda steps: steps.astype({"terminated": int, "valve": str}),
    ],
)
def test_a_table_gives_its_episodes_however_it_is_held(form):
    assert create(form(table())) == [
        ([0, 1, 2, 2], [1, 2, 3], True),
        ([3, 4, 5, 6], [4, 5, 6], False),
    ]


def test_with_next_observations_no_row_is_left_out():
    obs = np.arange(8.0)[:, None]
    steps = {"observation": obs[:-1], "next_observation": obs[1:], "action": [0, 1] * 3 + [1]}
    steps |= {"reward": np.ones(7), "truncated": np.arange(7) == 6}
    repertory.create_dataset("own-v0", steps, action_space=spaces.Discrete(2))
    (episode,) = minari.load_dataset("own-v0")
    assert episode.observations.tolist() == obs.tolist() and episode.truncations[-1]


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        (table(flow={4: np.nan}), "'flow' is NaN or infinite in 1 of its rows, first in row 4"),
        (table(valve={5: 11}), "action.*11"),
        (table(terminated={2: False}), "after row 2, which is neither.*an end is missing"),
        (table(truncated={6: False}), "the last row, 6, is neither"),
        (table().drop(4), "time has a gap, or goes back, from row 3 to 4"),
        (table(batch={6: "a"}), "the rows of an episode lie apart"),
        (table().rename(columns={"level": "levels"}), "no column 'level'. The nearest is 'levels'"),
        (table().assign(flow="high"), "'flow' must hold numbers"),
        (table()[:0], "no rows"),
        ([1, 2], "a pandas DataFrame, or a mapping"),
    ],
)
def test_a_bad_table_is_named_and_leaves_nothing(steps, words, tmp_path):
    with pytest.raises(InputError, match=words):
        create(steps)
    assert not any(tmp_path.iterdir())


def test_truncate_cuts_at_gaps_and_missing_ends():
    steps = table(terminated={2: False}, truncated={6: False}).drop(5)
    assert create(steps, truncate=True) == [([0, 1, 2], [1, 2], False), ([3, 4], [4], False)]
