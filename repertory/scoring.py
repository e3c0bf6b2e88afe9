"""Runs a trained policy on its environment, in this process: to score, film or record it."""

import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np

from repertory.actors.datasets.recording import play_episode, require_free_id, write_dataset
from repertory.actors.envs.copies import Copies, Purpose, draw_seed
from repertory.actors.envs.environments import Environments, Expected
from repertory.actors.envs.seeding import global_generators_restored
from repertory.actors.evaluator import Evaluation, Evaluator
from repertory.actors.settings import EvalSettings
from repertory.actors.video import FORMATS, Camera, Filming
from repertory.protos.support.errors import InputError, forget_warnings
from repertory.protos.support.extras import require
from repertory.protos.wording import require_same_spaces
from repertory.store.directory import write_output

if TYPE_CHECKING:
    from repertory.policy import Policy


def evaluate(
    policy: "Policy", episodes: int = 10, seed: int = 0, max_episode_steps: int | None = None
) -> Evaluation:
    """Scores the policy in this process, on the environment that it was trained or loaded with."""
    if episodes < 1 or seed < 0:
        raise InputError("an evaluation needs at least one episode, and a seed of 0 or more")
    forget_warnings()
    defaults = EvalSettings()
    with global_generators_restored():
        envs = Environments(
            policy.stored.env,
            min(episodes, defaults.envs),
            np.random.default_rng(seed),
            Purpose(evaluation=True),
            Expected(policy.stored.spec, "the policy"),
            max_episode_steps or defaults.max_episode_steps,
        )
        with closing(envs):
            evaluator = Evaluator(envs, policy.acting, episodes)
            while (evaluation := evaluator.step()) is None:
                pass
    return evaluation


def record_video(
    policy: "Policy", path: str | os.PathLike[str], seed: int = 0, max_steps: int | None = None
) -> None:
    """Films one episode into an .mp4, .webm or .gif file. It needs no display."""
    container = Path(path).suffix.lower().removeprefix(".")
    if container not in FORMATS:
        raise InputError(f"{path} must end in one of: .{', .'.join(FORMATS)}")
    steps, stored = max_steps or EvalSettings().video_steps, policy.stored
    expected, rng = Expected(stored.spec, "the policy"), np.random.default_rng(seed)
    with global_generators_restored(), closing(Camera(stored.env, rng, steps, expected)) as camera:
        filming = Filming(camera, policy.acting, container)
        while (video := filming.step()) is None:
            pass
    write_output(Path(path), video)


def record_dataset(
    policy: "Policy",
    dataset_id: str,
    episodes: int = 10,
    seed: int = 0,
    max_episode_steps: int | None = None,
) -> Path:
    """Writes episodes without noise into Minari's local store. Returns the data set's folder."""
    if episodes < 1 or seed < 0:
        raise InputError("a data set needs at least one episode, and a seed of 0 or more")
    require("minari", "h5py")
    folder, stored, rng = require_free_id(dataset_id), policy.stored, np.random.default_rng(seed)
    steps = max_episode_steps or EvalSettings().max_episode_steps
    purpose = Purpose(evaluation=True)
    with global_generators_restored(), closing(Copies(stored.env, 1, rng, purpose)) as copies:
        require_same_spaces(copies.spec, stored.spec, "the policy")
        if not isinstance(env := copies.envs[0], gym.Env):
            raise InputError("Minari records one gymnasium.Env, not a VectorEnv or many agents")
        seeds = (draw_seed(rng) for _ in range(episodes))
        played = (play_episode(env, stored.spec, policy, each, steps) for each in seeds)
        write_dataset(dataset_id, env, played, f"{stored.algo.name} on {stored.env.id}")
    return folder
