import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from repertory.actors.actor import MIN_ROWS_PER_SEND
from repertory.actors.envs.action_codec import ActionCodec
from repertory.actors.envs.encoding import ObservationEncoder
from repertory.actors.envs.environments import Environments
from repertory.actors.envs.faults import FaultyEpisodesError
from repertory.actors.settings import EnvSettings
from repertory.protos.data import blank_rows
from repertory.protos.support.errors import InputError
from tests.actors.support import (
    collect,
    environments,
    evaluator,
    make_actor,
    results,
    score,
    spec_of,
)
from tests.envs import OBSERVATIONS, UNIT


class Still:
    def act(self, obs, noise_scale=0):
        return np.zeros((len(obs["vector"]), 1), np.float32)


@pytest.mark.parametrize("mode", [mode.value for mode in gym.vector.AutoresetMode])
@pytest.mark.parametrize("n_step", [1, 4])
def test_no_row_spans_two_episodes_in_any_autoreset_mode(mode, n_step):
    envs = environments("counter_vector", count=7, mode=mode)
    rows, counted = collect(envs, 24 if mode == "NextStep" else 15, n_step=n_step)
    obs, next_obs = rows["obs.vector"], rows["next_obs.vector"]
    assert counted == len(obs) == (18 + 20 if mode == "NextStep" else 30)
    np.testing.assert_array_equal(obs[:, [0, 2]], next_obs[:, [0, 2]])
    for identity, length in zip(obs[:2, 2], (3, 5), strict=True):
        own = obs[:, 2] == identity
        steps = [tuple(row) for row in obs[own, :2]]
        assert steps == [divmod(count, length) for count in range(len(steps))]
        np.testing.assert_array_equal(next_obs[own, 1], np.minimum(obs[own, 1] + n_step, length))
    assert set(results(envs)) == {(3, 3), (5, 5)}


def test_a_reused_observation_array_is_copied():
    rows, _ = collect(environments("Counter", length=2), 3)
    assert rows["obs.vector"][:, :2].tolist() == [[0, 0], [0, 1], [1, 0]]
    assert rows["next_obs.vector"][:, :2].tolist() == [[0, 1], [0, 2], [1, 1]]


def test_an_endless_env_still_sends_rows_and_evaluation_stops_at_its_cap():
    actor, writer = make_actor(environments("Counter", length=-1), n_step=3)
    for _ in range(MIN_ROWS_PER_SEND):
        actor.step(0)
    assert len(writer[0]["reward"]) == MIN_ROWS_PER_SEND - 2
    result = score(
        evaluator("tests.envs:Counter", 3, envs=2, cap=7, kwargs={"length": -1}), Still()
    )
    assert (result.returns, result.capped_episodes) == ((7, 7, 7), 3)


@pytest.mark.parametrize(("limit", "steps"), [(None, 10_000), (10_500, 10_500)])
def test_evaluation_cuts_no_episode_whose_limit_is_declared(limit, steps):
    long = evaluator(
        "tests.envs:Counter", 1, cap=None, kwargs={"length": -1}, max_episode_steps=limit
    )
    result = score(long, Still())
    assert (result.returns, result.capped_episodes) == ((steps,), int(limit is None))


def test_evaluation_steps_no_env_that_has_played_its_episodes(tmp_path):
    two = evaluator(
        "tests.envs:Counter",
        3,
        2,
        kwargs={"length": 4, "ledger": str(tmp_path), "evaluation": False},
    )
    for evaluations in 1, 2:
        assert score(two, Still()).returns == (4, 4, 4)
        steps = sorted(file.stat().st_size for file in tmp_path.iterdir())
        assert steps == [4 * evaluations, 8 * evaluations]


def test_evaluation_does_not_favour_short_episodes():
    kwargs = {"mode": "NextStep", "lengths": [1, 20]}
    assert (
        score(evaluator("tests.envs:counter_vector", 4, kwargs=kwargs), Still()).mean_return == 10.5
    )


