"""Ready-made configs, named TASK-ALGO. The first line of each says what it is for."""

from pathlib import Path


def preset_files() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in Path(__file__).parent.glob("*.yaml")))
