"""Check the CUDA kernels against the reference: on a GPU, or on the CPU under sanitizers."""

import argparse
import importlib.util
import sys

from . import on_gpu
from .faults import FAULTS


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__, allow_abbrev=False)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--emulate", action="store_true", help="compile for four GPUs, and run on the CPU")
    mode.add_argument("--count", action="store_true", help="count the instructions of 2×2 pooling")
    mode.add_argument("--only", choices=on_gpu.PARTS, action="append", help="run this part (repeatable)")
    parser.add_argument("--plant", choices=FAULTS, help="emulate a faulty copy: the run must then fail")
    options = parser.parse_args()
    if options.plant and not options.emulate:
        parser.error("--plant needs --emulate")
    if not (options.emulate or options.count):
        return on_gpu.run(options.only or list(on_gpu.PARTS))
    if not importlib.util.find_spec("cuda"):
        sys.exit("error: this needs NVRTC and cuda.bindings, which come with torch's Linux CUDA build.")
    from . import emulate, instructions

    return instructions.report() if options.count else emulate.run(options.plant)


if __name__ == "__main__":
    sys.exit(main())