@pytest.mark.parametrize(
    ("kwargs", "expected"),
    [
        ({"low": [0, -10], "high": [1, -2]}, [0.75, -4]),
        ({"low": [[0] * 3] * 2, "high": [[4] * 3] * 2, "dtype": "float64"}, [[3] * 3] * 2),
        ({"low": [0.1, 7], "high": [0.1, 9]}, [0.1, 8.5]),
    ],
)
def test_actions_reach_the_env_in_its_own_bounds_shape_and_dtype(kwargs, expected):
    envs = environments("Target", best=expected, **kwargs)
    action = ActionCodec(envs.spec.actions).decode_batch(
        np.full((1, envs.spec.actions.size), 0.5, np.float32)
    )
    np.testing.assert_allclose(action[0], expected, rtol=1e-6)
    assert collect(envs, 50)[1] == 50  # The env asserts that each action lies in its space.


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (UNIT, spaces.Box(-np.inf, np.inf, (1,)), "finite bounds"),
        (UNIT, spaces.Box(0, np.finfo(np.float32).max, (1,)), "finite bounds"),
        (spaces.Dict(note=spaces.Text(5)), UNIT, "Text are not supported. Use Box"),
        (spaces.Dict(), UNIT, "nothing to learn from"),
    ],
)
def test_unusable_spaces_are_refused_with_a_remedy(observations, actions, message):
    with pytest.raises(InputError, match=message):
        spec_of(observations, actions)


def encode(space, obs):
    encoder = ObservationEncoder(spec_of(space, UNIT))
    return encoder.encode_each([encoder.copy_leaves(obs)])


def test_nested_observations_are_encoded_in_the_spaces_order():
    space, show = OBSERVATIONS["nested"]
    assert list(show(0)) != list(show(1))
    assert encode(space, show(0))["vector"].tolist() == [[1, 0, 0, 1, 1, 0, 1, 1, 0, 0]]
    assert encode(space, show(1))["vector"].tolist() == [[0, 1, 0, 0, 1, 0, 1, 0, 1, 0]]


@pytest.mark.parametrize(
    ("space", "obs", "message"),
    [
        (spaces.Discrete(3, start=-1), 2, "obs holds 2, which is outside"),
        (spaces.Discrete(3), -1, "obs holds -1"),
        (spaces.Dict(a=UNIT), {"b": 0}, r"no obs\['a'\]"),
        (UNIT, np.zeros(2), r"shape \(2,\), but its space declares \(1,\)"),
    ],
)
def test_an_observation_outside_its_space_is_named(space, obs, message):
    with pytest.raises(InputError, match=message):
        encode(space, obs)


@pytest.mark.parametrize(
    ("kind", "shape", "dtype"),
    [
        ("rgb", (3, 84, 84), np.uint8),
        ("stacked", (4, 84, 84), np.uint8),
        ("tiny", (3, 8, 8), np.uint8),
        ("bool", (4, 10, 10), np.uint8),
        ("float", (1, 12, 12), np.float32),
    ],
)
def test_images_travel_channels_first_and_bytes_stay_bytes(kind, shape, dtype):
    envs = environments("Match", observation=kind)
    rows, _ = collect(envs, 2)
    assert (rows["obs.image0"].shape[1:], rows["obs.image0"].dtype) == (shape, dtype)
    assert {k: (v.shape, v.dtype) for k, v in blank_rows(envs.spec, 2).items()} == {
        k: (v.shape, v.dtype) for k, v in rows.items()
    }


def test_channels_are_moved_and_not_just_reshaped():
    image = np.random.default_rng(0).integers(256, size=(8, 9, 3), dtype=np.uint8)
    planes = encode(spaces.Box(0, 255, image.shape, np.uint8), image)["image0"][0]
    np.testing.assert_array_equal(planes[2], image[:, :, 2])


def test_stacks_hold_the_latest_frames_of_their_own_episode():
    rows, _ = collect(environments("Film", frame_stack=3, side=16, length=3), 4)
    assert rows["obs.image0"][:, :, 0, 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [0, 0, 0]]
    assert rows["next_obs.image0"][:, :, 0, 0].tolist() == [
        [0, 0, 1],
        [0, 1, 2],
        [1, 2, 3],
        [0, 0, 1],
    ]


