"""The command line: parsing and printing only. Commands import torch when they run."""

import io
import sys
from collections.abc import Sequence

from segcli import console
from segcli.cli.app import command_line, spell_out
from segcli.errors import JobError, UserError, first_line

_LIGHT_INSTALL = "A light install runs only check, and predict with an ONNX file. Run `pip install .`."


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: 0 on success, 2 for a mistake in the input, 130 on Ctrl-C, else 1."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows' pipes lack most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    if "--json" in words:
        console.start_json()
    try:
        _run(words)
    except BaseException as stop:
        console.finish_json(_problems(stop))
        raise


def _run(words: list[str]) -> None:
    try:
        command_line()(spell_out(words), prog_name="segcli")
    except (UserError, JobError) as error:
        console.error(str(error))
        raise SystemExit(2 if isinstance(error, UserError) else 1) from error
    except ModuleNotFoundError as error:
        console.error(f"{error}. {_LIGHT_INSTALL}")
        raise SystemExit(1) from error
    except KeyboardInterrupt:
        sys.exit(130)


def _problems(stop: BaseException) -> list[str]:
    if not isinstance(stop, SystemExit):
        return [f"{type(stop).__name__}: {first_line(stop)}"]
    # Typer exits while it handles a usage error, which is thus the exit's context.
    if (cause := stop.__context__) and hasattr(cause, "format_message"):
        return [cause.format_message()]
    if isinstance(cause, UserError | JobError | ModuleNotFoundError):
        return [str(cause)]
    return [f"Stopped early, with exit status {stop.code}."] if stop.code else []
