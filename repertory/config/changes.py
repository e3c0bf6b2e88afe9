"""Refuses the settings that cannot differ from those of a stored run.

Each setting says so itself, with a `protos.support.settings.Fixed` in its annotation.
"""

from collections.abc import Iterator
from typing import Any

from repertory.actors.settings import EnvSettings
from repertory.config.schema import Config
from repertory.learner.settings import AlgorithmSettings
from repertory.protos.support.errors import InputError
from repertory.protos.support.settings import Fixed, Section


def fixed_settings(kind: type[Section]) -> dict[str, Fixed]:
    fields = kind.model_fields.items()
    return {
        key: each for key, field in fields for each in field.metadata if isinstance(each, Fixed)
    }


def check_resume(saved: Config, config: Config) -> None:
    for name, section in config:
        for key, fixed, old, new in _differences(getattr(saved, name), section):
            raise cannot_change(f"{name}.{key}", old, new, fixed)


def cannot_change(key: str, old: Any, new: Any, fixed: Fixed) -> InputError:
    remedy = ", with --init-from if the networks still fit" if fixed.warm_start == "free" else ""
    return InputError(
        f"{key} cannot change on resume: the run has {old}, not {new}, and {fixed.reason}. "
        f"Start a new run{remedy}"
    )


def check_warm_start(config: Config, env: EnvSettings, algo: AlgorithmSettings) -> None:
    """`env` and `algo` are those of the run in `run.init_from`."""

    def refuse(key: str, old: Any, new: Any, reason: str) -> InputError:
        return InputError(
            f"--init-from: the stored networks do not fit these settings. {key} is {old} in "
            f"{config.run.init_from}, not {new}, and {reason}"
        )

    if type(config.algo) is not type(algo):
        raise refuse("algo.name", algo.name, config.algo.name, "they have other networks")
    for name, source in ("algo", algo), ("env", env):
        given = config.given().get(name, {})
        for key, fixed, old, new in _differences(source, getattr(config, name)):
            is_bound = {
                "free": False,
                "same": True,
                "same if given": key in given and new is not None,
                "set in both": None in (old, new),
            }
            if is_bound[fixed.warm_start]:
                raise refuse(f"{name}.{key}", old, new, fixed.reason)


def _differences(old: Section, new: Section) -> Iterator[tuple[str, Fixed, Any, Any]]:
    """Each fixed setting that differs: its key, its mark, and both values."""
    for key, fixed in fixed_settings(type(new)).items():
        before, now = (getattr(each, key) for each in (old, new))
        if fixed.unset_means:
            before = before or getattr(old, fixed.unset_means)
            now = now or getattr(new, fixed.unset_means)
        if before != now and (fixed.only_with is None or getattr(new, fixed.only_with)):
            yield key, fixed, before, now
