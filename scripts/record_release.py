"""Writes tests/compatibility/REVISION: small runs that a release trains, and how they act.

    python -m scripts.record_release REVISION

It calls itself again in a copy of that revision, where `repertory` is the release's.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from safetensors.numpy import save_file

import repertory
from tests.compatibility import envs

TESTS = Path("tests/compatibility")
OBSERVATIONS = 100
DEMOS = "follow/sac-v0"

COMMON: dict[str, dict[str, Any]] = {
    "run": {"inline": True, "env_steps": 512},
    "env": {"id": "tests.compatibility.envs:Follow"},
    "algo": {"hidden": (8,), "batch_size": 16, "lr": 0.01, "average_rate": 0.2},
    "actors": {"envs": 2},
    "replay": {"warmup_rows": 64, "capacity": 4096},
    "pacing": {"samples_per_insert": 4},
    "eval": {"episodes": 2, "every_env_steps": 128},
}
DISCRETE = {"kwargs": {"discrete": True}}
RUNS: dict[str, dict[str, dict[str, Any]]] = {
    "td3": {"replay": {"shards": 2}, "algo": {"name": "td3", "hidden": (8, 6), "atoms": 11}},
    "sac": {"env": {"frame_stack": 2}, "algo": {"name": "sac", "atoms": 11}},
    "ddpg": {
        "algo": {"name": "ddpg", "optimizer": "rmsprop", "segments": True, "atoms": 0},
        "exploration": {"kind": "ou"},
    },
    "d3pg": {
        "algo": {"name": "d3pg"},
        "checkpoint": {"mirror": "mirror"},
        "replay": {"prioritized": True},
    },
    "d4pg": {"algo": {"name": "d4pg", "atoms": 11}, "env": {"kwargs": {"observation": "dict"}}},
    "dqn": {
        "env": {"kwargs": {"discrete": True, "observation": "image"}, "frame_stack": 2},
        "algo": {"name": "dqn", "lr": 0.001},
    },
    "rainbow": {"env": DISCRETE, "algo": {"name": "rainbow", "atoms": 11}, "replay": {"shards": 2}},
    "decqn": {"env": DISCRETE, "algo": {"name": "decqn", "munchausen": 0.9}},
    "hybrid-sac": {"env": DISCRETE, "algo": {"name": "hybrid-sac"}},
    "residual": {"algo": {"hidden": (8, 6), "residual": True, "critic_residual": True, "atoms": 0}},
    "memory": {
        "algo": {"memory": "gru", "memory_size": 4, "sequence_length": 4, "atoms": 0},
        "replay": {"warmup_rows": 32},
    },
    "hindsight": {"env": {"id": "tests.compatibility.envs:Seek"}, "replay": {"hindsight": 1}},
    "own-network": {
        "env": {"kwargs": {"observation": "image"}},
        "algo": {"policy": "tests.compatibility.networks:Eye", "atoms": 0},
    },
    "demos": {"env": {"frame_stack": 2}, "algo": {"atoms": 0}, "replay": {"demos": [DEMOS]}},
}


def record_run(name: str) -> None:
    """Trains into the folder `name`, and notes beside it what the release reads from there."""
    config = repertory.Config(**COMMON).replace(run={"dir": name}).replace(**RUNS[name])
    result = repertory.train(config, quiet=True)

    env = getattr(envs, config.env.id.partition(":")[2])(**config.env.kwargs)
    observations = [env.reset(seed=seed)[0] for seed in range(OBSERVATIONS)]
    if isinstance(observations[0], dict):
        arrays = {key: np.array([obs[key] for obs in observations]) for key in observations[0]}
    else:
        arrays = {"obs": np.array(observations)}
    save_file(arrays, f"{name}-observations.safetensors")

    last, best = (repertory.load_policy(name, best=best) for best in (False, True))
    last_record = json.loads(Path(name, "metrics.jsonl").read_text().splitlines()[-1])
    expected = {
        "env_steps": result.env_steps,
        "updates": result.updates,
        "episodes": last_record["episodes"],
        "rows": json.loads(Path(name, "summary.json").read_text())["replay_size"],
        "last": np.array([last.act(obs) for obs in observations]).tolist(),
        "best": np.array([best.act(obs) for obs in observations]).tolist(),
        "mean_return": repertory.evaluate(last, episodes=3, seed=1).mean_return,
        "curves": {name: np.array(c).tolist() for name, c in result.curves._asdict().items()},
    }
    assert expected["last"] != expected["best"], f"{name}: no test could tell them apart"
    Path(f"{name}.json").write_text(json.dumps(expected) + "\n")


def record(release: Path) -> None:
    """Into the current directory."""
    assert Path(repertory.__file__).is_relative_to(release), repertory.__file__
    with patch("socket.gethostname", return_value="host"):  # It is in the names of event files.
        for name in RUNS:
            if name == "demos":
                repertory.record_dataset(repertory.load_policy("sac"), DEMOS)
            record_run(name)


def main(revision: str) -> None:
    target = TESTS / revision
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        release, archive = Path(scratch, "release"), Path(scratch, "release.tar")
        subprocess.run(["git", "archive", "--output", archive, revision], check=True, timeout=60)
        shutil.unpack_archive(archive, release)
        for name in "envs.py", "networks.py":
            shutil.copy(TESTS / name, release / TESTS)
        environment = os.environ | {
            "PYTHONPATH": str(release),
            "REPERTORY_TOKEN": "no-secret",
            "MINARI_DATASETS_PATH": str(Path(scratch, "datasets")),
        }
        command = [sys.executable, __file__, "--inside", str(release)]
        subprocess.run(command, cwd=target, env=environment, check=True, timeout=600)


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        record(Path(sys.argv[2]))
    else:
        main(sys.argv[1])
