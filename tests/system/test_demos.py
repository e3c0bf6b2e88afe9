"""Demonstrations: real Minari data sets, recorded and learned from."""

import shutil
import warnings

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from minari.data_collector import EpisodeBuffer

import repertory
from repertory import Config, InputError
from repertory.actors.datasets.reading import Dataset
from repertory.actors.envs.environments import read_task
from repertory.actors.settings import EnvSettings
from repertory.cli import main
from repertory.learner.sources.logged import LoggedData, MixedSource
from repertory.learner.sources.source import Draw
from repertory.logged import load_logged
from repertory.protos.data import blank_rows
from tests.plans import plan_for
from tests.sparse_envs import Lock
from tests.system.support import SMALL, saved_rows, survive_kills_and_resume, train_inline

pytestmark = pytest.mark.slow

LOCK = {"id": "tests.sparse_envs:Lock"}


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))
    return tmp_path / "store"


def save(name, env, episodes):
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(name, episodes, **spaces)
    return name


def episode(observations, actions, rewards, terminated=True, **infos):
    ends = np.arange(len(actions)) == len(actions) - 1
    return EpisodeBuffer(
        observations=np.array(observations),
        actions=np.array(actions),
        rewards=np.array(rewards, float),
        terminations=ends & terminated,
        truncations=ends & (not terminated),
        infos={key: np.array(values) for key, values in infos.items()},
    )


def save_openings():
    keys = [Lock.key(place) for place in range(10)]
    opened, jammed = episode(range(11), keys, [0] * 9 + [1]), episode([0, 0], [2], [0])
    return save("lock/opened-v0", Lock(), [opened, jammed, opened])


def rows_of(names, env, kept, **algo):
    return load_logged(plan_for(env=env, algo=algo, replay={"demos": names}), kept / "none").rows


def swings(**changes):
    fields = {"observations": np.eye(4, 3, dtype="f"), "rewards": [1, 2, 4], "terminated": False}
    return episode(**fields | {"actions": np.float32([[2], [-1], [0]])} | changes)


def test_rows_are_encoded_and_summed_as_live_ones_are(tmp_path):
    name = save("swings-v0", gym.make("Pendulum-v1"), [swings(), swings(terminated=True)])
    rows = rows_of(name, {"id": "Pendulum-v1", "frame_stack": 2}, tmp_path, n_step=2, gamma=0.5)
    # Episodes are read side by side, so their steps alternate.
    rows = {name: column[[0, 2, 4, 1, 3, 5]] for name, column in rows.items()}
    assert rows["action"][:, 0].tolist() == [1, -0.5, 0] * 2
    assert rows["reward"].tolist() == [2, 4, 4] * 2
    assert rows["discount"].tolist() == [0.25, 0.25, 0.5, 0.25, 0, 0]
    assert rows["obs.vector"][3].tolist() == [1, 0, 0, 1, 0, 0]
    assert rows["next_obs.vector"][3].tolist() == [0, 1, 0, 0, 0, 1]


@pytest.mark.parametrize("with_first_info", [False, True])
def test_an_override_in_a_data_set_counts(tmp_path, with_first_info):
    executed = np.float32([[0]] * with_first_info + [[1], [1], [-2]])
    name = save("swings-v0", gym.make("Pendulum-v1"), [swings(executed_action=executed)])
    assert rows_of(name, "Pendulum-v1", tmp_path)["action"][:, 0].tolist() == [0.5, 0.5, -1]


def test_a_data_set_is_found_by_id_or_folder(tmp_path, store):
    names = [save_openings(), store / "lock/opened-v0", f"{store}/lock/opened-v0/data/"]
    assert len(rows_of(names, LOCK, tmp_path)["reward"]) == 3 * 21


@pytest.mark.parametrize(
    ("env", "changes", "cause"),
    [
        (
            "MountainCarContinuous-v0",
            {},
            r"spaces differ.*obs is .*3.*, not .*2.*action is .*-2 to 2",
        ),
        ("Pendulum-v1", {"rewards": [0, np.nan, 0]}, "in episode 1, .* NaN"),
        (
            "Pendulum-v1",
            {"actions": [[0], [3], [0]]},
            r"in episode 1, action is \[3.0\] at step 1, which is out",
        ),
    ],
)
def test_bad_data_are_refused_by_name(tmp_path, env, changes, cause):
    name = save("swings-v0", gym.make("Pendulum-v1"), [swings(), swings(**changes)])
    with pytest.raises(InputError, match=f"replay.demos: swings-v0: .*{cause}"):
        train_inline(tmp_path / "run", env=env, replay={"demos": name})
    assert not (tmp_path / "run").exists()


def test_what_is_no_data_set_is_refused_by_name(tmp_path, store):
    with pytest.raises(InputError, match="lost-v0: it is not a folder, nor in Minari's store"):
        rows_of("lost-v0", LOCK, tmp_path)
    with pytest.raises(InputError, match="Minari cannot read it"):
        rows_of(tmp_path, LOCK, tmp_path)
    name = save_openings()
    with pytest.raises(InputError, match=r"action mask .* is missing"):
        rows_of(name, LOCK | {"kwargs": {"masked": "info"}}, tmp_path)
    (store / name / "data/main_data.hdf5").write_bytes(b"torn")
    with pytest.raises(InputError, match=f"replay.demos: {name}"):
        rows_of(name, LOCK, tmp_path)


