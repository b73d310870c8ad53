"""Cuts a lone large image into blocks, so that it can be validated on pixels that did not train."""

import threading
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any

import numpy as np

from segcli.data.decoding import Decoding
from segcli.data.notes import Notes
from segcli.data.scan import ImageFacts, Scanned, image_facts, mask_facts
from segcli.data.sources import FilePair
from segcli.data.spec import DataSpec

_DECODING = threading.Lock()  # Threads that store its blocks would each decode the whole scene.
_LEAST_SIDE = 256
_MOST_ACROSS = 5
Window = tuple[slice, slice]


class Scene:
    """Decodes the files once for all of their blocks."""

    def __init__(self, pair: FilePair, image: ImageFacts) -> None:
        self.pair, self.image = pair, image
        self._decoded: tuple[DataSpec, tuple[np.ndarray, np.ndarray]] | None = None

    def arrays(self, spec: DataSpec) -> tuple[np.ndarray, np.ndarray]:
        with _DECODING:
            if self._decoded is None or self._decoded[0] != spec:
                self._decoded = spec, self.pair.arrays(spec)
            return self._decoded[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return Scene, (self.pair, self.image)


@dataclass(frozen=True)
class Block:
    scene: Scene
    window: Window

    @property
    def files(self) -> tuple[str, ...]:
        return self.scene.pair.files

    def arrays(self, spec: DataSpec) -> tuple[np.ndarray, np.ndarray]:
        image, mask = self.scene.arrays(spec)
        return image[self.window], mask[self.window].copy()


def _cuts(side: int) -> list[slice]:
    count = min(max(side // _LEAST_SIDE, 1), _MOST_ACROSS)
    return [slice(start, end) for start, end in pairwise(side * n // count for n in range(count + 1))]


def cut_lone_scene(items: list[Scanned], how: Decoding, notes: Notes) -> list[Scanned]:
    pool = [item for item in items if item.split != "test"] or items
    item, pair = pool[0], pool[0].example
    windows = list(product(_cuts(item.image.height), _cuts(item.image.width)))
    if len(pool) > 1 or len(windows) < 2 or not isinstance(pair, FilePair):
        return items
    picture = pair.picture(how)
    mask, scene = pair.mask(picture, how), Scene(pair, item.image)
    stem, _, suffix = item.name.rpartition(".")
    blocks = []
    for window in windows:
        shown, labelled = (None if valid is None else valid[window] for valid in (picture.valid, mask.valid))
        block = replace(
            item,
            name=f"{stem}#y{window[0].start}x{window[1].start}.{suffix}",
            example=Block(scene, window),
            image=image_facts(replace(picture, pixels=picture.pixels[window], valid=shown), how.pages),
            mask=mask_facts(replace(mask, codes=mask.codes[window], valid=labelled)),
            whole=item.name,
        )
        blocks += [block] * bool(block.mask.labels)
    notes.guesses.append(
        f"{item.name} is the only image to train on, so it is cut into {len(blocks)} blocks that do not "
        "overlap (data.val_share=0 keeps it whole)."
    )
    return blocks + [other for other in items if other is not item]
