"""What a run says in its log of its settings: at its start, and when they change."""

import logging
from collections.abc import Iterable, Mapping

from repertory.config.plan import Plan
from repertory.protos.wording import describe_reading
from repertory.roles.messages import LearningReport
from repertory.store.changes import Change

logger = logging.getLogger(__name__)


def announce_start(plan: Plan, report: LearningReport) -> None:
    task = ", ".join(plan.offline.datasets) or plan.env.id
    logger.info("Training %s on %s, learning on %s", plan.algo.name, task, report.device)
    if plan.offline.datasets and not plan.is_remote:
        logger.info("  evaluated on %s", plan.env.id)
    elif plan.offline.datasets:
        logger.info(
            "  with no environment, there is no return to report. Errors on held-out episodes can "
            "show overfitting, but not how good the policy is"
        )
    stretched = plan.algo.normalize_obs and plan.algo.stretch_images
    for line in describe_reading(plan.spec, plan.env.ignore, stretched):
        logger.info("  %s", line)
    if goals := plan.replay.hindsight:
        logger.info("  hindsight: each step is stored with %d more goals", goals)
    for line in plan.notes:
        logger.info("  fitted: %s", line)
    for key, change in plan.changes.items():
        logger.info("  %s %s", key, change)
    if plan.changes_returns:
        logger.warning(
            "With other %s, returns no longer compare. The replay buffer keeps its earlier "
            "transitions, and best.safetensors starts afresh beside the earlier best",
            " and ".join(key for key, change in plan.changes.items() if change.shapes_returns),
        )
    logger.info("Updates run as %s", report.update_method)


def announce_changes(
    changes: Mapping[str, Change], env_steps: int, warnings: Iterable[str]
) -> None:
    for key, change in changes.items():
        afresh = ". The best policy starts afresh" * change.shapes_returns
        logger.info("%s", f"At {env_steps:,} env steps, {key} {change}{afresh}")
    for line in warnings:
        logger.warning("%s", line)
