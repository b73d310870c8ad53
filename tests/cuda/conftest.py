import importlib.util
import os

# These need the stand-in driver and the sanitizers, which scripts/gpu-check --emulate sets up.
collect_ignore = [] if "SEGCLI_EMULATOR" in os.environ else ["emulated"]
if not importlib.util.find_spec("cuda"):
    collect_ignore.append("test_compiler.py")
