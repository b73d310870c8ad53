"""The folder that a run writes to, and the lock that keeps a second run out of it."""

import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from segcli import console
from segcli.checkpoint import BEST, LAST
from segcli.config import Config, to_yaml
from segcli.errors import UserError
from segcli.files import PARTIAL_PREFIX, atomic_write, write_failure

CONFIG, METRICS, LOG, REPORT, LOCK = "config.yaml", "metrics.jsonl", "train.log", "report.html", ".lock"
TARGETS, TEACHER = "targets", "teacher"


@dataclass
class RunFolder:
    path: Path
    saved_step: int | None = None  # that of the last checkpoint

    def write_config(self, config: Config) -> None:
        self._write(CONFIG, to_yaml(config))

    def write_metrics(self, history: Sequence[dict[str, Any]]) -> None:
        self._write(METRICS, "".join(json.dumps(line) + "\n" for line in history))

    def log(self, text: str) -> None:
        try:
            with (self.path / LOG).open("a", encoding="utf-8") as file:
                file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S}  {console.printable(text)}\n")
        except OSError as error:
            raise write_failure(self.path / LOG, error) from error

    def say(self, text: str) -> None:
        console.note(text)
        self.log(text)

    def say_under(self, label: str, lines: Sequence[str]) -> None:
        for number, line in enumerate(lines):
            self.say(f"{'' if number else label:<8}{line}")

    def warn(self, text: str) -> None:
        console.warn(text)
        self.log(f"warning: {text}")

    def _write(self, name: str, text: str) -> None:
        with atomic_write(self.path / name) as temporary:
            temporary.write_text(text, encoding="utf-8")


def unused_path(stem: str) -> Path:
    """Make a new folder `runs/<stem>-<number>`."""
    for number in itertools.count(1):
        path = Path("runs") / f"{stem}-{number}"
        try:
            path.parent.mkdir(exist_ok=True)
            if not path.exists():
                path.mkdir()
                break
        except OSError as error:
            # Losing the race for a name to another run only means taking the next one.
            if not path.exists():
                raise write_failure(path, error) from error
    return path


def holds_run(path: Path) -> bool:
    """A config without the lock beside it is the user's own, which a run would overwrite."""
    entries = _entries(path)
    return bool(entries & {BEST, LAST}) or entries >= {CONFIG, LOCK}


def require_unused(path: Path) -> None:
    """Accept a folder that is new or empty, or whose run ended before its first checkpoint."""
    entries = _entries(path)
    if LAST in entries or entries >= {LOCK, CONFIG, TEACHER}:
        raise UserError(f"{path} already holds a run. Continue it with --resume, or choose another --out.")
    if entries - {"lost+found", *((LOCK, CONFIG, LOG, TARGETS) if LOCK in entries else ())}:
        raise UserError(
            f"{path} is not empty, and a run never overwrites files. Choose a new or empty --out."
        )


def _entries(path: Path) -> set[str]:
    try:
        return {entry.name for entry in path.iterdir() if not entry.name.startswith(PARTIAL_PREFIX)}
    except FileNotFoundError:
        return set()
    except NotADirectoryError:
        raise UserError(f"--out {path} is a file or lies below one. Give a new or empty folder.") from None
    except OSError as error:
        raise write_failure(path, error) from error


@contextmanager
def claim(path: Path) -> Iterator[RunFolder]:
    """Hold the folder for this process. The system frees the lock however the process ends."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / LOCK).open("a")
    except OSError as error:
        raise write_failure(path, error) from error
    with lock:
        _lock(lock, path)
        for leftover in path.glob(f"{PARTIAL_PREFIX}*"):
            with suppress(OSError):
                leftover.unlink()
        yield RunFolder(path)


def _lock(file: IO[str], path: Path) -> None:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Unlike flock, this is not inherited by loader processes.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise UserError(
            f"Another process is training in {path}. Stop it first, or choose another --out."
        ) from None
    except OSError as error:
        console.warn(f"Cannot lock {path} ({error.strerror}), so nothing keeps a second run out of it.")
