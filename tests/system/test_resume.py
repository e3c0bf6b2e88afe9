import shutil
import subprocess

import numpy as np
import pytest

import repertory
from benchmarks.runs import COMMAND
from repertory import InputError
from repertory.driver.run import Run
from repertory.store.checkpoints import latest_checkpoint
from repertory.store.journal import read_journal
from tests.store.support import snapshot
from tests.system.support import (
    COUNTER,
    ROOT,
    assert_counters_are_whole,
    require,
    saved_rows,
    train_inline,
)


def resume(run_dir, env_steps=2048, **sections):
    run = {"dir": run_dir, "resume": True, "env_steps": env_steps}
    return repertory.train(quiet=True, run=run, **sections)


def state(run_dir):
    return latest_checkpoint(run_dir / "checkpoints")


def test_a_resumed_run_continues_with_its_saved_config_and_counters(tmp_path):
    first = train_inline(
        tmp_path, algo={"name": "td3"}, run={"time_limit_s": 500}, metrics={"port": 0}
    )
    second = resume(tmp_path, algo={"lr": 0.5}, actors={"count": 1})
    assert second.env_steps == len(saved_rows(tmp_path)["reward"]) == 2048
    assert second.updates == state(tmp_path).learner["updates"] == first.updates + 1024 * 2 / 32
    assert second.wall_s > first.wall_s
    config = repertory.load_config(tmp_path / "config.yaml")
    assert (config.algo.name, config.algo.lr, config.algo.hidden) == ("td3", 0.5, (16,))
    assert (config.run.time_limit_s, config.metrics.port) == (None, None)


def test_a_resume_keeps_the_last_records_of_a_run_that_was_slow_to_end(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Run, "wait_for_replay", slowed(Run.wait_for_replay))
        first = train_inline(tmp_path)
    records = read_journal(tmp_path / "metrics.jsonl")
    assert records[-1]["wall_s"] > state(tmp_path).totals.wall_s + 600
    assert resume(tmp_path).wall_s > first.wall_s
    assert read_journal(tmp_path / "metrics.jsonl")[: len(records)] == records


def slowed(method):
    def take_long(run):
        method(run)
        run.state._earlier_s += 601

    return take_long


def test_resume_starts_a_run_that_is_not_there_and_without_it_a_run_is_refused(tmp_path):
    assert train_inline(tmp_path, run={"resume": True}).env_steps == 1024
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match="Add --resume"):
        train_inline(tmp_path)
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"algo": {"hidden": 8}}, "algo.hidden cannot change"),
        ({"algo": {"name": "td3"}}, "algo.name cannot change"),
        ({"algo": {"gamma": 0.5}}, "algo.gamma cannot change"),
        ({"env": {"id": "Pendulum-v1"}}, "env.id cannot change"),
        (
            {
                "env": {
                    "wrappers": "gymnasium.wrappers:FlattenObservation",
                    "kwargs": {"low": [0, 0]},
                }
            },
            "spaces differ",
        ),
    ],
)
def test_a_change_that_the_stored_state_cannot_take_is_refused_by_name(tmp_path, sections, message):
    train_inline(tmp_path, env={"id": "tests.envs:Target", "kwargs": {"high": [1, 1]}})
    before = [(tmp_path / name).read_bytes() for name in ("config.yaml", "summary.json")]
    with pytest.raises(InputError, match=message):
        resume(tmp_path, **sections)
    assert before == [(tmp_path / name).read_bytes() for name in ("config.yaml", "summary.json")]


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 2), (2, 2)])
def test_replay_returns_with_its_priorities_into_any_number_of_shards(tmp_path, before, after):
    def table():
        rows = saved_rows(tmp_path)
        assert_counters_are_whole(rows)
        return np.array(sorted(np.column_stack([rows["obs.vector"], rows["priority"]]).tolist()))

    train_inline(tmp_path, replay={"shards": before, "prioritized": True})
    saved = table()
    resume(tmp_path, env_steps=1024, replay={"shards": after})
    assert len(set(saved[:, 3])) > 100
    np.testing.assert_allclose(table(), saved, rtol=1e-12)


def test_without_saved_replay_the_policy_refills_it_and_there_is_no_burst(tmp_path, caplog):
    quiet_policy = {"exploration": {"kind": "none"}, "algo": {"name": "ddpg"}}
    first = train_inline(tmp_path, run={"env_steps": 4096}, replay={"save": False}, **quiet_policy)
    policy = repertory.load_policy(tmp_path)
    second = resume(tmp_path, env_steps=4096 + 512, replay={"save": True})
    assert "No replay buffer was saved" in caplog.text
    assert second.updates - first.updates <= (512 - 200) * 2 / 32
    rows = saved_rows(tmp_path)
    np.testing.assert_allclose(
        rows["action"][:50], [policy.act(o) for o in rows["obs.vector"][:50]], atol=1e-5
    )


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"?" + data[-8:]]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, caplog, damage):
    train_inline(tmp_path)
    resume(tmp_path)
    newest = max((tmp_path / "checkpoints").glob("*.safetensors"))
    newest.write_bytes(damage(newest.read_bytes()))
    assert resume(tmp_path, env_steps=1).env_steps == 1024
    assert f"{newest.name} is damaged" in caplog.text


