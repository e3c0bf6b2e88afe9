"""Ready-made configs, named TASK-ALGO. The first line of each says what it is for."""

from pathlib import Path

_FOLDER = Path(__file__).parent.parent / "presets"


def preset_files() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in _FOLDER.glob("*.yaml")))


def describe_presets() -> dict[str, str]:
    return {
        name: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for name, path in preset_files().items()
    }
