"""The `actor` command, which joins a live run from outside Ray."""

import logging
import signal
from contextlib import ExitStack
from typing import Annotated

from typer import Option

from repertory.cli.control import Certificate, NoTls, Run
from repertory.cli.policies import EnvAssignments
from repertory.control.limits import MAX_COPIES
from repertory.protos.support.interpreter import collector_paused
from repertory.protos.support.signals import signals_to_handle


def actor(
    run: Run,
    env: Annotated[
        str | None, Option(metavar="ID", help="The environment here. Unset: the run's own.")
    ] = None,
    envs: Annotated[
        int | None,
        Option(
            metavar="N", min=1, max=MAX_COPIES, help="Copies to step. Unset: the run's actors.envs."
        ),
    ] = None,
    evaluate: Annotated[
        bool, Option("--evaluate", help="Make the run's evaluations, and collect nothing.")
    ] = False,
    assignments: EnvAssignments = None,
    timeout_s: Annotated[
        float | None,
        Option(
            "--timeout",
            metavar="SECONDS",
            min=1,
            help="Give up on a run that is silent for this long. Unset: 30 at first, then 3600.",
        ),
    ] = None,
    certificate: Certificate = None,
    no_tls: NoTls = False,
) -> None:
    """Collect for a live run from any machine that can reach it, without Ray."""
    with collector_paused():
        from repertory.backends.remote.dialer import Dialer
        from repertory.config.loading import env_changes
        from repertory.control.client import RunClient
        from repertory.monitor.terminal import TerminalSink
        from repertory.outside import serve

    changes = env_changes(env, assignments or ())
    dialer, received = Dialer(RunClient(run, certificate, no_tls), timeout_s), []

    def leave(number: int, frame: object) -> None:
        logging.getLogger("repertory").info("Leaving. A second signal ends the process at once")
        if number != signal.SIGXCPU:  # The kernel repeats that one by itself.
            signal.signal(number, signal.SIG_DFL)
        received.append(number)
        dialer.cancelled.set()

    with ExitStack() as stack:
        stack.callback(TerminalSink().stop)
        for number in signal.SIGINT, *signals_to_handle():
            stack.callback(signal.signal, number, signal.signal(number, leave))
        serve(dialer, changes, envs, evaluate)
    if received:
        raise SystemExit(128 + received[0])
