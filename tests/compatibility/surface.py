"""Describes the public surface of whichever Repertory is imported, as nested mappings.

`scripts/record_release.py` runs it on the release, and `test_surface.py` on this tree.
"""

import dataclasses
import inspect
import json
import re
import typing
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import typer
from google.protobuf import descriptor_pb2, descriptor_pool
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import repertory
import repertory.settings
from repertory.cli.app import app

ALGORITHMS = ("td3", "sac", "ddpg", "d3pg", "d4pg", "dqn", "rainbow")
PACKAGES = ("repertory", "learner", "actors", "replay_server", "protos")
SERVICES = ("repertory.v1.Control", "repertory.v1.Replay")


def describe(scratch):
    """It trains two tiny runs in the folder `scratch`."""
    return {
        "python": _python(),
        "commands": _commands(),
        "config": _config(),
        "presets": _presets(),
        # Between them, these two report every metric of learning.
        "runs": {algo: _run(algo, scratch / algo) for algo in ("sac", "d4pg")},
        "grpc": _grpc(),  # After the runs, which import the services.
        "environment": _environment(),
    }


def losses(old, new, path=""):
    """What `old` has and `new` has not, or has otherwise. `new` may add, but require no more."""
    if path.endswith("/required"):
        return [f"{path}: now also {name}" for name in new if name not in old]
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [f"{path}: was {old!r}, is {new!r}"]
    found = [f"{path}/{key}: is gone" for key in old if key not in new]
    for key in sorted(old.keys() & new.keys()):
        found += losses(old[key], new[key], f"{path}/{key}")
    return found


def _names(names):
    return dict.fromkeys(names, True)


def _python():
    return {
        f"{module.__name__}.{name}": (_class if inspect.isclass(value) else _signature)(value)
        for module in (repertory, repertory.settings)
        for name in module.__all__
        for value in [getattr(module, name)]
    }


def _signature(function):
    parameters, required = {}, []
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            parameters["**" if each.kind == each.VAR_KEYWORD else "*"] = {}
            continue
        facts = parameters[each.name] = {}
        if each.kind != each.KEYWORD_ONLY:
            facts["position"] = position
        if each.kind != each.POSITIONAL_ONLY:
            facts["keyword"] = True
        if each.default is each.empty:
            required.append(each.name)
        else:
            facts["default"] = repr(each.default)
    return {"parameters": parameters, "required": required}


def _class(kind):
    own = [base for base in kind.__mro__ if base.__module__.partition(".")[0] in PACKAGES]
    facts = {"bases": _names(base.__name__ for base in kind.__mro__ if base not in own)}
    if hasattr(kind, "model_fields"):
        fields = list(kind.model_fields)
        facts["required"] = [name for name in fields if kind.model_fields[name].is_required()]
    elif issubclass(kind, Exception):
        fields = []
    else:
        is_data = dataclasses.is_dataclass(kind)
        fields = list(kind.__dataclass_fields__ if is_data else getattr(kind, "_fields", ()))
        facts["constructor"] = _signature(kind)
    if issubclass(kind, tuple):
        facts["length"] = len(fields)  # Callers unpack it.
    members = {
        name: value
        for base in reversed(own)
        for name, value in vars(base).items()
        if not name.startswith(("_", "model_"))
    }
    fields += [name for name, value in members.items() if isinstance(value, property)]
    methods = {name: _signature(f) for name, f in members.items() if inspect.isfunction(f)}
    return facts | {"attributes": _names(fields), "methods": methods}


def _commands():
    def command(parameters):
        options = [each for each in parameters if each.param_type_name == "option"]
        arguments = [each for each in parameters if each.param_type_name == "argument"]
        return {
            "flags": {
                flag: {"takes_value": not each.is_flag, "repeats": each.multiple}
                for each in options
                for flag in each.opts + each.secondary_opts
            },
            "arguments": {str(i): {"values": each.nargs} for i, each in enumerate(arguments)},
            "required": [each.opts[0] for each in options if each.required]
            + [f"argument {i}" for i, each in enumerate(arguments) if each.required],
        }

    commands = typer.main.get_command(app).commands
    return {name: command(each.params) for name, each in commands.items()}