def test_they_take_their_share_of_a_batch_and_no_priorities():
    spec, cpu = read_task(Config(env=LOCK).env).spec, torch.device("cpu")
    live_rows = {name: torch.tensor(column) for name, column in blank_rows(spec, 6).items()}
    reported = []

    class Live:
        device, state, report = cpu, (), reported.append

        def draw(self, generator):
            return Draw(live_rows, torch.arange(1.0, 7))

    demos = LoggedData(blank_rows(spec, 3) | {"reward": np.float32([1, 2, 3])}, cpu)
    source, generator = MixedSource(Live(), 6, demos, 200), torch.Generator().manual_seed(0)
    rows, chances = source.draw(generator)
    assert not rows["reward"][:6].any() and set(rows["reward"][6:].tolist()) == {1, 2, 3}
    assert chances[6:].tolist() == [3.5] * 200
    source.report(torch.arange(206.0))
    assert reported[0].tolist() == list(range(6))


@pytest.mark.parametrize("resident", [True, False])
def test_they_solve_what_exploring_cannot_and_outlast_replay_and_their_source(
    tmp_path, store, resident
):
    sections = {
        "env": LOCK,
        "algo": {"hidden": (64,), "lr": 0.003, "average_rate": 0.2},
        "learner": {"resident": resident},
        "pacing": {"samples_per_insert": 16},
    }
    replay = {"demos": save_openings(), "capacity": 200, "save": False}
    train_inline(tmp_path / "run", replay=replay, run={"env_steps": 200}, **sections)
    shutil.rmtree(store)
    run = {"env_steps": 6000, "stop_success": 1}
    assert (
        repertory.train(
            repertory.load_config(run=run | {"dir": tmp_path / "run", "resume": True})
        ).success_rate
        == 1
    )
    assert train_inline(tmp_path / "alone", run=run, **sections).success_rate == 0


@pytest.mark.parametrize(
    ("env", "algo"),
    [
        (LOCK | {"kwargs": {"masked": "info"}}, {}),
        (LOCK | {"kwargs": {"masked": "method"}}, {}),
        ({"id": "examples.golf:Golf"}, {}),
        ({"id": "examples.bit_flipping:BitFlipping"}, {}),
        (
            {"id": "tests.sparse_envs:PictureCue"},
            {"memory": "gru", "sequence_length": 4, "batch_size": 4},
        ),
    ],
)
def test_what_record_writes_is_a_minari_data_set_to_train_on(tmp_path, env, algo, capsys):
    sections = {"env": env, "algo": algo, "run": {"env_steps": 512}, "learner": {"graphs": False}}
    train_inline(tmp_path / "first", **sections)
    command = ["record", str(tmp_path / "first"), "--episodes", "3", "--dataset", "own/play-v1"]
    with pytest.raises(SystemExit, match="0"):
        main(command)
    dataset, policy = minari.load_dataset("own/play-v1"), repertory.load_policy(tmp_path / "first")
    assert dataset.total_episodes == 3
    assert all(each.terminations[-1] or each.truncations[-1] for each in dataset)
    assert train_inline(tmp_path / "second", replay={"demos": "own/play-v1"}, **sections).updates
    with pytest.raises(InputError, match="own/play-v1 exists"):
        repertory.record_dataset(policy, "own/play-v1")
    with pytest.raises(InputError, match="is not a Minari id"):
        repertory.record_dataset(policy, "../play")


@pytest.mark.ray
def test_demonstrations_and_memory_survive_kills_and_a_resume_on_ray(tmp_path):
    arguments = f"--env {LOCK['id']} --demos {save_openings()} {SMALL} --set algo.memory=gru"
    outputs = survive_kills_and_resume(
        tmp_path / "run", f"{arguments} --set algo.sequence_length=4"
    )
    assert all("Demonstrations: 9 transitions" in output for output in outputs)
    rows = saved_rows(tmp_path / "run")
    # An episode's places never fall, so a sequence of two episodes would show.
    assert (np.diff(rows["obs.vector"].argmax(2), axis=1) >= 0).all()


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({}, None),
        ({"kwargs": {"length": 4}}, "recorded with other env.kwargs"),
        ({"id": "tests.envs:Faulty"}, "is of tests.envs:Counter"),
    ],
)
def test_demonstrations_of_another_task_are_named(tmp_path, caplog, env, words):
    train_inline(tmp_path / "run", run={"env_steps": 16}, learner={"graphs": False})
    repertory.record_dataset(repertory.load_policy(tmp_path / "run"), "counter-v0", episodes=2)
    caplog.clear()
    spec = read_task(EnvSettings(id="tests.envs:Counter")).spec
    Dataset("counter-v0", EnvSettings(**{"id": "tests.envs:Counter"} | env), spec)
    assert [words in line for line in caplog.messages] == [True] * bool(words)
    with pytest.raises(InputError, match=r"recorded with env\.action_repeat 1, and this run has 4"):
        rows_of(["counter-v0"], {"id": "tests.envs:Counter", "action_repeat": 4}, tmp_path)
