"""What several commands share."""

import os
import shlex
from pathlib import Path


def command(*arguments: str | Path) -> str:
    """A segcli command line that the user can paste, spelled the way that they started this one."""
    return shlex.join([os.environ.get("SEGCLI_COMMAND", "segcli"), *map(str, arguments)])
