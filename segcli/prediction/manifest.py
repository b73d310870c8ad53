"""The record of what segcli wrote into a folder of results, by which any other file or edit shows."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from segcli import console
from segcli.files import atomic_write, write_failure

# Hidden, since programs take each file in the folder for a mask.
FOLDER = ".segcli"


class Manifest:
    """Each key names a file, or one image's part of a table. A key has a source, and each hash it has had.

    A line is added before its file arrives, so that a run may be killed at any moment.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / FOLDER / "manifest.jsonl"
        self.sources: dict[str, str] = {}
        self._hashes: dict[str, set[str]] = defaultdict(set)
        self._unsaved: list[str] = []
        with suppress(FileNotFoundError), self.path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, TypeError):  # A line that was cut short vouches for nothing.
                    self.add(*json.loads(line))
        self._unsaved.clear()

    def add(self, key: str, content_hash: str, source: str) -> None:
        if not self.has(key, content_hash) or self.sources[key] != source:
            self._hashes[key].add(content_hash)
            self.sources[key] = source
            self._unsaved.append("\n" + json.dumps([key, content_hash, source]))

    def has(self, key: str, content_hash: str | None) -> bool:
        return content_hash in self._hashes.get(key, ())

    def save(self) -> None:
        try:
            self.path.parent.mkdir(exist_ok=True)
            with self.path.open("a", encoding="ascii") as file:
                file.writelines(self._unsaved)
        except OSError as error:
            raise write_failure(self.path, error) from error
        self._unsaved.clear()


def learnt_in(folder: Path) -> tuple[str, ...]:
    """The hashes of the images that the models which predicted into `folder` have learnt from."""
    path = folder / FOLDER / "learnt.txt"
    return tuple(path.read_text("ascii", "replace").split()) if path.is_file() else ()


def add_learnt(folder: Path, hashes: Iterable[str]) -> None:
    if new := set(hashes).difference(known := learnt_in(folder)):
        with atomic_write(folder / FOLDER / "learnt.txt") as temporary:
            temporary.write_text("\n".join([*known, *sorted(new)]), "ascii", "replace")


def file_hash(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return None


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


def source_key(source: Path, folder: Path) -> str:
    # Relative, so that a project can move as a whole; hashed, since results get passed on.
    route = str(source.parent.resolve() / source.name)
    with suppress(ValueError):  # Windows has no relative path from one drive to another.
        route = os.path.relpath(route, folder.resolve())
    return text_hash(route)


@contextmanager
def taking_turns(folder: Path) -> Iterator[None]:
    """Wait until no other process writes into `folder`. The turn ends however the process does."""
    import filelock

    lock = filelock.FileLock(folder / FOLDER / "lock")
    try:
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            console.note(
                f"Waiting for another run in {folder}. To run both at once, give each its own --out."
            )
            lock.acquire()
    except OSError as error:
        raise write_failure(folder, error) from error
    try:
        yield
    finally:
        lock.release()
