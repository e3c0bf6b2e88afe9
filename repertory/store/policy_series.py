"""A bounded series of a run's earlier policies: `checkpoints/policies/ENV_STEPS.safetensors`."""

import errno
import re
import shutil
from bisect import bisect_right
from pathlib import Path

from repertory.protos.data import count_bytes
from repertory.protos.support.errors import InputError
from repertory.store.contents import EARLIER_POLICY
from repertory.store.policy_file import StoredPolicy, write_policy

# In sizes of a policy. A checkpoint, with its critics and optimisers, can be dozens.
_ROOM = 200


class PolicySeries:
    """Policies by the env steps that the run had made when they were published."""

    def __init__(self, checkpoints: Path) -> None:
        self._folder = checkpoints / "policies"

    def add(self, env_steps: int, policy: StoredPolicy, keep: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(self._folder).free < _ROOM * count_bytes(policy.weights.arrays):
            raise OSError(errno.ENOSPC, "the disk's last room is kept for checkpoints")
        write_policy(self._path(env_steps), policy)
        kept = self.env_steps()
        while len(kept) > keep:
            self._path(kept.pop(_most_crowded(kept))).unlink(missing_ok=True)

    def after(self, env_steps: int) -> list[Path]:
        return [self._path(each) for each in self.env_steps() if each > env_steps]

    def env_steps(self) -> list[int]:
        paths = self._folder.glob("*.safetensors")
        ours = (p for p in paths if re.fullmatch(EARLIER_POLICY, f"checkpoints/policies/{p.name}"))
        return sorted(int(path.stem) for path in ours)

    def at(self, env_steps: float) -> tuple[int, Path]:
        """The last from no later than this, and its own env steps."""
        if not (kept := self.env_steps()):
            raise InputError(f"there are no earlier policies in {self._folder}")
        if not (count := bisect_right(kept, env_steps)):
            listed = ", ".join(map(str, kept))
            raise InputError(f"no policy is as early as {env_steps:.0f} env steps. Kept: {listed}")
        return kept[count - 1], self._path(kept[count - 1])

    def _path(self, env_steps: int) -> Path:
        return self._folder / f"{env_steps:012}.safetensors"


def _most_crowded(env_steps: list[int]) -> int:
    """The place of the one whose loss leaves the smallest gap. The first and the last stay."""
    inner = range(1, len(env_steps) - 1)
    return min(inner, key=lambda place: env_steps[place + 1] - env_steps[place - 1])
