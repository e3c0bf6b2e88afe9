"""Trains: opens the run directory, runs a schedule, and records how it ended."""

import logging
import signal
from contextlib import ExitStack, suppress
from typing import Any

from actors.factory import locate
from actors.video import prepare_offscreen
from protos.errors import InputError
from protos.extras import require
from repertory.config.layers import Source, load_config
from repertory.config.schema import Config
from repertory.errors import RunFailedError
from repertory.monitor.display import Display
from repertory.monitor.progress import Progress
from repertory.result import Result
from repertory.runtime.cluster import connect, joins_a_cluster
from repertory.runtime.inheritance import resumed, started
from repertory.runtime.launch import cancel_launch
from repertory.runtime.outlets import Outlets
from repertory.runtime.session import Callback, Session
from repertory.runtime.signals import SignalWatch
from repertory.store.checkpoints import Totals
from repertory.store.directory import RunDirectory, anchor, fresh_name
from repertory.store.opening import open_run
from repertory.store.saver import Saver

logger = logging.getLogger(__name__)

MIRROR_WAIT_S = 600.0


def train(
    config: Source | None = None,
    *,
    on_evaluation: Callback | None = None,
    quiet: bool = False,
    **changes: Any,
) -> Result:
    """Runs to the end. `config` and `changes` are as for `load_config`.

    `on_evaluation` gets an `EvaluationReport` after each evaluation, and stops the run by
    returning true. Bad input raises `InputError`, and a failure `RunFailedError`. After SIGINT,
    SIGTERM or SIGHUP the run is saved, and `KeyboardInterrupt` or `SystemExit` is raised.
    """
    resolved = load_config(config, **changes)
    directory = RunDirectory(anchor(resolved.run.dir or fresh_name(resolved.env.id)))
    on_cluster = joins_a_cluster(resolved)
    if on_cluster or resolved.run.inline:
        cancel_launch()
    if not on_cluster:
        if resolved.eval.video_every_s:
            require("av")
            prepare_offscreen()
        locate(resolved.env.id)  # A mistyped id need not wait for Ray to start.
    signals = SignalWatch()
    try:
        with ExitStack() as stack:
            stack.callback(signals.uninstall)
            signals.install()
            saver = Saver(directory, resolved)
            opened = stack.enter_context(open_run(directory, saver.mirror, resolved.run.resume))
            session = None
            try:
                session = _open(
                    resolved, directory, saver, on_cluster, signals, on_evaluation, quiet, stack
                )
                _run(session)
            except InputError:
                if session is None or session.progress.status == "starting":
                    opened.withdraw()
                raise
    except OSError as error:
        if error.errno is None or isinstance(error, ConnectionError):
            raise
        raise RunFailedError(
            f"cannot write {error.filename or directory.path}: {error.strerror}. The last "
            "complete checkpoint, if any, is unharmed"
        ) from error
    if signals.received:
        first = signals.received[0]
        raise KeyboardInterrupt if first == signal.SIGINT else SystemExit(128 + first)
    progress, totals = session.progress, session.totals
    return Result.of_run(
        directory.path,
        progress.status,
        progress.reason or "",
        totals.env_steps,
        totals.updates,
        totals.wall_s,
        totals.eval_return,
    )


def _open(
    config: Config,
    directory: RunDirectory,
    saver: Saver,
    on_cluster: bool,
    signals: SignalWatch,
    on_evaluation: Callback | None,
    quiet: bool,
    stack: ExitStack,
) -> Session:
    progress = Progress(Totals(), algorithm=config.algo.name)
    display = None if quiet else Display(progress)
    if display:
        stack.callback(display.stop)
    inheritance = (config.run.resume and resumed(config, directory)) or started(config)
    progress.totals = inheritance.totals
    progress.totals.invocations += 1
    outlets = Outlets(config, directory, progress, display, on_cluster, stack)
    return Session(config, inheritance, progress, outlets, saver, signals, on_evaluation)


def _run(session: Session) -> None:
    try:
        if session.config.run.inline:
            from repertory.runtime.inline import run_inline  # Only this driver needs torch.

            run_inline(session)
        else:
            with connect(session.config) as cluster:
                # Ray is imported no sooner, because `connect` first sets what it reads on import.
                from repertory.runtime.distributed import run_distributed

                session.signals.install()
                session.outlets.advertise(cluster.host)
                run_distributed(session, cluster)
    except BaseException as error:
        if isinstance(error, InputError) and session.progress.status == "starting":
            raise
        with suppress(OSError):
            _conclude(session, "failed", str(error) or repr(error))
        if isinstance(error, FloatingPointError):
            raise RunFailedError(str(error)) from None
        raise
    assert session.ending
    _conclude(session, session.ending.status, session.ending.reason)
    logger.info("%s: %s", session.ending.status.capitalize(), session.ending.reason)


def _conclude(session: Session, status: str, reason: str) -> None:
    session.outlets.conclude(status, reason)
    session.saver.upload()
    if not session.saver.uploads.wait(MIRROR_WAIT_S):
        logger.warning("The mirror is behind: it did not finish within %g s", MIRROR_WAIT_S)
