"""Sequences: what the adder makes of steps, and what the learner makes of those."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from repertory.actors.actor import Actor
from repertory.actors.adders.n_step import NStepAdder
from repertory.actors.adders.sequences import SequenceAdder
from repertory.actors.envs.environments import Environments
from repertory.actors.exploration.explorer import Explorer
from repertory.actors.settings import EnvSettings, ExplorationSettings
from repertory.learner.acting import RolloutPolicy
from repertory.learner.parts import Parts
from repertory.learner.settings import SACSettings
from repertory.learner.sizes import row_schema, sequence_layout
from repertory.protos.data import concatenate
from repertory.protos.rows import Schema, by_role
from tests.actors.support import ListWriter

ENVS = [
    {"id": "tests.goal_envs:Track", "kwargs": {"longest": 14, "crash_at": 11}},
    *(
        {"id": "tests.goal_envs:tracks", "kwargs": {"longest": 14, "mode": mode}}
        for mode in ("NextStep", "SameStep")
    ),
]


class Both:
    """Gives sequences, and keeps the transitions and states of the same steps."""

    def __init__(self, algo, envs):
        self.sequences = SequenceAdder(sequence_layout(envs.spec, algo), algo.gamma, envs.size)
        self.transitions, self.steps = NStepAdder(algo, envs.size), []
        self.take = self.sequences.take

    def add(self, step):
        self.sequences.add(step)
        self.transitions.add(step)
        self.steps.append(step)


def play(env, seed=0, steps=40, **algo):
    algo = SACSettings(name="sac", memory="gru", memory_size=4, hidden=(8,), gamma=0.5, **algo)
    rng = np.random.default_rng(seed)
    envs = Environments(EnvSettings(**env), 3, rng)
    parts = Parts(envs.spec, algo, torch.device("cpu"), torch.Generator(), seed)
    explorer = Explorer(ExplorationSettings(), envs.spec.actions, envs.size, rng)
    actor = Actor(envs, explorer, adder := Both(algo, envs), writer := ListWriter())
    actor.policy = RolloutPolicy(envs.spec, algo)
    actor.policy.load({name: tensor.numpy() for name, tensor in parts.published.items()})
    for _ in range(steps):
        actor.step(0)
    actor.flush(drain=True)
    rows = concatenate(writer)
    assert Schema.of(rows).matches(row_schema(envs.spec, algo))
    return rows, adder, parts


def table(*columns):
    """The distinct rows of these columns, side by side."""
    flat = [np.asarray(column, np.float32).reshape(len(column), -1) for column in columns]
    return np.unique(np.hstack(flat), axis=0)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.sampled_from(ENVS),
    st.integers(0, 1000),
    st.integers(2, 9),
    st.integers(0, 5),
    st.integers(1, 4),
)
def test_sequences_hold_each_transition_and_never_two_episodes(env, seed, length, burn_in, n_step):
    rows, adder, parts = play(env, seed, sequence_length=length, burn_in=burn_in, n_step=n_step)
    episodes = rows["obs.vector"][:, :, 0]
    assert (episodes == episodes[:, :1]).all()

    fields = by_role({name: torch.tensor(column) for name, column in rows.items()})
    with torch.no_grad():
        batch = parts.sequences.transitions(fields, torch.ones(len(episodes)), lambda obs: obs)
    expected, width = adder.transitions.take(drain=True), 6
    obs, next_obs = (each["vector"][:, :width] for each in (batch.obs, batch.next_obs))
    names = "obs.vector", "next_obs.vector", "action", "reward", "discount"
    np.testing.assert_allclose(
        table(obs, next_obs, batch.action, batch.reward, batch.discount),
        table(*(expected[name] for name in names)),
        rtol=1e-6,
    )


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("burn_in", [0, 1, 2])
def test_the_learner_arrives_at_the_states_that_the_actor_had(env, burn_in):
    rows, adder, parts = play(env, sequence_length=4, burn_in=burn_in, normalize_obs=False)
    # The state after an observation is the one that the stream's next step begins in.
    acted = {
        tuple(step.obs["vector"][stream]): following.state[stream, :4]
        for step, following in zip(adder.steps, adder.steps[1:], strict=False)
        for stream in np.flatnonzero(step.valid & ~step.last)
    }
    fields = by_role({name: torch.tensor(column) for name, column in rows.items()})
    with torch.no_grad():
        seen = parts.batch(fields, torch.ones(len(rows["steps"]))).obs["vector"].numpy()
    pairs = [(each[6:], acted[tuple(each[:6])]) for each in seen if tuple(each[:6]) in acted]
    assert len(pairs) > 50
    np.testing.assert_allclose(*zip(*pairs, strict=True), atol=1e-5)


def test_each_streams_state_is_reset_at_its_own_episodes_end():
    _, adder, *_ = play(ENVS[0])
    for step, following in zip(adder.steps, adder.steps[1:], strict=False):
        np.testing.assert_array_equal(following.state.any(axis=1), ~step.last)
    assert any(0 < step.last.sum() < 3 for step in adder.steps)


def test_a_gradient_reaches_back_to_the_burn_in_and_no_further():
    rows, _, parts = play(ENVS[0], sequence_length=4, burn_in=2, n_step=1)
    row = np.flatnonzero((rows["has_past"] == 1) & (rows["steps"] == 4))[:1]
    fields = by_role({name: torch.tensor(column[row]) for name, column in rows.items()})
    obs = fields["obs"]["vector"].requires_grad_()
    batch = parts.sequences.transitions(fields, torch.ones(1), lambda obs: obs)
    (gradient,) = torch.autograd.grad(batch.obs["vector"][-1, 6:].sum(), obs)
    assert gradient[0].any(dim=1).tolist() == [False] * 2 + [True] * 4 + [False]
    errors = torch.tensor([1.0, 1, 1, 5])
    assert parts.sequences.priorities(errors).item() == pytest.approx(0.9 * 5 + 0.1 * 2)


def test_a_faulty_step_is_in_no_sequence():
    rows, *_ = play(
        {"id": "tests.goal_envs:Track", "kwargs": {"longest": 14, "nan_at": 9}}, sequence_length=4
    )
    assert np.isfinite(rows["reward"]).all()
    assert rows["obs.vector"][:, :, 1].max() == 8