def _choices(annotation):
    """The keywords that a setting takes."""
    if typing.get_origin(annotation) is typing.Literal:
        return _names(map(str, typing.get_args(annotation)))
    return {k: v for each in typing.get_args(annotation) for k, v in _choices(each).items()}


def _config():
    configs = {name: repertory.Config(env="Any-v0", algo=name) for name in ALGORITHMS}
    sections = dict(configs["sac"]) | {f"algo ({name})": c.algo for name, c in configs.items()}
    del sections["algo"]
    return {
        name: {key: _choices(field.annotation) for key, field in type(section).model_fields.items()}
        for name, section in sections.items()
    }


def _presets():
    lines = CliRunner().invoke(app, ["presets"], catch_exceptions=False).stdout.splitlines()
    names = {line.split()[0] for line in lines} - {"sample-efficient"}  # It goes with any env.
    configs = {name: repertory.load_config(name) for name in sorted(names)}
    return {name: {"env": each.env.id, "algo": each.algo.name} for name, each in configs.items()}


def _run(algo, run_dir):
    """A run's Prometheus metrics, and the keys of its `summary.json` and `metrics.jsonl`."""
    metrics = {}

    def scrape(report):
        url = json.loads((run_dir / "summary.json").read_text())["metrics_url"]
        with build_opener(ProxyHandler({})).open(url, timeout=10) as response:
            for family in text_string_to_metric_families(response.read().decode()):
                facts = metrics.setdefault(family.name, {"kind": family.type, "samples": {}})
                # Queries match on whole sets of labels, so one more label is a change too.
                facts["samples"] |= {each.name: sorted(each.labels) for each in family.samples}

    repertory.train(
        run={"dir": run_dir, "inline": True, "env_steps": 1024},
        env={"id": "tests.compatibility.envs:Follow"},
        algo={"name": algo, "hidden": (8,), "batch_size": 16},
        replay={"warmup_rows": 64, "capacity": 2048, "prioritized": True},
        learner={"graphs": False},
        pacing={"samples_per_insert": 0.5},
        eval={"episodes": 2, "every_env_steps": 256},
        metrics={"port": 0},
        on_evaluation=scrape,
        quiet=True,
    )
    # It is measured over seconds, so a run this short may have no sample of it.
    metrics["repertory_samples_per_insert"]["samples"] = {}
    summary = json.loads((run_dir / "summary.json").read_text())
    records = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return {
        "prometheus": metrics,
        "summary.json": _names(summary) | {"restarts": _names(summary["restarts"])},
        "summary.json workers": _names(key for worker in summary["workers"] for key in worker),
        "metrics.jsonl": _names(key for record in records for key in record),
    }


def _grpc():
    field_kinds = descriptor_pb2.FieldDescriptorProto
    services, messages = {}, {}
    for name in SERVICES:
        service = descriptor_pool.Default().FindServiceByName(name)
        file = descriptor_pb2.FileDescriptorProto.FromString(service.file.serialized_pb)
        services[name] = {
            method.name: {
                "request": method.input_type,
                "reply": method.output_type,
                "streams": method.client_streaming or method.server_streaming,
            }
            for method in file.service[service.index].method
        }
        for message in file.message_type:
            messages[f"{file.package}.{message.name}"] = {
                field.name: {
                    "number": field.number,
                    "type": field.type_name or field_kinds.Type.Name(field.type),
                    "repeated": field.label == field_kinds.LABEL_REPEATED,
                }
                for field in message.field
            }
    return {"services": services, "messages": messages}


def _environment():
    """The variables that a user sets, of those that the source names."""
    files = Path(repertory.__file__).parent.rglob("*.py")
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    names = set(re.findall(r'"(REPERTORY_[A-Z_]+|RAY_ADDRESS|RAY_TMPDIR)"', source))
    return _names(sorted(names - {"REPERTORY_EMBEDDED_RAY"}))  # It only marks child processes.
