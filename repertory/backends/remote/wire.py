"""The gateway's messages, to and from their Python forms. What a caller sends is checked here."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter, ValidationError
from xxhash import xxh3_64_intdigest

from repertory.actors.envs.episodes import MAX_TEXT, OUTCOMES, PAST_UPDATES, Episodes
from repertory.actors.evaluator import Evaluation
from repertory.actors.settings import EnvSettings
from repertory.config.live import live_keys, live_values
from repertory.learner.sizes import row_schema
from repertory.protos import gateway_pb2 as pb
from repertory.protos.codec import MalformedError, read_rows, write_rows
from repertory.protos.data import Rows, Weights, count_rows
from repertory.protos.rows import Schema
from repertory.protos.spec import MASK, TASK, Task
from repertory.protos.support.errors import printable
from repertory.roles.messages import RolloutReport
from repertory.roles.parts import RolloutPlan

PROTOCOL = 4
MAX_BATCH_ENV_STEPS = 2**16
CALL_TIMEOUT_S = 30.0
_MAX_FIGURE = 1e100
_TASK = TypeAdapter(Task)


class Delivery(NamedTuple):
    """One batch, once it has been checked."""

    rows: Rows
    report: RolloutReport


def plain(text: str, length: int = 200) -> str:
    """A caller's text, fit for one line of a log."""
    return printable(text[:length])


def write_task(task: Task) -> str:
    return _TASK.dump_json(task).decode()


def read_task(text: str) -> Task:
    try:
        return _TASK.validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = plain(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}")
        raise MalformedError(f"its spaces cannot be read: {cause}") from None


def write_terms(plan: RolloutPlan) -> pb.Terms:
    """Without paths, addresses or keys, which are of no use elsewhere."""
    keys = {
        **dict.fromkeys(("env", "algo", "exploration", "selfplay")),
        "run": {"seed"},
        "actors": {"envs"},
        "replay": {"hindsight"},
        "learner": {"graphs"},
        "eval": {"episodes", "envs", "max_episode_steps", "opponents", "opening_moves"},
    }
    sections = {name: getattr(plan, name) for name in keys}
    shared = {
        name: own.model_dump(mode="json", include=keys[name], exclude={*live_keys(own)})
        for name, own in sections.items()
    }
    config = json.dumps(shared, sort_keys=True)
    return pb.Terms(run_id=plan.run_id, config=config, spec=plan.spec.model_dump_json())


def write_live(plan: RolloutPlan) -> pb.LiveSettings:
    config = json.dumps(live_values(plan, ("env", "exploration", "eval")), sort_keys=True)
    return pb.LiveSettings(tag=xxh3_64_intdigest(config.encode()), config=config)


def write_weights(tag: int, weights: Weights) -> pb.PublishedWeights:
    arrays = {name: np.asarray(array, order="C") for name, array in weights.arrays.items()}
    data = safetensors.numpy.save(arrays)
    return pb.PublishedWeights(tag=tag, updates=weights.updates, safetensors=data)


def read_weights(message: pb.PublishedWeights) -> Weights:
    return Weights(message.tag, message.updates, safetensors.numpy.load(message.safetensors))


def write_batch(rows: Rows, report: RolloutReport) -> pb.Batch:
    batch = pb.Batch(
        env_steps=report.env_steps,
        elapsed_s=report.elapsed_s,
        faults=report.faults,
        noise_scale=report.noise_scale,
        policy_updates=report.policy_updates,
        realized_sum=report.realized[0],
        realized_steps=report.realized[1],
        episodes=_write_episodes(report.episodes),
    )
    write_rows(batch.columns, rows)
    return batch


def _write_episodes(episodes: Episodes) -> list[pb.EpisodeReport]:
    return [
        pb.EpisodeReport(
            total_reward=episodes.returns[at],
            length=episodes.lengths[at],
            terminated=bool(episodes.terminated[at]),
            success=None if np.isnan(success) else success,
            info={key: each[at] for key, each in episodes.info.items() if not np.isnan(each[at])},
            texts={
                key: each[at].encode(errors="replace").decode()
                for key, each in episodes.texts.items()
                if each[at]
            },
        )
        for at, success in enumerate(episodes.success)
    ]


