"""The learner's role with real shards: which source it takes, and what a turn does."""

import numpy as np
import pytest

import repertory
from benchmarks.runs import eventually
from repertory.protos.data import blank_rows
from repertory.protos.spec import Leaf
from repertory.roles import learner as role_module
from repertory.roles import sources
from repertory.roles.learner import LearnerRole
from repertory.roles.messages import LearningOrder
from tests.learner.support import RandomReplay, spec_for
from tests.plans import plain_parts
from tests.replay.conftest import serve  # noqa: F401
from tests.replay.support import ACCESS

SPEC = spec_for("td3")


@pytest.fixture
def shard(serve):  # noqa: F811
    def start(capacity=1000, alpha=None, spec=SPEC, **options):
        link = serve(capacity, alpha, **options)
        link.insert("a", 1, RandomReplay(spec, batches=10).poll().rows).result()
        return link

    return start


def leave_for_replay(monkeypatch, free_bytes):
    """As if this much were free once the networks have their share."""
    monkeypatch.setattr(sources, "available_bytes", lambda: free_bytes)
    monkeypatch.setattr(role_module, "_reserve_memory", lambda *arguments: 0)


def learner_role(spec=SPEC, rows_to_come=0, resident="auto", **replay):
    config = repertory.Config(
        env="Unused-v0",
        algo={"name": "td3", "hidden": (8,), "batch_size": 16},
        replay={"capacity": 1000, "warmup_rows": 100} | replay,
        learner={"resident": resident},
    )
    return LearnerRole(
        plain_parts(config, spec, ACCESS).learner, False, None, None, rows_to_come=rows_to_come
    )


def turn(role, links, updates=70, **options):
    addresses = {index: link.address for index, link in enumerate(links)}
    report = role.run(LearningOrder(updates, shards=addresses, duration_s=30, **options))
    assert report.updates == updates
    return report


@pytest.mark.parametrize(("resident", "call"), [("auto", "Follow"), (False, "Sample")])
def test_a_turn_makes_exactly_its_grant_and_times_its_calls(shard, resident, call):
    role, links = learner_role(resident=resident), [shard()]
    reports = [turn(role, links, updates) for updates in (1, 0, 131, 7)]
    assert call in {method for report in reports for method, _ in report.latencies}
    assert [bool(report.source_choice) for report in reports] == [True, False, False, False]


@pytest.mark.parametrize("resident", ["auto", False])
def test_a_turn_counts_the_time_that_it_waits_for_rows(serve, resident):  # noqa: F811
    order = LearningOrder(1, shards={0: serve(1000, None).address}, duration_s=0.2)
    report = learner_role(resident=resident).run(order)
    assert report.updates == 0 and report.waited_s > 0


@pytest.mark.parametrize("resident", ["auto", False])
def test_recent_rows_are_favoured_whoever_draws_the_batches(shard, resident):
    link, rows = shard(), blank_rows(SPEC, 50)
    rows["obs.vector"] += 3
    link.insert("a", 2, rows).result()
    role = learner_role(resident=resident, recent_rows=50, recent_share=1)
    assert turn(role, [link], snapshot=True).snapshot["scaler.mean"] == pytest.approx(3)


def test_the_copy_leaves_room_for_the_shards_on_its_machine(shard, monkeypatch):
    leave_for_replay(monkeypatch, 100e6)
    million = {"capacity": 1_000_000}
    assert turn(learner_role(**million), [shard(**million)]).source_choice == (
        "The replay buffer is resident on the learner: a copy of 1,000,000 transitions takes "
        "60.0 MB, and the learner's machine has room for 75.0 MB"
    )
    choice = turn(learner_role(rows_to_come=1_000_000, **million), [shard()]).source_choice
    assert choice.startswith("Batches are drawn by the shards") and "room for 30.0 MB" in choice
    with pytest.raises(repertory.InputError, match=r"resident is true.* 60\.0 MB.* 40\.0 MB"):
        learner_role(rows_to_come=1_000_000, resident=True, **million)


