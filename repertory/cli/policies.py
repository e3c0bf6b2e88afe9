"""Commands for a trained policy."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from repertory.protos.support.interpreter import collector_paused

if TYPE_CHECKING:
    from repertory.policy import Policy

Source = Annotated[Path, Argument(metavar="DIR", help="A run directory, or a policy file.")]
Best = Annotated[bool, Option("--best", help="Use the best-scoring policy, not the last.")]
Episodes = Annotated[int, Option(metavar="N", min=1, help="The number of episodes.")]
Seed = Annotated[int, Option(metavar="N", min=0, help="The seed of the episodes.")]
StepCap = Annotated[
    int | None,
    Option(metavar="N", min=1, help="Cut episodes here, as eval.max_episode_steps does."),
]
At = Annotated[
    float | None, Option(metavar="ENV_STEPS", min=0, help="Use the last policy kept by then.")
]
OtherEnv = Annotated[
    str | None, Option("--env", metavar="ID", help="Another environment, with the same spaces.")
]
EnvAssignments = Annotated[
    list[str] | None, Option("--set", metavar="env.KEY=VALUE", help="Other env settings.")
]


def _load(
    source: Path,
    best: bool,
    at: float | None,
    env: str | None = None,
    assignments: list[str] | None = None,
) -> "Policy":
    from repertory.config.loading import env_changes
    from repertory.policy import load_policy

    policy = load_policy(source, best, at=at, env=env_changes(env, assignments or ()))
    if policy.env_steps is not None:
        print(f"The policy is from {policy.env_steps:,} env steps", file=sys.stderr)
    return policy


def evaluate(
    source: Source,
    episodes: Episodes = 10,
    seed: Seed = 0,
    max_episode_steps: StepCap = None,
    best: Best = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    video: Annotated[
        Path | None, Option(metavar="FILE", help="Also record a video: .mp4, .webm or .gif.")
    ] = None,
    at: At = None,
    env: OtherEnv = None,
    assignments: EnvAssignments = None,
    opponent: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="In a game: random, past, or module:function."),
    ] = None,
    opening_moves: Annotated[
        int, Option(metavar="N", min=0, help="In a game: open with up to N random moves.")
    ] = 0,
) -> None:
    """Score a run's policy on fresh episodes, without noise."""
    with collector_paused():
        from repertory import scoring

    loaded = _load(source, best, at, env, assignments)
    if video:
        scoring.record_video(loaded, video, seed, max_episode_steps)
    names = [name for each in opponent or () for name in each.split(",")]
    result = scoring.evaluate(
        loaded, episodes, seed, max_episode_steps, opponents=names, opening_moves=opening_moves
    )
    if result.capped_episodes:
        cut = f"{result.capped_episodes} episodes were cut at the cap (--max-episode-steps)"
        print(f"warning: {cut}", file=sys.stderr)
    mean, std = result.mean_return, result.std_return
    rate, episodes = result.success_rate, len(result.returns)
    if as_json:
        scores = {"mean_return": mean, "std_return": std, "episodes": episodes}
        reported = {} if rate is None else {"success_rate": rate}
        scores |= {} if loaded.env_steps is None else {"env_steps": loaded.env_steps}
        named = {key: own for key, own in (("info", result.info), ("tasks", result.tasks)) if own}
        print(json.dumps(scores | reported | named))
        return
    per_agent = " for each agent" * (
        loaded.stored.spec.is_multi_agent and not loaded.stored.spec.game
    )
    print(f"return {mean:,.2f} ± {std:,.2f}{per_agent} over {episodes} episodes")
    if rate is not None:
        print(f"success rate {rate:.1%}")
    for key, value in result.info.items():
        print(f"{key} {value:,.6g}")
    for task, own in result.tasks.items():
        rate_text = f", success rate {own['success_rate']:.1%}" if "success_rate" in own else ""
        print(f"task {task!r}: return {own['return']:,.2f}{rate_text}")


def export(
    source: Source,
    onnx: Annotated[Path, Option(metavar="FILE", help="Where to write the model.")],
    best: Best = False,
    at: At = None,
) -> None:
    """Write a run's policy as an ONNX model, with all its pre- and post-processing."""
    with collector_paused():
        from repertory.export import export_onnx, output_names

    policy = _load(source, best, at)
    inputs, outputs = export_onnx(policy, onnx), output_names(policy)
    names, are = ", ".join(f"`{name}`" for name in outputs), "s are" if outputs[1:] else " is"
    print(f"Wrote {onnx}. Its output{are} {names}, and its inputs are:")
    for name, description in inputs.items():
        print(f"  {name}: {description}")


def record(
    source: Source,
    dataset: Annotated[str, Option(metavar="ID", help="The new data set's id, as NAME-v0.")],
    episodes: Episodes = 10,
    seed: Seed = 0,
    max_episode_steps: StepCap = None,
    best: Best = False,
    at: At = None,
    env: OtherEnv = None,
    assignments: EnvAssignments = None,
) -> None:
    """Write episodes of a run's policy as a Minari data set, for --dataset or --demos."""
    with collector_paused():
        from repertory.scoring import record_dataset

    policy = _load(source, best, at, env, assignments)
    folder = record_dataset(policy, dataset, episodes, seed, max_episode_steps)
    print(f"Wrote {episodes:,} episodes to {folder}")
