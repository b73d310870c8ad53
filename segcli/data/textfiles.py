"""Reads text, JSON and YAML as editors and spreadsheets save them, within the limits."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from segcli.config.values import parse_yaml
from segcli.data.limits import MAX_ANNOTATION_BYTES, MAX_NESTING, MAX_TABLE_BYTES
from segcli.errors import UserError

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))
_JSON_STRING = re.compile(rb'"[^"]*"')
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def decode_text(content: bytes) -> str:
    """Unicode in any of its forms, or else Windows-1252, in which Excel saves CSV."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")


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
    return lines_of(decode_text(read_bytes(path, limit)))


def too_deep(path: str) -> UserError:
    return UserError(f"{path}: nested past the limit of {MAX_NESTING} levels. Export it again.")


def json_depth(text: str) -> int:
    unescaped = text.encode("utf-8", "replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = _JSON_STRING.sub(b"", unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b""))
    codes = np.frombuffer(brackets.replace(b'"', b""), np.uint8)
    steps = np.where((codes == ord("[")) | (codes == ord("{")), np.int8(1), np.int8(-1))
    return int(steps.cumsum(dtype=np.int32).max(initial=0))


def read_json(path: str, limit: int = MAX_ANNOTATION_BYTES) -> Any:
    text = decode_text(read_bytes(path, limit)).strip("\ufeff\x1a")
    if json_depth(text) > MAX_NESTING:
        raise too_deep(path)
    try:
        return json.loads(text)
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON ({error}). Mend it or export it again.") from None


def read_yaml(path: str) -> Any:
    """Every scalar stays text, so that the class names `no` and `010` survive."""
    text = "\n".join(read_lines(path, MAX_TABLE_BYTES))
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise too_deep(path)
        return parse_yaml(text)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or getattr(error, "reason", "unreadable")
        raise UserError(f"{path}{where}: not valid YAML ({cause}). Mend that line.") from None
