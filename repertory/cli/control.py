"""The commands that watch and steer a run: `status`, `diagnose`, `set`, `pause` and others."""

import json
import time
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from repertory.control.limits import ENDED_STATUSES, MAX_ACTORS
from repertory.protos.support.errors import InputError, RunFailedError, printable

if TYPE_CHECKING:
    from repertory.control.client import RunClient

# Enough for a last save and for the mirror to catch up.
STOP_TIMEOUT_S = 900
MAX_STOP_TIMEOUT_S = 1_000_000
WATCH_EVERY_S, PLAIN_WATCH_EVERY_S = 0.5, 5.0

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
    watch: Annotated[bool, Option("--watch", help="Show the run's panel, until it ends.")] = False,
    certificate: Certificate = None,
    no_tls: NoTls = False,
) -> None:
    """Show how a run is doing."""
    if watch and as_json:
        raise BadParameter("it cannot go with --json", param_hint="--watch")
    client = _client(run, certificate, no_tls)
    summary = client.status()
    if watch:
        _watch(client, summary)
        return
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    for name, value in _describe(summary).items():
        print(f"{name:12} {value}")


def _watch(client: "RunClient", summary: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.live import Live

    from repertory.control.client import NoAnswerError
    from repertory.monitor.panel import line, panel

    console, printed_at = Console(highlight=False), -PLAIN_WATCH_EVERY_S
    with (
        Live(console=console, auto_refresh=False) if console.is_terminal else nullcontext() as live
    ):
        while True:
            has_ended = summary["status"] in ENDED_STATUSES
            if live:
                live.update(panel(summary), refresh=True)
            elif has_ended or time.monotonic() - printed_at >= PLAIN_WATCH_EVERY_S:
                printed_at = time.monotonic()
                console.print(line(summary), soft_wrap=True)
            if has_ended:
                break
            time.sleep(WATCH_EVERY_S)
            try:
                summary = client.status()
            except NoAnswerError:  # By its address, an end looks like this.
                summary |= {"status": "lost", "reason": "it has ended, or cannot be reached"}
    print(f"{summary['status'].capitalize()}: {summary['reason']}")


def _describe(summary: dict[str, Any]) -> dict[str, str]:
    """Rates, workers and addresses are shown only while they are current."""
    from repertory.monitor.panel import score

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
    for task, own in s.get("eval_tasks", {}).items():
        rate = f", success {own['success_rate']:.0%}" if "success_rate" in own else ""
        lines[f"task {printable(task)}"] = f"return {score(own['return'])}{rate}"
    if s.get("episode_length") is not None:
        lines["training"] = (
            f"return {score(s['episode_return'])} in {s['episode_length']:,.0f} steps"
        )
    if losses := [
        key for key in ("critic_loss", "policy_loss", "q") if key in s.get("learning", ())
    ]:
        lines["learning"] = ", ".join(
            f"{k.replace('_', ' ')} {score(s['learning'][k])}" for k in losses
        )
    if findings := s.get("findings"):
        lines["findings"] = f"{'. '.join(each['title'] for each in findings)}. See `diagnose`"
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


def diagnose(
    run: Run,
    as_json: Annotated[bool, Option("--json", help="Print a list of findings.")] = False,
    certificate: Certificate = None,
    no_tls: NoTls = False,
) -> None:
    """Say why a run does not learn, with the evidence and a setting to try."""
    from repertory.diagnosis import findings

    found = findings.diagnose(_client(run, certificate, no_tls))
    if as_json:
        print(json.dumps([asdict(each) for each in found], indent=2))
        return
    for each in found:
        print(each.title, f"evidence  {each.evidence}", sep="\n  ")
        print(f"  cause     {each.cause}\n  try       {each.remedy}")
    if not found:
        print("Nothing is found to be wrong")


def set_(
    run: Run,
    assignments: Annotated[list[str], Argument(metavar="SECTION.KEY=VALUE...")],
    certificate: Certificate = None,
    no_tls: NoTls = False,
) -> None:
    """Change settings of a live run: all of them, or none."""
    from repertory.handle import RunHandle

    if bare := [each for each in assignments if "=" not in each]:
        raise InputError(f"set takes section.key=value, not {bare[0]!r}")
    RunHandle(_client(run, certificate, no_tls)).set(*assignments)
    print(f"Set {', '.join(each.partition('=')[0].strip() for each in assignments)}")


def pause(run: Run, certificate: Certificate = None, no_tls: NoTls = False) -> None:
    """Save a live run, and hold it and its time limit until `continue`."""
    (client := _client(run, certificate, no_tls)).pause(True)
    is_paused = client.status()["status"] == "paused"
    print("Paused" if is_paused else "It pauses after the work in hand, unless it is ending")


def continue_(run: Run, certificate: Certificate = None, no_tls: NoTls = False) -> None:
    """Let a paused run go on."""
    _client(run, certificate, no_tls).pause(False)
    print("Continuing")


def scale(
    run: Run,
    actors: Annotated[str, Argument(metavar="N|auto", help=f"0 to {MAX_ACTORS}, or auto.")],
    certificate: Certificate = None,
    no_tls: NoTls = False,
) -> None:
    """Change the number of actors of a live run."""
    count = _read_count(actors)
    _client(run, certificate, no_tls).change({"actors": {"count": count}})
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
    _client(run, certificate, no_tls).change({"exploration": {"multiplier": factor}})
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
