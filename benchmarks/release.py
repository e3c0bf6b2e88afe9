"""The first release's source, for benchmarks that run it beside today's."""

import shutil
import subprocess
from pathlib import Path

from benchmarks.report import RESULTS

RELEASE = "838c2bc"


def checkout() -> Path:
    """A folder that holds the release. To run it, make this the cwd and the PYTHONPATH."""
    folder = (RESULTS / f"release-{RELEASE}").resolve()
    if not folder.exists():
        RESULTS.mkdir(parents=True, exist_ok=True)
        archive = folder.with_suffix(".zip")
        command = ["git", "archive", "--output", str(archive), RELEASE]
        subprocess.run(command, cwd=Path(__file__).parent.parent, check=True, timeout=60)
        shutil.unpack_archive(archive, folder)
        archive.unlink()
    return folder
