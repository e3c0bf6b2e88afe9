"""Lifts what earlier releases stored to today's form, as it is read. The files stay as they are.

Format 1 is release 838c2bc's, and format 2 is fc04362's. No other module knows of either.
"""

import hashlib
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

Json = dict[str, Any]
Sections = dict[str, Json]

CONFIG_FORMAT = 3
# The `preset` of a run from before it was recorded.
ANY_PRESET = "unknown"

# Format 1 had a folder for each save of the replay buffer. Its chunks are used where they lie.
REPLAY_FOLDER = r"checkpoints/replay-\d{8}"
REPLAY_FILE = rf"{REPLAY_FOLDER}/(manifest\.json|\d{{3,}}-\d{{6}}\.safetensors)"


def config(version: int, sections: Sections, preset: Any, fitted: Any) -> tuple[Sections, Any, Any]:
    """Returns the sections, the preset and the record of what was fitted."""
    if version == CONFIG_FORMAT:
        return sections, preset, fitted
    if version == 1:
        sections["run"] = {"defaults": "plain"} | sections.get("run", {})
        sections["replay"] = {"hindsight": 0} | sections.get("replay", {})
    sections["env"] = _env(sections.get("env", {}), is_format_1=version == 1)
    algo, noise, fitted = sections.get("algo", {}), sections.get("exploration", {}), {}
    was_fitted = sections.get("run", {}).get("defaults") != "plain"
    if was_fitted and isinstance(lr := algo.get("lr"), float) and algo.get("final_lr") == lr * 0.1:
        fitted["algo.final_lr"] = {"value": algo["final_lr"], "from": {"algo.lr": lr}}
    if sections.get("eval", {}).get("max_episode_steps") == 10_000:
        sections["eval"]["max_episode_steps"] = None  # It was the default, whatever the task.
    if noise.get("kind") == "none":
        noise.pop("scale", None)  # It had no effect.
        fitted["exploration.scale"] = {"value": 0.0, "from": {"exploration.kind": "none"}}
    return sections, ANY_PRESET, fitted


def sweep_record(stored: Json, asked: Json) -> Json:
    """What a sweep's run was asked for, by whole names. If that came from a printed config, it
    agrees with `asked` wherever `config` now reads the same file otherwise."""
    if "env.legacy_reading" not in stored:
        return stored
    added = {key: asked.get(key) for key in ("env.autoreset_mode", "exploration.scale")}
    unset = {"env.legacy_reading", "algo.final_lr", "eval.max_episode_steps"}
    return added | stored | {key: None for key in unset if asked.get(key) is None}


def policy_training(header: Json) -> list[int]:
    """Its actors, and the envs of each. Formats 1 and 2 lack them, and scored one actor's ten."""
    return list(header.get("training", (1, 1 if header["env"].get("one_per_process") else 10)))


def policy_env(env: dict[str, Any]) -> dict[str, Any]:
    return _env(env, is_format_1="action_masks" not in env)


def _env(env: dict[str, Any], is_format_1: bool) -> dict[str, Any]:
    """Format 1 had no masks, and took a `VectorEnv` that declared no mode for a next-step one.
    Format 2 said so with `legacy_reading`. How its images are read is in its stored spec."""
    env = ({"action_masks": False, "legacy_reading": True} if is_format_1 else {}) | env
    return env | {"autoreset_mode": "next_step"} if env.pop("legacy_reading", False) else env


def run_id(journal_start: bytes, event_files: list[str]) -> str:
    """Format 1 has no identity file. All copies of one such run begin with the same records."""
    first_record = journal_start.partition(b"\n")[0]
    return hashlib.sha256(first_record + os.fsencode("".join(event_files[:1]))).hexdigest()[:32]


def copied_a_certificate(config: Path, certificate: Path) -> bool:
    """Whether a run of format 1, which does not record that, put `certificate` there itself."""
    import yaml

    with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
        source = yaml.safe_load(config.read_bytes())["cluster"]["tls_certificate"]
        return Path(source).expanduser().resolve() != certificate.resolve()
    return False


def totals(stored: Json) -> Json:
    """Format 1 has no count of transitions, and made one for each env step."""
    return {"rows": stored["env_steps"]} | stored


def replay_manifest(stored: Json) -> Json:
    """Format 2 lacks only the checksum."""
    if stored["format"] != 2:
        raise ValueError("it has no checksum")
    return stored


def replay_in_folders(checkpoints: Path) -> Json:
    """The manifest for the last save of format 1, without the chunks that cannot be read."""
    from safetensors import SafetensorError, safe_open

    path = max(checkpoints.glob(f"replay-{'[0-9]' * 8}/manifest.json"), default=None)
    if path is None:
        return {}
    # That it is there says that the save is complete. The chunks' names say the rest.
    save, parts = path.parent, []
    for shard in sorted({chunk.name[:3] for chunk in save.glob("[0-9][0-9][0-9]-*")}):
        segments = []
        for chunk in sorted(save.glob(f"{shard}-{'[0-9]' * 6}.safetensors")):
            with suppress(SafetensorError, OSError, IndexError), safe_open(chunk, "np") as file:
                name = f"{save.name}/{chunk.name}"
                segments.append((name, 0, file.get_slice("reward").get_shape()[0], name))
        parts.append({"saved_at_unix_s": path.stat().st_mtime, "segments": segments})
    return {"number": int(save.name[-8:]), "parts": parts}


def mirror_manifest(index: Json, keys: Collection[str]) -> Json:
    """From fc04362's index, which calls itself format 1. `keys` are the mirror's objects.

    A file starts under its own name, or under a staged one if its upload was cut short.
    """
    if index["format"] != 1:
        raise ValueError("it has no checksum")
    files = {}
    for name, entry in index["files"].items():
        first = entry["staged_as"] if entry.get("staged_as") in keys else name
        pieces = [(first, entry["first_bytes"]), *entry["parts"]]
        files[name] = {"pieces": pieces, "fingerprint": entry.get("fingerprint")}
    return {"run_id": index.get("run_id"), "revision": index["revision"], "files": files}


def learner_state(
    state: Mapping[str, "np.ndarray"], is_trained: Mapping[str, "np.ndarray"]
) -> dict[str, "np.ndarray"]:
    """An optimiser's moments of format 1 have elements for frozen parameters too.

    `is_trained` has, for each network, a flag for every element of its parameters.
    """
    lifted = dict(state)
    for name, moment in state.items():
        owner, is_moment, _ = name.partition(".optimizer.")
        if is_moment and owner in is_trained and moment.shape == is_trained[owner].shape:
            lifted[name] = moment[is_trained[owner]]
    return lifted
