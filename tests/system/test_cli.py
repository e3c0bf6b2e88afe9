import json
import socket
import subprocess
import sys

import pytest
import yaml

from repertory.cli import main
from tests.system.support import COUNTER


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command in this process. Returns its exit status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(text):
        with pytest.raises(SystemExit) as stop:
            main(text.split())
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train", "give --env"),
        ("train --env Pendulm-v1", "Pendulum"),
        ("train --env Pendulum-v1 --algo ppo", "unknown algorithm 'ppo'. Choose from: td3"),
        ("train --env Pendulum-v1 --actors 0", "actors.count"),
        ("train --env Pendulum-v1 --time-limit soon", "run.time_limit_s: expected a number"),
        ("train --env Pendulum-v1 --set lr=1", "section.key=value"),
        ("train --env Pendulum-v1 --set algo.gama=0.9", "nearest is algo.gamma"),
        ("train --env Pendulum-v1 --resume", "--resume needs --run-dir"),
        ("train --env Pendulum-v1 --inline --run-dir /dev/null/run", "cannot use /dev/null/run"),
        ("train halfcheeta-sac", "nearest is halfcheetah-sac"),
        ("train missing.yaml", "cannot read missing.yaml"),
        ("eval nowhere", "no policy at nowhere"),
        ("status nowhere", "holds no run"),
        ("scale 127.0.0.1:1 2", "REPERTORY_TOKEN"),
        ("replay-server", "REPERTORY_TOKEN"),
        ("replay-server --capacity many", "--capacity"),
    ],
)
def test_bad_input_exits_2_with_one_line(command, tmp_path, arguments, message):
    status, _, errors = command(arguments)
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors
    assert not list(tmp_path.iterdir())


def test_a_chosen_metrics_port_that_is_taken_is_named(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, errors = command(f"train {COUNTER} --inline --metrics-port {port}")
    assert (status, f"port {port}" in errors) == (2, True)


@pytest.mark.parametrize(("env", "algo"), [("Pendulum-v1", "sac"), ("CartPole-v1", "dqn")])
def test_config_prints_yaml_that_reads_back_the_same(command, tmp_path, env, algo):
    status, printed, _ = command(f"config --env {env} --seed 3 --set algo.hidden=256,256")
    config = yaml.safe_load(printed)
    assert (status, config["algo"]["name"], config["algo"]["hidden"]) == (0, algo, [256, 256])
    assert not list(tmp_path.iterdir())
    (tmp_path / "mine.yaml").write_text(printed)
    assert command("config mine.yaml")[1] == printed


def test_settings_apply_in_order(command):
    config = yaml.safe_load(
        command("config pong-rainbow --algo RAINBOW --actors 5 --seed 1 --set run.seed=2")[1]
    )
    assert (config["algo"]["atoms"], config["actors"]["envs"]) == (51, 4)
    assert (config["actors"]["count"], config["run"]["seed"]) == (5, 2)


def test_train_eval_and_status(command):
    status, output, _ = command(f"train {COUNTER} --inline --env-steps 600 --run-dir run")
    assert status == 0
    assert "Finished: reached 600 env steps" in output
    assert "eval return 5" in output
    assert "\x1b" not in output
    scores = json.loads(command("eval run --episodes 3 --best --json")[1])
    assert scores == {"mean_return": 5, "std_return": 0, "episodes": 3}
    assert json.loads(command("status run --json")[1])["status"] == "finished"
    assert "finished: reached 600" in command("status run")[1]
    assert "is not live: it is finished" in command("scale run 3")[2]
    assert command("stop run --wait")[1].startswith("Finished at 6")


@pytest.mark.parametrize(
    "arguments", ["--help", "--version", "presets", "status .", "scale . 2", "noise . 2", "stop ."]
)
def test_quick_commands_import_nothing_heavy(tmp_path, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "repertory", *arguments.split()]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "numpy", "gymnasium"}
