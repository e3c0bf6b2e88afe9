"""`repertory actor`: this process as an actor or an evaluator of a run that is elsewhere."""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from repertory.actors.envs.environments import read_task
from repertory.actors.settings import EnvSettings
from repertory.backends.remote import wire
from repertory.backends.remote.connection import Connection, TermsChangedError
from repertory.backends.remote.dialer import Dialer, RunEndedError
from repertory.config.layers import merge
from repertory.config.loading import other_env
from repertory.config.resolver import resolve
from repertory.config.values import Request
from repertory.machine import Machine
from repertory.protos import gateway_pb2 as pb
from repertory.protos.data import Rows
from repertory.protos.spec import EnvSpec, Goals, Task
from repertory.protos.support.errors import RunFailedError
from repertory.protos.transport import Access
from repertory.roles.actor import ActorRole
from repertory.roles.evaluator import EvaluatorRole
from repertory.roles.messages import RolloutReport
from repertory.roles.parts import RolloutPlan

logger = logging.getLogger(__name__)

TURN_S = 0.05
_SORTED_KEYS = ("critic_only", "ignore")

GoesOn = Callable[[], bool]
PresentPlan = Callable[[], RolloutPlan]


def serve(dialer: Dialer, changes: Mapping[str, Any], envs: int | None, evaluates: bool) -> None:
    """Until the run ends or the dialer is cancelled. `changes` are to the run's `env` section."""
    torch.set_num_threads(1)
    with threadpool_limits(1), closing(dialer), suppress(RunEndedError):
        while not dialer.cancelled.is_set():
            with suppress(TermsChangedError):
                _serve_once(dialer, changes, envs, evaluates)
    logger.info("Left the run" if dialer.cancelled.is_set() else "The run has ended")


def _serve_once(
    dialer: Dialer, changes: Mapping[str, Any], envs: int | None, evaluates: bool
) -> None:
    described = dialer.call("Describe", pb.DescribeRequest(protocol=wire.PROTOCOL))
    env = other_env(EnvSettings.model_validate_json(described.env), changes)
    connection = Connection(dialer, read_task(env), evaluates)
    admission = connection.admission

    def goes_on() -> bool:
        return connection.outcome is None and not dialer.cancelled.is_set()

    try:
        own = other_env(env.model_copy(update={"attributes": {}}), changes).attributes
        copies = 1 if env.one_per_process and not envs else envs
        planned = lru_cache(1)(lambda live: _plan(admission, live, env, own, copies))
        logger.info(
            "Joined as outside %s %d", "evaluator" if evaluates else "actor", admission.index
        )
        (_evaluate if evaluates else _act)(
            lambda: planned(connection.live.config), connection, goes_on
        )
    finally:
        if lost := connection.leave():
            logger.warning(f"{lost:,} transitions did not reach the run")
    if connection.outcome:
        raise connection.outcome


def _plan(
    admission: pb.JoinReply, live: str, env: EnvSettings, own: dict[str, Any], envs: int | None
) -> RolloutPlan:
    """The caller's `own` attributes win over the run's."""
    terms = admission.terms
    copies = {name: {"envs": envs} for name in ("actors", "eval")} if envs else {}
    sections = merge(json.loads(terms.config), json.loads(live), copies)
    attributes = {"attributes": sections["env"]["attributes"] | own}
    # The run may have sorted the observation's keys since it described its environment.
    sections["env"] = env.model_dump() | {key: sections["env"][key] for key in _SORTED_KEYS}
    sections["env"] |= attributes
    task = Task(EnvSpec.model_validate_json(terms.spec), goals=Goals(True))
    plan = resolve(Request(sections), task, Machine())
    return RolloutPlan.of(
        plan, access=Access(""), invocation=admission.invocation, run_id="", row_origin=""
    )


class _TurnWriter:
    """Stands for the replay writer, and keeps the transitions of one turn."""

    unstored_rows = lost_rows = 0

    def __init__(self) -> None:
        self._parts: list[Rows] = []

    def write(self, rows: Rows) -> None:
        self._parts.append(rows)

    def has_room(self) -> bool:
        return True

    all_sent = all_stored = has_room

    def take(self) -> list[Rows]:
        parts, self._parts = self._parts, []
        return parts


def _act(plan: PresentPlan, connection: Connection, goes_on: GoesOn) -> None:
    writer, admission = _TurnWriter(), connection.admission
    actor = ActorRole(plan(), admission.index, admission.life, writer=writer)
    try:
        while goes_on():
            if order := connection.next_order(TURN_S):
                order = replace(order, conditions=plan().conditions)
                report = actor.run(order, connection.take_weights())
                connection.send_rows(writer.take(), report)
                for fault in report.faults:
                    logger.warning("Dropped an episode: %s", fault)
                if report.error:
                    raise RunFailedError(f"the actor failed:\n{report.error}")
    finally:
        actor.leave()
        connection.send_rows(writer.take(), RolloutReport())


def _evaluate(plan: PresentPlan, connection: Connection, goes_on: GoesOn) -> None:
    evaluator, current = EvaluatorRole(plan(), connection.admission.life), None
    try:
        while goes_on():
            new = connection.take_weights(0 if current else TURN_S)
            if (current := new or current) and (
                evaluation := evaluator.run(new, TURN_S, plan=plan())
            ):
                logger.info(
                    f"Return {evaluation.mean_return:,.2f} after {current.updates:,} updates"
                )
                connection.send_score(current, evaluation)
                current = None
    finally:
        evaluator.leave()
