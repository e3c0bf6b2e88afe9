"""A run directory's identity, which tells one that was moved or copied from the original."""

import os

from pydantic import BaseModel, Field, ValidationError

from repertory.store.contents import IDENTITY
from repertory.store.directory import RunDirectory


class Identity(BaseModel):
    """What `repertory-run.json` says: which run this is, and which directory of that run."""

    id: str = Field(default_factory=lambda: os.urandom(16).hex())
    # A directory that is moved or copied gets a new name. `moves` maps each old one to the next.
    holder: str = Field(default_factory=lambda: os.urandom(8).hex())
    moves: dict[str, str] = {}
    # Where it was last opened, where before that, and with which mirror.
    path: str
    lock: str
    came_from: str | None = None
    mirror: str | None = None


def identify(directory: RunDirectory, holds_a_run: bool) -> Identity:
    """Notices a directory that has been moved or copied, by its lock: no copy has the same one."""
    found, stat = directory.contents(), directory.lock.stat()
    here = {"path": str(directory.path.resolve()), "lock": f"{stat.st_ino}-{stat.st_ctime_ns}"}
    if not holds_a_run:
        return Identity(**here)
    try:
        identity = Identity(**here | found.read_json(IDENTITY) | {"id": found.identity()})
    except ValidationError:
        return Identity(**here)
    if identity.lock != here["lock"]:
        earlier, identity.holder = identity.holder, os.urandom(8).hex()
        identity.moves[earlier] = identity.holder
        if identity.path != here["path"]:
            identity.came_from = identity.path
    return identity.model_copy(update=here)


def record_identity(directory: RunDirectory, identity: Identity) -> None:
    is_known = "id" in directory.contents().read_json(IDENTITY)
    facts = identity.model_dump()
    if not is_known and directory.identity.is_file():
        facts["replaces_damaged"] = directory.identity.read_text("latin-1")
    directory.record(**facts)
    if not is_known and directory.certificate.exists():
        directory.claim_certificate(directory.certificate.read_bytes())