def test_the_learner_needs_room_for_its_networks_and_the_copy_leaves_it(monkeypatch):
    wide = spec_for("td3", (Leaf(path=(), kind="real", shape=(10_000,)),))
    monkeypatch.setattr(sources, "available_bytes", lambda: 10e6)
    with pytest.raises(repertory.InputError, match=r"learner needs about \d\d\.\d MB.* 10\.0 MB"):
        learner_role(wide)
    monkeypatch.setattr(sources, "available_bytes", lambda: 90e6)
    with pytest.raises(repertory.InputError, match=r"copy of 1,000 transitions takes 80\.0 MB"):
        learner_role(wide, resident=True)


@pytest.mark.parametrize(("free_bytes", "choice"), [(1e9, ""), (1e6, "Batches are drawn")])
def test_learning_goes_on_when_images_never_repeat(shard, monkeypatch, caplog, free_bytes, choice):
    leave_for_replay(monkeypatch, free_bytes)
    image = Leaf(path=(), kind="image", shape=(30, 30), dtype="uint8", peak=255)
    spec = spec_for("td3", (image,)).model_copy(update={"frame_stack": 4})
    role = learner_role(spec, capacity=160)
    assert role.run(LearningOrder(0)).source_choice.startswith("The replay buffer is resident")
    said = turn(role, [shard(160, spec=spec)], 3).source_choice
    assert said[:17] == choice and ("8.0 new images" in said) == bool(choice)
    assert "eagerly" not in caplog.text


def test_standalone_shards_are_copied_at_their_own_sizes_and_exponent(shard):
    links = [shard(50, 0.9), shard(700, 0.9)]
    role = learner_role(addresses=[link.address for link in links], prioritized=True)
    assert "a copy of 750 transitions" in turn(role, links).source_choice

    links[0].server.close(0)
    links[0] = shard(2000, 0.9, port=int(links[0].address.rpartition(":")[2]))
    choice = eventually(lambda: turn(role, links, 1).source_choice)
    assert (
        "a copy of 2,700 transitions" in choice and "shard 0 now holds 2,000 transitions" in choice
    )
    eventually(lambda: turn(role, links) and len(role._learner.source.copy) == 320)
    turn(role, links, 300)
    role.leave()
    for link in links:
        assert np.mean(link.shard.export(0, 999).priorities != 1) > 0.9


def test_a_standalone_shard_that_starts_late_is_copied_too(shard):
    links = [shard(), shard()]
    links[1].server.close(0)
    role = learner_role(addresses=[link.address for link in links])
    assert "a copy of 1,000 transitions" in turn(role, links).source_choice
    shard(port=int(links[1].address.rpartition(":")[2]))
    assert "a copy of 2,000 transitions" in eventually(lambda: turn(role, links, 1).source_choice)


def test_standalone_shards_of_different_exponents_draw_the_batches(shard):
    links = [shard(alpha=0.5), shard(alpha=0.6)]
    role = learner_role(addresses=[link.address for link in links], prioritized=True)
    assert "differ in their --alpha" in turn(role, links).source_choice


def test_statistics_follow_the_data_as_learning_goes_on(shard):
    role, link = learner_role(), shard()
    before = turn(role, [link], snapshot=True).snapshot
    rows = blank_rows(SPEC, 1000)
    rows["obs.vector"] += 100
    rows["reward"][:7] = 5000  # Often enough to be no outlier.
    link.insert("a", 2, rows).result()
    eventually(lambda: turn(role, [link], 0) and len(role._learner.source.copy) == 1000)
    assert turn(role, [link], 1, snapshot=True).snapshot["rewards.scale"] <= 10 / 5000
    after = turn(role, [link], 1280, snapshot=True).snapshot
    assert before["scaler.mean"] == pytest.approx(0.5, abs=0.6)
    assert (after["scaler.mean"] > 85).all()
