"""Learners on made-up data, with neither Ray, gRPC nor Gymnasium."""

import numpy as np
import torch

from repertory.learner.algorithms import ALGORITHMS, find_entry
from repertory.learner.learner import Learner
from repertory.learner.sources.streamed import StreamedReplay
from repertory.learner.tuning.made_up import random_actions, resident_replay
from repertory.protos.actions import BoxActions, DiscreteActions, NestedActions
from repertory.protos.data import Sample, blank_rows
from repertory.protos.rows import Schema
from repertory.protos.spec import EnvSpec, Leaf

VECTOR = Leaf(path=(), kind="real", shape=(5,))
IMAGE = Leaf(path=(), kind="image", shape=(2, 8, 8), dtype="uint8", peak=255)
BATCH = 16
OPTIONS = {"graphs", "bf16", "fuse", "launch_updates"}
# Every algorithm on a vector, and one of each class with an image too.
CASES = [(name, (VECTOR,)) for name in ALGORITHMS]
CASES += [(name, (VECTOR, IMAGE)) for name in ("td3", "sac", "d4pg", "rainbow")]


def spec_for(name, leaves=(VECTOR,)):
    box = BoxActions(shape=(3,), dtype="float32", low=(-1,) * 3, high=(1,) * 3)
    choice = DiscreteActions(size=4)
    mixed = NestedActions(container="tuple", children=((0, choice), (1, box)))
    actions = {"continuous": box, "discrete": choice, "mixed": mixed, "any": mixed}
    return EnvSpec(leaves=leaves, actions=actions[find_entry(name).actions])


def settings_for(name, /, **changes):
    entry = find_entry(name)
    small = {"name": name, "hidden": (12, 10), "batch_size": BATCH}
    return entry.Settings(**entry.defaults.get("algo", {}) | small | changes)


class RandomReplay:
    """Each poll gives `batches` batches of new rows, and `last` is the latest."""

    def __init__(self, spec, batches=1, seed=0):
        self.spec, self.rows = spec, batches * BATCH
        self.rng = np.random.default_rng(seed)
        self.priorities = []

    def poll(self):
        rng, rows = self.rng, blank_rows(self.spec, self.rows)
        for name, column in rows.items():
            if column.dtype == np.float32:
                rows[name] = rng.normal(0.5, 2, column.shape).astype(np.float32)
            elif name != "action":
                high = 2 if name.endswith("mask") else 256
                rows[name] = rng.integers(high, size=column.shape).astype(column.dtype)
        if "obs.vector" in rows:
            rows["obs.vector"][::2, 0] = 0  # As a contact force often is.
        rows["action"] = random_actions(self.spec, self.rows, rng)
        rows["discount"] = rng.choice(np.float32([0, 0.81, 0.9]), self.rows)
        keys = np.arange(self.rows)[:, None].repeat(3, 1)
        keys[:, 1] = rng.integers(2**40)  # New rows have new keys.
        self.last = Sample(rows, keys, rng.uniform(0.01, 0.1, self.rows))
        return self.last

    def update_priorities(self, keys, priorities):
        self.priorities.append((keys, priorities.copy()))


def streamed(replay, batch_size=BATCH, device="cpu"):
    sizes = batch_size, replay.rows // batch_size
    return StreamedReplay(replay, Schema.for_env(replay.spec), *sizes, True, torch.device(device))


def make_learner(
    name, /, *, leaves=(VECTOR,), batches=1, seed=0, device="cpu", resident=None, **changes
):
    """With `resident`, an exponent on priorities, it draws from a copy of made-up rows."""
    options = {key: changes.pop(key) for key in OPTIONS & changes.keys()}
    spec, settings = spec_for(name, leaves), settings_for(name, **changes)
    replay = RandomReplay(spec, batches)
    if resident is None:
        source = streamed(replay, settings.batch_size, device)
    else:
        source = resident_replay(spec, settings.batch_size, 300, resident, device)
    return Learner(spec, settings, source, seed=seed, **options), replay


def trained(name, /, updates=6, **options):
    learner, _ = make_learner(name, **options)
    for _ in range(updates):
        assert learner.step()
    return learner


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)
