"""A trained policy, outside training. It starts no Ray, and acting needs no simulator."""

import os
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from actors.envs.encoding import ActionDecoder, FrameStack, ObservationEncoder
from actors.envs.environments import Environments
from actors.evaluator import Evaluation, Evaluator
from actors.settings import EvalSettings
from actors.video import FORMATS, Camera, Filming
from learner.acting import ActingPolicy
from protos.support.errors import InputError
from repertory.roles.plan import require_same_spaces
from repertory.store.directory import RunDirectory, write_output
from repertory.store.policy_file import StoredPolicy, read_policy


class Policy:
    def __init__(self, stored: StoredPolicy) -> None:
        self.stored = stored
        self.acting = ActingPolicy(stored.spec, stored.algo)
        self.acting.load(stored.weights.arrays)
        self._encoder = ObservationEncoder(stored.spec)
        self._decode = ActionDecoder(stored.spec.actions)
        self._stack = FrameStack(stored.spec.frame_stack)
        self._is_first = True

    def act(self, obs: Any) -> Any:
        """One raw observation → the deterministic action, in the environment's own space."""
        frames = self._encoder.encode_each([self._encoder.copy_leaves(obs)])
        stacked = self._stack.push(frames, np.array([self._is_first]))
        self._is_first = False
        actions = self._decode(self.acting.act(stacked))
        return int(actions[0]) if self.stored.spec.actions.kind == "discrete" else actions[0, ...]

    def reset(self) -> None:
        """Call it when an episode begins, if the policy was trained with `env.frame_stack`."""
        self._is_first = True


def load_policy(path: str | os.PathLike[str], best: bool = False) -> Policy:
    """`path` is a run directory or a policy file. `best` takes the best-scoring, not the last."""
    file = Path(path).expanduser()
    if file.is_dir():
        file = RunDirectory(file).best if best else RunDirectory(file).policy
    if not file.is_file():
        raise InputError(f"there is no policy at {file}")
    return Policy(read_policy(file))


def evaluate(
    policy: Policy, episodes: int = 10, seed: int = 0, max_episode_steps: int | None = None
) -> Evaluation:
    """Scores the policy on the environment that it was trained on, in this process."""
    if episodes < 1 or seed < 0:
        raise InputError("an evaluation needs at least one episode, and a seed of 0 or more")
    defaults = EvalSettings()
    envs = Environments(
        policy.stored.env,
        min(episodes, defaults.envs),
        np.random.default_rng(seed),
        evaluation=True,
        max_episode_steps=max_episode_steps or defaults.max_episode_steps,
    )
    with closing(envs):
        require_same_spaces(envs.spec, policy.stored.spec, "the policy")
        evaluator = Evaluator(envs, policy.acting, episodes)
        while (evaluation := evaluator.step()) is None:
            pass
    return evaluation


def record_video(
    policy: Policy, path: str | os.PathLike[str], seed: int = 0, max_steps: int | None = None
) -> None:
    """Films one episode into an .mp4, .webm or .gif file. It needs no display."""
    container = Path(path).suffix.lower().removeprefix(".")
    if container not in FORMATS:
        raise InputError(f"{path} must end in one of: .{', .'.join(FORMATS)}")
    steps = max_steps or EvalSettings().video_steps
    with closing(Camera(policy.stored.env, np.random.default_rng(seed), steps)) as camera:
        require_same_spaces(camera.envs.spec, policy.stored.spec, "the policy")
        filming = Filming(camera, policy.acting, container)
        while (video := filming.step()) is None:
            pass
    write_output(Path(path), video)
