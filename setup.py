"""Finds the packages and builds the CPU kernels. The metadata is in pyproject.toml."""

import runpy
import sys
from pathlib import Path

from setuptools import Distribution, find_namespace_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOTS = {"segcli": "segcli", "segcli.kernels": "kernels", "segcli.conf": "conf"}


def packages() -> list[str]:
    """Every folder under the roots, with or without an `__init__.py`, so that none is dropped."""
    found = list(ROOTS)
    for package, folder in ROOTS.items():
        names = find_namespace_packages(folder, exclude=["cpu.lib", "cpu.lib.*"])
        found += [f"{package}.{name}" for name in names]
    return found


class BuildKernels(build_ext):
    """A compile error stops the install. Only a missing compiler falls back."""

    def run(self) -> None:
        kernels = runpy.run_path("kernels/build.py")
        folder = kernels["LIBRARY_DIR"]
        if not (self.inplace or self.editable_mode):
            folder = Path(self.build_lib, "segcli", "kernels", "cpu", "lib")
        if reason := kernels["build"](folder=folder):
            print(f"segcli will run on plain torch, which is slower: {reason}", file=sys.stderr)


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    """The libraries are loaded by ctypes, so they depend on the platform but not on Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=packages(),
    package_dir=ROOTS,
    package_data={"": ["*"]},
    distclass=NativeDistribution,
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel},
)
