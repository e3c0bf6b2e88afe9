"""A copy of the run directory elsewhere, for when the driver's disk is lost.

The directory keeps the manifest that it last uploaded or fetched. A file that is listed there has
been on both sides, so a later state of the run may replace it. Any other version is the only one
of its kind, and is set aside first: in the directory by a fetch, and in the mirror by an upload.
"""

import json
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from repertory.protos.support.errors import InputError
from repertory.store.contents import (
    BEST,
    CHECKPOINT,
    CHUNK,
    CONFIG,
    EVENTS,
    FOLDERS,
    IDENTITY,
    LOG,
    MALFORMED,
    MIRRORED,
    OURS,
    REPLAY,
    REPLAY_MANIFEST,
    REPLAY_MANIFEST_COPY,
    SUMMARY,
    SYNCED,
    VIDEO,
    Contents,
    matching,
)
from repertory.store.directory import (
    SET_ASIDE,
    RunDirectory,
    dump_manifest,
    fresh_set_aside,
    load_manifest,
    write_atomically,
)
from repertory.store.identity import Identity
from repertory.store.mirror_storage import (
    MANIFEST,
    PART,
    Entry,
    Manifest,
    Storage,
    download,
    is_sound,
    is_version,
    starts_with,
)
from repertory.store.mirror_upload import Sender, not_replaced

logger = logging.getLogger(__name__)

_STAGING, _PLAN = "repertory-fetch", "plan.json"
# Clearing these out of one side does not clear them out of the other.
_KEEPSAKES = f"{VIDEO}|{EVENTS}"


class MirrorError(RuntimeError):
    """An upload failed. The mirror still holds a whole state of its run."""


