"""The actor's role with real environments and links: what its reports tell the driver."""

import socket

import pytest

import repertory
from benchmarks.runs import eventually
from repertory.replay_server.client.links import LocalLink
from repertory.roles.actor import ActorRole
from repertory.roles.messages import RolloutOrder
from tests.plans import plain_parts
from tests.replay.conftest import serve  # noqa: F401
from tests.replay.support import ACCESS


def actor(env, kwargs=None, is_local=True):
    env = {"id": f"tests.envs:{env}", "kwargs": kwargs or {}}
    config = repertory.Config(env=env, algo={"name": "td3", "hidden": 8}, actors={"envs": 2})
    parts = plain_parts(config, access=ACCESS)
    return ActorRole(
        parts.rollout, 0, links={0: LocalLink(parts.shard.new_shard(0))} if is_local else None
    )


@pytest.mark.parametrize("turn_steps", [2, 10, 1000])
@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep", "Disabled"])
def test_an_env_whose_second_reset_raises_never_passes_a_reset(mode, turn_steps):
    role = (
        actor("broken_second_reset_vector", {"mode": mode}) if mode else actor("BrokenSecondReset")
    )
    reports = [role.run(RolloutOrder(turn_steps, 0, 0.99), None)]
    while not reports[-1].error:
        reports.append(role.run(RolloutOrder(turn_steps, 0, 0.99), None))
    assert "the simulator broke" in reports[-1].error
    assert not any(report.has_passed_a_reset for report in reports)


def test_a_step_after_an_episodes_end_passes_a_reset():
    role = actor("Counter")
    passed = [role.run(RolloutOrder(10, 0, 0.99), None).has_passed_a_reset for _ in range(2)]
    assert passed == [False, True]


def test_rows_that_reach_no_shard_are_reported_with_the_error_and_sent_later(serve):  # noqa: F811
    with socket.create_server(("127.0.0.1", 0)) as probe:
        closed = f"127.0.0.1:{probe.getsockname()[1]}"
    role = actor("Counter", is_local=False)
    assert role.run(RolloutOrder(20, 0, 0.99, {0: closed}), None).unstored_rows == 20

    def flush(address):
        return role.run(RolloutOrder(0, 0, 0.99, {0: address}), None)

    assert "Connection refused" in eventually(lambda: flush(closed).unreachable)[closed]
    link = serve(1000, None)
    eventually(lambda: not flush(link.address).unstored_rows)
    assert (link.stats().result().size, flush(link.address).unreachable, role.leave().lost) == (
        20,
        {},
        0,
    )