def test_a_dm_envs_own_discount_is_honoured():
    rows, _ = collect(environments("discounting"), 3, n_step=2, gamma=0.8)
    assert rows["reward"].tolist() == pytest.approx([1.4, 1.8, 1])
    assert rows["discount"].tolist() == pytest.approx([0.32, 0, 0])


@pytest.mark.parametrize("field", ["observation", "reward"])
def test_an_episode_with_a_non_finite_value_is_dropped_and_named(field, tmp_path):
    envs = environments("Faulty", count=2, fault=field, once=str(tmp_path / "once"))
    rows, counted = collect(envs, 60, n_step=3)
    assert all(np.isfinite(column).all() for column in rows.values())
    assert envs.faults == [f"env 0, step 50: the {field} is NaN or infinite"]
    assert (counted, len(rows["reward"])) == (119, 60 + 10)


def test_non_finite_values_that_persist_are_an_error():
    with pytest.raises(FaultyEpisodesError, match=r"step 50: the observation is NaN .* in a row"):
        collect(environments("Faulty", fault="observation"), 300)


def build(**settings):
    return Environments(EnvSettings(**settings), 1, np.random.default_rng(0))


def test_kwargs_wrappers_and_a_step_limit_apply():
    wrappers = [
        "gymnasium.wrappers:TimeAwareObservation",
        {"id": "gymnasium.wrappers:ClipReward", "kwargs": {"max_reward": -0.5}},
    ]
    envs = build(
        id="CartPole-v1",
        kwargs={"sutton_barto_reward": True},
        wrappers=wrappers,
        max_episode_steps=3,
    )
    rows, _ = collect(envs, 3)
    assert rows["obs.vector"][:, 4].tolist() == [0, 1, 2]
    assert results(envs)[0] == (-1.5, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"id": "Pendulm-v1"}, "Did you mean: `Pendulum`"),
        ({"id": "Pendulum-v9"}, "version `v9`"),
        ({"id": "no_such_module:make"}, "cannot import 'no_such_module'"),
        ({"id": "tests.envs:Missing"}, "Nor does module 'tests.envs' define 'Missing'"),
        ({"id": "tests.envs:nothing"}, "returned int"),
        ({"id": "Pendulum-v1", "kwargs": {"gravity": 1}}, "env.kwargs.*gravity"),
        ({"id": "tests.envs:Counter", "kwargs": {"size": 1}}, "env.kwargs.*size"),
        ({"id": "Pendulum-v1", "wrappers": ["gymnasium.wrappers:TimeLimit"]}, "max_episode_steps"),
        ({"id": "dm_control/cartpole-fly"}, "It has: balance"),
        ({"id": "bsuite/throw"}, "It has: .*catch"),
    ],
)
def test_an_env_that_cannot_be_built_is_refused_with_the_cause(settings, message):
    with pytest.raises(InputError, match=message):
        build(**settings)


@pytest.mark.parametrize(
    ("env_id", "shapes"),
    [
        ("gymnasium.envs:Blackjack-v1", {"vector": (45,)}),
        ("Hopper-v5", {"vector": (11,)}),
        ("LunarLanderContinuous-v3", {"vector": (8,)}),
        ("dm_control/cartpole-swingup", {"vector": (5,)}),
        ("dm_control/finger-turn-hard", {"vector": (12,)}),
        ("bsuite/catch", {"vector": (50,)}),
        ("MinAtar/Breakout-v1", {"image0": (4, 10, 10)}),
        ("ALE/Pong-v5", {"image0": (3, 210, 160)}),
    ],
)
def test_real_simulators_step_and_repeat_for_a_seed(env_id, shapes):
    first, second = (collect(build(id=env_id), 20)[0] for _ in range(2))
    assert build(id=env_id).spec.shapes == shapes
    for name, column in first.items():
        np.testing.assert_array_equal(column, second[name])


def test_no_copy_is_begun_once_the_time_for_building_is_up():
    settings, rng = EnvSettings(id="tests.envs:Counter"), np.random.default_rng(0)
    assert [Environments(settings, 5, rng, build_s=limit).size for limit in (0, 60)] == [1, 5]
