"""Rounds of `Stats` calls, which tell the driver what each shard holds and whether it answers."""

import math
from collections.abc import Mapping
from concurrent.futures import Future

from repertory.backends.base import Backend
from repertory.driver.run import Run
from repertory.driver.supervisor import Supervisor
from repertory.protos.replay_pb2 import ShardStats
from repertory.replay_server.client.links import RemoteLink, answer

ASK_EVERY_S, ASK_EVERY_S_WHILE_AWAITED = 0.5, 0.05
# A round ends without a shard that takes longer than this.
ANSWER_WAIT_S = 1.0


class ShardPolls:
    """Asks every shard in `links`, which its owner may change between calls."""

    def __init__(
        self,
        run: Run,
        backend: Backend,
        supervisor: Supervisor,
        links: Mapping[int, RemoteLink],
        count: int,
    ) -> None:
        self._run = run
        self._backend = backend
        self._supervisor = supervisor
        self._links = links
        self._calls: dict[int, Future[ShardStats]] | None = None
        self._asked_at = -math.inf
        self._env_steps_then = self._unstored_then = 0
        # From the last round. None for a shard that did not answer.
        self.stats: dict[int, ShardStats | None] = dict.fromkeys(range(count))
        self.heard_at = dict.fromkeys(range(count), supervisor.now)

    def meet(self, shard: int) -> None:
        """Starts the clock for a shard that has just entered service."""
        self.heard_at[shard] = self._supervisor.now

    def silent_s(self, shard: int) -> float:
        return self._asked_at - self.heard_at[shard]

    def advance(self, unstored_rows: int) -> bool:
        """Returns whether a round has just ended."""
        if self._calls is not None:
            return self.collect()
        run = self._run
        # The first update, or the end of the run, waits for the answers.
        is_awaited = not run.limiter.is_warm or run.state.env_steps_left <= 0
        has_grown = is_awaited and run.limiter.env_steps != self._env_steps_then
        every_s = ASK_EVERY_S_WHILE_AWAITED if is_awaited else ASK_EVERY_S
        if has_grown or self._supervisor.now - self._asked_at >= every_s:
            self.ask(unstored_rows)
        return False

    def ask(self, unstored_rows: int) -> None:
        self._asked_at = self._supervisor.now
        self._env_steps_then, self._unstored_then = self._run.limiter.env_steps, unstored_rows
        self._calls = {shard: link.stats() for shard, link in self._links.items()}
        for call in self._calls.values():
            call.add_done_callback(lambda _: self._backend.wake())

    def collect(self) -> bool:
        """Ends the round, if all have answered or its time is up. Returns whether it is over."""
        if self._calls is None:
            return True
        done = {shard: call for shard, call in self._calls.items() if call.done()}
        if len(done) < len(self._calls) and self._supervisor.now - self._asked_at < ANSWER_WAIT_S:
            return False
        self._calls = None
        self.stats = {shard: answer(done[shard]) if shard in done else None for shard in self.stats}
        self.heard_at |= {shard: self._supervisor.now for shard, s in self.stats.items() if s}
        self._run.hear_shards(self.stats, self._env_steps_then, self._unstored_then)
        return True
