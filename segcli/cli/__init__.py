"""The command line: parsing and printing only. Commands import torch when they run."""

import json
import sys
from collections.abc import Sequence

from segcli import console
from segcli.cli.app import command_line, spell_out
from segcli.errors import JobError, UserError


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: 0 on success, 2 for a mistake in the input, 130 on Ctrl-C, else 1."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        command_line()(spell_out(words), prog_name="segcli")
    except (UserError, JobError) as error:
        console.error(str(error))
        if "--json" in words and words[0] != "check":  # It has printed its own fields.
            print(json.dumps({"problems": [str(error)]}))
        sys.exit(2 if isinstance(error, UserError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
