"""Connects to Ray: it joins a cluster, or else starts an embedded one."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repertory.backends.ray.embedded import embedded_ray, shared_ray
from repertory.backends.ray.launch import SHARED_RAY_VARIABLE, joins_a_cluster
from repertory.backends.ray.shipping import pack_definitions, stage_local_code
from repertory.config.plan import Setup
from repertory.protos.support.errors import InputError
from repertory.protos.transport import is_loopback

if TYPE_CHECKING:
    from repertory.backends.ray.backend import RayBackend

logger = logging.getLogger(__name__)


@contextmanager
def connect(
    setup: Setup, on_started: Callable[[], object] = lambda: None
) -> Iterator["RayBackend"]:
    """Leaves a connection that the caller had already made as it is.

    `on_started` follows `ray.init` at once, since that replaces the handler of SIGTERM.
    """
    is_local = not joins_a_cluster(setup.cluster.address)
    packed = pack_definitions(setup)
    with ExitStack() as stack:
        if is_local and (shared := os.environ.get(SHARED_RAY_VARIABLE)):
            stack.enter_context(shared_ray(shared, on_started))
        elif is_local:
            stack.enter_context(embedded_ray(setup, on_started))
        else:
            _join(setup, stack)
            on_started()
            _warn_of_clear_text(setup)
        # No sooner, because an embedded start first sets what Ray reads as it is imported.
        from repertory.backends.ray.backend import RayBackend

        yield stack.enter_context(closing(RayBackend(is_local, packed)))


def _warn_of_clear_text(setup: Setup) -> None:
    """Only whoever starts a cluster can turn its TLS on."""
    import ray

    has_tls = os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")
    if not (has_tls or setup.cluster.tls is False or is_loopback(ray.util.get_node_ip_address())):
        logger.warning(
            "This Ray has no TLS, so its calls carry the weights, the settings and the replay "
            "shards' keys between nodes in clear text. See `repertory ray-tls --help`"
        )


def _join(setup: Setup, stack: ExitStack) -> None:
    import ray

    if ray.is_initialized():
        return
    options: dict[str, Any] = {"address": setup.cluster.address or os.environ["RAY_ADDRESS"]}
    # A job's own working directory already reaches every node, and Ray refuses a second.
    if "working_dir" not in os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", ""):
        staging = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="repertory-")))
        if stage_local_code(setup, staging):
            options["runtime_env"] = {"working_dir": str(staging)}
    stack.callback(ray.shutdown)
    try:
        ray.init(logging_level=logging.ERROR, **options)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot join the Ray cluster at {options['address']}: {error}") from None
