"""The --out folder: a copy of each labelled image in images/, and its labels in masks/."""

import filecmp
import io
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from segcli import console
from segcli.config.data import DataConfig
from segcli.data import Painted, read_header
from segcli.errors import UserError
from segcli.files import atomic_write, write_failure
from segcli.labelling.page.source import Source

MAX_CLASSES, MAX_UNDO = 80, 200


class Store:
    """Every tab edits these same labels in turn, so none replaces another's work."""

    def __init__(self, config: DataConfig, out: Path | None) -> None:
        self.source = source = Source(config)
        named = source.root if Path(str(config.root)).name in ("", "..") else Path(str(config.root))
        self.out = out or Path(f"{named}-labels")
        if self.out.resolve().is_relative_to(source.root) or source.root.is_relative_to(self.out.resolve()):
            raise UserError(
                f"{self.out} and {config.root} lie within each other. Give an --out beside the images."
            )
        self.classes: list[str] = []
        self.complete = {name: not sample.is_strokes for name, sample in source.labelled.items()}
        """For each image that has labels, in the order of their last change."""
        self.versions: defaultdict[str, int] = defaultdict(int)
        self._files: dict[str, Path] = {}
        self._open: Painted | None = None
        self._history: defaultdict[str, dict[str, list[bytes]]] = defaultdict(
            lambda: {"undo": [], "redo": []}
        )
        self._last_edit = ""
        self._lock = threading.RLock()
        self._read_headers()
        if not self._files or source.labelled.keys() - self._files.keys():  # Else one may have been renamed.
            self.add_classes(source.classes)
        self._stems = {file.stem.casefold() for file in self.out.glob("**/[!.]*") if file.is_file()}
        if self._stems and not self._files:
            raise UserError(f"{self.out} holds other files. Give a new folder with --out.")
        self.ownership = FileLock(self.out / ".lock", thread_local=False)
        try:
            self.ownership.acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another segcli label writes to {self.out}. Use its page, or end it.") from None
        except OSError as error:
            raise write_failure(self.out, error) from error

    def _read_headers(self) -> None:
        known = set(self.source.names)
        for file in sorted(self.out.glob("masks/**/[!.]*.png"), key=lambda file: file.stat().st_mtime_ns):
            if (header := read_header(file)) is None:
                raise UserError(f"{file} was not written by segcli label. Give another folder with --out.")
            self.add_classes(header.classes)
            self._files[header.image] = file
            if header.image in known:
                self.complete[header.image] = header.complete
                self._copy_image(header.image)  # if a kill came between the two

    def add_classes(self, names: list[str]) -> None:
        with self._lock:
            for name in map(str.strip, names):
                if name and name.casefold() not in map(str.casefold, self.classes):
                    if len(self.classes) == MAX_CLASSES:
                        raise UserError(f"The page takes at most {MAX_CLASSES} classes. Merge some.")
                    self.classes.append(name)

    def value_of(self, name: str) -> int:
        """A class's value in the labels. It is added if it is new."""
        self.add_classes([name])
        return [known.casefold() for known in self.classes].index(name.strip().casefold()) + 1

    def rename_class(self, old: str, new: str) -> None:
        with self._lock:
            index, new = self.value_of(old) - 1, new.strip()
            others = (name.casefold() for name in self.classes if name != old)
            if not new or new.casefold() in others:
                raise UserError("Each class needs a name of its own.")
            if old in self.source.classes:
                self.copy_given_labels()
            for file in self._files.values():
                labels = Painted.decode(file)
                names = [new if name == old else name for name in labels.names]
                _write(file, replace(labels, names=names).encode())
            self.classes[index], self._open = new, None
            self._history.clear()

    def open(self, name: str) -> None:
        """Keeps its labels in memory."""
        with self._lock, self.source.passing_over(name):
            self._open = self.labels(name)

    def labels(self, name: str) -> Painted:
        """Never changed afterwards: an edit works on a copy."""
        if (labels := self._open) is not None and labels.image == name:
            return labels
        file = self._files.get(name)
        if file and not filecmp.cmp(self.source.path(name), self._copy_image(name), shallow=False):
            raise UserError(f"{file} was painted on another image called {name}. Give another --out.")
        labels = Painted.decode(file) if file else self.source.labels(name)
        labels.classes = np.array([0, *map(self.value_of, labels.names)], np.uint8)[labels.classes]
        labels.names = list(self.classes)
        return labels

    def edit(self, name: str, edit_id: str, change: Callable[[Painted], object], again: bool = False) -> None:
        """Edits with one id are one step to undo. With `again`, it replaces the last such edit."""
        with self._lock:
            before, history = self.labels(name), self._history[name]
            continues = edit_id == self._last_edit and bool(history["undo"])
            if continues and again:
                before = Painted.decode(io.BytesIO(history["undo"][-1]))
            after = replace(before, classes=before.classes.copy(), objects=before.objects.copy())
            change(after)
            previous = self._content(name)
            self._save(after)
            if not continues:
                history["undo"] = [*history["undo"][-MAX_UNDO:], previous]
            history["redo"], self._last_edit = [], edit_id

    def step(self, name: str, direction: str) -> None:
        """Undo or redo."""
        with self._lock:
            history, self._last_edit = self._history[name], ""
            if history[direction]:
                current = self._content(name)
                self._save(Painted.decode(io.BytesIO(history[direction][-1])))
                history[direction].pop()
                history["redo" if direction == "undo" else "undo"].append(current)

    def copy_given_labels(self) -> None:
        """So that the folder holds all that there is to train on."""
        waiting = (self.source.labelled.keys() & set(self.source.names)) - self._files.keys()
        with console.progress("Copying the given labels", len(waiting)) as bar:
            for name in sorted(waiting):
                with self._lock:
                    try:
                        self.open(name)
                    except UserError:  # It has been named as unreadable.
                        continue
                    self._save(self.labels(name))
                bar.advance()

    def _content(self, name: str) -> bytes:
        return self._files[name].read_bytes() if name in self._files else self.labels(name).encode()

    def _save(self, labels: Painted) -> None:
        name, labels.names = labels.image, list(self.classes)
        if labels.classes.any() or name in self.source.labelled:
            file = self._files.get(name) or self._new_file(name)
            _write(file, labels.encode())
            self._files[name] = file
            self._stems.add(file.stem.casefold())
            self._copy_image(name)
            self.complete.pop(name, None)
            self.complete[name] = labels.complete
        elif name in self._files:
            self._copy_image(name).unlink()
            (file := self._files.pop(name)).unlink()
            self._stems.discard(file.stem.casefold())
            del self.complete[name]
        self._open = labels
        self.versions[name] += 1

    def _copy_image(self, name: str) -> Path:
        copy = self.out / "images" / self._files[name].relative_to(self.out / "masks")
        if not (copy := copy.with_suffix(Path(name).suffix)).exists():
            with atomic_write(copy) as temporary:
                shutil.copyfile(self.source.path(name), temporary)
        return copy

    def _new_file(self, name: str) -> Path:
        stems = (Path(name).stem + f"-{number}" * (number > 1) for number in count(1))
        stem = next(stem for stem in stems if stem.casefold() not in self._stems)
        return self.out / "masks" / self.source.split_of(name) / f"{stem}.png"


def _write(file: Path, content: bytes) -> None:
    with atomic_write(file) as temporary:
        temporary.write_bytes(content)
