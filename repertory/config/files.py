"""Config files: the presets, users' own, and the `config.yaml` of a run.

Beside its sections, a file that Repertory writes has `format`, the `preset` that the run began
with, `fitted`: each value that a formula gave, with what the formula read, and `steered`: what the
command gave for settings that were then changed in the live run.
"""

from pathlib import Path
from typing import Any, NamedTuple

from repertory.config import yaml_text
from repertory.config.layers import Fit, Layer, as_layer, plain
from repertory.protos.support.errors import InputError
from repertory.store import migrate
from repertory.store.migrate import CONFIG_FORMAT

_FITTED_HEADING = """\
# What each fitted value above was fitted from. It follows a change in that, unless you change it.
fitted:
"""


class ConfigFile(NamedTuple):
    layer: Layer
    preset: str | None = None
    steered: dict[str, Any] = {}  # noqa: RUF012

    @property
    def values(self) -> dict[str, Any]:
        """By whole names, such as `algo.lr`."""
        sections = self.layer.items()
        return {f"{name}.{key}": plain(v) for name, own in sections for key, v in own.items()}

    @property
    def inputs(self) -> dict[str, dict[str, Any]]:
        """What each fitted setting follows."""
        fits = ((f"{name}.{key}", v) for name, own in self.layer.items() for key, v in own.items())
        return {key: fit.inputs for key, fit in fits if isinstance(fit, Fit)}

    def text(self) -> str:
        sections: Layer = {name: {} for name in self.layer}
        fitted = ""
        for name, own in self.layer.items():
            for key, value in own.items():
                sections[name][key] = plain(value)
                if isinstance(value, Fit):
                    entry = {"value": value.value, "from": value.inputs}
                    fitted += f"  {name}.{key}: {yaml_text.dump(entry, on_one_line=True)}"
        heading = {"format": CONFIG_FORMAT} | ({"preset": self.preset} if self.preset else {})
        steered = {"steered": self.steered} if self.steered else {}
        return yaml_text.dump(heading | sections | steered) + (fitted and _FITTED_HEADING + fitted)


def read_config(path: Path) -> ConfigFile:
    return _understand(yaml_text.read_file(path), str(path))


def parse_config(text: str | bytes, source: str) -> ConfigFile:
    return _understand(yaml_text.parse(text, source), source)


def _understand(data: Any, source: str) -> ConfigFile:
    if not isinstance(data, dict):
        raise InputError(
            f"{source} must hold sections of settings, such as `env:` with `id:` below"
        )
    if (version := data.pop("format", CONFIG_FORMAT)) not in range(1, CONFIG_FORMAT + 1):
        raise InputError(
            f"{source} has format {version}, and this Repertory reads up to {CONFIG_FORMAT}"
        )
    preset, fitted = data.pop("preset", None), data.pop("fitted", None) or {}
    if not isinstance(steered := data.pop("steered", None) or {}, dict):
        raise InputError(f"{source}: `steered` is not as Repertory wrote it. Remove it")
    layer, preset, fitted = migrate.config(version, as_layer(data), preset, fitted)
    try:
        for whole_name, entry in fitted.items():
            name, key = whole_name.split(".")
            if layer.get(name, {}).get(key, entry["value"]) == entry["value"]:
                layer.setdefault(name, {})[key] = Fit(entry["value"], dict(**entry["from"]))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{source}: `fitted` is not as Repertory wrote it. Remove it") from None
    return ConfigFile(as_layer(layer), preset and str(preset), steered)
