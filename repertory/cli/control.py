"""`status`, `scale`, `noise` and `stop`."""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from repertory.control.limits import MAX_ACTORS

if TYPE_CHECKING:
    from repertory.control.client import RunClient

Run = Annotated[str, Argument(metavar="RUN", help="A run directory, or HOST:PORT of a live run.")]
Certificate = Annotated[
    Path | None, Option("--tls-certificate", metavar="PEM", help="For a HOST:PORT that uses TLS.")
]


def _client(run: str, certificate: Path | None) -> "RunClient":
    from repertory.control.client import RunClient

    return RunClient(run, certificate)


def status(
    run: Run,
    as_json: Annotated[bool, Option("--json", help="Print the keys of summary.json.")] = False,
    certificate: Certificate = None,
) -> None:
    """Show how a run is doing."""
    summary = _client(run, certificate).status()
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    for name, value in _describe(summary).items():
        print(f"{name:12} {value}")


def _describe(summary: dict[str, Any]) -> dict[str, str]:
    s = summary
    hosts = Counter(worker["host"] for worker in s["workers"])
    device = f" on {s['device']}" if s["device"] else ""
    return {
        "status": s["status"] + (f": {s['reason']}" if s["reason"] else ""),
        "env steps": f"{s['env_steps']:,} ({s['env_steps_per_s']:,.0f}/s)",
        "updates": f"{s['updates']:,} ({s['updates_per_s']:,.0f}/s), {s['algo']}{device}",
        "eval return": "-" if s["eval_return"] is None else f"{s['eval_return']:,.2f}",
        "bottleneck": s["bottleneck"],
        "actors": f"{s['actors']} ({s['pending_actors']} pending)",
        "replay": f"{s['replay_size']:,} rows",
        "workers": ", ".join(f"{count} on {host}" for host, count in hosts.items()) or "-",
        "restarts": ", ".join(f"{role} {count}" for role, count in s["restarts"].items()),
        "metrics": s["metrics_url"] or "-",
        "control": s["control_address"] or "-",
    }


def scale(
    run: Run,
    actors: Annotated[str, Argument(metavar="N|auto", help=f"0 to {MAX_ACTORS}, or auto.")],
    certificate: Certificate = None,
) -> None:
    """Change the number of actors of a live run."""
    count = _read_count(actors)
    _client(run, certificate).scale(count)
    print("Scaling automatically" if count == "auto" else f"Scaling to {count} actors")


def _read_count(text: str) -> int | Literal["auto"]:
    if text.strip().lower() == "auto":
        return "auto"
    with suppress(ValueError):
        if 0 <= int(text) <= MAX_ACTORS:
            return int(text)
    raise BadParameter(f"{text} is not in the range 0 to {MAX_ACTORS}, or auto", param_hint="N")


def noise(
    run: Run, factor: Annotated[float, Argument(metavar="SCALE")], certificate: Certificate = None
) -> None:
    """Multiply the configured exploration noise of a live run."""
    _client(run, certificate).noise(factor)
    print(f"Exploration noise is now {factor:g} times the configured one")


def stop(run: Run, certificate: Certificate = None) -> None:
    """Ask a live run to save a checkpoint and end."""
    _client(run, certificate).stop()
    print("Stopping")
