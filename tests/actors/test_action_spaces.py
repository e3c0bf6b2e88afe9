"""Every action space and every form of mask, from the space to the environment and back."""

from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from repertory.actors.envs.action_codec import ActionCodec
from repertory.actors.envs.faults import FaultyEpisodesError
from repertory.actors.envs.masks import as_bits, flatten_mask
from repertory.actors.exploration.explorer import Explorer
from repertory.actors.settings import ExplorationSettings
from repertory.protos.rows import Schema
from repertory.protos.spec import EnvSpec
from repertory.protos.support.errors import InputError
from tests.actors.support import collect, custom, spec_of, users_env
from tests.users_envs import ACTIONS, UNIT

MODES = [mode.value for mode in gym.vector.AutoresetMode]


@pytest.mark.parametrize("kind", ACTIONS)
def test_random_actions_lie_in_the_space_and_rows_have_the_schema(kind):
    envs = users_env("Strict", count=3, actions=kind)
    rows, counted = collect(envs, 30)  # The env asserts the first.
    assert counted == 90 and Schema.of(rows).matches(Schema.for_env(envs.spec))
    assert EnvSpec.model_validate_json(envs.spec.model_dump_json()) == envs.spec


@pytest.mark.parametrize("kind", ACTIONS)
def test_decoding_undoes_encoding_singly_and_in_batches(kind):
    space = ACTIONS[kind]
    space.seed(0)
    codec, actions = ActionCodec(spec_of(UNIT, space).actions), [space.sample() for _ in range(40)]
    internal = np.concatenate([codec.encode(action) for action in actions])
    batch = codec.decode_batch(internal)
    batched_space = gym.vector.utils.batch_space(space, 40)
    assert batch in batched_space
    for decoded in codec.decode_each(internal), gym.vector.utils.iterate(batched_space, batch):
        for found, action in zip(decoded, actions, strict=True):
            np.testing.assert_allclose(
                *(spaces.flatten(space, a) for a in (found, action)), atol=1e-6
            )


def test_rounding_gives_the_ends_their_share():
    codec = ActionCodec(spec_of(UNIT, spaces.Box(1, 100, (1,), int)).actions)
    counts = Counter(codec.decode_batch(np.linspace(-0.999, 0.999, 1000)[:, None]).ravel().tolist())
    assert counts == dict.fromkeys(range(1, 101), 10)


def test_cost_is_the_sum_of_the_sizes():
    space = spaces.Dict(a=spaces.MultiDiscrete([21] * 10), b=spaces.Discrete(1000), c=UNIT)
    assert spec_of(UNIT, space).actions.size == 210 + 1000 + 1


@pytest.mark.parametrize(
    ("space", "bounds", "low", "high"),
    [
        (spaces.Box(-np.inf, np.inf, (2,)), "-3,4", (-3, -3), (4, 4)),
        (spaces.Box(0, np.inf, (2,)), [-3, [4, 5]], (0, 0), (4, 5)),
        (spaces.Box(0, np.inf, (1,), np.int16), "0,99.5", (0,), (99,)),
    ],
)
def test_action_bounds_fill_only_the_open_ends(space, bounds, low, high):
    with pytest.raises(InputError, match=r"unbounded.*env\.action_bounds"):
        spec_of(UNIT, space)
    actions = spec_of(UNIT, space, action_bounds=bounds).actions
    assert (actions.low, actions.high) == (low, high)


@pytest.mark.parametrize(
    ("space", "bounds", "message"),
    [
        (UNIT, "-1,1", "has no effect"),
        (spaces.Box(0, np.inf, (1,)), "-2,-1", "from low to high"),
        (spaces.Box(0, np.inf, (3,)), [0, [1, 2]], "one number, or 3"),
        (spaces.Dict(say=spaces.Text(3)), None, r"action\['say'\]: spaces of type Text"),
        (spaces.Dict(), None, "nothing to choose"),
    ],
)
def test_an_unusable_action_space_is_named(space, bounds, message):
    with pytest.raises(InputError, match=message):
        spec_of(UNIT, space, action_bounds=bounds)


@pytest.mark.parametrize(
    ("kind", "place"),
    [
        ("discrete", "obs"),
        *((k, p) for k in ("discrete", "multi", "bits", "mixed") for p in ("info", "method")),
    ],
)
@pytest.mark.parametrize("mode", [None, *MODES])
def test_a_mask_is_found_and_kept_to(kind, place, mode):
    kwargs = {"actions": kind, "place": place}
    envs = (
        users_env("strict_vector", mode=mode, **kwargs)
        if mode
        else users_env("Strict", 3, **kwargs)
    )
    rows, _ = collect(envs, 20)  # The env asserts that each action is legal.
    assert envs.spec.mask.place == place and not envs.faults
    assert Schema.of(rows).matches(Schema.for_env(envs.spec)) and not rows["obs.mask"].all()


