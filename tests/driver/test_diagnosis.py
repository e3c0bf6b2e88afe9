"""The checks, on made-up journals. `benchmarks.diagnosis` tries them on real runs."""

import json

import pytest

import repertory
from repertory.config.files import parse_config
from repertory.diagnosis.case import Case
from repertory.diagnosis.findings import findings_of
from repertory.diagnosis.history import MAX_RECORDS, History
from tests.plans import plan_for
from tests.system.support import cli, train_inline

SETTINGS = parse_config(plan_for(env="Pendulum-v1").text, "").values
SOUND = {"replay_size": 9000, "q": 50, "realized_q": 60, "q_bound": 100, "q_bonus": 1, "actors": 1}
SOUND |= {"weight_change": 1.5, "largest_reward": 1, "obs_changes": 1, "policy_grad_norm": 1}
RISING, FLAT = [0, 40, 80, 100, 100, 100], [5, 5.1, 4.9, 5, 5.2, 5]


def found(scores=RISING, settings=(), ended=False, updates=20_000, training=None, **figures):
    """A figure is a number, or a list with one for each score."""
    history = History()
    for place, score in enumerate(scores):
        own = {key: v[place] if isinstance(v, list) else v for key, v in figures.items()}
        at = {"env_steps": 10**5 * (place + 1), "updates": updates * (place + 1)}
        at["wall_s"] = 20 * (place + 1)
        evaluation = {"eval_return": score, "eval_std_return": 1, "eval_env_steps": 2000}
        episodes = {"episode_return": (training or scores)[place], "episode_std_return": 1}
        episodes |= {"episode_count": 20, "episode_length": 200}
        for prefix, record in ("eval", evaluation), ("episode", episodes):
            history.add(at | record | {k: v for k, v in own.items() if k.startswith(prefix)})
        rest = {k: v for k, v in own.items() if not k.startswith(("eval", "episode"))}
        history.add(at | SOUND | rest)
    ending = ("finished", "reached the time limit") if ended else ("running", None)
    return findings_of(Case(history, SETTINGS | dict(settings), *ending))


SHRINKING = {"episode_length": [20, 15, 10, 9, 9, 9], "episode_terminated": 1}
COSTS = [-20, -15, -10, -9, -9, -9]


@pytest.mark.parametrize(
    ("name", "words", "run"),
    [
        ("no_better_than_random", "a larger budget", {"scores": FLAT}),
        (
            "no_better_than_random",
            "algo.gamma=0.99",
            {"scores": FLAT, "settings": {"algo.gamma": 0.1}},
        ),
        ("still_weights", "algo.lr=0.001", {"weight_change": 0.01, "settings": {"algo.lr": 1e-7}}),
        ("still_weights", "no gradient", {"weight_change": 0, "policy_grad_norm": 0}),
        ("runaway_values", "Q is -900, and the rewards so far allow at most ±100", {"q": -900}),
        ("wrong_values", "that followed were 60", {"scores": FLAT, "q": -40}),
        ("ending_early", "from 20 steps to 9", {"scores": COSTS, **SHRINKING}),
        ("no_reward", "returned -200", {"scores": [-200] * 6, "episode_std_return": 0}),
        ("no_reward", "every reward was 0", {"scores": [0] * 6, "largest_reward": 0}),
        ("still_inputs", "never changes", {"obs_changes": 0}),
        ("saturated", "algo.target_entropy=0", {"scores": FLAT, "eval_saturation": 0.99}),
        ("collapsed", "is 10, from 100 at best", {"scores": [0, 50, 100, 10, 20, 10]}),
        ("collapsed", "Give --best", {"scores": [0, 100, 10], "ended": True, "updates": 2000}),
        (
            "long_warmup",
            "warmup_rows=60000",
            {
                "settings": {"replay.warmup_rows": 400_000},
                "ended": True,
                "scores": FLAT,
                "updates": 0,
            },
        ),
        ("few_updates", "pacing.samples_per_insert", {"scores": FLAT, "updates": 100}),
        (
            "costly_evaluation",
            "eval.episodes=1",
            {"eval_env_steps": 10**6, "settings": {"run.inline": True}},
        ),
        (
            "wrong_bottleneck",
            "--actors auto",
            {"wait_share_learner_pacing": 0.9, "settings": {"actors.count": 1}},
        ),
        ("wrong_bottleneck", "replay.shards=2", {"wait_share_actor_replay": 0.7}),
    ],
)
def test_each_trouble_is_named_first_with_its_evidence_or_remedy(name, words, run):
    first = found(**run)[0]
    assert (first.name, words in str(first)) == (name, True), first


