"""The list of commands."""

from typing import Annotated

import typer

from repertory.cli import actor, control, gpu, policies, replay, studies, tls, train

app = typer.Typer(
    help="Distributed actor-learner training for off-policy reinforcement learning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"repertory {version('repertory')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """Declares the options that come before any command."""


# So that a negative number reaches its range check, and is not taken for an option.
_NUMBERS = {"ignore_unknown_options": True}

app.command("train", cls=train.TrainCommand, help="Train a policy.")(train.train_or_show)
app.command("config", cls=train.TrainCommand, help="Print the config that train would use.")(
    train.train_or_show
)
app.command()(train.presets)
app.command(context_settings=studies.PASSES_ON)(studies.sweep)
app.command()(studies.runs)
app.command()(studies.compare)
app.command()(actor.actor)
app.command()(control.status)
app.command()(control.diagnose)
app.command("set")(control.set_)
app.command()(control.pause)
app.command("continue")(control.continue_)
app.command(context_settings=_NUMBERS)(control.scale)
app.command(context_settings=_NUMBERS)(control.noise)
app.command()(control.stop)
app.command("eval")(policies.evaluate)
app.command()(policies.export)
app.command()(policies.record)
app.command()(studies.plot)
app.command()(gpu.gpu)
app.command()(replay.replay_server)
app.command()(tls.certificate)
app.command()(tls.ray_tls)
