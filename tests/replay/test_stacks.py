"""Frames that transitions share, from the adder to the shard."""

import numpy as np
import pytest

from repertory.actors.adders.n_step import NStepAdder
from repertory.actors.envs.environments import Environments
from repertory.actors.settings import EnvSettings
from repertory.protos import replay_pb2 as pb
from repertory.protos.codec import MalformedError, read_rows, write_array, write_insert, write_rows
from repertory.protos.support.settings import ReturnSettings
from repertory.replay_server.shard import Shard

ROWS = 60


@pytest.fixture(scope="module")
def plain_and_shared():
    settings = EnvSettings(id="ALE/Pong-v5", atari=True, frame_stack=4, max_episode_steps=20)
    envs = Environments(settings, 2, rng := np.random.default_rng(0))
    adders = [NStepAdder(ReturnSettings(n_step=3), 2, shares) for shares in (False, True)]
    envs.reset()
    for _ in range(ROWS // 2):
        step = envs.step(rng.integers(6, size=2))
        for adder in adders:
            adder.add(step)
    return [adder.take(drain=True) for adder in adders]


def request_of(rows):
    write_insert(request := pb.InsertRequest(), rows)
    return request


def test_a_shard_holds_the_same_transitions_and_each_frame_travels_once(plain_and_shared):
    plain, shared = plain_and_shared
    request, shard = request_of(shared), Shard(ROWS, None, np.random.default_rng(0))
    shard.insert("writer", 1, read_rows(request.columns, request.frames))
    np.testing.assert_equal(shard.export(0, ROWS).rows, plain)
    assert len(request.frames) <= ROWS + 4 < len(request_of(plain).SerializeToString()) / 84**2 / 7


def test_any_other_message_gets_them_as_arrays(plain_and_shared):
    plain, shared = plain_and_shared
    write_rows((reply := pb.ExportReply()).columns, {k: v[5:9] for k, v in shared.items()})
    np.testing.assert_equal(read_rows(reply.columns), {k: v[5:9] for k, v in plain.items()})


@pytest.mark.parametrize(
    ("places", "shape", "frames", "message"),
    [
        ([[0, 2]], (1, 2, 2, 2), [b"abcd"] * 2, "not one of 2 frames"),
        ([[0, -1]], (1, 2, 2, 2), [b"abcd"] * 2, "not one of 2 frames"),
        ([[0, 1]], (1, 2, 2, 2), [b"abcd", b"abc"], "does not have the size"),
        ([[0, 1]], (2, 2, 2, 2), [b"abcd"] * 2, "places must be"),
        ([[0.0, 1.0]], (1, 2, 2, 2), [b"abcd"] * 2, "places must be"),
        ([[0, 1]], (1, 2, 2**20, 2**20), [b"abcd"] * 2, "oversized"),
    ],
)
def test_places_that_do_not_fit_are_refused(places, shape, frames, message):
    column = pb.Column(name="obs.image0", values=pb.Array(shape=shape))
    write_array(column.places, np.array(places))
    with pytest.raises(MalformedError, match=message):
        read_rows([column], frames)
