"""The commands, put together."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from segcli import __version__, machine
from segcli.cli.audit import audit
from segcli.cli.check import check
from segcli.cli.compare import compare
from segcli.cli.eval import evaluate
from segcli.cli.export import export_checkpoint
from segcli.cli.info import info
from segcli.cli.label import label
from segcli.cli.predict import predict
from segcli.cli.suggest import suggest
from segcli.cli.train import refuse_settings_as_flags, train
from segcli.cli.tune import tune

HELP = ["-h", "--help"]

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": HELP},
)
export = typer.Typer(
    no_args_is_help=True, help="Write a model as ONNX, pt2 or safetensors, and verify the file."
)
export.command("checkpoint")(export_checkpoint)

app.command()(label)
app.command()(train)
app.command()(check)
app.command("eval")(evaluate)
app.command()(tune)
app.command()(predict)
app.command()(suggest)
app.command()(audit)
app.command()(compare)
app.command()(info)
app.add_typer(export, name="export")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"segcli {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """From a folder of images and masks to a trained, measured, deployable segmentation model."""
    machine.limit_threads()


def command_line() -> Any:
    """The app, ready to call. Typer would show `<bool>` beside each flag, as if it took a value."""
    commands: list[Any] = [top := typer.main.get_command(app)]
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        for parameter in command.get_params(command.context_class(command, help_option_names=HELP)):
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
    return top


def spell_out(arguments: Sequence[str]) -> list[str]:
    """`export MODEL` is short for `export checkpoint MODEL`."""
    words = list(arguments)
    if words[:1] == ["export"] and words[1:2] != ["checkpoint"]:
        words.insert(1, "checkpoint")
    if words[:1] == ["train"]:
        refuse_settings_as_flags(words[1:])
    return words
