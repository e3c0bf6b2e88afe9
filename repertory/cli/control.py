"""The commands that watch and steer a run: `status`, `scale`, `noise` and `stop`."""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from repertory.control.limits import ENDED_STATUSES, MAX_ACTORS
from repertory.protos.support.errors import RunFailedError

if TYPE_CHECKING:
    from repertory.control.client import RunClient

# Enough for a last save and for the mirror to catch up.
STOP_TIMEOUT_S = 900
MAX_STOP_TIMEOUT_S = 1_000_000

Run = Annotated[str, Argument(metavar="RUN", help="A run directory, or HOST:PORT of a live run.")]
Certificate = Annotated[
    Path | None,
    Option("--tls-certificate", metavar="PEM", help="The certificate of a HOST:PORT with its own."),
]
NoTls = Annotated[
    bool, Option("--no-tls", help="Allow clear text, for a HOST:PORT that has TLS turned off.")
]


def _client(run: str, certificate: Path | None, no_tls: bool) -> "RunClient":
    from repertory.control.client import RunClient

    return RunClient(run, certificate, no_tls)


def status(
    run: Run,
    as_json: Annotated[bool, Option("--json", help="Print the keys of summary.json.")] = False,
    certificate: Certificate = None,
    no_tls: NoTls = False,
) -> None:
    """Show how a run is doing."""
    summary = _client(run, certificate, no_tls).status()
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    for name, value in _describe(summary).items():
        print(f"{name:12} {value}")


def _describe(summary: dict[str, Any]) -> dict[str, str]:
    """Rates, workers and addresses are shown only while they are current."""
    s = summary
    lines = {"status": s["status"] + (f": {s['reason']}" if s["reason"] else "")}
    has_ended = s["status"] in ENDED_STATUSES
    if s.get("waiting_for") and not has_ended:
        lines["waiting for"] = s["waiting_for"]
    is_running = not has_ended and s["status"] != "starting"

    def counter(key: str) -> str:
        return f"{s[key]:,}" + (f" ({s[f'{key}_per_s']:,.0f}/s)" if is_running else "")

    lines |= {
        "env steps": counter("env_steps"),
        "updates": counter("updates") + (f", {s['algo']} on {s['device']}" if s["device"] else ""),
        "eval return": "-" if s["eval_return"] is None else f"{s['eval_return']:,.2f}",
    }
    if s.get("success_rate") is not None:
        lines["success rate"] = f"{s['success_rate']:.1%}"
    lines |= {f"eval {key}": f"{value:,.6g}" for key, value in s.get("eval_info", {}).items()}
    restarts = ", ".join(f"{role} {count}" for role, count in s["restarts"].items())
    if not is_running:
        address = {"control": s["control_address"]} if s.get("control_address") else {}
        return lines | {"restarts": restarts} | address
    hosts = Counter(worker["host"] for worker in s["workers"])
    return lines | {
        "bottleneck": s["bottleneck"],
        "actors": f"{s['actors']} ({s['pending_actors']} pending)",
        "replay": f"{s['replay_size']:,} transitions",
        "workers": ", ".join(f"{count} on {host}" for host, count in hosts.items()) or "-",
        **{f"outside {n}": _outside(each) for n, each in enumerate(s.get("outside_actors", ()))},
        "restarts": restarts,
        "metrics": s["metrics_url"] or "-",
        "control": s["control_address"] or "-",
    }


def _outside(each: dict[str, Any]) -> str:
    place = f"{each['role']} on {each['host']}"
    if each["role"] == "evaluator":
        return place
    updates = "" if each["lag_updates"] is None else f"{each['lag_updates']:,} updates and "
    return f"{place}: {each['env_steps']:,} env steps, lag {updates}{each['lag_s']:.1f} s"


def scale(
    run: Run,
    actors: Annotated[str, Argument(metavar="N|auto", help=f"0 to {MAX_ACTORS}, or auto.")],
    certificate: Certificate = None,
    no_tls: NoTls = False,
) -> None:
    """Change the number of actors of a live run."""
    count = _read_count(actors)
    _client(run, certificate, no_tls).scale(count)
    print("Scaling automatically" if count == "auto" else f"Scaling to {count} actors")


def _read_count(text: str) -> int | Literal["auto"]:
    if text.strip().lower() == "auto":
        return "auto"
    with suppress(ValueError):
        if 0 <= int(text) <= MAX_ACTORS:
            return int(text)
    raise BadParameter(f"{text} is not in the range 0 to {MAX_ACTORS}, or auto", param_hint="N")


def noise(
    run: Run,
    factor: Annotated[float, Argument(metavar="SCALE")],
    certificate: Certificate = None,
    no_tls: NoTls = False,
) -> None:
    """Multiply the configured exploration noise of a live run."""
    _client(run, certificate, no_tls).noise(factor)
    print(f"Exploration noise is now {factor:g} times the configured one")


def stop(
    run: Run,
    wait: Annotated[
        bool, Option("--wait", help="Return when it has ended and everything is saved.")
    ] = False,
    timeout_s: Annotated[
        float | None,
        Option(
            "--timeout", metavar="SECONDS", help=f"How long to --wait. Unset: {STOP_TIMEOUT_S:g}."
        ),
    ] = None,
    certificate: Certificate = None,
    no_tls: NoTls = False,
) -> None:
    """Ask a live run to save a checkpoint and end."""
    if timeout_s is not None and not (wait and 0 < timeout_s <= MAX_STOP_TIMEOUT_S):
        raise BadParameter(
            f"it needs --wait, and is above 0 and at most {MAX_STOP_TIMEOUT_S:,}",
            param_hint="--timeout",
        )
    client = _client(run, certificate, no_tls)
    if not wait:
        client.stop()
        print("Stopping")
        return
    s = client.stop_and_wait(timeout_s or STOP_TIMEOUT_S)
    ending = f"at {s['env_steps']:,} env steps and {s['updates']:,} updates: {s['reason']}"
    if s["status"] not in ("stopped", "finished"):
        raise RunFailedError(f"the run ended as {s['status']} {ending}")
    print(f"{s['status'].capitalize()} {ending}")
