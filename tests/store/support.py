import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from repertory.learner.tuning.made_up import HALF_CHEETAH
from repertory.replay_server.client.links import LocalLink
from repertory.replay_server.shard import Shard
from repertory.store.archive import write_archive
from repertory.store.checkpoints import Checkpoint, Totals, save_checkpoint
from repertory.store.contents import MIRRORED, REPLAY_MANIFEST_COPY, matching
from repertory.store.directory import RunDirectory, write_atomically
from repertory.store.mirror import Mirror
from repertory.store.opening import open_run
from repertory.store.saved_replay import SavedReplay
from tests.replay.support import numbered

RELEASED = Path(__file__).parents[1] / "compatibility" / "838c2bc"


def never():
    return False


def snapshot(folder):
    """Every path below it, with a file's bytes, or None for a folder."""
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    return {name: path.read_bytes() if path.is_file() else None for name, path in paths.items()}


def put(folder, name, data=b"the user's"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data)


def edit(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def flip(path):
    """Damages a byte near the end, and leaves the size."""
    data = bytearray(path.read_bytes())
    data[-3] ^= 1
    path.write_bytes(data)


def new_link(capacity=1000, alpha=None):
    return LocalLink(Shard(capacity, alpha, np.random.default_rng(0)))


def insert(link, rows, priorities=None):
    link.insert(os.urandom(8).hex(), 0, rows, priorities).result()


def advance(directory, env_steps):
    """Writes what training up to `env_steps` would."""
    write_atomically(directory.config, b"env: {id: Pendulum-v1}\nrun: {seed: %d}\n" % env_steps)
    checkpoint = Checkpoint(HALF_CHEETAH, Totals(env_steps=env_steps), {"weight": np.zeros(2)})
    save_checkpoint(directory.checkpoints, checkpoint, keep=2)
    write_archive(directory.policy, "policy", {"updates": 0, "at": env_steps}, {})
    summary = {"status": "running", "env_steps": env_steps, "actors": 2}
    write_atomically(directory.summary, json.dumps(summary).encode())
    with directory.journal.open("a") as journal:
        journal.write(json.dumps({"env_steps": env_steps}) + "\n")
    insert(link := new_link(), numbered(env_steps, 5))
    SavedReplay(directory.checkpoints, 1).save({0: link}, never)


def upload(directory, mirror):
    mirror.upload(directory.config.read_bytes(), checkpoints_kept=2)


@contextmanager
def opened(path, uri=None, resume=True):
    directory = RunDirectory(path)
    mirror = Mirror(str(uri), directory) if uri else None
    with open_run(directory, mirror, resume):
        yield directory, mirror


def state(path):
    """The files that make up the run, whichever directory holds it."""
    own = "repertory-run.json", REPLAY_MANIFEST_COPY
    found = snapshot(path)
    return {name: found[name] for name in matching(MIRRORED, found) if name not in own}


def train(path, uri, *stages, uploads=True):
    with opened(path, uri) as (directory, mirror):
        for env_steps in stages:
            advance(directory, env_steps)
        if uploads:
            upload(directory, mirror)
    return state(path)


def fetched(path, uri):
    shutil.rmtree(path, ignore_errors=True)
    return train(path, uri, uploads=False)


@contextmanager
def states_after_a_kill(folder, copies):
    """Yields a list, which gets a copy of the folder from before each change of a name in it."""
    states, is_copying = [], False

    def copying_first(function):
        def call(*arguments, **options):
            nonlocal is_copying
            if not is_copying:
                is_copying = True
                states.append(shutil.copytree(folder, copies / str(len(states))))
                is_copying = False
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in "replace", "rename", "unlink", "remove", "rmdir":
            patch.setattr(os, name, copying_first(getattr(os, name)))
        yield states
