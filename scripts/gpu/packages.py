"""Works out which of segcli's dependencies another machine lacks, and fetches them for it."""

import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Collection
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from segcli.errors import JobError, UserError

WITH_TORCH = ("torch", "filelock", "fsspec", "jinja2", "networkx", "sympy", "typing-extensions")
# They would not fit, and the GPU check needs none of them.
LEFT_OUT = (
    "onnx",
    "onnxscript",
    "onnxruntime",
    "rasterio",
    "starlette",
    "uvicorn",
    "imagecodecs",
    "pycocotools",
    "pyproj",
    "hf-xet",
)
UNUSED = ("numpy/**/tests", "scipy/**/tests", "skimage/**/tests", "skimage/data", "shapely/tests")


def listed_in(freeze: Path) -> set[str]:
    names = re.findall(r"^\w[\w.-]*", freeze.read_text(errors="replace"), re.MULTILINE)
    if "torch" not in names:
        raise UserError(
            f"{freeze} does not list torch. Give --has the output of `pip freeze` on that machine."
        )
    return set(map(canonicalize_name, names))


def missing(pyproject: Path, skipped: Collection[str], python: str, torch: Version) -> list[str]:
    """`name==version` as installed here. What only the `skipped` packages need is skipped too."""
    needs = tomllib.loads(pyproject.read_text())["project"]["dependencies"]
    machine = {"python_version": python, "python_full_version": python, "sys_platform": "linux", "extra": ""}
    versions: dict[str, str] = {}
    for need in map(Requirement, needs):  # The list grows as packages are found.
        name = canonicalize_name(need.name)
        if name in (*skipped, *versions) or (need.marker and not need.marker.evaluate(machine)):
            continue
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            raise UserError(f"{name} is not installed here. Install it, to settle its version.") from None
        needs += metadata.requires(name) or []
    if "torchvision" in versions:  # Each release is built for one torch: 0.26 for 2.11.
        versions["torchvision"] = f"0.{torch.minor + 15}.{torch.micro}"
    return [f"{name}=={version}" for name, version in sorted(versions.items())]


def install(pins: list[str], folder: Path, python: str, processor: str) -> None:
    """Unpacked into `folder`, so that the other machine needs no pip."""
    folder.mkdir()
    if not pins:
        return
    tags = ["manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(17, 29))]
    target = [f"--python-version={python}", *(f"--platform={tag}_{processor}" for tag in tags)]
    with tempfile.TemporaryDirectory() as wheels:
        # Some pure packages are published only as source, which pip will not build for another machine.
        if pure := list(filter(_is_pure, pins)):
            _pip("wheel", f"--wheel-dir={wheels}", *pure)
        _pip("install", f"--target={folder}", f"--find-links={wheels}", "--no-compile", *target, *pins)
    for unused in [found for pattern in UNUSED for found in folder.glob(pattern)]:
        shutil.rmtree(unused, ignore_errors=True)


def _is_pure(pin: str) -> bool:
    return "-none-any" in (metadata.distribution(pin.partition("==")[0]).read_text("WHEEL") or "")


def _pip(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", *arguments, "--no-deps", "--quiet"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise JobError(f"pip cannot fetch the packages. Check the network and --python.\n{finished.stderr}")
