"""Where an export goes, in which format, and what it must not replace."""

import json
import zipfile
from collections.abc import Collection
from pathlib import Path

import safetensors

from segcli.checkpoint import BEST, LAST
from segcli.errors import UserError
from segcli.files import expand_home

FORMATS = ("onnx", "pt2", "safetensors")


def resolve(checkpoint: Path, out: Path | None, format: str | None, variant: str = "") -> tuple[Path, str]:
    """The file to write and its format. Each follows from the other where only one is given.

    `variant` ends the default name, so that such a file does not replace the plain one.
    """
    if format not in (None, *FORMATS):
        raise UserError(f"There is no format {format}. Choose from {', '.join(FORMATS)}.")
    out = checkpoint.parent if out is None else expand_home(out)
    if out.is_dir():
        format = format or "onnx"
        out = out / _default_name(checkpoint, format, variant)
    suffix = out.suffix[1:].lower()
    if format is None and suffix not in FORMATS:
        raise UserError(
            f"--out {out} names no format. End it in .onnx, .pt2 or .safetensors, or add --format."
        )
    format = format or suffix
    if _is_checkpoint(out, checkpoint):
        raise UserError(
            f"{out} is a checkpoint, which export never overwrites. Give another name with --out."
        )
    if suffix != format and suffix in FORMATS:
        raise UserError(
            f"--out {out} names another format. For --format {format}, use {out.with_suffix('.' + format)}."
        )
    require_replaceable(out, format)
    return out, format


def require_replaceable(path: Path, format: str) -> None:
    """Only an earlier export is, whose metadata marks it as segcli's."""
    if path.exists() and "segcli.format" not in _metadata(path, format):
        raise UserError(
            f"{path} exists, and is not an earlier export of segcli. Move it, or choose another --out."
        )


def _metadata(path: Path, format: str) -> Collection[str]:
    """The keys of a file's metadata. Nothing in the file is run."""
    try:
        if format == "onnx":
            import onnx

            return [entry.key for entry in onnx.load_from_string(path.read_bytes()).metadata_props]
        if format == "pt2":
            with zipfile.ZipFile(path) as archive:
                (name,) = (name for name in archive.namelist() if name.endswith("/extra/metadata.json"))
                return list(json.loads(archive.read(name)))
        with safetensors.safe_open(path, "pt") as reader:
            return reader.metadata() or {}
    except Exception:  # The readers' exceptions share no base class.
        return ()


def _default_name(checkpoint: Path, format: str, variant: str) -> str:
    stem = "model" if checkpoint.name == BEST else checkpoint.stem
    return f"{stem}-weights.safetensors" if format == "safetensors" else f"{stem}{variant}.{format}"


def _is_checkpoint(path: Path, checkpoint: Path) -> bool:
    # By name as well: the file may be damaged, or a run that is still going may not have saved it yet.
    if path.name in (BEST, LAST) and path.parent.resolve() == checkpoint.parent.resolve():
        return True
    return "segcli" in _metadata(path, "safetensors")
