"""`train`, `config` and `presets`."""

import gc
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from repertory.presets import preset_files
from repertory.protos.support.errors import InputError
from repertory.protos.support.interpreter import collector_paused

if TYPE_CHECKING:
    from repertory.config.values import Request


def _value(metavar: str, help: str) -> Any:
    """Values stay text here, so that the config reads and checks them as it does a file's."""
    return Option(metavar=metavar, help=help, show_default=False)


Text = str | None
_ALGORITHMS = "td3, sac, d3pg, d4pg, ddpg, dqn, rainbow, decqn, hybrid-sac, bc, or module:Class."
_SETTING_OF_FLAG = {
    "env": "env.id",
    "algo": "algo.name",
    "actors": "actors.count",
    "shards": "replay.shards",
    "demos": "replay.demos",
    "dataset": "offline.datasets",
    "updates": "offline.updates",
    "device": "learner.device",
    "address": "cluster.address",
    "metrics_port": "metrics.port",
    "time_limit": "run.time_limit_s",
    "run_dir": "run.dir",
    **{name: f"run.{name}" for name in ("seed", "env_steps", "stop_return", "stop_success")},
    **{name: f"run.{name}" for name in ("resume", "init_from", "inline")},
}


class TrainCommand(TyperCommand):
    """Answers an unknown flag such as `--gamma` or `--buffer-size` with the `--set` for it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = {name for parameter in self.get_params(ctx) for name in parameter.opts}
        for flag in {each.partition("=")[0] for each in args if each.startswith("--")} - flags:
            from repertory.config.mistakes import all_keys, our_name

            if ours := our_name(flag[2:].replace("-", "_"), all_keys()):
                key, _, unit = ours.partition(" ")
                raise InputError(f"there is no {flag}. Use --set {key}=VALUE {unit}".strip())
        return super().parse_args(ctx, args)


def train_or_show(
    context: typer.Context,
    source: Annotated[Text, Argument(metavar="[PRESET|FILE.yaml]", show_default=False)] = None,
    env: Annotated[
        Text, _value("ID", "A Gymnasium id, module:Id, module:factory, or remote.")
    ] = None,
    algo: Annotated[Text, _value("NAME", _ALGORITHMS)] = None,
    actors: Annotated[Text, _value("N", "Rollout workers, or auto.")] = None,
    shards: Annotated[Text, _value("N", "Shards of the replay buffer.")] = None,
    seed: Annotated[Text, _value("N", "Seed of the whole run.")] = None,
    env_steps: Annotated[
        Text, _value("N", "Finish at this many env steps, across resumes.")
    ] = None,
    time_limit: Annotated[
        Text, _value("SECONDS", "Finish this long after the first env step.")
    ] = None,
    stop_return: Annotated[Text, _value("R", "Finish at this mean evaluation return.")] = None,
    stop_success: Annotated[Text, _value("RATE", "Finish at this success rate, 0 to 1.")] = None,
    run_dir: Annotated[Text, _value("DIR", "Where the run is kept.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --run-dir.")] = False,
    init_from: Annotated[Text, _value("DIR", "Start from another run's networks.")] = None,
    demos: Annotated[
        list[str] | None,
        _value("DATASET", "Demonstrations to learn from too: a Minari id or folder."),
    ] = None,
    dataset: Annotated[
        list[str] | None, _value("ID", "Logged data to learn from offline: a Minari id or folder.")
    ] = None,
    updates: Annotated[Text, _value("N", "Updates on --dataset alone.")] = None,
    inline: Annotated[bool, Option("--inline", help="One process, without Ray.")] = False,
    address: Annotated[Text, _value("RAY_ADDRESS", "The cluster to join, or auto.")] = None,
    device: Annotated[Text, _value("auto|cpu|cuda", "Where the learner runs.")] = None,
    metrics_port: Annotated[Text, _value("PORT", "The Prometheus endpoint's port.")] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="SECTION.KEY=VALUE", help="Any other setting or hyperparameter."),
    ] = None,
) -> None:
    with collector_paused():
        from repertory.config.loading import load_request

        gc.freeze()

    changes = given_by(context.params)
    if context.command.name == "train":
        with collector_paused():
            from repertory.training import train

        train(source, on_evaluation=None, quiet=False, **changes)
        return
    print(_config_text(load_request(source, **changes)), end="")


def _config_text(request: "Request") -> str:
    """The environment is built only where the answer depends on it."""
    from repertory.config.resolver import preview, resolve, resolve_setup

    setup = resolve_setup(request)
    is_unknown = setup.is_remote and not setup.offline.datasets
    if is_unknown or (setup.algorithm_name != "auto" and setup.run.defaults == "plain"):
        return preview(request)[1].text()
    from repertory.actors.envs.environments import read_task
    from repertory.logged import logged_task
    from repertory.machine import this_machine

    task = logged_task(setup) if setup.is_remote else read_task(setup.env)
    return resolve(request, task, this_machine()).text


def given_by(parameters: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings that the flags and `--set` of `train` stand for, by section."""
    from repertory.config.layers import merge, parse_assignments

    given: dict[str, dict[str, Any]] = {}
    for flag, setting in _SETTING_OF_FLAG.items():
        if (value := parameters[flag]) not in (None, False, (), []):
            section, _, key = setting.partition(".")
            given.setdefault(section, {})[key] = value
    return merge(given, parse_assignments(parameters["assignments"] or ()))


def presets() -> None:
    """List the ready-made configs."""
    files = preset_files()
    for name, path in files.items():
        purpose = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{name:{max(map(len, files))}}  {purpose}")
