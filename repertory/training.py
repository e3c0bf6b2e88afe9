"""`train`: it opens the run directory, plays a schedule, and returns how the run ended.

What is slow to import waits until the directory and the terminal say that the run is starting.
"""

import logging
import signal
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from repertory.backends.ray.launch import cancel_launch, joins_a_cluster
from repertory.config.loading import Source, load_request
from repertory.config.plan import Setup
from repertory.config.resolver import resolve_setup
from repertory.config.values import Request
from repertory.driver.signals import SignalWatch
from repertory.monitor.terminal import TerminalSink
from repertory.protos.support.errors import (
    DivergedError,
    InputError,
    RunFailedError,
    forget_warnings,
    modules_in,
)
from repertory.protos.support.interpreter import collector_paused
from repertory.result import EvaluationReport, Result
from repertory.store.directory import RunDirectory, anchor, fresh_name
from repertory.store.mirror import Mirror
from repertory.store.opening import open_run

if TYPE_CHECKING:
    from repertory.driver.assembly import Assembly
    from repertory.driver.run import Run

logger = logging.getLogger(__name__)

_SAVING_MODULES = ("repertory.store.", "repertory.monitor.", "repertory.driver.checkpointer")

Callback = Callable[[EvaluationReport], object]


def train(
    config: Source | None = None,
    *,
    on_evaluation: Callback | None = None,
    quiet: bool = False,
    **changes: Any,
) -> Result:
    """Runs to the end. `config` and `changes` are as for `load_config`.

    `on_evaluation` gets an `EvaluationReport` after each evaluation, and stops the run by
    returning true, or by raising Optuna's `TrialPruned`, which is raised again once the run is
    saved. Bad input raises `InputError`, and a failure `RunFailedError`. After SIGINT, SIGTERM,
    SIGHUP, SIGUSR1, SIGUSR2 or SIGXCPU the run is saved, and `KeyboardInterrupt` or `SystemExit`
    is raised.
    """
    forget_warnings()
    request = load_request(config, **changes)
    setup = resolve_setup(request)
    directory = RunDirectory(anchor(setup.run.dir or fresh_name(setup.env.id)))
    signals = SignalWatch()
    try:
        run = _train(request, setup, directory, signals, on_evaluation, quiet)
    except DivergedError as error:
        raise RunFailedError(str(error)) from None
    except OSError as error:
        # One from the user's environment, networks or callback stays as they raised it.
        is_a_save = any(name.startswith(_SAVING_MODULES) for name in modules_in(error))
        if error.errno is None or isinstance(error, ConnectionError) or not is_a_save:
            raise
        raise RunFailedError(
            f"cannot write {error.filename or directory.path}: {error.strerror}. The last "
            "complete checkpoint, if any, is unharmed"
        ) from error
    if run.interruption:
        raise run.interruption
    if signals.received:
        first = signals.received[0]
        raise KeyboardInterrupt if first == signal.SIGINT else SystemExit(128 + first)
    ending, totals = run.state.ending, run.state.totals()
    assert ending
    counters = totals.env_steps, totals.updates, totals.wall_s, totals.eval_return
    reported = totals.success_rate, totals.eval_info
    journal = directory.journal.read_bytes() if directory.journal.exists() else b""
    return Result(directory.path, ending.status, ending.reason, *counters, *reported, journal)


def _train(
    request: Request,
    setup: Setup,
    directory: RunDirectory,
    signals: SignalWatch,
    on_evaluation: Callback | None,
    quiet: bool,
) -> "Run":
    on_cluster = not setup.run.inline and joins_a_cluster(setup.cluster.address)
    if on_cluster or setup.run.inline:
        cancel_launch()
    with ExitStack() as stack:
        if terminal := None if quiet else TerminalSink():
            stack.callback(terminal.stop)
        mirror = Mirror(uri, directory) if (uri := setup.checkpoint.mirror) else None
        withdraw = stack.enter_context(open_run(directory, mirror, setup.run.resume))
        logger.info("Starting in %s", directory.path)
        assembly = None
        try:
            with collector_paused():
                from repertory.driver.assembly import Assembly

            if not on_cluster:
                _check_environment(setup)
            stack.enter_context(signals.watching())
            assembly = Assembly(
                request,
                setup,
                directory,
                mirror,
                on_cluster,
                signals,
                terminal,
                on_evaluation,
                stack,
            )
            _play(assembly, signals, stack)
        except BaseException as error:
            if not assembly or (isinstance(error, InputError) and not assembly.run.has_begun):
                withdraw()
            raise
    return assembly.run


def _check_environment(setup: Setup) -> None:
    """So that a mistyped id need not wait for Ray to start."""
    from repertory.actors.envs.factory import locate
    from repertory.actors.envs.offscreen import prepare_offscreen
    from repertory.protos.support.extras import require

    if setup.eval.video_every_s:
        require("av")
    if setup.eval.video_every_s or setup.env.pixels:
        prepare_offscreen()
    if not setup.is_remote:
        locate(setup.env.id)


def _play(assembly: "Assembly", signals: SignalWatch, stack: ExitStack) -> None:
    run = assembly.run
    try:
        with run.concluding():
            if run.setup.run.inline:
                with collector_paused():
                    from repertory.driver.inline import run_inline  # Only this one needs torch.

                logger.info("Metrics: %s", assembly.metrics_url)
                run_inline(run)
            else:
                from repertory.backends.ray.cluster import connect
                from repertory.driver.distributed import run_distributed

                # It closes after the conclusion, since a Ray that has died may never let go.
                backend = stack.enter_context(connect(run.setup, on_started=signals.install))
                if not backend.is_local:
                    assembly.advertise(backend.driver_ip)
                logger.info("Metrics: %s", assembly.metrics_url)
                if run.setup.awaits_outside_actors:
                    _invite(assembly.control_address)
                run_distributed(run, backend)
    finally:
        signals.bound_the_exit()


def _invite(address: str) -> None:
    logger.info("Outside actors join with: repertory actor %s --env ENV", address)
    if address.startswith("127."):
        logger.info("For those on other machines, set cluster.host to 0.0.0.0")
    else:
        logger.info("They need the run's token in REPERTORY_TOKEN: see its file `token`")
