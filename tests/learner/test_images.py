"""What a user's own network gets of an image."""

from pathlib import Path

import pytest
from safetensors.numpy import load_file

import repertory
from repertory import algorithms as rl
from tests.compatibility.networks import Eye

STORED = Path(__file__).parents[1] / "compatibility/fc04362/own-network"
EYE = {"policy": "tests.compatibility.networks:Eye"}


class EyePolicy(rl.DeterministicPolicy):
    def __init__(self, spec, settings):
        super().__init__(spec, settings)
        self.body = Eye(spec.shapes, spec.actions.size)


class OwnPolicy(rl.DDPG):
    Policy = EyePolicy


def range_seen(folder, algo, **run):
    result = repertory.train(
        quiet=True,
        env={"id": "tests.compatibility.envs:Follow", "kwargs": {"observation": "image"}},
        algo={"hidden": (8,), "batch_size": 16, "atoms": 0} | algo,
        run={"dir": folder / "run", "inline": True, "env_steps": 200} | run,
        replay={"warmup_rows": 64, "capacity": 4096},
        eval={"episodes": 1},
    )
    assert result.updates > 4
    return load_file(folder / "run/policy.safetensors")["policy.body.range"].tolist()


@pytest.mark.parametrize(
    ("algo", "run"),
    [
        (EYE, {}),
        (EYE, {"defaults": "plain"}),
        ({"name": f"{__name__}:OwnPolicy", "shared_encoder": False}, {}),
    ],
)
def test_bytes_are_only_divided_by_their_bound(tmp_path, algo, run):
    assert range_seen(tmp_path, algo, **run) == pytest.approx([0, 249 / 255])


def test_a_warm_start_from_an_older_run_keeps_the_scale_that_it_learned_on(tmp_path):
    _, highest = range_seen(tmp_path, EYE, init_from=STORED)
    assert highest >= 1
    assert "scaler.images.image0.peak" in load_file(tmp_path / "run/policy.safetensors")
