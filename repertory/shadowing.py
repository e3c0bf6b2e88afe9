"""Detects a user's file that hides one of Repertory's generically named packages."""

import sys
from pathlib import Path

PACKAGES = ("learner", "actors", "replay_server", "protos")


def find_shadow() -> str | None:
    """A message that names the file, if there is one. Workers import from these folders too."""
    home = Path(__file__).resolve().parent.parent
    folders = [Path.cwd(), *(Path(entry).resolve() for entry in sys.path)]
    for folder in folders[: folders.index(home)] if home in folders else folders:
        if (folder / "repertory" / "shadowing.py").is_file():
            continue  # Another copy of Repertory itself.
        for name in PACKAGES:
            for file in folder / f"{name}.py", folder / name / "__init__.py":
                if file.is_file():
                    return (
                        f"{file} hides Repertory's own {name!r} package. Rename it, or run from "
                        "another directory"
                    )
    return None
