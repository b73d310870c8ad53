"""The record of one image and its labels, from the moment they are found until they train."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.classes.mask_facts import MaskFacts
from segcli.data.classes.masks import MaskFiles, RawMask, object_numbers, to_classes
from segcli.data.formats.painting import Shapes
from segcli.data.io.bands import bands_of, join_bands, select_bands, valid_pixels
from segcli.data.io.decoding import Decoding, Picture, decode
from segcli.data.io.facts import ImageFacts
from segcli.data.io.images import conform_bands, decoding_for
from segcli.data.io.text import embedded_image
from segcli.data.lookalikes import Look
from segcli.data.spec import DataSpec
from segcli.errors import UserError

Window = tuple[slice, slice]
LabelSource = MaskFiles | Shapes

_DECODING = threading.Lock()  # Threads that read a scene's windows would each decode all of it.


class Source(Protocol):
    """Gives a sample's arrays in place of its files. One that names its own `files` can be kept in tiles."""

    def arrays(self, spec: DataSpec) -> tuple[np.ndarray, np.ndarray]:
        """The H×W×C image and the int16 H×W mask of class indices."""


@dataclass(eq=False, repr=False)
class Sample:
    name: str
    """The image's path within the data folder, with the page or window after a #."""
    labels: LabelSource = field(default=MaskFiles(()))
    split: str | None = None
    images: tuple[str, ...] = ()
    """The image's file, or one for each band."""
    group: str = ""
    """Samples of one group, such as a patient, stay on one side of a split."""
    is_strokes: bool = False
    """Whether its labels leave open what nobody drew."""
    page: int | None = None
    window: Window | None = None
    scene: Scene | None = None
    """The whole image, for a window."""
    source: Source | None = None
    image: ImageFacts = field(default_factory=ImageFacts)
    mask: MaskFacts = field(default_factory=MaskFacts)
    look: Look = field(default_factory=Look)
    """These three come from the scan."""
    counts: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    """The pixels of each class, and last the ignored ones, once the classes are settled."""

    object_count: int | None = None
    """None where the labels hold only classes."""

    @classmethod
    def made(cls, name: str, source: Source, size: tuple[int, int], counts: np.ndarray) -> Sample:
        """One that no file holds."""
        return cls(name, source=source, image=ImageFacts(*size), counts=counts)

    @property
    def size(self) -> tuple[int, int]:
        return self.image.height, self.image.width

    @property
    def key(self) -> str:
        """Identifies its pixels."""
        return self.image.digest[:12]

    def is_unchecked(self, config: DataConfig) -> bool:
        """Whether its labels are a prediction that nobody has corrected or accepted."""
        return self.mask.untouched and config.predictions != "trust"

    @property
    def files(self) -> tuple[str, ...]:
        """All that its arrays are read from."""
        return (*self.images, *self.labels.files, *getattr(self.source, "files", ()))

    @property
    def image_file(self) -> Path | None:
        return Path(self.images[0]) if self.images else None

    @property
    def label_file(self) -> str:
        """The file to name in a message about its labels."""
        return (*self.labels.files, *self.images, self.name)[0]

    def picture(self, how: Decoding) -> Picture:
        """The whole image, also for a window, in the bands that the model sees."""
        how = replace(how, page=self.page)
        pictures = [
            decode(path, how, embedded_image(path) if path.lower().endswith(".json") else None)
            for path in self.images
        ]
        return select_bands(join_bands(pictures, self.images, how), how, self.images[0])

    def raw_mask(self, picture: Picture, how: Decoding) -> RawMask:
        height, width = picture.pixels.shape[:2]
        mask = self.labels.read((height, width), replace(how, page=self.page))
        if mask.codes.shape != (height, width):
            cure = "Save both at the same size."
            if picture.orientation > 1 and mask.codes.shape == (width, height):
                cure = "If the mask was drawn without the image's EXIF rotation, set data.exif=false."
            raise UserError(
                f"{self.images[0]} is {width}×{height}, but its mask {self.label_file} is "
                f"{mask.codes.shape[1]}×{mask.codes.shape[0]}. {cure}"
            )
        if (valid := valid_pixels(picture)) is not None:
            mask.keep(valid)
        mask.leave_undrawn(how.partial)
        return mask

    def arrays(self, spec: DataSpec) -> tuple[np.ndarray, np.ndarray]:
        """The H×W×C image and the int16 H×W mask of class indices."""
        if self.source is not None:
            return self.source.arrays(spec)
        if self.scene is not None:
            image, mask = self.scene.read("arrays", spec)
            return image[self.window], mask[self.window].copy()
        how = decoding_for(spec)
        picture = self.picture(how)
        mask = to_classes(self.raw_mask(picture, how), spec.labels)
        return conform_bands(bands_of(picture), spec, self.images[0], picture.composite), mask

    def objects(self, spec: DataSpec) -> np.ndarray | None:
        """H×W numbers that tell objects apart, with 0 for none. None where the labels hold only classes."""
        if not self.labels.files:
            return None
        if self.scene is not None:
            numbers = self.scene.read("objects", spec)
            return None if numbers is None else numbers[self.window]
        how = replace(decoding_for(spec), page=self.page)
        return object_numbers(self.labels.read(self.size, how), spec.labels)


class Scene:
    """Decodes a large image once for all of its windows."""

    def __init__(self, whole: Sample) -> None:
        self.whole = whole
        self._read: dict[str, tuple[DataSpec, Any]] = {}

    def read(self, part: Literal["arrays", "objects"], spec: DataSpec) -> Any:
        with _DECODING:
            if part not in self._read or self._read[part][0] != spec:
                self._read[part] = spec, getattr(self.whole, part)(spec)
            return self._read[part][1]

    def __reduce__(self) -> tuple[Any, ...]:
        return Scene, (self.whole,)
