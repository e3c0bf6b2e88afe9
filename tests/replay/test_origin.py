"""A shard that outlives its run takes only rows that mean what its own do."""

import pytest

from benchmarks.runs import eventually
from repertory import Config
from repertory.protos.actions import BoxActions
from repertory.protos.spec import EnvSpec, Leaf
from repertory.protos.support.errors import InputError
from repertory.replay_origin import require_same_origin, row_origin
from repertory.replay_server.client.links import ShardRefusedError
from repertory.replay_server.client.writer import ReplayWriter
from tests.plans import plan_for
from tests.replay.support import numbered

BASE = Config(
    run={"defaults": "plain"},
    env={"id": "A-v0", "kwargs": {"g": 10, "m": 1}},
    algo={"name": "td3", "n_step": 3},
)


def origin(run="", high=1.0, key="x", **changes):
    actions = BoxActions(shape=(1,), dtype="float32", low=(-1.0,), high=(high,))
    spec = EnvSpec(leaves=(Leaf(path=(key,), kind="real", shape=(2,)),), actions=actions)
    return row_origin(plan_for(BASE.replace(**changes), spec), run)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"env": {"id": "B-v0"}}, "env.id is A-v0 there and B-v0 here"),
        ({"env": {"kwargs": {"g": 5}}}, "env.kwargs is different"),
        ({"env": {"wrappers": ["a:B"]}}, "env.wrappers is different"),
        ({"env": {"frame_stack": 2}}, "env.frame_stack is unset there and 2 here"),
        ({"algo": {"gamma": 0.5}}, "algo.gamma is 0.99 there and 0.5 here"),
        ({"algo": {"n_step": 1}}, "algo.n_step is 3 there and 1 here"),
        ({"algo": {"segments": True}}, "algo.segments is false there and true here"),
        ({"algo": {"standardize_rewards": True}}, "algo.standardize_rewards"),
        ({"high": 2.0}, r"the action space is .*\[1\].* there and .*\[2\].* here"),
        ({"key": "y"}, "the observation space"),
    ],
)
def test_another_origin_is_refused_with_the_shard_and_the_difference(serve, changes, words):
    link, other = serve(), origin("second", **changes)
    require_same_origin(link.address, link.stats().result(), other)
    stats = link.insert("a", 1, numbered(0, 2), origin=origin("first")).result()
    with pytest.raises(InputError, match=f"{link.address} .*: {words}"):
        require_same_origin(link.address, stats, other)
    with pytest.raises(ShardRefusedError, match=f"{link.address}.*: {words}"):
        link.insert("b", 1, numbered(2, 2), origin=other).result()
    after = link.stats().result()
    assert (after.size, after.origin) == (2, stats.origin)


def test_settings_that_leave_the_meaning_alone_give_the_same_origin():
    assert origin() == origin(
        env={"kwargs": {"m": 1.0, "g": 10.0}, "max_episode_steps": 5},
        algo={"name": "sac", "lr": 0.5},
        exploration={"kind": "ou"},
    )


def test_an_origin_is_short_and_shows_no_argument():
    arguments = {"password": "hunter2"}
    env = {"kwargs": arguments, "wrappers": [{"id": "a:B", "kwargs": arguments}]}
    assert "hunter2" not in origin(env=env)
    assert len(origin(env={"id": "é" * 9999, "kwargs": {"map": [0] * 9999}}, key="k" * 9999)) < 600


def test_runs_of_one_meaning_and_callers_without_an_origin_share_a_shard(make_replay):
    links = make_replay(100)
    for text in "", origin("first"), origin("second"), "":
        writer = ReplayWriter(links, origin=text)
        writer.write(numbered(0, 2))
        eventually(writer.all_stored)
    stats = links[0].stats().result()
    assert (stats.size, stats.origin) == (8, origin("first"))


def test_a_run_resumed_with_other_arguments_keeps_its_shard_and_then_has_it_alone(serve):
    link, changed = serve(), {"env": {"kwargs": {"g": 5}}}
    stats = link.insert("a", 1, numbered(0, 2), origin=origin("run")).result()
    require_same_origin(link.address, stats, origin("run", **changed))
    for sequence in 1, 2:
        stats = link.insert("b", sequence, numbered(2, 2), origin=origin("run", **changed)).result()
    assert stats.size == 6
    for other in origin("other"), origin("other", **changed):
        with pytest.raises(InputError, match="resumed with other environment settings"):
            require_same_origin(link.address, stats, other)


@pytest.mark.parametrize("text", ["x", "[]", "[" * 4000, '{"run":"","settings":1}', " " * 5000])
def test_a_malformed_origin_is_refused_and_fixes_nothing(serve, text):
    link = serve()
    with pytest.raises(ShardRefusedError, match="an origin"):
        link.insert("a", 1, numbered(0, 2), origin=text).result()
    assert link.insert("a", 1, numbered(0, 2), origin=origin()).result().origin == origin()
