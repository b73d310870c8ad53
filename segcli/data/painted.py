"""The label file that `segcli label` writes: a PNG that states its classes, and whether it is complete.

0 is unlabelled, 1 to K are the K classes, and each higher value is one object.
"""

import io
import json
import os
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from segcli.data.classes.colors import default_color
from segcli.data.io.decoding import naming_faults

KEY = "segcli-labels"
MAX_OBJECTS = 65_000


class Header(NamedTuple):
    image: str  # its path in the folder that was labelled
    classes: list[str]
    complete: bool  # whether somebody accepted it as the whole image's label; otherwise it holds strokes
    object_classes: list[int]  # for objects 1, 2 and so on, counted from 1


@dataclass
class Painted:
    image: str
    names: list[str]
    complete: bool
    classes: np.ndarray
    """H×W uint8: the place in `names`, counted from 1, and 0 where nothing is labelled."""
    objects: np.ndarray
    """H×W uint16: each object's number, and 0 elsewhere."""

    def encode(self) -> bytes:
        inside, count = self.objects > 0, len(self.names)
        owners = np.zeros(int(self.objects.max()) + 1, int)
        owners[self.objects[inside]] = self.classes[inside]
        header = Header(self.image, self.names, self.complete, owners[1:].tolist())
        shown = [*range(count + 1), *header.object_classes]
        values = self.classes.astype(np.uint8 if len(shown) <= 256 else np.uint16)
        values[inside] = self.objects[inside] + count
        picture, text, content = Image.fromarray(values), PngImagePlugin.PngInfo(), io.BytesIO()
        if values.dtype == np.uint8:
            colors = b"".join(bytes(default_color(index - 1) if index else 3) for index in shown)
            picture.putpalette(colors.ljust(768, b"\0"))
        text.add_text(KEY, json.dumps(header._asdict()))
        picture.save(content, "png", pnginfo=text, compress_level=1)
        return content.getvalue()

    @classmethod
    def decode(cls, file: str | os.PathLike[str] | IO[bytes]) -> "Painted":
        with naming_faults(str(file)), Image.open(file) as picture:
            header, values = Header(**json.loads(picture.info[KEY])), np.asarray(picture)
            count = len(header.classes)
            classes = np.array([*range(count + 1), *header.object_classes], np.uint8)[values]
        objects = values.clip(min=count).astype(np.uint16) - count
        return cls(header.image, header.classes, header.complete, classes, objects)


def read_header(path: str | os.PathLike[str]) -> Header | None:
    """Without decoding the pixels. None for a PNG that `segcli label` did not write."""
    with naming_faults(path), Image.open(path) as picture:
        return Header(**json.loads(picture.info[KEY])) if KEY in picture.info else None
