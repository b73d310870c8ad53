"""Training masks that also hold object numbers, above the 16 bits of the class.

So the numbers pass through every cache and augmentation, and `mask.short()` still gives the classes.
"""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from segcli.data import IGNORE, DataSpec, Sample, Split, background_of
from segcli.objects.flows import MAX_NUMBER

CLASS_BITS = 16
OTHER_NUMBERS = 1 << 30  # With this bit flipped, a teacher's numbers are not those of the labels.


def pack(mask: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Numbers repeat only in an image with so many objects that no crop holds both."""
    folded = (numbers.astype(np.int32) - 1) % MAX_NUMBER + 1
    return np.where((numbers > 0) & (mask != IGNORE), mask + (folded << CLASS_BITS), mask)


def unpack(masks: Tensor, spec: DataSpec) -> tuple[Tensor, Tensor]:
    """The classes and the numbers. Foreground without a number, as spread from strokes, is unknown."""
    classes, numbers, background = masks.short().long(), masks >> CLASS_BITS, background_of(spec)
    is_known = numbers > 0 if background is None else (numbers > 0) | (classes == background)
    return classes, numbers.where(is_known, IGNORE)


def count_objects(mask: Tensor) -> int:
    return len((mask[mask > MAX_NUMBER] >> CLASS_BITS).unique())


@dataclass(frozen=True)
class Numbered:
    sample: Sample

    @property
    def files(self) -> tuple[str, ...]:
        return self.sample.files

    def arrays(self, spec: DataSpec) -> tuple[np.ndarray, np.ndarray]:
        image, mask = self.sample.arrays(spec)
        # A teacher's masks have their numbers already.
        numbers = self.sample.objects(spec) if mask.dtype == np.int16 else None
        return image, mask if numbers is None else pack(mask, numbers)


def with_objects(split: Split) -> Split:
    if not split.spec.instances:
        return split
    return replace(split, samples=[replace(sample, source=Numbered(sample)) for sample in split.samples])
