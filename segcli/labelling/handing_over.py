"""Copies the chosen images beside their predicted outlines, for a labelling tool to open."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import tifffile
from PIL import Image

from segcli import console
from segcli.data import DataSpec
from segcli.files import atomic_write
from segcli.objects import ObjectRules
from segcli.prediction import Segmenter
from segcli.prediction.destination import Destination
from segcli.prediction.inputs import output_names, read_frames, read_input
from segcli.prediction.outputs import Writer


class Place(NamedTuple):
    source: Path
    frame: int | None  # in a stack or a video


def hand_over(segmenter: Segmenter, chosen: Sequence[Place], out: Path) -> dict[Place, Path]:
    """Returns each copy. A name that any file in `out` has is never used, so nothing is overwritten."""
    copies = {}
    with (
        TemporaryDirectory() as scratch,
        console.progress("Outlining", len(chosen)) as bar,
    ):
        destination = Destination(Path(scratch), frozenset({"labelme"}))
        writer = Writer(segmenter, destination, ObjectRules(), for_labelling=True)
        taken = Counter(file.stem.casefold() for file in out.iterdir())
        for place, wanted, file in _image_files(chosen, segmenter.spec, Path(scratch, "frames")):
            # An image that lies in `out` needs no copy, unless its outlines could be taken for another's.
            stays = file.parent.samefile(out) and taken[file.stem.casefold()] == 1
            names = (wanted + f"_{number}" * (number > 1) for number in count(1))
            name = file.stem if stays else next(name for name in names if name.casefold() not in taken)
            taken[name.casefold()] += 1
            writer.write(read_input(file, segmenter.spec), file, name)
            copies[place] = out / f"{name}{file.suffix}"
            with atomic_write(out / f"{name}.json") as outlines:
                shutil.copyfile(destination.path("labelme", name), outlines)
                if not stays:
                    with atomic_write(copies[place]) as image:
                        shutil.copyfile(file, image)
            bar.advance()
    return copies


def _image_files(chosen: Sequence[Place], spec: DataSpec, scratch: Path) -> Iterator[tuple[Place, str, Path]]:
    """A name and a file for each. Labelling tools open no stacks or videos, so frames become images."""
    frames = defaultdict(set)
    for source, frame in chosen:
        frames[source].add(frame)
    for (source, wanted), name in zip(frames.items(), output_names(list(frames)), strict=True):
        if wanted == {None}:
            yield Place(source, None), name, source
            continue
        scratch.mkdir(exist_ok=True)
        for image, _ in read_frames(source, spec):
            if image.frame in wanted:
                file = _saved(image.array.transpose(1, 2, 0), scratch / "frame")
                yield Place(source, image.frame), f"{name}#{image.frame:04}", file


def _saved(pixels: np.ndarray, stem: Path) -> Path:
    """As a PNG, where that holds the values."""
    bands = pixels.shape[2]
    pixels = pixels[..., 0] if bands == 1 else pixels
    if pixels.dtype == np.uint8 and bands in (1, 3):
        Image.fromarray(pixels).save(file := stem.with_suffix(".png"))
    else:
        layout = "contig" if bands > 1 else None
        tifffile.imwrite(
            file := stem.with_suffix(".tif"), pixels, photometric="minisblack", planarconfig=layout
        )
    return file
