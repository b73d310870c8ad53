"""Cellpose's _seg.npy: a pickled dictionary, whose `masks` holds a number for each cell."""

import io
import pickle
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from segcli.data.classes.masks import RawMask
from segcli.data.formats import records
from segcli.data.formats.painting import Drawn
from segcli.data.formats.records import MalformedError, Size
from segcli.data.io.decoding import Decoding
from segcli.data.io.text import read_bytes
from segcli.data.limits import MAX_ANNOTATION_BYTES

SIGN = re.compile(r"^.NUMPY.{0,20}'descr': '\|O'", re.DOTALL)


class _Inert:
    """Stands for every class and function that a pickle names, so that none of them runs."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Inert", (_Inert,), {})  # A class of its own, since a pickle can also alter one.


def _masks(content: bytes) -> np.ndarray:
    start = 10 + int.from_bytes(content[8:10], "little")
    # An array's state is its version, shape, type, order and content.
    (saved,) = _Unpickler(io.BytesIO(content[start:])).load().state[4]
    _, shape, kind, by_columns, pixels = saved["masks"].state
    code, byte_order = kind.arguments[0], kind.state[1]
    if not re.fullmatch("[<>|][buif][1248]", byte_order + code):
        raise ValueError
    return np.frombuffer(pixels, byte_order + code).reshape(shape, order="F" if by_columns else "C")


def draw(path: str, size: Size, how: Decoding) -> Iterator[Drawn]:
    content = read_bytes(path, MAX_ANNOTATION_BYTES)
    try:
        masks = _masks(content)
    except Exception:  # A damaged pickle can raise anything.
        raise MalformedError("not a file of Cellpose's with `masks` in it") from None
    yield RawMask(records.label_map(masks[0] if masks.shape[:-2] == (1,) else masks, size), numbered=True)
