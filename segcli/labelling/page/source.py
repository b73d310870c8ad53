"""The folder that is being labelled. It is only ever read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path, PurePosixPath

import numpy as np

from segcli import console
from segcli.config.data import DataConfig
from segcli.data import (
    Decoding,
    NoLabelsError,
    Painted,
    Sample,
    Tree,
    class_names,
    decode,
    find_pairs,
    inspect,
    scan_samples,
    split_of,
)
from segcli.errors import UserError
from segcli.labelling.page.edits import renumbered
from segcli.labelling.page.pictures import Photo


class Source:
    def __init__(self, config: DataConfig) -> None:
        if config.exif is False:
            raise UserError("The page shows images upright, so it cannot take data.exif=false. Leave it out.")
        tree, config = Tree(config), replace(config, unpaired="skip")
        self.root = tree.root.resolve()
        self.classes: list[str] = []
        self.labelled: dict[str, Sample] = {}
        """The images that came with labels."""
        self.unreadable: set[str] = set()
        self._decoding = Decoding(pages=config.channels, max_pixels=config.max_pixels)
        self.photo = lru_cache(3)(self.read)
        masks = self._find_labels(tree, config)
        self.names = [name for name in tree.images if name not in masks]
        if not self.names:
            raise UserError(f"{tree.root} holds no images. Give a folder of .jpg, .png or .tif files.")
        self._has_splits = any(sample.split for sample in self.labelled.values())

    def _find_labels(self, tree: Tree, config: DataConfig) -> set[str]:
        """Returns the pictures that are labels, and not images."""
        try:
            finding = find_pairs(tree, config)
        except NoLabelsError:
            return set()
        dataset, notes = inspect(config)
        if dataset is None:
            scanned = scan_samples(str(tree.root), finding.pairs, self._decoding)
            if all(isinstance(facts, tuple) and facts[2].mask_is_photo for facts in scanned):
                return set()  # such as a.jpg beside a.png
            raise UserError("\n".join(notes.problems[:20]))
        for text in (*notes.problems, *dataset.guesses):
            console.note(text)
        self._spec, self.classes = dataset.spec, class_names(dataset.spec)
        for sample in dataset.everything.samples:
            if not sample.is_unchecked(config):
                self.labelled[sample.name] = sample
        return finding.accounted | {
            tree.relative(file) for pair in finding.pairs for file in pair.labels.files
        }

    def path(self, name: str) -> Path:
        if name not in self.names:
            raise UserError(f"{name} is not among the images of {self.root}. Reload the page.")
        if not (path := (self.root / name).resolve()).is_relative_to(self.root):
            raise UserError(f"{name} is a link that leaves {self.root}. Copy the image there.")
        return path

    def read(self, name: str) -> Photo:
        with self.passing_over(name):
            return Photo.of(decode(self.path(name), self._decoding))

    @contextmanager
    def passing_over(self, name: str) -> Iterator[None]:
        """Marks the image as unreadable if the block fails."""
        try:
            yield
        except UserError as error:
            if name in self.names and name not in self.unreadable:
                self.unreadable.add(name)
                console.warn(f"Passed over: {error}")
            raise

    def split_of(self, name: str) -> str:
        """The folder that keeps an image in its given split. Empty where none are given."""
        given = (
            self.labelled[name].split if name in self.labelled else split_of(str(PurePosixPath(name).parent))
        )
        return (given or "train") if self._has_splits else ""

    def labels(self, name: str) -> Painted:
        """Those that the image came with, or blank ones."""
        size = self.photo(name).size
        labels = Painted(name, self.classes, False, np.zeros(size, np.uint8), np.zeros(size, np.uint16))
        if sample := self.labelled.get(name):
            labels.complete = not sample.is_strokes
            labels.classes[:] = sample.arrays(self._spec)[1] + 1
            if (numbers := sample.objects(self._spec)) is not None:
                labels.objects = renumbered(numbers * (labels.classes > 0))
        return labels