def test_only_the_last_few_checkpoints_are_kept(tmp_path):
    train_inline(tmp_path, checkpoint={"every_s": 1e-6, "keep": 2})
    names = sorted(int(path.stem) for path in (tmp_path / "checkpoints").glob("*.safetensors"))
    assert names == [names[0], names[0] + 1] != [1, 2]


def test_init_from_takes_the_networks_and_nothing_else(tmp_path):
    train_inline(tmp_path / "old")
    result = train_inline(
        tmp_path / "new", run={"init_from": tmp_path / "old", "env_steps": 64, "seed": 3}
    )
    old, new = (repertory.load_policy(tmp_path / name).act(np.ones(3)) for name in ("old", "new"))
    assert (result.env_steps, result.updates, old) == (64, 0, new)
    with pytest.raises(InputError, match="do not fit these settings"):
        train_inline(tmp_path / "wide", run={"init_from": tmp_path / "old"}, algo={"hidden": 17})


@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_a_run_resumes_from_its_mirror_when_its_disk_is_gone(tmp_path, scheme):
    mirror = {"mirror": f"{scheme}://{tmp_path}/mirror"}
    train_inline(tmp_path / "run", checkpoint=mirror | {"every_s": 1e-6})
    token = (tmp_path / "run" / "token").read_bytes()
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(InputError, match="holds a run: add --resume"):
        train_inline(tmp_path / "run", checkpoint=mirror)
    assert resume(tmp_path / "run", checkpoint=mirror).env_steps == 2048
    assert sum(assert_counters_are_whole(saved_rows(tmp_path / "run")).values()) == 2048
    if scheme == "file":
        assert len(list(tmp_path.glob("mirror/checkpoints/*.safetensors"))) == 3
        tokens = token, (tmp_path / "run" / "token").read_bytes()
        mirrored = b"".join(filter(None, snapshot(tmp_path / "mirror").values()))
        assert not any(token in mirrored for token in tokens)


def test_one_command_on_two_nodes_in_turn_always_continues_the_newest_state(tmp_path):
    def command(node, env_steps):
        run = {"resume": True, "env_steps": env_steps}
        return train_inline(tmp_path / node, run=run, checkpoint={"mirror": str(tmp_path / "m")})

    command("a", 512)
    command("b", 1024)
    assert command("a", 1).env_steps == 1024
    assert sum(assert_counters_are_whole(saved_rows(tmp_path / "a")).values()) == 1024


def test_a_resume_that_is_refused_late_leaves_every_file_as_it_was(tmp_path):
    train_inline(tmp_path / "run", checkpoint={"mirror": str(tmp_path / "mirror")})
    before = snapshot(tmp_path)
    for run_dir in tmp_path / "run", tmp_path / "new" / "node":
        with pytest.raises(InputError, match="spaces differ"):
            resume(
                run_dir,
                env={"wrappers": "gymnasium.wrappers:TimeAwareObservation", "max_episode_steps": 9},
                checkpoint={"mirror": str(tmp_path / "mirror")},
            )
        assert snapshot(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("harm", "status", "message"),
    [
        ("cat /dev/zero > disk/filler", 1, "No space left on device"),
        ("mount -o remount,ro disk", 2, "Read-only file system"),
        # Room for the small files, so that it is the checkpoint that does not fit.
        ("head -c 60k /dev/zero > disk/a; cat /dev/zero > disk/b; rm disk/a", 1, "checkpoints/0"),
    ],
)
def test_a_full_or_read_only_disk_is_a_clear_error_and_harms_nothing(
    tmp_path, harm, status, message
):
    require("unshare")
    train_inline(tmp_path / "before", algo={"name": "td3", "hidden": 512})
    (tmp_path / "disk").mkdir()
    script = (
        f'mount -t tmpfs -o size=4m tmpfs disk && cp -r before disk/run; {harm} 2>/dev/null; "$@"; '
        "status=$?; cp -r disk/run after; exit $status"
    )
    arguments = [
        *COMMAND,
        "train",
        *COUNTER.split()[:2],
        "--resume",
        "--run-dir",
        "disk/run",
        "--env-steps",
        "2048",
    ]
    result = subprocess.run(
        ["unshare", "--map-root-user", "--mount", "bash", "-c", script, "-", *arguments],
        cwd=tmp_path,
        env={"PYTHONPATH": str(ROOT), "PATH": "/usr/bin:/bin"},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (
        status,
        True,
        False,
    ), result.stderr
    assert state(tmp_path / "after").totals == state(tmp_path / "before").totals
