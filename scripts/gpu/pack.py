"""Pack segcli, the packages that a machine lacks and a slice of data, to run there without a network."""

import argparse
import lzma
import platform
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from packaging.version import Version

from segcli.config import compose
from segcli.data import open_dataset
from segcli.errors import JobError, UserError
from segcli.files import atomic_write

from . import packages
from .data_slice import write_slice

ROOT = Path(__file__).parents[2]
FOLDERS = ("segcli", "kernels", "conf", "scripts", "tests", "docs")
FILES = ("pyproject.toml", "README.md", "LICENSE")
NAME = "segcli-pack"
# With gzip, the packages alone would not fit. Most of their bytes are machine code.
FILTERS = ({"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 3})


def copy_project(pack: Path, processor: str) -> None:
    foreign = () if processor == platform.machine() else ("*.so",)
    for name in FOLDERS:
        shutil.copytree(ROOT / name, pack / name, ignore=shutil.ignore_patterns("__pycache__", *foreign))
    for name in FILES:
        shutil.copy(ROOT / name, pack)
    for name in ("kernels", "conf"):  # where an install would put them
        (pack / "segcli" / name).symlink_to(f"../{name}")


def append(file: Path, folder: Path, name: str, last: bool) -> None:
    """One tar archive runs through several xz streams, so that nothing is compressed twice."""
    with lzma.open(file, "ab", filters=FILTERS) as stream:
        tar = tarfile.TarFile(fileobj=stream, mode="w")
        tar.add(folder, name)
        if last:
            tar.close()


def room_left(file: Path, megabytes: float) -> int:
    if (size := file.stat().st_size) > megabytes * 1e6:
        raise UserError(
            f"The pack would take {size / 1e6:.1f} MB, over the {megabytes:g} allowed. "
            "Raise --megabytes, or add less."
        )
    return int(megabytes * 1e6) - size


def make(options: argparse.Namespace) -> None:
    dataset = None
    for file in (options.has, *options.add):
        if file and not file.is_file():
            raise UserError(f"{file} is not a file. --has and --add each take one.")
    if options.data:
        dataset = open_dataset(compose(options.settings, data_dir=options.data).data)
    present = packages.listed_in(options.has) if options.has else packages.WITH_TORCH
    left_out = [name for name in packages.LEFT_OUT if name not in (*present, *options.also)]
    missing = packages.missing(ROOT / "pyproject.toml", {*present, *left_out}, options.python, options.torch)
    with tempfile.TemporaryDirectory() as scratch, atomic_write(options.out) as file:
        pack = Path(scratch, NAME)
        copy_project(pack, options.processor)
        packages.install(missing, pack / "site-packages", options.python, options.processor)
        print("Packages:", ", ".join(missing) or "none")
        print("Left out, unless named in --also:", ", ".join(left_out) or "none")
        for added in options.add:
            shutil.copy(added, pack)
        append(file, pack, NAME, last=not dataset)
        room = room_left(file, options.megabytes)
        if dataset:
            for name, count in write_slice(dataset, pack / "data", room).items():
                print(f"Data: {count} of {len(dataset.splits[name])} {name} images")
            append(file, pack / "data", f"{NAME}/data", last=True)
            room_left(file, options.megabytes)
    print(f"Wrote {options.out}, {options.out.stat().st_size / 1e6:.1f} MB. On the other machine:")
    print(f"  tar xf {options.out.name} && {NAME}/scripts/gpu-check")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("scripts/gpu-pack", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("settings", nargs="*", metavar="KEY=VALUE", help="how to read --data, such as data=camvid")
    add("--data", type=Path, metavar="DIR", help="fill the room that is left with images from here")
    add("--out", type=Path, default=ROOT / "dist" / f"{NAME}.tar.xz", metavar="FILE")
    add("--has", type=Path, metavar="FILE", help="the output of `pip freeze` on the other machine")
    add("--also", choices=packages.LEFT_OUT, action="append", default=[], help="pack this too (repeatable)")
    add("--add", type=Path, action="append", default=[], metavar="FILE", help="such as weights (repeatable)")
    add("--megabytes", type=float, default=60, help="the most that the pack may take (default: 60)")
    add("--python", default="3.12", help="the other machine's version (default: 3.12)")
    add("--torch", type=Version, default="2.11", help="the other machine's version (default: 2.11)")
    add("--processor", choices=("x86_64", "aarch64"), default="x86_64")
    options = parser.parse_intermixed_args(arguments)
    if options.settings and not options.data:
        parser.error(f"{options.settings[0]} needs --data")
    try:
        make(options)
    except (UserError, JobError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
