"""Whole runs of games."""

import json
import os
import signal
import subprocess

import numpy as np
import onnxruntime
import pytest

import repertory
from benchmarks.runs import COMMAND, eventually
from repertory import InputError
from repertory.cli import main
from repertory.store.checkpoints import latest_checkpoint
from repertory.store.journal import read_journal
from repertory.store.policy_file import read_policy
from tests import games
from tests.system.support import IMPORTS, SMALL, start, train_inline

pytestmark = pytest.mark.slow

NIM = {"id": "tests.games:Nim"}


def pool_of(run_dir):
    checkpoint = latest_checkpoint(run_dir / "checkpoints")
    return {member.updates: (member, own) for member, own in checkpoint.pool} if checkpoint else {}


@pytest.fixture(scope="module")
def nim(tmp_path_factory):
    run = {"dir": tmp_path_factory.mktemp("nim"), "inline": True, "env_steps": 12_000}
    small = {"algo": {"hidden": 32}, "replay": {"warmup_rows": 1000}, "selfplay": {"pool_size": 3}}
    return repertory.train(env=NIM, run=run, quiet=True, **small)


def test_it_finds_every_winning_move(nim):
    policy, game = repertory.load_policy(nim.run_dir), games.Nim()
    for game.stones in (stones for stones in range(1, 12) if stones % 4):
        assert policy.act(game.observe("p0")) == game.stones % 4


def test_evaluations_give_outcomes_and_a_rating_which_picks_the_best(nim):
    info = nim.eval_info
    for name in "random", "past":
        assert sum(info[f"{k}/{name}"] for k in ("wins", "draws", "losses")) == pytest.approx(1)
    assert nim.success_rate == info["wins/random"] > 0.8
    assert nim.eval_return == pytest.approx(info["wins/random"] - info["losses/random"])
    ratings = repertory.load_task_curves(nim.run_dir)["info/rating"].evaluations.returns
    assert read_policy(nim.run_dir / "best.safetensors").rating == ratings.max() > ratings[0]
    assert len(pool_of(nim.run_dir)) == 3


def test_eval_plays_the_users_opponent_and_past_selves(nim, capsys):
    name = "tests.games:perfect"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["eval", str(nim.run_dir), "--opponent", f"{name},past", "--episodes=40", "--json"])
    printed = json.loads(capsys.readouterr().out)
    # Between perfect players, the first to move wins.
    assert (printed["info"][f"wins/{name}"], printed["mean_return"]) == (0.5, 0)
    assert printed["info"]["wins/past"] >= 0.4
    policy = repertory.load_policy(nim.run_dir)
    assert repertory.evaluate(policy, 40, opponents=[games.perfect]).success_rate == 0.5


def test_the_users_opponent_sets_the_stop_mark(tmp_path):
    result = train_inline(
        tmp_path,
        env=NIM,
        run={"stop_success": 0.9, "env_steps": 50_000},
        eval={"opponents": games.take_one, "episodes": 20},
    )
    assert "success" in result.reason and "rating" not in result.eval_info
    assert read_policy(tmp_path / "best.safetensors").eval_return >= 0.8


def test_a_simultaneous_game_learns_a_mixed_strategy_and_exports_it(tmp_path):
    run = {"dir": tmp_path, "inline": True, "env_steps": 30_000}
    repertory.train(env="tests.games:Throws", run=run, selfplay={"enabled": True}, quiet=True)
    policy, obs = repertory.load_policy(tmp_path), np.full(3000, 4)
    repertory.export_onnx(policy, path := tmp_path / "policy.onnx")
    exported = onnxruntime.InferenceSession(path).run(None, {"obs": obs.astype("f")})[0]
    shares = [np.bincount(moves, minlength=3) / 3000 for moves in (policy.act_batch(obs), exported)]
    # The best reply gains 2/3 against equal shares, and at least 1 against any one move.
    assert (games.Throws.PAYOFFS @ shares[0]).max() < 0.4
    np.testing.assert_allclose(*shares, atol=0.06)


@pytest.mark.parametrize("algo", [{"memory": "gru", "sequence_length": 4}, {"name": "rainbow"}])
def test_other_networks_play_too(tmp_path, algo):
    result = train_inline(tmp_path, env=NIM, algo=algo, learner={"graphs": False})
    assert result.updates and "wins/past" in result.eval_info


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"selfplay": {"enabled": True}}, "selfplay.enabled needs a PettingZoo game"),
        ({"env": NIM, "eval": {"opponents": "tests.games:nobody"}}, "eval.opponents.*nobody"),
        (
            {
                "env": {"id": "tests.games:Throws"},
                "selfplay": {"enabled": True},
                "algo": {"name": "rainbow"},
            },
            "simultaneous game needs, cannot go with algo.atoms",
        ),
    ],
)
def test_what_cannot_be_played_is_refused(tmp_path, sections, words):
    with pytest.raises(InputError, match=words):
        train_inline(tmp_path, **sections)


@pytest.mark.ray
def test_the_pool_and_its_ratings_are_whole_after_a_kill(tmp_path):
    arguments = f"--env {NIM['id']} {SMALL} --actors 1 --time-limit 200 --set checkpoint.every_s=1"
    with start(tmp_path, f"{arguments} --set selfplay.pool_size=256") as run:
        eventually(lambda: len(pool_of(tmp_path)) >= 3, 120)
        os.kill(run.process.pid, signal.SIGKILL)
    before = pool_of(tmp_path)
    with start(tmp_path, "--resume") as run:
        env_steps = run.until_learning()["env_steps"]
        # An outside actor gets its opponents with its weights.
        command = [*COMMAND, "actor", str(tmp_path), "--env", NIM["id"]]
        with subprocess.Popen(command, env=os.environ | IMPORTS) as actor:
            try:
                run.until(lambda s: sum(each["env_steps"] for each in s["outside_actors"]) > 500)
                eventually(lambda: len(pool_of(tmp_path)) > len(before), 120)
                assert run.stop()["env_steps"] > env_steps
            finally:
                actor.kill()
    after = pool_of(tmp_path)
    rated = {
        r["updates"]: r.get("eval_info/rating")
        for r in read_journal(tmp_path / "metrics.jsonl")
        if "eval_return" in r
    }
    for updates, (member, arrays) in before.items():
        assert after[updates][0].rating == member.rating == rated[updates]
        np.testing.assert_equal(after[updates][1], arrays)
