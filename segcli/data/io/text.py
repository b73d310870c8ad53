"""Reads text, JSON and YAML as editors and spreadsheets save them, within the limits."""

import base64
import binascii
import csv
import json
import re
from pathlib import Path
from typing import Any

import yaml

from segcli.config.values import parse_yaml
from segcli.data.limits import MAX_ANNOTATION_BYTES, MAX_TABLE_BYTES
from segcli.errors import UserError

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))
_MAX_YAML_VALUES = 1_000_000


def read_text(path: str, limit: int = MAX_ANNOTATION_BYTES) -> str:
    import charset_normalizer

    # No threshold: run lengths and base64 are text, however little they look like language.
    matches = charset_normalizer.from_bytes(
        read_bytes(path, limit), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100
    )
    # Any bytes are cp1252, but few are UTF-8 by chance.
    match = next((match for match in matches if "utf_8" in match.could_be_from_charset), matches.best())
    if match is None:
        raise UserError(f"{path}: not text in a known encoding. Save it as UTF-8.")
    return str(match)


def read_bytes(path: str, limit: int) -> bytes:
    try:
        size = Path(path).stat().st_size
        if size > limit:
            raise UserError(
                f"{path}: {size >> 20:,} MiB is past the limit of {limit >> 20:,} MiB for such a file. "
                "Divide it into smaller files."
            )
        return Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}).") from None


def head(path: str, size: int = 4096) -> str:
    """The start of a file, to tell what kind it is."""
    try:
        with Path(path).open("rb") as file:
            start = file.read(size)
    except OSError:
        return ""
    return start.decode(json.detect_encoding(start), "replace")


def lines_of(text: str) -> list[str]:
    return re.split(r"\r*\n|\r", text.translate(_INVISIBLE).replace("\xa0", " "))


def read_lines(path: str, limit: int = MAX_ANNOTATION_BYTES) -> list[str]:
    return lines_of(read_text(path, limit))


def cells_of(line: str, delimiter: str = "") -> list[str]:
    delimiter = delimiter or next((mark for mark in "\t;,|" if mark in line), ",")
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []


def read_json(path: str, limit: int = MAX_ANNOTATION_BYTES) -> Any:
    text = read_text(path, limit).strip("\ufeff\x1a")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid JSON ({error}). Mend it or export it again.") from None


def read_yaml(path: str) -> Any:
    """Every scalar stays text, so that the class names `no` and `010` survive."""
    text = "\n".join(read_lines(path, MAX_TABLE_BYTES))
    try:
        if _unfolded_size(yaml.compose(text, yaml.BaseLoader), {}) > _MAX_YAML_VALUES:
            raise UserError(f"{path}: its aliases unfold to over a million values. Write the values out.")
        return parse_yaml(text)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or getattr(error, "reason", "nested too deeply")
        raise UserError(f"{path}{where}: not valid YAML ({cause}). Mend that line.") from None


def _unfolded_size(node: Any, sizes: dict[int, int]) -> int:
    """The number of values, counting an alias each time that it is used."""
    if id(node) not in sizes:
        parts = node.value if isinstance(node, yaml.CollectionNode) else node if type(node) is tuple else ()
        sizes[id(node)] = 1 + sum(_unfolded_size(part, sizes) for part in parts)
    return sizes[id(node)]


def embedded_image(path: str) -> bytes:
    """The copy of its image that a LabelMe file holds."""
    try:
        return base64.b64decode(read_json(path)["imageData"])
    except (KeyError, TypeError, binascii.Error):
        raise UserError(f"{path}: its embedded image is damaged. Put the image beside the file.") from None
