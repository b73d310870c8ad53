"""The files under a data folder, and the search for those that an annotation file names."""

import copy
import os
import posixpath
import re
from collections.abc import Iterable
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from segcli.config.data import DataConfig
from segcli.data.classes.settings import items_of
from segcli.data.formats import SUFFIXES, Format, cellpose, format_of
from segcli.data.grouping import grouped
from segcli.data.io.decoding import IMAGE_SUFFIXES
from segcli.data.io.text import head
from segcli.data.layouts.list_file import MARK, ListRow, read_rows
from segcli.data.layouts.project import Project, read_project
from segcli.data.layouts.words import (
    MASK_WORDS,
    VISUALISATION_WORDS,
    folded,
    is_mask_folder,
    split_of,
    words_of,
)
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.files import expand_home

_CLUTTER = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"})
# Label Studio puts a hash before the name of each file that is uploaded.
_UPLOAD_HASH = re.compile(r"(^|/)[0-9a-f]{8}-(?=[^/]+$)")


def parts_of(file: str) -> tuple[str, str, str]:
    """Folder, stem and lower-case suffix. Paths stay text here, as pathlib would dominate a cached scan."""
    folder, _, name = file.rpartition("/")
    stem, dot, suffix = name.rpartition(".")
    return (folder, stem, "." + suffix.lower()) if dot else (folder, name, "")


def shared_parts(*paths: list[str]) -> int:
    return len(posixpath.commonprefix(paths))


def _folder_of(rows: list[ListRow], base: Path) -> Path:
    """The folder that a saved list names, or else the list's own if it holds the files, or else theirs."""
    try:
        common = Path(os.path.commonpath([Path(f).parent for row in rows for f in row.images + row.labels]))
    except ValueError:  # They are on several drives.
        common = Path(rows[0].images[0]).parent
    if rows[0].folder and any(Path(row.images[0]).is_relative_to(rows[0].folder) for row in rows):
        return Path(rows[0].folder)
    return base if common.is_relative_to(base) else common


