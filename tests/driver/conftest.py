import pytest

from tests.simulation.scenarios import Fault, Scenario
from tests.simulation.world import World


@pytest.fixture
def play(tmp_path, caplog):
    """Plays one invocation on the fake backend, with all invariants checked. A second resumes it.

    Faults are tuples of a time, a kind and its arguments. Config sections go by their names.
    """
    worlds = []
    caplog.set_level("INFO", "repertory")

    def play(*faults, **given):
        own = {key: given.pop(key) for key in Scenario.__dataclass_fields__ if key in given}
        settings = {"run": {"time_limit_s": 20}, "pacing": {"samples_per_insert": 4}} | given
        faults = [Fault(at_s, kind, tuple(args)) for at_s, kind, *args in faults]
        scenario = Scenario(settings, faults, **own)
        worlds.append(World(scenario, tmp_path, worlds[-1] if worlds else None))
        return worlds[-1].play()

    play.worlds = worlds
    return play
