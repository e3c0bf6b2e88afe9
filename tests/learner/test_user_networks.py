"""Users' networks with frozen, shared or unregistered parts, or with Python values that change."""

import random
import time

import numpy as np
import pytest
import torch
from torch import nn

from repertory.learner.networks.users import check_user_networks
from repertory.protos.support.errors import InputError
from tests.learner.support import make_learner, settings_for, spec_for, trained
from tests.networks import Policy

SHARED, FROZEN = nn.Linear(5, 5), nn.Linear(5, 5).requires_grad_(False)
GAIN = 1.0


class Pretrained(Policy):
    def __init__(self, shapes, outputs):
        super().__init__(shapes, outputs)
        frozen = nn.Sequential(FROZEN, nn.BatchNorm1d(5), nn.Dropout(0.5))
        self.net.insert(0, frozen.requires_grad_(False).eval())


def sharing(shapes, outputs):
    policy = Policy(shapes, outputs)
    policy.net.insert(0, SHARED)
    return policy


class Loose(Policy):
    def __init__(self, shapes, outputs):
        super().__init__(shapes, outputs)
        self.extra = {"first": [nn.Linear(5, 5)]}


class Projecting(Policy):
    def __init__(self, shapes, outputs):
        super().__init__(shapes, outputs)
        self.projection = torch.randn(5, 5)

    def forward(self, obs):
        return self.net(obs["vector"] @ self.projection)


class Aliasing(Policy):
    def __init__(self, shapes, outputs):
        super().__init__(shapes, outputs)
        self.layers, self.constant = list(self.net), torch.ones(3)


class Counting(Policy):
    calls = 0

    def forward(self, obs):
        self.calls += 1
        return super().forward(obs) * (1 if self.calls < 10_000 else 2)


class Drawing(Policy):
    def forward(self, obs):
        return super().forward(obs) * (1 if random.random() < 0.9999 else 2)


class Following(Policy):
    def forward(self, obs):
        return super().forward(obs) * GAIN


class Timed(Policy):
    def forward(self, obs):
        return super().forward(obs) * (1 if time.time() else -3)


def named(name):
    return {"policy": f"{__name__}:{name}"}


def test_frozen_weights_and_eval_modes_are_kept_under_weight_decay():
    decay = {"optimizer": "adamw", "optimizer_kwargs": {"weight_decay": 0.5}}
    learner, _ = make_learner("sac", **named("Pretrained"), **decay)
    before = learner.state()
    assert learner.step() and learner.step() and learner.update.enabled
    changed = {name for name, array in learner.state().items() if (array != before[name]).any()}
    assert {"policy.body.net.1.weight", "average.body.net.1.weight"} <= changed
    assert not [name for name in changed if ".body.net.0." in name]


def test_moments_of_format_1_lose_their_frozen_elements():
    learner = trained("sac", 1, graphs=False, **named("Pretrained"))
    state, key = learner.state(), "policy.optimizer.exp_avg"
    learner.restore(state | {key: np.concatenate([np.ones(30 + 10, "f"), 2 * state[key]])})
    np.testing.assert_array_equal(learner.state()[key], 2 * state[key])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("sharing", r"shares the parameter net\.0\.weight"),
        ("Loose", r"keeps layers in `extra`.*nn\.ModuleList"),
        ("Projecting", "perhaps `projection`.*register_buffer"),
        ("Pretrained", None),
        ("Aliasing", None),
    ],
)
def test_a_network_that_could_not_be_published_whole_is_refused(name, message):
    try:
        check_user_networks(spec_for("sac"), settings_for("sac", **named(name)))
    except InputError as error:
        assert message and pytest.RaisesExc(match=message).matches(error)
    else:
        assert message is None


@pytest.mark.parametrize(("name", "cause"), [("Counting", "Counting.calls"), ("Drawing", "random")])
def test_a_value_that_changes_in_a_pass_is_noticed_before_it_matters(name, cause, caplog):
    assert not make_learner("sac", **named(name))[0].update.enabled
    assert cause in caplog.text


def test_a_value_that_is_changed_from_outside_is_noticed(monkeypatch, caplog):
    learner = trained("sac", 3, **named("Following"))
    assert learner.update.enabled
    monkeypatch.setitem(globals(), "GAIN", 1.001)
    assert learner.step() and not learner.update.enabled and "GAIN changes" in caplog.text


def test_a_value_that_cannot_be_watched_is_noticed_by_its_effect(monkeypatch):
    learner = trained("sac", 60, **named("Timed"))
    assert learner.update.enabled
    monkeypatch.setitem(globals(), "time", type(time)("stopped"))
    time.time = lambda: 0
    assert all(learner.step() for _ in range(70)) and not learner.update.enabled
