"""The `replay-server` command, which runs a standalone shard."""

import signal
import threading
from typing import Annotated

from typer import Option

from repertory.protos.support.signals import signals_to_handle


def replay_server(
    host: Annotated[str, Option(help="The interface to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535, help="0 takes a free one.")] = 50_051,
    capacity: Annotated[
        str | None, Option(metavar="N", help="Transitions to hold, as replay.capacity.")
    ] = None,
    prioritized: Annotated[
        bool, Option("--prioritized", help="Prioritised replay, as replay.prioritized.")
    ] = False,
    alpha: Annotated[
        str | None, Option(metavar="A", help="The exponent on priorities, as replay.alpha.")
    ] = None,
    tls: Annotated[
        bool | None,
        Option("--tls/--no-tls", help="Use TLS. Unset: on, unless the host is loopback."),
    ] = None,
    tls_certificate: Annotated[
        str | None,
        Option(metavar="PEM", help="Your own certificate. Unset: one made from the token."),
    ] = None,
    tls_key: Annotated[str | None, Option(metavar="PEM", help="Its private key.")] = None,
) -> None:
    """Run one shard of a replay buffer alone. Callers need the token in REPERTORY_TOKEN."""
    import numpy as np
    from pydantic import ValidationError

    from repertory.control.access import required_token, server_access
    from repertory.machine import available_bytes, require_memory
    from repertory.protos.support.errors import InputError
    from repertory.replay_server.server import ShardServer
    from repertory.replay_server.settings import ReplaySettings
    from repertory.replay_server.shard import MIN_ROW_BYTES, Shard

    given = {"capacity": capacity, "alpha": alpha, "prioritized": prioritized, "warmup_rows": 1}
    try:
        settings = ReplaySettings.model_validate({k: v for k, v in given.items() if v is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"--{problem['loc'][0]}: {problem['msg']}") from None
    require_memory(settings.capacity, MIN_ROW_BYTES, available_bytes())
    access = server_access(required_token("replay-server"), tls_certificate, tls_key, tls)
    received: list[int] = []
    stopping = threading.Event()

    def stop(number: int, frame: object) -> None:
        received.append(number)
        stopping.set()

    for number in signal.SIGINT, *signals_to_handle():
        signal.signal(number, stop)
    shard = Shard(settings.capacity, settings.exponent, np.random.default_rng())
    server = ShardServer(shard, access, host, port)
    print(f"Serving replay at {server.address}", flush=True)
    stopping.wait()
    server.close()
    raise SystemExit(128 + received[0])
