"""The command line: parsing and printing only. Commands import torch when they run."""

import sys
from collections.abc import Sequence

from segcli import console
from segcli.cli.app import app, spell_out
from segcli.errors import JobError, UserError


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: 0 on success, 2 for a mistake in the input, 130 on Ctrl-C, else 1."""
    try:
        app(spell_out(sys.argv[1:] if arguments is None else arguments), prog_name="segcli")
    except UserError as error:
        console.error(str(error))
        sys.exit(2)
    except JobError as error:
        console.error(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
