"""Describes what a run's transitions mean, so that a standalone shard is not reused for others."""

import hashlib
import json
from typing import Any

from repertory.config.plan import Plan
from repertory.learner.sizes import sequence_layout
from repertory.protos.replay_pb2 import ShardStats
from repertory.protos.support.errors import InputError
from repertory.protos.support.settings import Fixed, ReturnSettings, Trait, having, marks
from repertory.replay_server.origin import DIGEST_PREFIX, Origin, conflict

_MAX_SHOWN_CHARACTERS = 100


def row_origin(plan: Plan, run_id: str = "") -> str:
    """The origin that a run gives its inserts: a few hundred characters, whatever the config.

    `run_id` is the identity that the run keeps across resumes. With it, a run that is resumed with
    other `env.kwargs` or wrappers is still let into the shards that it filled.
    """
    kind, spec = type(plan.env), plan.spec
    # A time limit changes which transitions are seen, as exploration does, but not what they mean.
    secrets = having(kind, Trait.SECRET)
    env = plan.env.model_dump(
        mode="json", exclude_defaults=True, include={*marks(kind, Fixed), *secrets}
    )
    values = {f"env.{key}": value for key, value in env.items()}
    values |= {f"algo.{key}": getattr(plan.algo, key) for key in ReturnSettings.model_fields}
    if layout := sequence_layout(spec, plan.algo):
        values["algo.memory"] = layout._asdict()
    spaces = spec.model_dump(mode="json", exclude_defaults=True)
    values |= {"the observation space": spaces["leaves"], "the action space": spaces["actions"]}
    settings = {
        key: _abridge(value, key.removeprefix("env.") in secrets) for key, value in values.items()
    }
    return Origin(run_id, settings).text()


def require_same_origin(address: str, stats: ShardStats, origin: str) -> None:
    """Refuses a shard that holds transitions of another origin. One that names none passes."""
    if problem := conflict(stats.origin, origin):
        raise InputError(
            f"the replay shard at {address} {problem}. Restart its replay-server to empty it, or "
            "give other replay.addresses"
        )


def _abridge(value: Any, is_secret: bool) -> str:
    # Written twice, so that 10 and 10.0 come out the same.
    plain = json.loads(json.dumps(value), parse_float=_whole_if_possible)
    text = json.dumps(plain, sort_keys=True)
    if is_secret or len(text) > _MAX_SHOWN_CHARACTERS:
        return DIGEST_PREFIX + hashlib.sha256(text.encode()).hexdigest()[:16]
    return value if isinstance(value, str) else text


def _whole_if_possible(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
