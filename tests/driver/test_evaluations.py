import itertools

from repertory.actors.envs.episodes import Episodes
from repertory.actors.evaluator import Evaluation
from repertory.driver.evaluations import EvaluationSchedule
from repertory.driver.weights import Version
from repertory.protos.data import Weights
from tests.learner.support import spec_for
from tests.plans import plan_for

COST = 5000


def evaluated(score_at, until=600_000, **sections):
    """The env steps of each evaluation, and whether it was thought likely to end the run."""
    schedule, found = (
        EvaluationSchedule(plan_for(task=spec_for("td3"), env="a", **sections), 0, None),
        [],
    )
    for version, env_steps in enumerate(range(0, until, 1000)):
        newest = Version(Weights(version, version, {}), env_steps)
        while weights := schedule.next_version(env_steps, newest):
            found.append((env_steps, schedule.may_end_run))
            schedule.record(weights, Evaluation((score_at(env_steps),), COST, 0))
            if schedule.winner:
                return found
    return found


def gaps(found):
    return [later - earlier for (earlier, _), (later, _) in itertools.pairwise(found)]


def test_a_missed_peak_is_evaluated_at_the_end_before_the_newest_weights():
    schedule = EvaluationSchedule(plan_for(task=spec_for("td3"), env="a"), 0, None)
    for number, mean in enumerate([0, 50, 100, 40, 30]):
        newest = Version(Weights(number, number, {}), number)
        schedule.note_training(Episodes.of([mean] * 30, 100), newest)
    assert [version.env_steps for version in schedule.last_versions(newest)] == [2, 4]


def test_evaluations_thin_out_as_a_run_grows():
    found = gaps(evaluated(float))
    assert found == sorted(found)
    assert (found[0], found[-1]) == (4 * COST, 10 * COST)


def test_a_rising_score_is_evaluated_where_it_meets_the_mark_and_then_confirmed():
    found = evaluated(float, run={"stop_return": 333_000})
    assert found[-2:] == [(333_000, True), (333_000, True)]
    assert not any(likely for _, likely in found[:-2])


def test_a_score_that_creeps_under_the_mark_does_not_starve_training():
    found = evaluated(lambda env_steps: -(0.5 ** (env_steps / 2000)), run={"stop_return": 0})
    assert min(gaps(found)) == 2 * COST


def test_a_dip_just_under_the_mark_does_not_put_the_next_evaluation_off():
    def score_at(env_steps):
        return 58_000.0 if env_steps > 60_000 else float(env_steps)

    found = evaluated(score_at, until=85_000, run={"stop_return": 61_000})
    assert found[-2][0] > 60_000
    assert gaps(found)[-1] == 2 * COST


def test_a_flat_score_is_not_expected_to_pass():
    found = evaluated(lambda _: 99.0, run={"stop_return": 100})
    assert min(gaps(found)) == 4 * COST
    assert not any(likely for _, likely in found)


def test_only_a_race_from_scratch_leaves_out_its_untrained_policy():
    def first(**run):
        return evaluated(float, run=run, replay={"warmup_rows": 3000})[0][0]

    assert first(stop_return=1e9) == 6000
    assert first() == first(stop_return=1e9, init_from="elsewhere") == 0


def test_a_given_interval_is_kept_near_the_mark():
    found = evaluated(float, run={"stop_return": 333_000}, eval={"every_env_steps": 100_000})
    assert [env_steps for env_steps, _ in found] == [100_000, 200_000, 300_000, 400_000, 400_000]


def test_training_returns_stand_in_only_until_there_has_been_an_evaluation():
    config = plan_for(
        task=spec_for("td3"), env="remote", run={"stop_return": 5}, eval={"episodes": 2}
    )
    version = Version(Weights(1, 1, {}), 0)

    def play(schedule, *returns):
        return [schedule.record_training(version, Episodes.of([each])) for each in returns]

    schedule = EvaluationSchedule(config, 0, None, best_training_return=2)
    assert play(schedule, 1, 1, 8, 4, 3, 3, 5, 5) == [None, None, None, 6, *[None] * 4]
    assert schedule.winner is None
    play(schedule, 5, 5)
    assert (schedule.winner, schedule.reason) == (version, "the training return reached 5")
    assert schedule.record(version, Evaluation((-9,), 1, 0))

    resumed = EvaluationSchedule(config, 0, best_return=1)
    assert play(resumed, 4, 4) == [None, None]
    assert not resumed.record(version, Evaluation((0,), 1, 0))
