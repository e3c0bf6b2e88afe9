"""Runs a trained policy on its environment, in this process: to score, film or record it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from repertory.actors.datasets.recording import play_episode, require_free_id, write_dataset
from repertory.actors.envs.copies import Copies, Purpose, draw_seed
from repertory.actors.envs.environments import Expected, evaluation_cap
from repertory.actors.envs.seeding import global_generators_restored
from repertory.actors.evaluator import Evaluation, Evaluator
from repertory.actors.settings import REMOTE, EvalSettings, SelfPlaySettings
from repertory.actors.video import FORMATS, Camera, Filming
from repertory.config.loading import Config
from repertory.learner.acting import ActingPolicy
from repertory.opponents import Opponents
from repertory.policy import Policy
from repertory.protos.support.errors import InputError, forget_warnings
from repertory.protos.support.extras import require
from repertory.protos.wording import require_same_spaces
from repertory.store.directory import write_output


def evaluate(
    policy: Policy,
    episodes: int = 10,
    seed: int = 0,
    max_episode_steps: int | None = None,
    *,
    opponents: Sequence[str | Callable[..., Any]] = (),
    opening_moves: int = 0,
) -> Evaluation:
    """Scores the policy in this process, on the environment that it was trained or loaded with.

    In a game, it plays `episodes` against each of `opponents`, as in `eval.opponents`, or else
    against random play.
    """
    if not isinstance(policy, Policy) or not isinstance(episodes, Real):
        raise InputError(
            "evaluate takes a Policy and a number of episodes. load_policy(RUN) gives the first, "
            "and its env=... another environment"
        )
    if episodes < 1 or seed < 0:
        raise InputError("an evaluation needs at least one episode, and a seed of 0 or more")
    forget_warnings()
    stored, rng = policy.stored, np.random.default_rng(seed)
    if (opponents or opening_moves) and not stored.spec.game:
        raise InputError(
            f"only a game has opponents and opening moves, and {stored.env.id} is none"
        )
    game = {"opponents": opponents or "random", "opening_moves": opening_moves}
    limits = {"episodes": episodes, "max_episode_steps": max_episode_steps}
    settings = Config(env={"id": REMOTE}, eval=game).eval.model_copy(update=limits)
    expected, matches = Expected(stored.spec, "the policy"), None
    if stored.spec.game:
        rivals = Opponents(
            SelfPlaySettings(), lambda: ActingPolicy(stored.spec, stored.algo, seed + 1)
        )
        matches = rivals.matches(
            settings, policy.past_selves() if "past" in settings.opponents else {}
        )
    policy.acting.seed(seed)
    with (
        _apart(),
        closing(Evaluator(policy.env, settings, stored.training, rng, expected)) as evaluator,
    ):
        return next(filter(None, evaluator.evaluation(policy.acting, stored.training, matches)))


def record_video(
    policy: Policy, path: str | os.PathLike[str], seed: int = 0, max_steps: int | None = None
) -> None:
    """Films one episode into an .mp4, .webm or .gif file. It needs no display."""
    container = Path(path).suffix.lower().removeprefix(".")
    if container not in FORMATS:
        raise InputError(f"{path} must end in one of: .{', .'.join(FORMATS)}")
    steps, stored = max_steps or EvalSettings().video_steps, policy.stored
    expected, rng = Expected(stored.spec, "the policy"), np.random.default_rng(seed)
    with _apart(), closing(Camera(policy.env, rng, steps, expected)) as camera:
        filming = Filming(camera, policy.acting, container)
        while (video := filming.step()) is None:
            pass
    write_output(Path(path), video)


def record_dataset(
    policy: Policy,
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
    purpose = Purpose(evaluation=True)
    with _apart(), closing(Copies(policy.env, 1, rng, purpose)) as copies:
        require_same_spaces(copies.spec, stored.spec, "the policy")
        if not isinstance(env := copies.envs[0], gym.Env):
            raise InputError("Minari records one gymnasium.Env, not a VectorEnv or many agents")
        steps = max_episode_steps or evaluation_cap(env, stored.env)
        seeds = (draw_seed(rng) for _ in range(episodes))
        played = ([play_episode(env, stored.spec, policy, each, steps)] for each in seeds)
        spaces, about = (
            (env.observation_space, env.action_space),
            f"{stored.algo.name} on {stored.env.id}",
        )
        write_dataset(dataset_id, spaces, policy.env, played, about)
    return folder


@contextmanager
def _apart() -> Iterator[None]:
    """On one thread, since torch's others spin beside so small a batch, and on a busy machine make
    it several times slower. The caller's threads and generators come back afterwards."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with global_generators_restored():
            yield
    finally:
        torch.set_num_threads(threads)
