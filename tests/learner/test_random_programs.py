"""A few hundred random programs. `make check-kernels` runs 50,000, and more on NEON."""

from collections import Counter

import pytest

from repertory.learner.recording.compiler.lanes import Lanes
from repertory.learner.recording.compiler.rules.registry import RULES
from repertory.learner.recording.compiler.targets import host_targets
from tests.learner.random_programs import judge, own_code, unused_rules

PROGRAMS = 500


def verdicts():
    targets = host_targets()
    with own_code():
        return Counter(judge(seed, targets[seed % len(targets)]) for seed in range(PROGRAMS))


@pytest.mark.slow
def test_they_agree_with_torch_and_reach_nearly_every_rule():
    with unused_rules() as unused:
        assert verdicts()["agrees"] >= 0.98 * PROGRAMS
    assert len(unused) <= len(RULES) // 10, unused


def test_they_catch_an_index_that_is_read_before_it_is_stored(monkeypatch):
    looked_up = Lanes._looked_up

    def from_memory(lanes, view):
        with monkeypatch.context() as patch:
            patch.setattr(lanes, "_assigned", {})
            return looked_up(lanes, view)

    monkeypatch.setattr(Lanes, "_looked_up", from_memory)
    with pytest.raises((AssertionError, IndexError), match=r"for torch's|out of range"):
        verdicts()
