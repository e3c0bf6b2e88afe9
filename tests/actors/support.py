from types import SimpleNamespace
from unittest import mock

import numpy as np

from repertory.actors.actor import Actor
from repertory.actors.adders.n_step import NStepAdder
from repertory.actors.envs.environments import Environments
from repertory.actors.envs.spaces import describe
from repertory.actors.evaluator import Evaluator
from repertory.actors.exploration.explorer import Explorer
from repertory.actors.settings import EnvSettings, EvalSettings, ExplorationSettings, Training
from repertory.protos.data import concatenate
from repertory.protos.support.settings import ReturnSettings
from tests.users_envs import Custom


class ListWriter(list):
    write = list.append

    def has_room(self):
        return True


def environments(name, count=1, seed=0, frame_stack=1, cap=None, **kwargs):
    settings = EnvSettings(id=f"tests.envs:{name}", kwargs=kwargs, frame_stack=frame_stack)
    return Environments(settings, count, np.random.default_rng(seed), max_episode_steps=cap)


def users_env(name, count=1, seed=0, env=None, **kwargs):
    """`env` has further settings of that section."""
    settings = EnvSettings(id=f"tests.users_envs:{name}", kwargs=kwargs, **env or {})
    return Environments(settings, count, np.random.default_rng(seed))


def custom(env=None, **behaviour):
    """An environment with these spaces, `reset` or `step`."""
    with mock.patch.object(Custom, "behaviour", SimpleNamespace(**behaviour)):
        return users_env("Custom", env=env)


def spec_of(observation_space, action_space, **settings):
    return describe(observation_space, action_space, EnvSettings(id="any", **settings))


def make_actor(envs, **returns):
    explorer = Explorer(
        ExplorationSettings(), envs.spec.actions, envs.size, np.random.default_rng(0)
    )
    builder = NStepAdder(ReturnSettings(**{"n_step": 1} | returns), envs.size)
    writer = ListWriter()
    return Actor(envs, explorer, builder, writer), writer


def collect(envs, steps, **returns):
    """The rows of `steps` steps at random, and how many env steps counted."""
    actor, writer = make_actor(envs, **returns)
    counted = sum(actor.step(0) for _ in range(steps))
    actor.flush(drain=True)
    return concatenate(writer), counted


def evaluator(env_id, episodes, envs=10, cap=10_000, training=(1, 1), **env):
    settings = EnvSettings(id=env_id, **env)
    limits = EvalSettings(episodes=episodes, envs=envs, max_episode_steps=cap)
    rng = np.random.default_rng(0)
    return Evaluator(settings, limits, Training(*training), rng, None)


def score(evaluator, policy, actors=1):
    return next(filter(None, evaluator.evaluation(policy, actors)))


def results(envs):
    """Each finished episode's return and length."""
    episodes = envs.take_episodes()
    return list(zip(episodes.returns.tolist(), episodes.lengths.tolist(), strict=True))
