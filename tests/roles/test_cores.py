import os
from types import SimpleNamespace

import pytest

from repertory import Config
from repertory.driver.placement import Placement
from repertory.machine import available_bytes, usable_cores

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 12),
        ({"cpu.max": "max 100000\n"}, 12),
        ({"cpu.max": "350000 100000\n"}, 3),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 12),
        ({"jobs/cpu.max": "400000 100000\n", "jobs/ours/cpu.max": "600000 100000\n"}, 4),
        ({"jobs/theirs/cpu.max": "100000 100000\n"}, 12),
        (V1 | {"cpu/cpu.cfs_quota_us": "200000\n"}, 2),
        (V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 12),
    ],
)
def test_cores_are_the_least_of_the_affinity_and_every_quota(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    groups = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (groups | {"proc/self/cgroup": "0::/jobs/ours\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


def test_a_batch_jobs_memory_limit_counts(tmp_path):
    files = {"proc/self/cgroup": "0::/job/step\n", "sys/fs/cgroup/job/memory.max": "1000\n"}
    for name, text in (files | {"sys/fs/cgroup/job/step/memory.max": "max\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == 1000


@pytest.mark.parametrize(
    ("learner", "embedded", "cores", "hyperthreads", "actors", "threads"),
    [
        ({}, True, 2, 1, 1, 1),
        ({}, True, 2, 1, 0, 1),
        ({}, True, 8, 1, 2, 5),
        ({}, True, 8, 2, 2, 2),
        ({}, True, 8, 1, 16, 1),
        ({}, True, 96, 1, 2, 8),
        ({"threads": 3}, True, 2, 1, 2, 3),
        ({}, False, 64, 1, 2, 1),
        ({"cpus": 4.5}, False, 64, 1, 100, 4),
        ({"cpus": 4}, False, 2, 1, 2, 2),
        ({"cpus": 0}, False, 64, 1, 2, 1),
        ({"cpus": 4, "threads": "1"}, False, 64, 1, 2, 1),
    ],
)
def test_the_learner_gets_a_thread_for_each_core_of_its_own(
    learner, embedded, cores, hyperthreads, actors, threads, monkeypatch
):
    monkeypatch.setattr("repertory.machine._hyperthreads", lambda: hyperthreads)
    placement = SimpleNamespace(
        _setup=Config(env="a", learner=learner),
        _backend=SimpleNamespace(is_local=embedded),
        _pool=SimpleNamespace(wanted=actors),
    )
    assert Placement.learner_threads(placement, cores) == threads