def test_a_row_has_the_masks_of_its_two_observations_even_with_stacked_frames():
    envs = users_env("Strict", 2, place="obs", env={"frame_stack": 3})
    rows, _ = collect(envs, 12, n_step=2)
    for role in "obs", "next_obs":  # The newest frame is the mask and then the cue.
        np.testing.assert_array_equal(rows[f"{role}.mask"], rows[f"{role}.vector"][:, -6:-1])


@pytest.mark.parametrize(
    ("space", "mask", "bits"),
    [
        (spaces.Discrete(3), [True, False, True], [1, 0, 1]),
        (spaces.MultiDiscrete([2, 3]), np.float64([0, 1, 1, 1, 0]), [0, 1, 1, 1, 0]),
        (spaces.MultiDiscrete([2, 3]), ([0, 1], np.int8([1, 1, 0])), [0, 1, 1, 1, 0]),
        (spaces.MultiDiscrete([2, 2]), np.eye(2), [1, 0, 0, 1]),
        (spaces.MultiBinary(3), np.int8([0, 1, 2]), [1, 0, 0, 1, 1, 1]),
        (spaces.MultiBinary(2), np.array([False, True]), [1, 0, 1, 1]),
        (spaces.MultiBinary(2), [1, 0, 1, 1], [1, 0, 1, 1]),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2)), {"b": [0, 1]}, [1, 1, 0, 1]),
        (spaces.Tuple([spaces.Discrete(2), UNIT]), [0, 1], [0, 1]),
        (spaces.Tuple([spaces.Discrete(2), UNIT]), ([0, 1], None), [0, 1]),
    ],
)
def test_each_form_of_mask_is_read(space, mask, bits):
    flat = flatten_mask(mask, spec_of(UNIT, space).actions, "m")
    assert as_bits(flat[None], "m").tolist() == [bits]


OBS = np.zeros(2, np.float32)


@pytest.mark.parametrize(
    ("at_reset", "at_step", "message"),
    [
        ([1, 1, 1], [1, 1], "has 3 entries, and the action space has 2 options"),
        ([0, -np.inf], [1, 1], "holds -inf"),
        ("yes", [1, 1], "not an array of numbers"),
        (None, [1, 1], "comes from step, but not from reset"),
        ([1, 1], None, "is missing"),
    ],
)
def test_a_mask_that_cannot_be_kept_to_is_refused(at_reset, at_step, message):
    with pytest.raises(InputError, match=message):
        envs = custom(
            reset=lambda seed=None: (OBS, {"action_mask": at_reset}),
            step=lambda action: (OBS, 0, False, False, {"action_mask": at_step}),
        )
        collect(envs, 2)


def test_an_episode_with_no_legal_action_is_dropped_before_one_is_sent():
    steps = []

    def reset(seed=None):
        steps.append(0)
        return OBS, {"action_mask": [1, 0]}

    def step(action):
        steps[-1] += 1
        return OBS, 0, False, False, {"action_mask": [0, 0]}

    with pytest.raises(FaultyEpisodesError, match="allows nothing, though the episode goes on"):
        collect(custom(reset=reset, step=step), 20)
    assert max(steps) == 1


def test_a_mask_that_is_not_applied_is_warned_of_unless_it_was_turned_off(caplog):
    assert not users_env("Strict", place="info", env={"action_masks": False}).spec.mask
    assert not caplog.text
    collect(custom(action_space=UNIT, reset=lambda seed=None: (OBS, {"action_mask": [1]})), 1)
    assert "info['action_mask'] is not applied, since every part" in caplog.text


def explorer(kind, envs, /, **settings):
    actions = spec_of(UNIT, ACTIONS[kind]).actions
    return Explorer(ExplorationSettings(**settings), actions, envs, np.random.default_rng(0))


def test_random_choices_are_uniform_over_the_legal_options():
    mask = np.tile(np.uint8([1, 0, 0, 0, 0, 0, 1, 1, 1, 0, 1, 1]), (3000, 1))
    actions = explorer("multi", 3000).random_actions(mask)
    for column, options in zip(actions.T, ([0], [0], [1, 2], [0, 2, 3]), strict=True):
        values, counts = np.unique(column, return_counts=True)
        assert values.tolist() == options
        assert counts / 3000 == pytest.approx([1 / len(options)] * len(options), abs=0.03)


def test_epsilon_swaps_choices_one_by_one_and_noise_leaves_them_alone():
    swapped = explorer("bits", 4000, kind="epsilon", scale=0.5).perturb(
        np.zeros((4000, 3), int), 0, 1
    )
    assert swapped.mean() == pytest.approx(0.25, abs=0.02)
    assert swapped.all(axis=1).mean() == pytest.approx(0.25**3, abs=0.01)
    action = np.float32([[0, 0, 1, 3, 2]])
    moved = explorer("mixed", 1, kind="ou").perturb(action, 0, 1)
    assert (moved != action).tolist() == [[True, True, False, False, False]]
