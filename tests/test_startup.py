"""Importing timm without torch's compiler leaves torch as it was."""

import subprocess
import sys

IMPORTING = """
import importlib, sys, torch
from segcli import startup

real, disable, seen = importlib.import_module, torch.compiler.disable, []

def importing(name, package=None):
    if name != "timm":
        return real(name, package)
    stand_in = sys.modules["torch._dynamo.utils"]
    seen.extend([stand_in.counters, stand_in.counters])

importlib.import_module = importing
startup.CHECKED_TORCH = "0.0."
startup.import_timm_without_compiler()
assert not seen

startup.CHECKED_TORCH = torch.__version__
startup.import_timm_without_compiler()
assert seen[0] is seen[1] is sys.modules["torch._dynamo.utils"].counters
assert torch.compiler.disable is disable
from torch.nn.attention.flex_attention import flex_attention
"""


def test_another_torch_is_left_alone_and_a_timm_that_needs_the_compiler_gets_it():
    subprocess.run([sys.executable, "-c", IMPORTING], check=True)
