"""Paths as users type them, and writing files so that a crash leaves either the old one or the new one."""

import errno
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from segcli import console
from segcli.errors import JobError, UserError

PARTIAL_PREFIX = ".partial-"
# `C:\data` and `c:/data`, or the `C:data` that a shell leaves of the first. `A:x,B:y` is a list.
_WINDOWS_PATH = re.compile(r"[A-Za-z]:([\\/]|$)|[A-Z]:[^,]*$")


def on_missing_drive(path: Path) -> bool:
    """Whether `path` starts with a drive letter on a system that has none, and no file has that name."""
    return bool(_WINDOWS_PATH.match(str(path))) and not path.drive and not os.path.lexists(path.parts[0])


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expand `~` as a shell does, and refuse a drive letter on a system that has none."""
    # Path's own method raises on a name such as `~old`.
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111
    if on_missing_drive(expanded):
        letter = str(expanded)[0]
        raise UserError(
            f"{expanded} starts with the Windows drive {letter}:, but this system has no drive letters. "
            f"Give the full path as it is here, with forward slashes: under WSL, /mnt/{letter.lower()}/..."
        )
    return expanded


def cache_folder(kind: str) -> Path:
    from platformdirs import user_cache_path

    return expand_home(os.environ.get("SEGCLI_CACHE_DIR") or user_cache_path("segcli")) / kind


def write_failure(path: Path, error: OSError) -> UserError | JobError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return JobError(f"Cannot write {path}: {error.strerror}. Free some space, and try again.")
    return UserError(f"Cannot write {path}: {error.strerror or error}. Choose a place that you can write to.")


def sync_folder(folder: Path) -> None:
    """Make renames in `folder` survive a power cut, on the systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds."""
    # The suffix stays last, since libraries choose the format by it.
    temporary = path.parent / f"{PARTIAL_PREFIX}{secrets.token_hex(4)}-{secrets.token_hex(6)}{path.suffix}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
        try:
            yield temporary
            if durable:
                with temporary.open("rb+") as written:
                    os.fsync(written.fileno())
            _replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise write_failure(path, error) from error


def _replace(temporary: Path, path: Path) -> None:
    """Windows cannot replace a file that a program such as Excel holds. The new one then goes beside it."""
    for pause in (0.1, 0.5, 0):  # A virus scanner lets go soon.
        try:
            temporary.replace(path)
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in (5, 32) or not os.access(path, os.W_OK):
                raise
            time.sleep(pause)
    names = (path.with_stem(f"{path.stem}-new{number}") for number in count(1))
    beside = temporary.replace(next(name for name in names if not name.exists()))
    console.warn(f"{path} is open in another program, so it is unchanged. The new version is {beside.name}.")