class Tree:
    """Files are named relative to the root, with forward slashes."""

    def __init__(self, config: DataConfig) -> None:
        self.root = expand_home(config.root or ".")
        self.rows: list[ListRow] = []
        """Those of the list, if the data is one. The root is then the folder of its files."""
        if self.root.suffix.lower() in (".csv", ".tsv") and self.root.is_file():
            self.rows = read_rows(self.root)
            self.root = _folder_of(self.rows, self.root.parent.resolve())
        if not self.root.is_dir():
            cause = "is a file. Give the folder that holds it, or a CSV list"
            cause = cause if self.root.exists() else "does not exist"
            raise UserError(f"The data folder {self.root} {cause}. See --data.")
        self._prefix = f"{self.root.absolute()}{os.sep}"
        self._real_root = self.root.resolve()
        self._allow_outside = config.allow_outside
        self.files: dict[str, tuple[str, str, str]] = {}
        self.skipped: list[str] = []
        """Folders of visualisations."""
        self.used: set[str] = set()
        """Lists, tables and annotation files that have been read, or passed over for a reason."""
        self.without_outlines: set[str] = set()
        """Annotation files of boxes or key points alone."""
        self.results: tuple[str, ...] = ()
        """Folders within that segcli wrote predictions to, each with a closing slash."""
        self._linked: set[str] = set()
        self._hidden: set[str] = set()
        chosen_paths = self._relative(config.images), self._relative(config.masks)
        self.chosen_images, self.chosen_masks = chosen_paths
        self._mask_pattern = config.mask_pattern
        if self.rows and self.rows[0].folder != str(self.root):
            self._add_folders_above(self.rows)
        else:
            self._walk("", frozenset({self._real_root}))
        self.saved_lists = [file for file in self.with_suffix(".csv") if MARK in head(self.path(file))]
        for file in self.saved_lists:
            del self.files[file]
        for chosen in (path for path in chosen_paths if path and path[:3] == "../"):
            if Path(self.path(chosen)).is_dir():
                self._walk(chosen + "/", frozenset())
            elif Path(self.path(chosen)).is_file():
                self.files[chosen] = parts_of(chosen)
        self.exclusions = {
            item: self._relative(item) or "" for item in items_of(config.exclude or [], "exclude")
        }
        patterns = self.exclusions.values()
        self.excluded = {file for file in self.files if any(excludes(pattern, file) for pattern in patterns)}
        # Excluded images are paired and dropped afterwards, or their labels would seek a namesake.
        for file in self.excluded:
            if self.files[file][2] not in IMAGE_SUFFIXES or self.is_named_as_mask(file):
                del self.files[file]
        self.images = [file for file, parts in self.files.items() if parts[2] in IMAGE_SUFFIXES]
        self.images += self._arrays()

    def is_named_as_mask(self, file: str) -> bool:
        folder, stem, _ = self.files[file]
        if self.chosen_masks:
            return selects(self.chosen_masks, file)
        return is_mask_folder(folder) or not MASK_WORDS.isdisjoint(words_of(stem)[-1:])

    def _arrays(self) -> list[str]:
        """Masks saved by NumPy, unless they also come as pictures."""
        arrays = [file for file in self.with_suffix(".npy") if self.is_named_as_mask(file)]
        arrays = [file for file in arrays if not cellpose.SIGN.search(head(self.path(file), 64))]
        pictured = {self.files[f][1] for f in self.images if self.is_named_as_mask(f)} if arrays else set()
        return [file for file in arrays if self.files[file][1] not in pictured]

    def without(self, files: set[str]) -> "Tree":
        rest = copy.copy(self)
        rest.files = {file: parts for file, parts in self.files.items() if file not in files}
        rest.images = [file for file in self.images if file not in files]
        rest._hidden = files
        vars(rest).pop("_by_stem", None)
        rest.formats = {file: kind for file, kind in self.formats.items() if file not in files}
        return rest

    def path(self, file: str) -> str:
        return file if self.rows and Path(file).is_absolute() else self._prefix + file

    def relative(self, path: str) -> str:
        return path.removeprefix(self._prefix).replace(os.sep, "/")

    def label_files(self, samples: Iterable[Sample]) -> set[str]:
        return {self.relative(path) for sample in samples for path in sample.labels.files}

    def with_suffix(self, *suffixes: str) -> list[str]:
        return [file for file, parts in self.files.items() if parts[2] in suffixes]

    def annotation_files(self, *suffixes: str) -> list[str]:
        """Those with these suffixes, as far as data.masks and data.mask_pattern select them."""
        files = self.with_suffix(*suffixes)
        return [f for f in files if selects(self.chosen_masks, f) and has_name(self._mask_pattern, f)]

    @cached_property
    def formats(self) -> dict[str, Format]:
        """That of each annotation file. YOLO's many are told apart by their names, which is quicker."""
        kinds = ((file, format_of(self.path(file))) for file in self.annotation_files(*SUFFIXES - {".txt"}))
        return {file: kind for file, kind in kinds if kind}

    @cached_property
    def project(self) -> Project:
        places = {parts[0] for parts in self.files.values()}.union(self.with_suffix(".txt"))
        files = {file: self.path(file) for file in self.with_suffix(".yaml", ".yml")}
        return read_project(files, places, self.used)

    def _add_folders_above(self, rows: list[ListRow]) -> None:
        """Where a list's class table may lie. All else under the root may be unrelated, and vast."""
        listed = {Path(path).parent for row in rows for path in row.images + row.labels}
        for folder in sorted({above for place in listed for above in (place, *place.parents)}):
            if folder.is_relative_to(self.root):
                self._walk(f"{folder.relative_to(self.root).as_posix()}/".removeprefix("./"), None)

    def _relative(self, setting: str | None) -> str | None:
        if setting is None:
            return None
        path = expand_home(setting.replace("\\", "/"))
        try:
            return Path(os.path.relpath(self._real_root / path, self._real_root)).as_posix()
        except ValueError:
            raise UserError(f"{setting} is on another drive than {self.root}. Move it there.") from None

    def _walk(self, folder: str, ancestors: frozenset[Path] | None, linked: bool = False) -> None:
        """Without `ancestors`, the folders within are left alone."""
        try:
            with os.scandir(self.path(folder)) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            if folder == "lost+found/":
                return
            raise UserError(f"Cannot list {self.path(folder)}: {error.strerror}.") from None
        for entry in entries:
            if entry.name == ".segcli" and folder:
                self.results += (folder,)
            if entry.name.startswith((".", "~$")) or entry.name.lower() in _CLUTTER:
                continue
            name, is_link = folder + entry.name, entry.is_symlink()
            dangling = is_link and not Path(entry.path).exists()
            if not dangling and entry.is_dir():
                real = Path(entry.path).resolve()
                if self._is_visualisation(name):
                    self.skipped.append(name)
                elif ancestors is not None and real not in ancestors and real not in self._real_root.parents:
                    self._walk(name + "/", ancestors | {real}, linked or is_link)
            elif dangling or entry.is_file():
                self.files[name] = parts_of(name)
                if linked or is_link:
                    self._linked.add(name)

    def _is_visualisation(self, folder: str) -> bool:
        last_word = words_of(folder.rpartition("/")[2])[-1:]
        chosen = (self.chosen_images, self.chosen_masks)
        return not VISUALISATION_WORDS.isdisjoint(last_word) and not any(
            last_word[0] in words_of(pattern) for pattern in chosen if pattern
        )

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        return grouped((folded(self.files[file][1]), file) for file in self.images)

    def same_stem(self, stem: str) -> list[str]:
        return self._by_stem.get(folded(stem), [])

    def locate(self, reference: str, source: str, mask: bool = False) -> str | None:
        """The picture that the file `source` calls `reference`, or None if there is none."""
        written = re.sub(r"[\\/]+", "/", reference.strip())
        written = re.sub(r"^[A-Za-z]:(?!/)", "", written)
        near = posixpath.dirname(source)
        direct = [posixpath.normpath(posixpath.join(base, written)) for base in (near, "")]
        found = next((file for file in direct if file in self.files), None)
        if found is None and "\0" not in written:
            found = self._existing(direct) if self._allow_outside else None
            found = found or self._by_name(written, source, mask) or self._existing(direct)
        if found is None:
            bare = _UPLOAD_HASH.sub(r"\1", unquote(written))
            found = self._by_name(unquote(written), source, mask) or self._by_name(bare, source, mask)
        if found is None or self._allow_outside or (found in self.files and found not in self._linked):
            return found
        if not Path(os.path.realpath(self.path(found))).is_relative_to(self._real_root):
            raise UserError(
                f"{self.path(source)}: {reference} leads outside the data folder. "
                "Give --data a folder that holds both, or set data.allow_outside=true."
            )
        return found

    def _existing(self, candidates: list[str]) -> str | None:
        for candidate in (candidate for candidate in candidates if candidate not in self._hidden):
            if os.path.isfile(self._real_root / candidate):  # noqa: PTH113 - Path raises on overlong names.
                return Path(os.path.relpath(self._real_root / candidate, self._real_root)).as_posix()
        return None

    def _by_name(self, written: str, source: str, mask: bool) -> str | None:
        """Prefers the longest match of folders, then the same suffix, the same split and nearness."""
        folder, stem, suffix = parts_of(written)
        candidates = self.same_stem(stem if suffix in IMAGE_SUFFIXES else written.rpartition("/")[2])
        wanted = folded(folder).split("/")[::-1] if folder else []
        split = split_of(source) or split_of("/".join(wanted[:2]))
        scores = {}
        for file in candidates:
            place, _, ending = self.files[file]
            matched = shared_parts(wanted, folded(place).split("/")[::-1])
            role_fits = is_mask_folder(place) == mask
            if not mask and not selects(self.chosen_images, file):
                continue
            # A missing file must not be mistaken for its namesake in another role or split.
            if len(candidates) > 1 or wanted:
                same_split = split_of(place) in (None, split) or split is None
                if not (matched or role_fits or not place) or not (same_split or len(candidates) == 1):
                    continue
                if not same_split and split_of(folder) not in (None, split_of(place)):
                    continue
            nearness = shared_parts(source.split("/"), place.split("/"))
            scores[file] = (matched, role_fits, ending == suffix, split_of(place) == split, nearness)
        highest = max(scores.values(), default=None)
        best = [file for file, score in scores.items() if score == highest]
        if len(best) > 1:
            raise UserError(
                f"{self.path(source)}: {written} could be {best[0]} or {best[1]}. "
                "Choose a folder with data.images, or name it in the file."
            )
        return best[0] if best else None


def name_key(pattern: str, file: str) -> str | None:
    """What the first * stands for, if the pattern fits the file's name with or without its suffix."""
    expression = "(.*)".join(map(re.escape, pattern.split("*"))) + "()"
    names = [file.rpartition("/")[2], parts_of(file)[1]][:: -1 if pattern.endswith("*") else 1]
    matches = (re.fullmatch(expression, name, re.IGNORECASE) for name in names)
    return next((match[1] for match in matches if match), None)


def has_name(pattern: str | None, file: str) -> bool:
    return pattern is None or name_key(pattern, file) is not None


def excludes(pattern: str, file: str) -> bool:
    """As in .gitignore, a pattern without a slash fits a file or folder at any depth."""
    return any(selects(pattern, part) for part in [file] + file.split("/") * ("/" not in pattern))


def selects(pattern: str | None, file: str) -> bool:
    """Whether a setting names this file or a folder above it. No setting selects everything."""
    if pattern is None:
        return True
    if pattern == ".":
        return "/" not in file
    wanted, parts = folded(pattern).split("/"), folded(file).split("/")
    return len(parts) >= len(wanted) and all(
        part == want or fnmatch(part, want) for part, want in zip(parts, wanted, strict=False)
    )
