"""Writing files so that a crash leaves either the old one or the new one."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from segcli.errors import JobError, UserError

PARTIAL_PREFIX = ".partial-"


def write_failure(path: Path, error: OSError) -> UserError | JobError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return JobError(f"Cannot write {path}: {error.strerror}. Free some space; earlier files are whole.")
    return UserError(f"Cannot write {path}: {error.strerror or error}. Choose a place that you can write to.")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds."""
    # The suffix stays last, since libraries choose the format by it.
    temporary = path.parent / f"{PARTIAL_PREFIX}{os.getpid()}{path.suffix}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
        try:
            yield temporary
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise write_failure(path, error) from error
