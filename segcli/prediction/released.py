"""Enters the results of release 0.1.0, which kept no manifest, into one. Each mask vouched for its files."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import PngImagePlugin

from segcli.data import CLASSES_HEADER, SOFTWARE, seals

END_BYTES = 1 << 16


def intact_files(paths: Mapping[str, Path]) -> Iterator[tuple[Path, str]]:
    """Those of one image's files, by kind, that are as that release wrote them, each with its source."""
    text = png_text(paths["mask"])
    if text.get("Software") != SOFTWARE or "Source" not in text:
        return
    for kind, path in paths.items():
        with suppress(OSError, SyntaxError, ValueError, RuntimeError):
            if path.suffix == ".png":
                listed = png_text(path).get("Software") == SOFTWARE
            elif "Extras" in text:
                listed = _fingerprint(path) in text["Extras"].split()
            else:
                listed = kind in ("probabilities", "geotiff") and path.exists()
            if listed and not _is_painted_on(path):
                yield path, text["Source"]


def is_intact_collection(path: Path) -> bool:
    """Whether a file for all images shows no edit. In a table, that release could see only a new header."""
    content = path.read_bytes()
    if path.suffix == ".json":
        return hashlib.sha256(content[: content.rfind(b",")]).hexdigest().encode() in content[-80:]
    return content.startswith(CLASSES_HEADER.encode() if path.suffix == ".yaml" else b'"image",')


def png_text(path: Path) -> dict[Any, Any]:
    try:
        # Opened directly, since only the header is read and Pillow's size limit is beside the point.
        with PngImagePlugin.PngImageFile(path) as picture:
            return picture.info
    except (OSError, SyntaxError, ValueError):
        return {}


def _is_painted_on(path: Path) -> bool:
    """Some editors keep a picture's text, so only its pixels can tell."""
    if path.suffix == ".tif":
        with tifffile.TiffFile(path) as tiff:
            seal = tiff.pages.first.description
            return bool(seal) and seals.pixels_digest(tiff.asarray()) not in seal
    seal = png_text(path).get(seals.KEY, "")
    return bool(seal) and seals.pixels_digest(np.asarray(PngImagePlugin.PngImageFile(path))) not in seal


def _fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        if path.suffix.endswith("json"):
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
        start, length = file.read(END_BYTES), file.seek(0, os.SEEK_END)
        file.seek(max(0, length - END_BYTES))
        return hashlib.sha256(b"%d" % length + start + file.read()).hexdigest()[:16]
