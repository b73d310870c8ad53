"""An image and its labels, as files or parts of files."""

from dataclasses import dataclass, replace

import numpy as np

from segcli.data.decoding import Decoding, Picture, decode
from segcli.data.formats.labelme import embedded_image
from segcli.data.images import bands_of, conform_bands, decoding_for, valid_pixels
from segcli.data.masks import LabelSource, RawMask, to_classes
from segcli.data.spec import DataSpec
from segcli.errors import UserError


@dataclass(frozen=True)
class FilePair:
    images: tuple[str, ...]
    """One file, or one for each band."""
    labels: LabelSource
    page: int | None = None

    @property
    def files(self) -> tuple[str, ...]:
        return (*self.images, *self.labels.files)

    def picture(self, how: Decoding) -> Picture:
        first, *others = (
            decode(
                path,
                replace(how, page=self.page),
                embedded_image(path) if path.lower().endswith(".json") else None,
            )
            for path in self.images
        )
        for path, other in zip(self.images[1:], others, strict=True):
            if other.pixels.shape[:2] != first.pixels.shape[:2]:
                raise UserError(
                    f"{path} and {self.images[0]} are bands of one image, but differ in size. "
                    "Save both at the same size."
                )
        if not others:
            return first
        return Picture(np.concatenate([bands_of(band) for band in (first, *others)], 2))

    def mask(self, picture: Picture, how: Decoding) -> RawMask:
        height, width = picture.pixels.shape[:2]
        mask = self.labels.read((height, width), replace(how, page=self.page))
        if mask.codes.shape != (height, width):
            cure = "Save both at the same size."
            if picture.orientation > 1 and mask.codes.shape == (width, height):
                cure = "If the mask was drawn without the image's EXIF rotation, set data.exif=false."
            raise UserError(
                f"{self.images[0]} is {width}×{height}, but its mask {self.labels.files[0]} is "
                f"{mask.codes.shape[1]}×{mask.codes.shape[0]}. {cure}"
            )
        if how.revision > 1 and (valid := valid_pixels(picture)) is not None:
            mask.keep(valid)
        if how.partial:
            mask.keep(mask.drawn())
        return mask

    def arrays(self, spec: DataSpec) -> tuple[np.ndarray, np.ndarray]:
        how = decoding_for(spec)
        picture = self.picture(how)
        mask = to_classes(self.mask(picture, how), spec.labels)
        return conform_bands(bands_of(picture, how.pages), spec, self.images[0]), mask


@dataclass(frozen=True)
class DrawnPair:
    image: np.ndarray
    mask: RawMask

    def arrays(self, spec: DataSpec) -> tuple[np.ndarray, np.ndarray]:
        return conform_bands(self.image, spec, "The built-in set"), to_classes(self.mask, spec.labels)