@pytest.mark.parametrize(
    "run",
    [
        {},
        {"ended": True},
        {"scores": [0, 100, 10, 10, 90, 10]},  # dips
        {"scores": [0, 100, 60, 60, 60], "ended": True},  # most of the gain is kept
        {"scores": [0, 100, 10, 10, 10], "eval_std_return": 300},  # noise
        {"scores": [0, 100, 10, 10, 10], "updates": 1000},  # a young run
        {"scores": FLAT, "updates": 1000},
        {"scores": FLAT, "training": RISING, "episode_std_return": 100},  # a noisy rise
        {"scores": [990, 170, 300], "training": [-50, -60, -40], "updates": 900, "ended": True},
        {"scores": FLAT, "settings": {"run.init_from": "runs/trained"}},
        {"scores": [100] * 6, "training": RISING},  # solved by its first evaluation
        {"eval_saturation": 1},  # bang-bang control that works
        {"q": [250, 900, 900, 50, 900, 250]},
        {"scores": COSTS, **SHRINKING, "episode_success_rate": 1},  # a goal, reached sooner
        {"scores": COSTS, **SHRINKING, "episode_terminated": [0, 0.5, 1, 1, 1, 1]},
        {"wait_share_actor_pacing": 0.9},
    ],
)
def test_ordinary_runs_are_left_alone(run):
    assert not found(**run)


def test_a_history_is_bounded_and_keeps_its_best_and_forgets_another_task():
    records = ({"env_steps": n, "eval_return": -abs(n - 777)} for n in range(5 * MAX_RECORDS))
    history = History(records)
    assert len(history.evaluations) <= MAX_RECORDS
    assert max(each["eval_return"] for each in history.evaluations) == 0
    assert len(history.curves()["eval_return"]) <= 32
    history.add({"new_scored_task": 1})
    assert not history.evaluations


@pytest.mark.parametrize(("lowest_atom", "is_named"), [(0, False), (50, True)])
def test_a_real_run_knows_what_its_rewards_allow(lowest_atom, is_named, tmp_path, caplog):
    """Rewards of 1 at γ 0.5 are worth 2 at most."""
    support = {"atoms": 5, "v_min": lowest_atom, "v_max": lowest_atom + 2}
    train_inline(
        tmp_path,
        run={"env_steps": 1500},
        algo={"name": "d4pg", "gamma": 0.5, "n_step": 1, "hidden": 4, "batch_size": 8, **support},
        pacing={"samples_per_insert": 8},
    )
    assert ("allow at most ±2." in caplog.text) == is_named
    assert ("runaway_values" in [each.name for each in repertory.diagnose(tmp_path)]) == is_named


@pytest.mark.slow
def test_the_command_names_a_rate_that_is_too_low(tmp_path):
    run = {"inline": True, "dir": tmp_path, "env_steps": 12_000}
    repertory.train(env="Pendulum-v1", algo={"lr": 1e-7}, run=run, quiet=True)
    first = json.loads(cli("diagnose", tmp_path, "--json").stdout)[0]
    assert (first["name"], first["remedy"]) == ("still_weights", "algo.lr=0.001")
    shown = cli("status", tmp_path).stdout
    assert all(words in shown for words in ("do not move", "in 200 steps", "critic loss"))
    assert "Finished: reached" in cli("status", tmp_path, "--watch").stdout
