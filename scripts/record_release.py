"""Rewrites tests/compatibility/RELEASE: small runs that the release trains, and its surface.

Run it from the repository's root, as `python -m scripts.record_release`. It calls itself again
in a copy of the release, where `repertory` is the release's.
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
from tests.compatibility import surface
from tests.compatibility.envs import Follow

TESTS = Path("tests/compatibility")
OBSERVATIONS = 100

COMMON: dict[str, dict[str, Any]] = {
    "run": {"inline": True, "env_steps": 512},
    "env": {"id": "tests.compatibility.envs:Follow"},
    "algo": {"hidden": (8,), "batch_size": 16, "lr": 0.01, "average_rate": 0.2},
    "actors": {"envs": 2},
    "replay": {"warmup_rows": 64, "capacity": 2048},
    "pacing": {"samples_per_insert": 4},
    "eval": {"episodes": 2, "every_env_steps": 128},
}
RUNS: dict[str, dict[str, dict[str, Any]]] = {
    "td3": {"replay": {"shards": 2}, "algo": {"hidden": (8, 6)}},
    "sac": {"env": {"frame_stack": 2}, "algo": {"n_step": 1, "layer_norm": True}},
    "ddpg": {
        "algo": {"optimizer": "rmsprop", "activation": "elu", "segments": True, "n_step": 4},
        "exploration": {"kind": "ou"},
    },
    "d3pg": {"checkpoint": {"mirror": "mirror"}, "replay": {"prioritized": True}},
    "d4pg": {"algo": {"atoms": 11}, "env": {"kwargs": {"observation": "dict"}}},
    "dqn": {
        "env": {"kwargs": {"discrete": True, "observation": "image"}, "frame_stack": 2},
        "algo": {"lr": 0.001},
    },
    "rainbow": {
        "env": {"kwargs": {"discrete": True}},
        "algo": {"atoms": 11, "v_min": -10, "v_max": 10},
        "replay": {"shards": 2},
    },
}


def record_run(algo: str) -> None:
    """Trains into the folder `algo`, and notes beside it what the release reads from there."""
    config = repertory.Config(**COMMON).replace(algo={"name": algo}, run={"dir": algo})
    config = config.replace(**RUNS[algo])
    result = repertory.train(config, quiet=True)

    env = Follow(**config.env.kwargs)
    observations = [env.reset(seed=seed)[0] for seed in range(OBSERVATIONS)]
    if isinstance(observations[0], dict):
        arrays = {key: np.array([obs[key] for obs in observations]) for key in observations[0]}
    else:
        arrays = {"obs": np.array(observations)}
    save_file(arrays, f"{algo}-observations.safetensors")

    last, best = (repertory.load_policy(algo, best=best) for best in (False, True))
    last_record = json.loads(Path(algo, "metrics.jsonl").read_text().splitlines()[-1])
    expected = {
        "env_steps": result.env_steps,
        "updates": result.updates,
        "episodes": last_record["episodes"],
        "last": np.array([last.act(obs) for obs in observations]).tolist(),
        "best": np.array([best.act(obs) for obs in observations]).tolist(),
        "mean_return": repertory.evaluate(last, episodes=3, seed=1).mean_return,
        "curves": {name: np.array(c).tolist() for name, c in result.curves._asdict().items()},
    }
    assert expected["last"] != expected["best"], f"{algo}: no test could tell them apart"
    Path(f"{algo}.json").write_text(json.dumps(expected) + "\n")


def record(release: Path) -> None:
    """Into the current directory."""
    assert Path(repertory.__file__).is_relative_to(release), repertory.__file__
    with patch("socket.gethostname", return_value="host"):  # It is in the names of event files.
        for algo in surface.ALGORITHMS:
            record_run(algo)
    described = surface.describe(release / "runs")
    Path("surface.json").write_text(json.dumps(described, indent=1, sort_keys=True) + "\n")


def main() -> None:
    from benchmarks.release import RELEASE, checkout  # The release itself has no such module.

    target = TESTS / RELEASE
    shutil.rmtree(target, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        release = shutil.copytree(checkout(), Path(scratch, "release"))
        shutil.copytree(TESTS, release / TESTS)
        target.mkdir()
        environment = os.environ | {"PYTHONPATH": str(release), "REPERTORY_TOKEN": "no-secret"}
        command = [sys.executable, __file__, str(release)]
        subprocess.run(command, cwd=target, env=environment, check=True, timeout=600)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        record(Path(sys.argv[1]))
    else:
        main()
