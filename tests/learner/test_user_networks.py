"""Users' networks with frozen, shared or unregistered parts."""

import numpy as np
import pytest
import torch
from torch import nn

from repertory.learner.networks.users import check_user_networks
from repertory.protos.support.errors import InputError
from repertory.store import migrate
from tests.learner.support import make_learner, settings_for, spec_for, trained
from tests.networks import Policy

SHARED, FROZEN = nn.Linear(5, 5), nn.Linear(5, 5).requires_grad_(False)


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
    stored = state | {key: np.concatenate([np.ones(30 + 10, "f"), 2 * state[key]])}
    learner.restore(migrate.learner_state(stored, learner.trained_elements()))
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