def read_batch(batch: pb.Batch, plan: RolloutPlan) -> Delivery:
    if rows := read_rows(batch.columns):
        _check_rows(rows, plan)
    report = RolloutReport(
        env_steps=int(_figure(batch.env_steps, "env_steps", 0, MAX_BATCH_ENV_STEPS)),
        rows=count_rows(rows),
        elapsed_s=_figure(batch.elapsed_s, "elapsed_s", 0),
        episodes=_read_episodes(batch.episodes, plan.env),
        realized=(
            _figure(batch.realized_sum, "realized_sum"),
            _figure(batch.realized_steps, "realized_steps", 0),
        ),
        faults=[plain(line) for line in batch.faults],
        noise_scale=_figure(batch.noise_scale, "noise_scale", 0),
        policy_updates=batch.policy_updates if batch.HasField("policy_updates") else None,
    )
    return Delivery(rows if report.rows else {}, report)


def _read_episodes(
    sent: Sequence[pb.EpisodeReport], env: EnvSettings, more_keys: Sequence[str] = ()
) -> Episodes:
    keys = *env.reported_keys, *more_keys
    names = [f"info/{key}" for key in keys if any(f"info/{key}" in each.texts for each in sent)]
    texts = {
        name: np.array([each.texts.get(name, "")[:MAX_TEXT] or None for each in sent], object)
        for name in names + [TASK] * bool(env.task_key)
    }
    infos = [_reported(each.info, keys) for each in sent]
    return Episodes.of(
        [_figure(each.total_reward, "an episode's return") for each in sent],
        [_figure(each.length, "an episode's length", 0, 2**62) for each in sent],
        [_figure(e.success, "a success", 0, 1) if e.HasField("success") else np.nan for e in sent],
        {key: np.array([info.get(key, np.nan) for info in infos]) for key in keys},
        [each.terminated for each in sent],
        texts,
    )


def write_score(tag: int, evaluation: Evaluation) -> pb.Score:
    return pb.Score(
        tag=tag,
        episodes=_write_episodes(evaluation.episodes),
        capped_episodes=evaluation.capped_episodes,
        saturation=evaluation.saturation,
    )


def read_score(score: pb.Score, plan: RolloutPlan, fewest_episodes: int) -> Evaluation:
    if (count := len(score.episodes)) < fewest_episodes:
        raise MalformedError(f"an evaluation has {fewest_episodes} episodes, not {count}")
    saturation = _figure(score.saturation, "saturation", 0, 1)
    opponents = dict.fromkeys(("random", *plan.eval.opponents))
    outcomes = [PAST_UPDATES, *(f"{kind}/{name}" for name in opponents for kind in OUTCOMES)]
    episodes = _read_episodes(score.episodes, plan.env, outcomes if plan.spec.game else ())
    return Evaluation.of(episodes, score.capped_episodes, saturation)


def read_age_s(request: pb.ExchangeRequest) -> float:
    return _figure(request.queued_s, "queued_s", 0)


def _figure(value: float, name: str, low: float = -_MAX_FIGURE, high: float = _MAX_FIGURE) -> float:
    if not low <= value <= high:
        raise MalformedError(f"{name} is {value}, which is not from {low:g} to {high:g}")
    return value


def _reported(info: Mapping[str, float], keys: Collection[str]) -> dict[str, float]:
    return {key: _figure(info[key], f"info[{key!r}]") for key in keys if key in info}


def _check_rows(rows: Rows, plan: RolloutPlan) -> None:
    """The learner indexes by discrete actions and counts, so none out of range may reach it."""
    algo, actions = plan.algo, plan.spec.actions
    found, wanted = Schema.of(rows), row_schema(plan.spec, algo)
    if not found.matches(wanted):
        raise MalformedError(f"its transitions have the columns {plain(str(found))}, not {wanted}")
    for name, column in rows.items():
        if column.dtype.kind == "f" and not np.isfinite(column).all():
            raise MalformedError(f"column {name} holds a value that is not finite")
    limits = {"discount": 1, "has_past": 1, f"obs.{MASK}": 1, f"next_obs.{MASK}": 1}
    limits["steps"] = algo.sequence_length + algo.n_step
    for name in limits.keys() & rows.keys():
        if ((rows[name] < 0) | (rows[name] > limits[name])).any():
            raise MalformedError(f"column {name} holds a value outside 0 to {limits[name]}")
    table = rows["action"].reshape(-1, actions.amounts + len(actions.choices))
    amounts, choices = np.split(table, [actions.amounts], axis=1)
    is_an_option = (choices >= 0) & (choices < actions.choices) & (choices == np.floor(choices))
    if not (is_an_option.all() and (np.abs(amounts) <= 1).all()):
        raise MalformedError("column action holds a value outside the action space")
