"""Replay stores what was really done, where a safety filter or a person overrode the policy."""

import numpy as np
import pytest
from gymnasium import spaces

from repertory.actors.envs.environments import Environments
from repertory.actors.settings import EnvSettings
from repertory.protos.support.errors import InputError
from tests.actors.support import collect, custom


def filtered(name, **settings):
    settings = EnvSettings(id=f"tests.sparse_envs:{name}", **settings)
    return Environments(settings, 2, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("Filtered", {}),
        ("FilteredTeam", {}),
        *(("filtered_batch", {"mode": mode}) for mode in ("NextStep", "SameStep", "Disabled")),
    ],
)
def test_the_override_is_stored_in_the_policys_units(name, kwargs):
    rows, _ = collect(filtered(name, kwargs=kwargs), 60)
    # Its reward is the speed that it drove at, from 0 to 10 with a limit of 6.
    np.testing.assert_allclose(5 * rows["action"][:, 0] + 5, rows["reward"], atol=1e-5)
    assert 0.2 < (rows["reward"] == 6).mean() < 0.6


def test_an_override_during_a_repeat_stands_for_all_of_it():
    rows, _ = collect(filtered("Filtered", action_repeat=2, kwargs={"only_on_odd": True}), 30)
    assert rows["action"].max() == pytest.approx(0.2)


def overriding(action_space, executed):
    info = {"executed_action": executed}
    return custom(action_space=action_space, step=lambda _: (np.zeros(2), 0, False, False, info))


def test_any_action_space_can_be_overridden():
    space = spaces.Dict(gear=spaces.Discrete(3, start=1), pedal=spaces.Box(0, 4, (1,)))
    rows, _ = collect(overriding(space, {"gear": 3, "pedal": [1]}), 3)
    assert rows["action"].tolist() == [[-0.5, 2]] * 3
    assert collect(overriding(spaces.Discrete(9), 7), 3)[0]["action"].tolist() == [7] * 3
    assert len(set(collect(overriding(spaces.Discrete(9), None), 20)[0]["action"])) > 3


@pytest.mark.parametrize(
    ("executed", "cause"),
    [([2.0], "outside its space"), ([np.nan], "outside its space"), ([0, 0], "has 2 elements")],
)
def test_an_override_that_is_no_action_is_named(executed, cause):
    with pytest.raises(InputError, match=rf"info\['executed_action'\].*{cause}"):
        collect(overriding(spaces.Box(-1, 1, (1,)), executed), 1)
