"""What must hold in every simulated run, judged from outside the driver: from the calls that it
makes, the statuses that it publishes and the files that it writes."""

import re
from collections import Counter
from functools import partial

import numpy as np

from repertory.config.files import read_config
from repertory.driver.controllers.outside import MAX_NEED
from repertory.driver.rate_limiter import LEAD_TURNS
from repertory.protos.data import count_rows
from repertory.replay_server.client.links import LocalLink
from repertory.replay_server.shard import Shard
from repertory.roles.messages import (
    Answer,
    LearningOrder,
    LearningReport,
    RolloutOrder,
    RolloutReport,
)
from repertory.store.checkpoints import Totals, latest_checkpoint
from repertory.store.policy_file import read_policy
from repertory.store.saved_replay import SavedReplay

# In simulated seconds, without the driver's pauses.
HORIZON_S = 400
UNEXPLAINED_S = 4
EXIT_AFTER_SIGNAL_S = 14


class Violation(BaseException):
    """Not an `Exception`, so that no handler in the driver takes it for a failure of its own."""


def require(condition, invariant, *details):
    if not condition:
        raise Violation(invariant, *details)


def rows_of(shard):
    rows = shard.export(0, 10**6).rows
    return rows["obs.vector"][:, 0].astype(int).tolist() if count_rows(rows) else []


