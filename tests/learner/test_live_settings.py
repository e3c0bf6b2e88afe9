"""A recorded update follows each live setting, as if the learner had been built with it."""

import numpy as np
import pytest

from repertory.config.live import live_keys
from repertory.learner.learner import Learner
from tests.learner.support import make_learner, settings_for

NEW_VALUES = {"lr": 0.01, "final_lr": 0, "critic_lr": 0.02, "temperature_lr": 0.03, "tau": 0.4}
NEW_VALUES |= {"average_rate": 0.3, "average_share": 1, "target_entropy": 9}
NEW_VALUES |= {"min_temperature": 0.2, "max_temperature": 0.01}


def state_after_updates(learner: Learner):
    for _ in range(6):
        learner.follow_run(0.5)
        assert learner.step()
    return np.concatenate([v.ravel() for k, v in learner.state().items() if "rng" not in k])


@pytest.mark.parametrize(
    ("name", "key"),
    [("sac", key) for key in live_keys(settings_for("sac"))] + [("td3", "tau"), ("dqn", "lr")],
)
def test_a_change_needs_no_new_recording(name, key):
    first = {"average_rate": 1} if key == "average_share" else {}
    changed = first | {key: NEW_VALUES[key]}
    steered, plain, built = (make_learner(name, **each)[0] for each in (first, first, changed))
    recording = steered.update
    steered.follow_settings(settings_for(name, **changed))
    result = state_after_updates(steered)
    assert steered.update is recording and "eager" not in recording.method
    np.testing.assert_allclose(result, state_after_updates(built), rtol=1e-3, atol=1e-5)
    assert not np.allclose(result, state_after_updates(plain), rtol=1e-3, atol=1e-5)
