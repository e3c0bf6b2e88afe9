"""The default plan on small and large machines, on the fake backend."""

from unittest.mock import patch

import pytest

from tests.simulation.machines import Costs, play_on
from tests.simulation.scenarios import BASE, Env

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("step_s", [0.001, 0.01])
def test_more_hardware_is_used_and_never_cuts_the_updates_for_each_env_step(step_s):
    costs = Costs(step_s, 0.001, thread_gain=1.5)
    small, *larger = play_on(2, costs), play_on(16, costs), play_on(16, costs, gpu_update_s=4e-4)
    for each in larger:
        assert each.busy_cores >= 0.8 or each.learner_busy >= 0.9
        assert each.updates_per_env_step >= 0.95 * small.updates_per_env_step
        assert each.env_steps_per_s >= 0.95 * small.env_steps_per_s


def test_a_simulator_that_waits_gets_more_actors_than_there_are_cores():
    assert play_on(2, Costs(0.02, 0.001, busy_share=0.01)).env_steps_per_s > 400


def test_actors_that_only_queue_for_one_server_are_sent_away():
    assert play_on(2, Costs(0.01, 0.001, busy_share=0.01, shared_step_s=0.005)).actors <= 4


def test_slow_environments_are_dealt_out_thinly_unless_their_number_is_given(play):
    def copies(**actors):
        world = play(env=Env(step_s=0.02), actors=actors, run={"time_limit_s": 10})
        return [each._target._envs for each in world.backend.workers if each.role == "actor"][-1]

    with patch.dict(BASE, actors={}):
        assert copies(max_count=2) == 1
        assert copies(envs=12) == 12
