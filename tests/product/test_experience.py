"""`load_episodes` and `load_replay`."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import repertory
from repertory.actors.envs.encoding import ObservationEncoder, decode_observations
from repertory.actors.envs.spaces import describe
from repertory.actors.settings import EnvSettings
from repertory.driver import episode_recorder
from repertory.store.checkpoints import latest_checkpoint
from tests.system.support import train_inline

DIAL = {"id": "tests.steered_envs:Dial", "info_sums": "cost", "info_keys": ["ending", "length"]}


def training(run_dir):
    table = pd.DataFrame(repertory.load_episodes(run_dir))
    return table[table.phase == "training"]


def test_each_episode_is_there_with_its_sums_and_its_text(tmp_path):
    train_inline(tmp_path, env=DIAL)
    table = training(tmp_path)
    assert len(table) == 256 and table.env_steps.is_monotonic_increasing
    columns = ["return", "length", "terminated", "weight", "cost", "ending", "info/length"]
    assert table[columns].drop_duplicates().to_numpy().tolist() == [
        [4, 4, False, 1, 8, "a $\\x$\n{b}", 7]
    ]
    assert table.success.isna().all() and table.task.isna().all()


def test_a_resume_after_a_crash_leaves_none_out_and_none_twice(tmp_path):
    for steps in 3200, 6400:
        train_inline(tmp_path, env="Pendulum-v1", run={"env_steps": steps, "resume": True})
    before = training(tmp_path)
    # As if the driver had died before its last checkpoint, in the middle of a line.
    max((tmp_path / "checkpoints").glob("*.safetensors")).unlink()
    with (tmp_path / "episodes.jsonl").open("ab") as file:
        file.write(b'{"format": 1, "seq')
    kept = latest_checkpoint(tmp_path / "checkpoints").totals.episodes
    train_inline(tmp_path, env="Pendulum-v1", run={"env_steps": 9600, "resume": True})
    after = training(tmp_path)
    assert 0 < kept < len(before)
    assert len(after) == latest_checkpoint(tmp_path / "checkpoints").totals.episodes
    assert after["return"][:kept].tolist() == before["return"][:kept].tolist()
    assert after["return"].is_unique and after.env_steps.is_monotonic_increasing


def test_above_the_rate_the_weights_add_up_to_every_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(episode_recorder, "MAX_EPISODES_PER_S", 5)
    train_inline(tmp_path, env=DIAL)
    table = training(tmp_path)
    assert (len(table) < 256, table.weight.sum()) == (True, pytest.approx(256))


def test_a_folder_without_a_run_or_a_save_is_named(tmp_path):
    with pytest.raises(repertory.InputError, match="holds no run"):
        repertory.load_episodes(tmp_path)
    train_inline(tmp_path, replay={"save": False})
    with pytest.raises(repertory.InputError, match="holds no saved replay buffer"):
        repertory.load_replay(tmp_path)


def test_replay_comes_in_the_tasks_own_units(tmp_path):
    train_inline(tmp_path, env="Pendulum-v1", algo={"n_step": 1})
    (chunk,) = repertory.load_replay(tmp_path)
    env = gym.make("Pendulum-v1").unwrapped
    for at in range(0, 1024, 100):
        cos, sin, speed = chunk["obs"][at]
        env.state = np.arctan2(sin, cos), speed
        obs, reward, *_ = env.step(chunk["action"][at])
        np.testing.assert_allclose(
            [*obs, reward], [*chunk["next_obs"][at], chunk["reward"][at]], atol=1e-4
        )


def test_sequences_keep_each_step_beside_its_reward(tmp_path):
    memory = {"memory": "gru", "sequence_length": 4, "batch_size": 4, "n_step": 1}
    train_inline(tmp_path, env=DIAL["id"], algo=memory, replay={"warmup_rows": 20})
    (chunk,) = repertory.load_replay(tmp_path)
    whole = chunk["steps"] >= 4
    assert whole.any() and (chunk["obs"][whole, :4, 0] == np.arange(4)).all()


def test_observations_decode_to_what_was_encoded():
    space = spaces.Dict(
        arm=spaces.Dict(joints=spaces.Box(-9, 9, (2, 3)), gear=spaces.Discrete(4, start=2)),
        picture=spaces.Box(0, 255, (12, 10, 3), np.uint8),
        switches=spaces.MultiDiscrete([3, 5]),
        seed=0,
    )
    spec = describe(space, spaces.Discrete(2), EnvSettings(id="any"))
    encoder, samples = ObservationEncoder(spec), [space.sample() for _ in range(5)]
    parts = encoder.encode_each([encoder.copy_leaves(each) for each in samples])
    flat = {name: part.reshape(5, -1) for name, part in parts.items()}
    decoded = encoder.copy_leaves(decode_observations(spec, flat))
    for at, sample in enumerate(samples):
        for batch, leaf in zip(decoded, encoder.copy_leaves(sample), strict=True):
            np.testing.assert_array_equal(batch[at], leaf)
