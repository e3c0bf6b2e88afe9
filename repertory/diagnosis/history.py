"""A run's history, in bounded memory: the journal's records, sorted by their kind."""

from collections.abc import Iterable, Mapping
from statistics import fmean

from repertory.store.journal import position

Record = Mapping[str, float]

MAX_RECORDS = 2048
CURVE_POINTS = 32
# The env steps that one offline update counts as, beside the cost of evaluation.
OFFLINE_UPDATE_STEPS = 8
# In a record of changed settings: that training's task is another, or that evaluation's is.
NEW_TRAINING_TASK, NEW_SCORED_TASK = "new_training_task", "new_scored_task"


class History:
    """`episodes` and `evaluations` are of the present task alone. `progress` is of the whole
    run."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.episodes: list[Record] = []
        self.evaluations: list[Record] = []
        self.progress: list[Record] = []
        self.evaluation_steps = 0.0
        self.has_changed_task = self.is_a_game = False
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        record = {key: value for key, value in record.items() if value is not None}
        if NEW_TRAINING_TASK in record or NEW_SCORED_TASK in record:
            self.has_changed_task = True
            self.episodes = [] if NEW_TRAINING_TASK in record else self.episodes
            self.evaluations = [] if NEW_SCORED_TASK in record else self.evaluations
        self.is_a_game |= any(key.startswith("eval_info/wins/") for key in record)
        self.evaluation_steps += record.get("eval_env_steps", 0)
        for key, own in (
            ("episode_return", self.episodes),
            ("eval_return", self.evaluations),
            ("replay_size", self.progress),
        ):
            if key in record:
                own.append({k: v for k, v in record.items() if "/" not in k})
                if len(own) > MAX_RECORDS:
                    _thin(own, key)

    def curves(self) -> dict[str, list[float]]:
        """A few means of each figure, over equal stretches of env steps."""
        sources = {"episode_return": self.episodes, "episode_length": self.episodes}
        sources |= {"eval_return": self.evaluations}
        sources |= dict.fromkeys(("critic_loss", "q"), self.progress)
        return {key: _coarse([r for r in own if key in r], key) for key, own in sources.items()}


def _thin(records: list[Record], key: str) -> None:
    """Keeps both ends whole, and the best."""
    best, edge = max(records, key=lambda each: each[key]), MAX_RECORDS // 16
    middle = enumerate(records[edge:-edge])
    records[edge:-edge] = [each for place, each in middle if place % 2 or each is best]


def _coarse(records: list[Record], key: str) -> list[float]:
    if len(records) <= CURVE_POINTS:
        return [float(f"{each[key]:.6g}") for each in records]
    first, last = position(records[0]), position(records[-1])
    stretches: dict[float, list[float]] = {}
    for each in records:
        place = (position(each) - first) * CURVE_POINTS // (abs(last - first) + 1)
        stretches.setdefault(place, []).append(each[key])
    return [float(f"{fmean(values):.6g}") for values in stretches.values()]
