"""Predictions carry a seal, by which it shows whether anybody has corrected them since."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

KEY = "segcli"
"""What the seal is called in JSON, and in a PNG's text."""
CHECKED = "checked"
"""The flag in LabelMe by which a user approves a prediction as it is."""
CLASSES_HEADER = (
    "# The classes in the model's order. Delete this line to keep segcli from replacing the file.\n"
)
_END_BYTES = 1 << 16
_DECIMALS = 7  # A centimetre, in degrees.


@dataclass(frozen=True)
class Seal:
    """As found in a file that segcli predicted."""

    classes: tuple[str, ...]
    """The model's, in order."""
    untouched: bool

    @classmethod
    def read(cls, stored: Any, digest: str, approved: bool = False) -> "Seal":
        """Raises KeyError or TypeError if `stored` is damaged."""
        return cls(tuple(map(str, stored["classes"])), stored["digest"] == digest and not approved)


def stamp(digest: str, classes: Sequence[str]) -> dict[str, Any]:
    return {"classes": list(classes), "digest": digest}


def shapes_digest(shapes: Iterable[tuple[str, Any]]) -> str:
    """Of classes with their points. Merely saving a file may reformat, repeat and reorder these."""
    digests = []
    for name, coordinates in shapes:
        points = np.asarray(coordinates, np.float64).reshape(-1, 2).round(_DECIMALS) + 0.0  # Never -0.
        content = json.dumps(name).encode() + np.unique(points.view(complex)).astype("<c16").tobytes()
        digests.append(hashlib.sha256(content).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def pixels_digest(pixels: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("<")).data).hexdigest()[:16]


def has_seal(path: str) -> bool:
    """Whether a JSON file is sealed, without parsing the image that may be embedded in its middle."""
    try:
        with Path(path).open("rb") as file:
            start = file.read(_END_BYTES)
            file.seek(max(0, file.seek(0, os.SEEK_END) - _END_BYTES))
            ends = start, file.read()
    except OSError:
        return False
    mark = f'"{KEY}"'.encode()
    return any(mark in end.replace(b"\0", b"") for end in ends)  # UTF-16 too.
