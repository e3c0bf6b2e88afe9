"""A run's `env` section with changes, for a policy or an actor that meets other conditions."""

from collections.abc import Iterable
from typing import Any

from repertory.actors.settings import REMOTE, EnvSettings
from repertory.config.loading import parse_assignments
from repertory.config.schema import Config, as_layer, merge
from repertory.protos.support import definitions
from repertory.protos.support.errors import InputError
from repertory.protos.support.notices import warn_once


def other_env(settings: EnvSettings, changes: Any) -> EnvSettings:
    """`changes` is an id, a class or function, or a mapping of settings."""
    own, layer = settings.model_dump(mode="json"), as_layer({"env": changes})
    # These two stand for an environment that has to be given again.
    is_a_stand_in = settings.id == REMOTE or settings.id.startswith(definitions.PREFIX)
    if layer["env"].get("id", settings.id) != settings.id and not is_a_stand_in:
        if left_out := own["kwargs"].keys() - (layer["env"].get("kwargs") or {}):
            names = ", ".join(sorted(left_out))
            warn_once(f"These env.kwargs were for {settings.id}, and are left out: {names}")
        own["kwargs"] = {}
    return Config(**merge({"env": own}, layer)).env


def env_changes(env_id: str | None, assignments: Iterable[str]) -> dict[str, Any]:
    """From a command's `--env` and `--set`."""
    layer = merge({"env": {"id": env_id} if env_id else {}}, parse_assignments(assignments))
    for name in layer.keys() - {"env"}:
        raise InputError(
            f"--set takes only env settings here, not {name}.{next(iter(layer[name]))}"
        )
    return layer["env"]
