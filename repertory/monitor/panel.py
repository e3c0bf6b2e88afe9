"""A run at a glance, drawn from its summary: a panel for a terminal, or one line for a log."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from repertory.protos.support.errors import printable

Summary = Mapping[str, Any]

WIDTH = 78
MAX_TASK_ROWS = 12
_BARS = "▁▂▃▄▅▆▇█"
_CURVES = {
    "eval_return": ("eval return", "green"),
    "episode_return": ("return", "cyan"),
    "episode_length": ("episode length", "blue"),
    "q": ("Q", "magenta"),
    "critic_loss": ("critic loss", "yellow"),
}
_LOSSES = {"policy_loss": "policy loss", "entropy": "entropy", "lr": "learning rate"}
_LOSSES |= {"realized_q": "realised Q"}
_HELD_OUT = {
    "held_out_td_error": "held-out TD error",
    "held_out_action_distance": "held-out action gap",
}
_WAITS = {"pacing": "yellow", "replay": "magenta", "cpu": "red"}


def line(s: Summary) -> Text:
    fields = [] if s["status"] == "starting" else [*_counters(s), *_scores(s), *_pace(s)]
    fields += [("waiting for", s["waiting_for"])] if s.get("waiting_for") else []
    return Text(" | ".join(f"{name} {value}" for name, value in fields) or "starting")


def panel(s: Summary) -> Group:
    waiting = [Text(f"waiting for {s['waiting_for']}", "dim")] if s.get("waiting_for") else []
    if s["status"] == "starting":
        return Group(*waiting)
    learning, left_s = s.get("learning", {}), s.get("time_left_s")
    losses = [(name, score(learning[key])) for key, name in _LOSSES.items() if key in learning]
    grids = map(_grid, (_curves(s), _tasks(s), _time_by_role(s)))
    parts: list[RenderableType] = [
        _pairs([*_counters(s), *_pace(s), *_reported(s), *losses]),
        *(Padding(grid, (1, 0, 0, 0)) for grid in grids if grid.row_count),
        *(Text(f"! {each['title']}", "yellow") for each in s.get("findings", ())),
    ]
    if s["status"] in ("running", "paused"):
        total_s = None if left_s is None else s["wall_s"] + left_s
        parts.append(ProgressBar(total_s, s["wall_s"], width=WIDTH))
    return Group(*parts, *waiting)


def sparkline(values: Sequence[float]) -> str:
    low, high = min(values, default=0), max(values, default=0)
    levels = ((value - low) / (high - low) if high > low else 0.5 for value in values)
    return "".join(_BARS[round(level * (len(_BARS) - 1))] for level in levels)


def score(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.1f}" if 10 <= abs(value) < 1e12 else f"{value:.3g}"


def _clock(seconds: float | None) -> str:
    return "-" if seconds is None else str(timedelta(seconds=round(min(seconds, 1e9))))


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def _counters(s: Summary) -> list[tuple[str, str]]:
    names = {"env_steps": "env steps", "updates": "updates"}
    return [(name, f"{s[key]:,} ({s[f'{key}_per_s']:,.0f}/s)") for key, name in names.items()]


def _scores(s: Summary) -> list[tuple[str, str]]:
    returns = [("return", score(s["episode_return"])), ("eval return", score(s["eval_return"]))]
    loss = s.get("learning", {}).get("critic_loss")
    return [
        *returns,
        *_reported(s),
        ("length", score(s.get("episode_length"))),
        ("loss", score(loss)),
    ]


def _reported(s: Summary) -> list[tuple[str, str]]:
    """What the task reports: in training, and beside it in evaluation."""
    rates = s.get("episode_success_rate"), s.get("success_rate")
    fields = [("success", _share(rates[0])), ("eval success", _share(rates[1]))]
    fields *= rates != (None, None)
    training, evaluation = s.get("episode_info", {}), s.get("eval_info", {})
    evaluation, games = dict(evaluation), []
    for name in [key.removeprefix("wins/") for key in evaluation if key.startswith("wins/")]:
        shares = [evaluation.pop(f"{kind}/{name}", None) for kind in ("wins", "draws", "losses")]
        games.append((f"W/D/L {printable(name)}", "/".join(map(_share, shares))))
    if games:
        fields = games + [
            ("rating", f"{evaluation.pop(key):,.0f}") for key in {"rating"} & {*evaluation}
        ]
    for key in training | evaluation:
        fields += [(key, score(training.get(key))), (f"eval {key}", score(evaluation.get(key)))]
    learning = s.get("learning", {})
    return fields + [(name, score(learning[k])) for k, name in _HELD_OUT.items() if k in learning]


def _pace(s: Summary) -> list[tuple[str, str]]:
    pending = f" (+{s['pending_actors']} pending)" if s["pending_actors"] else ""
    return [
        ("actors", f"{s['actors']}{pending}"),
        ("bottleneck", s["bottleneck"]),
        ("elapsed", _clock(s["wall_s"])),
        ("time left", _clock(s.get("time_left_s"))),
    ]


def _curves(s: Summary) -> Iterator[list[Text]]:
    now = {**s, **s.get("learning", {})}
    for key, (name, color) in _CURVES.items():
        if values := s.get("curves", {}).get(key):
            span = Text(f"{score(min(values))} to {score(max(values))}", "dim")
            yield [Text(name), Text(score(now.get(key))), Text(sparkline(values), color), span]


def _tasks(s: Summary) -> Iterator[list[Text]]:
    """The worst, if they are many."""
    tasks = s.get("eval_tasks") or s.get("episode_tasks") or {}
    ranked = sorted(tasks, key=lambda k: (tasks[k].get("success_rate", 0), tasks[k]["return"]))
    for task in sorted(ranked[:MAX_TASK_ROWS]):
        rate = tasks[task].get("success_rate")
        success = "" if rate is None else f"{rate:4.0%} " + "█" * round(20 * rate)
        yield [
            Text(printable(task)[:30]),
            Text(score(tasks[task]["return"])),
            Text(success, "green"),
        ]
    if len(tasks) > MAX_TASK_ROWS:
        yield [Text(f"{len(tasks) - MAX_TASK_ROWS} better tasks")]


def _time_by_role(s: Summary) -> Iterator[list[Text]]:
    if not (shares := s.get("wait_shares")):
        return
    for role, other in ("learner", "actors"), ("actor", "learner"):
        waits = {cause: shares[f"{role}_{cause}"] for cause in _WAITS}
        working = max(0, 1 - sum(waits.values()))
        pieces = [("━" * round(32 * share), _WAITS[cause]) for cause, share in waits.items()]
        bar = Text.assemble(("━" * round(32 * working), "green"), *pieces)[:32]
        cause = max(waits, key=waits.__getitem__)
        awaited = {"pacing": other, "replay": "shards", "cpu": "a core"}[cause]
        note = Text(f"{waits[cause]:.0%} for {awaited}" * (waits[cause] >= 0.01), _WAITS[cause])
        yield [Text(f"{role} at work"), Text(_share(working)), bar, note]


def _grid(rows: Iterator[list[Text]]) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(style="dim", min_width=15)
    table.add_column(justify="right", min_width=9)
    table.add_column(min_width=32)
    for row in rows:
        table.add_row(*row)
    return table


def _pairs(fields: list[tuple[str, str]]) -> Table:
    table = Table.grid(padding=(0, 1))
    for _ in range(2):
        table.add_column(style="dim", min_width=15)
        table.add_column(min_width=22)
    cells = [Text(cell) for pair in fields for cell in pair]
    for start in range(0, len(cells), 4):
        table.add_row(*cells[start : start + 4])
    return table
