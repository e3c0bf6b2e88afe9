"""The embedded Ray: one of the run's own, on loopback, that leaves nothing behind."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from unittest.mock import patch

from repertory.backends.ray.launch import RAY_ENVIRONMENT, claim_launch, shielded
from repertory.config.plan import Setup
from repertory.protos.support.errors import RunFailedError
from repertory.protos.support.interpreter import collector_paused

_OBJECT_STORE_BYTES = 2**30
# Ray's sockets lie about 70 bytes below this folder, and a socket's path is limited to 107.
_MAX_TEMP_PATH = 30
_MAX_PRESTARTED_WORKERS = 16


@contextmanager
def embedded_ray(setup: Setup, on_started: Callable[[], object] = lambda: None) -> Iterator[None]:
    workers = min(setup.first_actors + setup.replay.shards + 2, _MAX_PRESTARTED_WORKERS)
    with ExitStack() as stack:
        launch = stack.enter_context(closing(claim_launch()))
        with patch.dict(os.environ, launch.environment), collector_paused():
            # Ray is imported only now, with that environment, and while the workers' imports are
            # what the run waits for.
            from repertory.backends.ray import backend, compat  # noqa: F401

            stack.enter_context(compat.without_serializer_addons())
            stack.callback(_stop)
            with compat.quick_start(launch.fork_client):
                _start(workers, on_started)
        yield


@contextmanager
def shared_ray(address: str, on_started: Callable[[], object]) -> Iterator[None]:
    """Joins the embedded Ray of a sweep."""
    with patch.dict(os.environ, RAY_ENVIRONMENT), collector_paused():
        import ray

        from repertory.backends.ray import compat

        with compat.without_serializer_addons(), compat.on_loopback():
            ray.init(address, logging_level=logging.ERROR, _node_ip_address="127.0.0.1")
        on_started()
    try:
        yield
    finally:
        ray.shutdown()


def _start(workers: int, on_started: Callable[[], object]) -> None:
    import ray

    from repertory.backends.ray import compat

    temp = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    try:
        with shielded(), compat.on_loopback(), ExitStack() as stack:
            stack.callback(on_started)
            ray.init(
                address="local",
                num_cpus=workers,  # Ray starts a process for each CPU ahead of time.
                num_gpus=0,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                _node_ip_address="127.0.0.1",
                _temp_dir=f"{temp if len(temp) <= _MAX_TEMP_PATH else '/tmp'}/ray",
            )
    except Exception as error:
        raise RunFailedError(f"Ray did not start (--inline needs none): {error}") from error


def _stop() -> None:
    import ray

    from repertory.backends.ray import compat

    with compat.quick_stop():
        ray.shutdown()
