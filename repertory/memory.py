"""Refuses a run that would not fit in memory, before anything large is allocated."""

from typing import NamedTuple

from repertory.actors.exploration.noise import PinkNoise
from repertory.config.plan import Workload
from repertory.learner.footprint import MAX_RECORDING_BYTES, Footprint, footprint
from repertory.learner.settings import CriticSettings, DQNSettings
from repertory.learner.sizes import row_schema
from repertory.machine import available_bytes, require_memory
from repertory.protos.support.errors import InputError

# The driver holds the last snapshot, and writing it to a file copies it twice.
_SNAPSHOT_COPIES = 3
# Published weights: the newest, those before them, and those being evaluated.
_PUBLISHED_COPIES = 3
# Of each step that an actor holds, while it forms transitions from them.
_STEP_COPIES = 3


class Need(NamedTuple):
    size_bytes: int
    purpose: str
    settings: str  # those that would lower it


def require_room(needs: list[Need], free_bytes: int, owner: str, place: str) -> None:
    if total_bytes(needs) <= free_bytes:
        return
    needs = sorted(needs, reverse=True)
    large = [need for need in needs if need.size_bytes >= total_bytes(needs) / 20]
    parts = "; ".join(f"{in_units(need.size_bytes)} for {need.purpose}" for need in large)
    raise InputError(
        f"{owner} needs about {in_units(total_bytes(needs))} of memory, and {place} has "
        f"{in_units(free_bytes)} available ({parts}): lower {needs[0].settings}"
    )


def require_room_for_run(plan: Workload, needs: list[Need], rows_to_come: int) -> None:
    """For a run whose roles share this machine, with a replay buffer that has yet to fill."""
    free_bytes = available_bytes()
    row_bytes = plan.stored_row_bytes
    require_memory(rows_to_come, row_bytes, free_bytes)
    replay = Need(rows_to_come * row_bytes, "replay", "replay.capacity")
    require_room([replay, *needs], free_bytes, "this run", "this machine")


def require_room_for_embedded_run(plan: Workload) -> None:
    """The driver's check, before its workers build anything. An inline learner makes its own."""
    sizes, replay = footprint(plan.spec, plan.algo), plan.replay
    needs = other_needs(plan, sizes)
    if plan.learner.device == "cpu":  # Otherwise only the learner can tell where it runs.
        needs += learner_needs(plan, sizes)
    require_room_for_run(plan, needs, 0 if replay.addresses else replay.capacity)


def require_room_for_shards(plan: Workload, count: int, free_bytes: int) -> None:
    """For `count` shards on one machine."""
    require_memory(plan.replay.shard_capacity * count, plan.stored_row_bytes, free_bytes)


def require_room_for_actor(plan: Workload) -> None:
    needs = actor_needs(plan, footprint(plan.spec, plan.algo))
    require_room(needs, available_bytes(), "an actor", "its machine")


def other_needs(plan: Workload, sizes: Footprint) -> list[Need]:
    """Of every role but the learner and the shards."""
    copies_bytes = _SNAPSHOT_COPIES * sizes.state_bytes + _PUBLISHED_COPIES * sizes.policy_bytes
    envs = min(plan.eval.envs, plan.eval.episodes)
    return [
        Need(copies_bytes, "checkpoints and published weights", _network_settings(plan)),
        *actor_needs(plan, sizes, plan.first_actors),
        Need(_acting_bytes(plan, sizes), "the evaluator's policy", "algo.hidden"),
        Need(envs * sizes.acting_row_bytes, "the evaluator's steps", "eval.envs"),
    ]


def learner_needs(plan: Workload, sizes: Footprint, on_gpu: bool = False) -> list[Need]:
    """On the learner's device."""
    networks, batch = sizes.state_bytes + sizes.gradient_bytes, plan.algo.batch_size
    tape_bytes = sizes.recording_bytes * (sizes.recording_bytes <= MAX_RECORDING_BYTES)
    recorded_bytes = sizes.graph_bytes + tape_bytes * plan.learner.fuse if on_gpu else tape_bytes
    return [
        Need(
            recorded_bytes * plan.learner.graphs,
            "recorded updates",
            "algo.batch_size or algo.hidden",
        ),
        Need(networks, "networks, targets and optimiser state", _network_settings(plan)),
        Need(sizes.batch_bytes, f"an update on {batch:,} transitions", "algo.batch_size"),
    ]


def actor_needs(plan: Workload, sizes: Footprint, count: int = 1) -> list[Need]:
    """Without the simulators, whose size is not known."""
    envs = count * plan.copies
    algo = plan.algo
    held_bytes = (
        _STEP_COPIES * row_schema(plan.spec, algo).row_bytes * (algo.has_memory or algo.n_step)
    )
    if plan.exploration.kind == "pink":
        held_bytes += 8 * PinkNoise.LENGTH * plan.spec.actions.size
    fewer = "actors.count or " * (count > 1)
    return [
        Need(count * _acting_bytes(plan, sizes), "actors' policies", fewer + "algo.hidden"),
        Need(
            envs * (held_bytes + sizes.acting_row_bytes),
            f"the steps of {envs:,} environments",
            fewer + "actors.envs",
        ),
    ]


def total_bytes(needs: list[Need]) -> int:
    return sum(need.size_bytes for need in needs)


def in_units(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"


def _acting_bytes(plan: Workload, sizes: Footprint) -> int:
    """A noisy layer also keeps the weights that it has formed."""
    return sizes.policy_bytes * (1 + (isinstance(plan.algo, DQNSettings) and plan.algo.noisy))


def _network_settings(plan: Workload) -> str:
    algo = plan.algo
    names = ["algo.hidden"]
    names += ["algo.critic_hidden"] * bool(isinstance(algo, CriticSettings) and algo.critic_hidden)
    names += ["algo.atoms"] * bool(isinstance(algo, DQNSettings) and algo.atoms)
    return ", ".join(names) + ", or the size of the observation or action space"