class Invariants:
    def __init__(self, world):
        self._world = world
        self._config = world.config
        # What has been delivered to the driver in this invocation.
        self.env_steps = self.updates = 0
        self._env_steps_by_updates = {}
        # When the run last made progress, or said what it waits for.
        self._explained_at = 0.0
        self._signalled_at = None
        self._most_actors = 0
        self._last = None
        # The numbers of the outside actors' transitions that shards have taken, in any invocation.
        self._outside_rows = world.earlier.checks._outside_rows if world.earlier else set()
        world.clock.around_job = self._around_job
        # What has been set while live, and the plan that held when each order was given.
        self._set, self._plans = {}, {}

    @property
    def _now(self):
        return self._world.awake_s

    @property
    def _is_harmed(self):
        return "harm_file" in self._world.struck

    def on_refusal(self, error, is_unchanged):
        world, auditor = self._world, self._world.auditor
        is_fork = "the two have forked" in str(error) and world.common_past is not None
        is_due = auditor and (auditor.is_harmed or is_fork or "another run" in str(error))
        require(is_due, "a command is refused only for a cause", error)
        auditor.audit()
        # What a fetch has brought into a run's directory stays.
        require(is_unchanged or (world.mirror and not is_fork), "a refusal changes nothing")

    def on_outside_rows(self, rows):
        numbers = rows["obs.vector"][:, 0].astype(int).tolist()
        require(self._outside_rows.isdisjoint(numbers), "no outside transition is stored twice")
        self._outside_rows.update(numbers)

    def _count_deliveries(self, take, max_bytes):
        deliveries = take(max_bytes)
        if env_steps := sum(delivery.report.env_steps for _, delivery in deliveries):
            self.env_steps += env_steps
            self._explained_at = self._now
        return deliveries

    def _check_no_fork_is_resumed(self):
        world, auditor = self._world, self._world.auditor
        resumed = auditor.begin(world.directory)
        # Harm to an identity file can hide that a directory is a copy.
        if resumed and world.common_past and not auditor.is_harmed:
            sides = {auditor.writers[resumed], world.scenario.place}
            is_own = resumed in world.common_past or sides != {"run", "copy"}
            require(is_own, "a fork is not taken for a continuation")

    def at_start(self):
        roster = self._world.run.roster
        roster.take = partial(self._count_deliveries, roster.take)
        if self._world.auditor:
            self._check_no_fork_is_resumed()
        checkpoint = latest_checkpoint(self._world.directory.checkpoints)
        self.start = checkpoint.totals if checkpoint else Totals()
        self._saved = self.saved_rows()

    def saved_rows(self):
        """Each shard's rows, as a resume would find them."""
        replay = self._config.replay
        saved, rows = SavedReplay(self._world.directory.checkpoints, replay.shards), []
        for index in range(replay.shards):
            shard = Shard(replay.shard_capacity, None, np.random.default_rng(0))
            saved.restore(index, LocalLink(shard), lambda: False)
            rows.append(rows_of(shard))
        return rows

    def on_signal(self):
        self._signalled_at = self._signalled_at or self._now

    def on_step(self):
        require(self._now < HORIZON_S, "the run ends", self._last and self._last.waiting_for)
        require(self._now - self._explained_at < UNEXPLAINED_S, "a run names what it waits for")

    def on_change(self, section, key, value):
        self._set[f"{section}.{key}"] = value

    def on_rollout(self, order, conditions):
        plan = self._plans.pop(id(order))[1]
        is_current = conditions == (plan.env.attributes, plan.exploration)
        require(is_current, "an actor steps under the settings that held at its order")

    def on_learning(self, order, algo):
        is_current = algo == self._plans.pop(id(order))[1].algo
        require(is_current, "the learner updates under the settings that held at its order")

    def _note_orders(self, args):
        run = self._world.run
        for order in (each for each in args if isinstance(each, RolloutOrder | LearningOrder)):
            self._plans[id(order)] = order, run.plan
            is_work = order.max_updates if isinstance(order, LearningOrder) else order.max_env_steps
            require(not (is_work and run.state.is_paused), "a paused run gives out no work")

    def on_call(self, worker, method, args):
        self._note_orders(args)
        if worker.role == "actor" and method == "start":
            self._most_actors = max(self._most_actors, len(self._world.living("actor")))

    def on_event(self, worker, event):
        is_heard = isinstance(event, Answer) and not (worker.is_killed or worker.is_given_up)
        report = event.value if is_heard else None
        if isinstance(report, RolloutReport) and report.env_steps:
            self.env_steps += report.env_steps
            self._explained_at = self._now
        elif isinstance(report, LearningReport):
            self.updates += report.updates
            self._env_steps_by_updates.setdefault(self.updates, self.env_steps)
            self._explained_at = self._now if report.updates else self._explained_at

    def on_status(self, status):
        if self._world.is_driver_dead:
            return
        if self._last and status.status == self._last.status == "paused":
            require(status.totals.wall_s == self._last.totals.wall_s, "in a pause, time waits")
        if status.waiting_for or status.has_ended:
            self._explained_at = self._now
        self._check_counters(status.totals, self._last.totals if self._last else self.start)
        self._check_pacing(status)
        self._check_evaluations(status)
        self._check_restarts(status)
        self._last = status

    def _check_counters(self, now, before):
        for name in "env_steps", "updates", "episodes", "wall_s", "weights_version":
            require(getattr(now, name) >= getattr(before, name), "counters never go back", name)
        require(now.env_steps <= self.start.env_steps + self.env_steps, "no step counts twice")
        require(now.updates <= self.start.updates + self.updates, "no update counts twice")
        if budget := self._config.run.env_step_budget:
            # An order is rounded up to whole steps of the actor's batch.
            overrun = 2 * self._most_actors * self._config.actors.envs
            overrun += self._outside_allowances()
            limit = max(budget + overrun, self.start.env_steps)
            require(now.env_steps <= limit, "the budget holds", now.env_steps)

    def _check_pacing(self, status):
        config = self._config
        if not (band := config.pacing.samples_per_insert):
            return
        if "pacing.samples_per_insert" in self._set:  # Each band so far bounds its own stretch.
            band = min(band[0], 4), max(band[-1], 64)
        batch, samples = config.algo.batch_size, self.updates * config.algo.batch_size
        require(samples <= band[-1] * self.env_steps, "pacing holds the learner", samples)
        if self._has_kept_its_rows() and "pacing.samples_per_insert" not in self._set:
            turn = config.learner.publish_every_s / self._world.scenario.update_s + 1
            in_flight = 2 * (256 + config.actors.envs) * self._most_actors
            # What would keep an outside actor busy is in flight, even if others get it.
            in_flight += max(self._outside_allowances(), MAX_NEED * len(self._world.dialers))
            earned = (samples + LEAD_TURNS * turn * batch) / band[0]
            limit = config.replay.warmup_rows + in_flight + earned
            require(self.env_steps <= limit, "pacing holds the actors", self.env_steps, limit)

    def _outside_allowances(self):
        """That of an actor which has been silent stays valid, and is given to others too."""
        return sum(dialer.most_allowed for dialer in self._world.dialers)

    def _has_kept_its_rows(self):
        """Where rows are lost or out of sight, actors make up for them, beyond the ratio."""
        world = self._world
        is_lost = any(w.is_harmed for w in world.backend.workers if w.role == "shard")
        return not is_lost and "cut_off" not in world.struck

    def _check_evaluations(self, status):
        for at, values in status.records:
            if "eval_return" in values:
                require(values["eval_return"] == at.updates, "a score is its weights'", at)
                published_at = self._env_steps_by_updates[at.updates - self.start.updates]
                is_right = at.env_steps == self.start.env_steps + published_at
                require(is_right, "a score is logged at its weights' step", at, published_at)

    def _check_restarts(self, status):
        if status.totals.restarts != (self._last.totals if self._last else self.start).restarts:
            harmed = self._harmed()
            for role, count in status.totals.restarts.items():
                made = count - self.start.restarts[role]
                require(made <= harmed[role], "no healthy worker is replaced", role)

    def _harmed(self):
        workers, is_cut = self._world.backend.workers, "cut_off" in self._world.struck
        suspects = ("actor", "shard") if is_cut else ()
        return Counter(w.role for w in workers if w.is_harmed or w.role in suspects)

    def _around_job(self, name, job):
        try:
            job()
        finally:
            if name == "replay":
                self._check_replay_save()
            if auditor := self._world.auditor:
                stats = (server.shard.stats() for server in self._world.servers.values())
                auditor.has_overwritten_rows |= any(each.size == each.capacity for each in stats)
                auditor.audit()

    def _check_replay_save(self):
        saved = self.saved_rows()
        for index, rows in enumerate(() if self._is_harmed else saved):
            servers = (w for w in self._world.servers.values() if w.index == index)
            is_whole = rows == self._saved[index] or any(rows == rows_of(w.shard) for w in servers)
            require(is_whole, "a replay save is complete or absent", index)
            require(rows or not self._saved[index], "a save never empties a shard's part", index)
        numbers = [number for rows in saved for number in rows]
        require(len(set(numbers)) == len(numbers), "no row is saved twice")
        self._saved = saved

    def at_end(self):
        world = self._world
        if world.auditor:
            world.auditor.audit()
        if self._is_harmed:
            if not world.is_driver_dead:
                self._check_nothing_is_left()
                self._check_ending(world.statuses[-1])
            return
        checkpoint = latest_checkpoint(world.directory.checkpoints)  # It raises if damaged.
        totals = checkpoint.totals if checkpoint else Totals()
        require(totals.env_steps >= self.start.env_steps, "a checkpoint never goes back")
        require(totals.env_steps <= self.start.env_steps + self.env_steps, "nor ahead")
        if world.is_driver_dead:
            return
        self._check_nothing_is_left()
        self._check_ending(world.statuses[-1])
        self._check_outside_rows()
        if self._signalled_at:
            took_s = self._now - self._signalled_at
            require(took_s < EXIT_AFTER_SIGNAL_S, "a signal ends the run in seconds", took_s)
        if world.run.has_begun and "fill_disk" not in world.struck:
            self._check_last_saves(checkpoint, world.statuses[-1])

    def _check_outside_rows(self):
        """What the run has confirmed reaches replay, unless replay or the run was in trouble."""
        world = self._world
        is_calm = self._has_kept_its_rows() and not (world.error or self._signalled_at)
        # A run that ends before training has begun saves nothing at all.
        if world.dialers and is_calm and world.run.has_begun:
            confirmed = {number for dialer in world.dialers for number in dialer.confirmed}
            lost = confirmed - self._outside_rows
            require(not lost, "no outside transition is lost", len(lost))

    def _check_nothing_is_left(self):
        backend = self._world.backend
        require(all(worker.is_killed for worker in backend.workers), "no worker is left")
        require(all(link.is_closed for link in backend.links), "no link is left")
        # A restore's link is closed, and the other two may be skipped or stalled.
        jobs = {queue.current for queue in self._world.clock.queues} - {"restore", "upload", None}
        is_cut_short = self._world.run.stop_rule.requests or "fill_disk" in self._world.struck
        require(not jobs - ({"replay"} if is_cut_short else set()), "no job is left", jobs)

    def _check_ending(self, status):
        world, config = self._world, self._config
        require(status.has_ended, "the last status is an ending", status.status)
        if world.error is None:
            require(status.status != "failed", "a failure is raised")
            self._check_finish(status)
            return
        reason, struck = str(world.error), world.struck
        if failed := re.match(r"(?:the )?(\w+).* failed (\d+) times", reason):
            is_due = self._harmed()[failed[1]] >= config.cluster.max_failures
        elif "no node took" in reason:
            is_due = bool({"lose_node", "signal_all"} & struck) or self._lacks_a_node()
        elif re.search("could not store|made no update", reason):
            # A time limit may come before a shard that died has been replaced.
            is_too_soon = reason.startswith("the run made no update") and self._harmed()["shard"]
            is_due = ("cut_off" in struck or is_too_soon) and "shard " in reason
        elif isinstance(world.error, FileNotFoundError):
            is_due = self._is_harmed  # A folder went while a file was being written into it.
        else:
            is_due = "No space left" in reason and "fill_disk" in struck
        require(is_due, "a run fails only for a cause that it names", reason)

    def _lacks_a_node(self):
        return any(not w.node or w.reply_delay_s > 1 for w in self._world.backend.workers)

    def _check_finish(self, status):
        config, totals = self._config, status.totals
        if status.status != "finished" or "env steps" not in status.reason:
            return
        budget = self._set.get("run.env_steps", config.run.env_step_budget)
        require(totals.env_steps >= budget, "the budget is spent")
        band, is_calm = config.pacing.samples_per_insert, not self._harmed()
        # Orders that were under way may pass a budget that has been lowered.
        is_calm = is_calm and self._set.keys().isdisjoint(
            {"pacing.samples_per_insert", "run.env_steps"}
        )
        if band and is_calm:
            # An outside actor that was silent may deliver its allowance once training is over.
            in_time = self.env_steps - self._outside_allowances()
            owed = band[0] * (in_time - config.replay.warmup_rows) / config.algo.batch_size
            require(self.updates >= owed - 1, "the learner makes the updates that it owes", owed)

    def _check_last_saves(self, checkpoint, status):
        world = self._world
        require(checkpoint, "a run that has begun ends with a checkpoint")
        require(checkpoint.totals.invocations > self.start.invocations, "and it is a new one")
        policy, stored = read_policy(world.directory.policy), read_config(world.directory.config)
        for key, value in self._set.items():
            is_kept = stored.values[key] == value or (key, value) == ("actors.count", 0)
            require(is_kept, "a resume finds each change", key)
        if "return reached" in status.reason:
            winners = [r.at.updates for s in world.statuses for r in s.records if _is_score(r)]
            require(policy.weights.updates == winners[-1], "the policy that won is the one kept")
        if world.run.stop_rule.requests:
            is_skipped = world.run.stop_rule.requests > 1 or status.status != "stopped"
        else:
            is_skipped = False
            self._check_last_evaluation(status, policy)
        is_skipped = is_skipped or self._config.replay.save is False
        for address in () if is_skipped else status.fleet.shard_addresses:
            if not (server := world.servers[address]).is_harmed and "cut_off" not in world.struck:
                # An actor that was too slow to leave may still have written since.
                is_saved = self._saved[server.index] == rows_of(server.shard)
                require(is_saved or self._has_stragglers(), "every live shard is saved", address)

    def _has_stragglers(self):
        workers = self._world.backend.workers
        return any(w.role == "actor" and w.calls and not w.is_harmed for w in workers)

    def _check_last_evaluation(self, status, policy):
        is_on_budget = status.status == "finished" and "return reached" not in status.reason
        if is_on_budget and status.totals.updates:
            is_scored = status.totals.eval_return == policy.weights.updates
            # A learner that was too slow for the wait at the end may publish once more.
            is_late = any(w.is_harmed for w in self._world.backend.workers if w.role == "learner")
            require(is_scored or is_late, "the last policy is evaluated", status.totals.eval_return)


def _is_score(record):
    return "eval_return" in record.values