class Mirror:
    """The mirror at a path or fsspec URI. Its methods block: call one at a time, `check` first."""

    def __init__(self, uri: str, directory: RunDirectory) -> None:
        import fsspec  # It is slow to import, and most runs have no mirror.

        self.uri = uri
        # Rises as an upload gets on, which tells a slow one from one that has stalled.
        self.activity = 0
        self._directory = directory
        self._synced = Manifest()
        # The versions of which the mirror is known to have plain copies.
        self._copied: dict[str, Entry] = {}
        # What uploads that were cut short have left, if the directory may not have it too.
        self._strays: set[str] = set()
        # The chunks that the last upload's save listed, and that could not be sent.
        self._lacking: set[str] = set()
        self._first_checkpoint = ""
        try:
            self._fs, root = fsspec.core.url_to_fs(uri)
        except (ValueError, ImportError, OSError) as error:
            raise InputError(f"checkpoint.mirror {uri}: {error}") from None
        self._root = root.rstrip("/")
        if "file" in self._fs.protocol:
            here, there = directory.path.resolve(), Path(root).resolve()
            if there.is_relative_to(here) or here.is_relative_to(there):
                raise InputError(
                    "checkpoint.mirror and the run directory must not contain each other"
                )
            self._root = str(there)

    def newer_config(self, max_bytes: int) -> bytes | None:
        """The mirror's config.yaml, if a resume would fetch it. This only reads."""
        with self._refusing("read"):
            storage = self._storage()
            is_wanted = self._is_ahead(storage) or not self._directory.config.exists()
            run_id = self._directory.contents().identity()
            if not is_wanted or self._is_another_run(storage, run_id):
                return None
            text = download(storage, CONFIG)
            return text and text[:max_bytes]

    def check(self, identity: Identity, resume: bool) -> None:
        """Refuses a mirror that this run cannot write, or must not. Both sides stay as they were.

        If there is a run to fetch, `identity` becomes that run's.
        """
        self._identity, identity.mirror = identity, self._fs.unstrip_protocol(self._root)
        with self._refusing("read"):
            self._found = storage = self._storage()
            self._recall(storage)
            if objection := self._objection(storage):
                raise InputError(f"checkpoint.mirror {self.uri} {objection}")
            there = storage.contents()
            if not resume and (CONFIG in there.names or there.has_results()):
                raise InputError(f"checkpoint.mirror {self.uri} holds a run: add --resume")
            self._is_behind = self._is_ahead(storage)
            self._find_strays(storage)
        if self._is_behind:
            identity.id = storage.manifest.run_id or identity.id
        with self._refusing("write to"):
            storage.probe()

    def fetch(self) -> bool:
        """Brings the mirror's state if it is further along, or else what the directory has lost.

        All of it arrives, or none. Returns whether the directory has changed.
        """
        with self._refusing("fetch the run from"):
            try:
                has_staged = self._stage(self._found)
            except BaseException:
                shutil.rmtree(self._directory.path / _STAGING, ignore_errors=True)
                raise
            finish_fetch(self._directory)
        return has_staged

    def upload(self, config: bytes, checkpoints_kept: int) -> None:
        """Sends what has changed. If it fails, the next call makes up for it.

        `config` is the text that the run wrote, since damage to that file could not be seen.
        """
        try:
            self._upload(self._storage(), config, checkpoints_kept)
        except MirrorError:
            raise
        except Exception as error:  # Each kind of storage raises errors of its own.
            raise MirrorError(f"cannot write to the mirror {self.uri}: {_cause(error)}") from error

    # How the two sides stand to each other.

    def _storage(self) -> Storage:
        def note_progress() -> None:
            self.activity += 1

        return Storage(self._fs, self._root, note_progress)

    def _recall(self, storage: Storage) -> None:
        """Finds out which of the mirror's files this directory has had."""
        with suppress(FileNotFoundError, *MALFORMED):
            path = self._directory.path / SYNCED
            synced = Manifest(**load_manifest(path.read_bytes(), path, lambda _: {}))
            # A directory that starts over replaces nothing that it once had.
            goes_on = self._directory.contents().has_results()
            if goes_on and synced.origin == storage.manifest.origin:
                self._synced = synced
        self._copied = dict(self._synced.files)
        for name, entry in storage.manifest.files.items():
            if not self._is_synced(storage, name):
                with suppress(FileNotFoundError), (self._directory.path / name).open("rb") as file:
                    if starts_with(file, storage, name):
                        self._synced.files[name] = entry

    def _is_synced(self, storage: Storage, name: str) -> bool:
        ours, theirs = self._synced.files.get(name), storage.manifest.files[name]
        is_alike = ours and theirs.fingerprint in (None, ours.fingerprint)
        return bool(ours and is_alike and ours.pieces == theirs.pieces)

    def _is_another_run(self, storage: Storage, run_id: str | None) -> bool:
        """A run without results gives way to any other."""
        differs = run_id and storage.manifest.run_id not in (None, run_id)
        sides = storage.contents(), self._directory.contents()
        return bool(differs) and all(side.has_results() for side in sides)

    def _is_ahead(self, storage: Storage) -> bool:
        there, here = storage.contents(), self._directory.contents()
        if not here.has_results():
            return there.has_results() or (CONFIG in there.names and CONFIG not in here.names)
        names = list(here.names)
        for name in reversed(here.matching(CHECKPOINT)):
            if self._read(name) is not None:
                break
            names.remove(name)
        return there.progress() > Contents(names, here.open).progress()

    def _objection(self, storage: Storage) -> str | None:
        advice = "Choose another mirror, or an empty --run-dir to continue the mirror's run"
        if name := _first_clash(storage):
            return f"has a {name} that no run wrote. Move it, or choose another mirror"
        if self._is_another_run(storage, self._identity.id):
            return f"holds another run than {self._directory.path}. {advice}"
        if fork := self._fork(storage):
            return f"belongs to {fork}: the two have forked. {advice}"
        return None

    def _fork(self, storage: Storage) -> str | None:
        """The other side, if this directory was copied or is a copy, and both have lived on.

        A directory that got the run from the mirror is no copy, and neither is one that was moved.
        """
        me, manifest, path = self._identity, storage.manifest, self._directory.path
        if me.came_from:
            with suppress(OSError):
                original = Contents.of(Path(me.came_from)).read_json(IDENTITY)
                is_ancestor = str(original.get("holder")) in me.moves
                if is_ancestor and original.get("mirror") == me.mirror:
                    return f"{me.came_from}, of which {path} is a copy"
        # The other side may be on another machine, and then only the mirror can tell.
        if any(manifest.moves.get(a, b) != b for a, b in (me.moves | {me.holder: None}).items()):
            return f"another copy of {path}"
        has_moved_on = manifest.holder in me.moves and manifest.revision != self._synced.revision
        if has_moved_on and self._is_ahead(storage):
            return f"the directory of which {path} is a copy"
        return None

    def _read(self, name: str) -> bytes | None:
        """A file of the directory, unless it is missing or damaged."""
        with suppress(FileNotFoundError):
            data = (self._directory.path / name).read_bytes()
            return data if is_sound(name, data) else None
        return None

    # Fetching.

    def _stage(self, storage: Storage) -> bool:
        directory, staging, files = self._directory, self._directory.path / _STAGING, {}
        here, added, lost, aside, removed = directory.contents(), [], [], [], []
        if self._is_behind:
            logger.info("Fetching the run from %s", self.uri)
            files = storage.manifest.files
        elif here.has_results():
            files = self._needed(storage, here)
        for name in sorted(files.keys() - {IDENTITY}):
            if (ours := self._read(name)) is not None and (
                not self._is_behind or is_version(ours, files[name], storage.fingerprint(name))
            ):
                continue
            if (data := download(storage, name)) is None:
                logger.warning("%s is missing or damaged in the mirror %s", name, self.uri)
                lost.append(name)
                continue
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(staging / name, data)
            added.append(name)
            if re.fullmatch(LOG, name) and not data.startswith(ours or b""):
                aside.append(name)
        outdated = {name for name in added if name in here.names} - set(matching(LOG, added))
        if self._is_behind:
            theirs = set(here.matching(CHECKPOINT)) - set(here.checkpoints())
            staying = {IDENTITY, CONFIG, *theirs, *here.matching(_KEEPSAKES), *files}
            # The mirror may have lost a chunk that its save of the replay buffer lists.
            staying |= _replay_files(staging if REPLAY_MANIFEST in added else directory.path)
            outdated |= set(here.matching(MIRRORED)) - staying | set(matching(REPLAY, lost))
        for name in sorted(outdated):
            known, data = self._synced.files.get(name), self._read(name)
            is_shared = known and data is not None and is_version(data, known, known.fingerprint)
            if name in (SUMMARY, REPLAY_MANIFEST_COPY) or (is_shared and not lost):
                removed += [] if name in added else [name]
            # An earlier checkpoint stays to fall back on.
            elif name in added or not (is_shared and re.fullmatch(CHECKPOINT, name)):
                aside.append(name)
        if not (added or self._is_behind):
            return False
        if storage.has_changed():
            raise InputError(f"checkpoint.mirror {self.uri} is being written by a live run")
        staging.mkdir(exist_ok=True)
        if self._is_behind:
            # What has not arrived is not this directory's to replace: another may have it whole.
            had = {name: entry for name, entry in files.items() if name not in lost}
            self._synced = storage.manifest.model_copy(update={"files": had})
            self._copied = dict(files)
            write_atomically(staging / SYNCED, dump_manifest(self._synced.model_dump(mode="json")))
            added.append(SYNCED)
        else:
            logger.warning("Recovered %s from the mirror %s", ", ".join(added[:5]), self.uri)
        plan = {"added": added, "removed": removed, "aside": aside, "folder": fresh_set_aside()}
        write_atomically(staging / _PLAN, dump_manifest(plan))
        return True

    def _needed(self, storage: Storage, here: Contents) -> dict[str, Entry]:
        """The mirror's files that a directory which is as far along should have too."""
        files = storage.manifest.files
        names = {name for name in files if "/" not in name and not re.fullmatch(EVENTS, name)}
        # A change of the environment may have given `best` another name since the last upload.
        if set(here.matching(r"best-.*")) - names:
            names.discard(BEST)
        names |= _replay_files(self._directory.path) or set(matching(REPLAY, files))
        is_same_run = storage.manifest.run_id == self._identity.id
        return {name: files[name] for name in names & files.keys() if is_same_run}

    # Uploading.

    def _upload(self, storage: Storage, config: bytes, checkpoints_kept: int) -> None:
        me, before = self._identity, storage.manifest
        if before.revision is None or before.revision != self._synced.revision:
            problem = self._objection(storage)
            if not problem and self._is_ahead(storage):
                problem = "now holds a newer state of this run, from elsewhere"
            if problem:
                raise MirrorError(f"the mirror {self.uri} is left as it is, for it {problem}")
        aside = f"{SET_ASIDE}/{before.revision or before.origin}"
        if before.revision is None:
            for key in matching(f"{PART}|{re.escape(MANIFEST)}", storage.sizes):
                storage.copy([(key, storage.sizes[key])], f"{aside}/{key}")
            # From here on, the objects of an upload that is cut short are known as ours.
            before.run_id = before.run_id or me.id
            storage.commit(before)

        identity = json.dumps({"format": 1, "id": me.id}).encode() + b"\n"
        sender = Sender(self._directory, storage)
        sender.send_all({CONFIG: config, IDENTITY: identity})
        files, has_replay = sender.files, REPLAY_MANIFEST in sender.files
        absent = set(storage.contents().names) - files.keys()
        shared = {name for name in before.files if self._is_synced(storage, name)}
        if REPLAY_MANIFEST not in before.files:  # Then no later save is known to follow from them.
            shared -= set(matching(CHUNK, absent)) if has_replay else set()
        staying = not_replaced(absent & shared, before, files, checkpoints_kept)
        for name in *staying, *matching(_KEEPSAKES, absent):
            files[name] = before.files[name]
        if storage.has_changed():
            raise MirrorError(f"the mirror {self.uri} was changed by others during this upload")

        replaced = before.files.keys() - sender.continued - {SUMMARY, IDENTITY}
        replaced -= {name for name in files if files[name] is before.files.get(name)}
        if replaced - shared:
            before.origin = Manifest().origin  # What others have had of it is theirs alone now.
        if only_here := sorted(replaced - shared | set(matching(LOG, replaced))):
            for name in only_here:
                # Its pieces may be gone, and its plain copy sound.
                data = download(storage, name) or storage.read(before.files[name].pieces)
                storage.write(f"{aside}/{name}", data)
            logger.warning("The mirror's own %s went to %s/%s", only_here[0], self.uri, aside)
        # Once no manifest lists a plain copy, it could be a user's file.
        gone = before.files.keys() - files.keys()
        storage.remove(gone - set(matching(REPLAY, gone)))
        after = {"run_id": me.id, "holder": me.holder, "moves": before.moves | me.moves}
        text = storage.commit(before.model_copy(update=after | {"files": files}))
        self._synced = storage.manifest
        sender.write_plain_copies(self._copied)
        needed = {key for entry in files.values() for key, _ in entry.pieces} | files.keys()
        self._clear_out(storage, gone, needed, aside, has_replay, sender.lacking)
        write_atomically(self._directory.path / SYNCED, text, durable=False)

    def _find_strays(self, storage: Storage) -> None:
        files, here = storage.manifest.files, self._directory.contents()
        listed = {key for entry in files.values() for key, _ in entry.pieces} | files.keys()
        self._strays = set(matching(f"{PART}|{CHUNK}", storage.sizes)) - listed
        if not self._is_behind:
            self._first_checkpoint = max(here.matching(CHECKPOINT), default="")
            if self._strays and (own := _replay_files(self._directory.path)):
                # This directory has had them, and a later save of its own replaced them.
                self._strays -= set(matching(CHUNK, self._synced.files)) - own

    def _clear_out(
        self,
        storage: Storage,
        gone: set[str],
        needed: set[str],
        aside: str,
        has_replay: bool,
        lacking: set[str],
    ) -> None:
        """Removes what is replaced. What may be the last of its kind is set aside, or stays."""
        files = storage.manifest.files
        is_followed = max(matching(CHECKPOINT, files), default="") >= self._first_checkpoint
        if is_followed and not self._is_behind:
            self._strays -= set(matching(PART, self._strays))
        doubtful = (self._strays & storage.sizes.keys()) - gone
        if lacking - self._lacking:  # What the save would replace may hold the lost transitions.
            doubtful.update(matching(CHUNK, storage.sizes))
        for key in sorted(doubtful - needed):
            storage.copy([(key, storage.sizes[key])], f"{aside}/{key}")
        self._strays, self._lacking = set(), lacking
        unlisted = set(matching(rf"{PART}|{CHUNK}(\.partial)?", storage.sizes)) - needed
        # The replay buffer's folder went during this upload, and these had been sent from it.
        if not has_replay:
            unlisted -= set(matching(CHUNK, unlisted))
        storage.remove(gone - needed | unlisted)

    @contextmanager
    def _refusing(self, action: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Each kind of storage raises errors of its own.
            message = f"cannot {action} checkpoint.mirror {self.uri}: {_cause(error)}"
            raise InputError(message) from None


def finish_fetch(directory: RunDirectory) -> None:
    """Moves fetched files into place if their plan was written, and discards them if not."""
    if not (staging := directory.path / _STAGING).exists():
        return
    plan = {}
    with suppress(FileNotFoundError, *MALFORMED):
        plan = load_manifest((staging / _PLAN).read_bytes(), staging, lambda _: {})
    if plan:
        aside = (directory.path / name for name in plan["aside"])
        directory.set_aside(aside, "the mirror's files take their place", plan["folder"])
        for name in (name for name in plan["added"] if (staging / name).exists()):
            (directory.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staging / name, directory.path / name)
        for name in plan["removed"]:
            (directory.path / name).unlink(missing_ok=True)
        (staging / _PLAN).unlink()
    shutil.rmtree(staging)


def _replay_files(run: Path) -> set[str]:
    from repertory.store.replay_files import read_manifest  # It needs NumPy.

    return {f"checkpoints/{name}" for name in read_manifest(run / "checkpoints").files()}


def _first_clash(storage: Storage) -> str | None:
    """A user's file that has one of our names, or lies in a folder that we would fill."""
    manifest = storage.manifest
    if manifest.revision or manifest.files:  # Users may add to our folders.
        names = set(matching(MIRRORED, matching("[^/]+", storage.sizes))) - manifest.files.keys()
        return min(names, default=None)
    ours = rf"{OURS}|{re.escape(MANIFEST)}|({'|'.join(FOLDERS)})(/.*[^/])?"
    return min(matching(ours, storage.sizes), default=None)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:500]
