"""One shard over gRPC, 4,096 transitions a call, against bare gRPC and cpprb; and at 10 million.

`ring` is bare gRPC around one NumPy array of transitions: raw bytes, with no token, columns or
checks. `echo` only moves the same number of bytes. Every contender keeps two calls in flight, and
has the same allocator setting.
"""

import itertools
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

import grpc
import numpy as np

from benchmarks.report import report
from benchmarks.shards import cheetah_rows, served, shard
from benchmarks.timing import rates
from repertory.protos.data import count_bytes
from repertory.protos.support.interpreter import keep_freed_memory
from repertory.replay_server.client.links import RemoteLink

CALL_ROWS, MILLION = 4096, 1_000_000
ROWS = cheetah_rows(CALL_ROWS)
TABLE = np.column_stack(list(ROWS.values()))
SEQUENCE = itertools.count()


def serve_bare() -> None:
    keep_freed_memory()
    ring = np.ones((MILLION // CALL_ROWS, *TABLE.shape), np.float32)
    rng, same = np.random.default_rng(0), TABLE.tobytes()

    def insert(data: bytes, context: Any) -> bytes:
        ring[next(SEQUENCE) % len(ring)] = np.frombuffer(data, np.float32).reshape(TABLE.shape)
        return b""

    def sample(data: bytes, context: Any) -> bytes:
        rows = ring.reshape(-1, TABLE.shape[1])
        return rows.take(rng.integers(len(rows), size=CALL_ROWS), 0).tobytes()

    methods = {"insert": insert, "sample": sample, "take": lambda *_: b"", "give": lambda *_: same}
    handlers = {name: grpc.unary_unary_rpc_method_handler(f) for name, f in methods.items()}
    server = grpc.server(
        ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("bare", handlers)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"127.0.0.1:{port}", flush=True)
    server.wait_for_termination(3600)


def two_in_flight(
    call: Callable[[], Any], then: Callable[[Any], object] = lambda reply: None
) -> Callable[[int], None]:
    def run(calls: int) -> None:
        pending = deque([call()])
        for _ in range(calls - 1):
            pending.append(call())
            then(pending.popleft().result())
        then(pending.popleft().result())

    return run


def inserts(link: RemoteLink) -> Callable[[int], None]:
    # Two writers, since each has one insert in flight on a shard.
    return two_in_flight(lambda: link.insert(f"w{(n := next(SEQUENCE)) % 2}", n, ROWS))


def samples(link: RemoteLink, prioritized: bool) -> Callable[[int], None]:
    priorities = np.random.default_rng(0).random(CALL_ROWS)

    def update(draw: Any) -> None:
        if prioritized:
            link.update_priorities(draw.stats.incarnation, draw.numbers, priorities, 1).result()

    return two_in_flight(lambda: link.sample(CALL_ROWS), update)


def cpprb_samples() -> Callable[[int], None]:
    import cpprb

    rows = {name.partition(".")[0]: column for name, column in ROWS.items()}
    layout = {name: {"shape": column.shape[1:] or 1} for name, column in rows.items()}
    buffer = cpprb.PrioritizedReplayBuffer(MILLION, layout, alpha=0.5)
    for _ in range(MILLION // CALL_ROWS + 1):
        buffer.add(**rows)
    priorities = np.random.default_rng(0).random(CALL_ROWS)

    def run(calls: int) -> None:
        for _ in range(calls):
            buffer.update_priorities(buffer.sample(CALL_ROWS)["indexes"], priorities)

    return run


def filled(stack: ExitStack, capacity: int, prioritized: bool) -> tuple[RemoteLink, float]:
    """A full shard, and the growth of its process as a multiple of the raw columns."""
    link, process = stack.enter_context(shard(capacity, prioritized))
    link.stats().result()
    before = process.memory_info().rss
    inserts(link)(capacity // CALL_ROWS + 1)
    return link, (process.memory_info().rss - before) / (capacity * count_bytes(ROWS) / CALL_ROWS)


def compare(measure: str, contenders: dict[str, Callable[[int], None]]) -> dict[str, Any]:
    found = rates(contenders, warm_up=8)
    others = {f"ours / {name}": found["ours"] / found[name] for name in list(found)[1:]}
    return {"measure": measure, "ours, M transitions/s": found["ours"] * CALL_ROWS / 1e6, **others}


def main() -> None:
    speeds, sizes = [], []
    with ExitStack() as stack:
        address, _ = stack.enter_context(served([sys.executable, "-m", __spec__.name, "--bare"]))
        channel = stack.enter_context(
            grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        )

        def bare(method: str, request: Callable[[], bytes] = bytes) -> Callable[[int], None]:
            call = channel.unary_unary(f"/bare/{method}")
            return two_in_flight(lambda: call.future(request(), timeout=30))

        for prioritized in False, True:
            link, memory = filled(stack, MILLION, prioritized)
            ours = {"ours": samples(link, prioritized)}
            if prioritized:
                peer = {"cpprb": cpprb_samples()} if find_spec("cpprb") else {}
                speeds.append(compare("prioritised samples and updates", ours | peer))
            else:
                peers = {"ring": bare("insert", TABLE.tobytes), "echo": bare("take", TABLE.tobytes)}
                speeds.append(compare("inserts", {"ours": inserts(link), **peers}))
                peers = {"ring": bare("sample"), "echo": bare("give")}
                speeds.append(compare("uniform samples", ours | peers))
            with ExitStack() as large:
                big_link, big_memory = filled(large, 10 * MILLION, prioritized)
                found = rates(ours | {"big": samples(big_link, prioritized)}, warm_up=8)
            sizes.append(
                {
                    "prioritised": prioritized,
                    "memory / raw, 1M": memory,
                    "memory / raw, 10M": big_memory,
                    "sample time, 10M / 1M": found["ours"] / found["big"],
                }
            )
    report("replay-speed", speeds)
    report("replay-size", sizes)


if __name__ == "__main__":
    serve_bare() if sys.argv[1:] == ["--bare"] else main()
