"""Choosing the device that a job runs on, and making it compute what a CPU would."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from segcli import console
from segcli.errors import UserError


def available() -> list[str]:
    """The usable devices, best first. MPS has never been checked, so it must be asked for."""
    unusable = unusable_gpus()
    gpus = [name for name in _gpus() if name not in unusable]
    return [*gpus, "cpu", *(["mps"] if torch.backends.mps.is_available() else [])]


def unusable_gpus() -> dict[str, str]:
    """The GPUs that torch lists although it can run nothing on them, each with the reason."""
    targets = torch.cuda.get_arch_list()
    if torch.version.hip or not targets:
        return {}
    reasons = {}
    for index, name in enumerate(_gpus()):
        major, minor = torch.cuda.get_device_capability(index)
        if not any(_runs_on(target, major, minor) for target in targets):
            reasons[name] = (
                f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(index)} "
                f"(sm_{major}{minor}), only for {', '.join(targets)}; install a build of torch that has"
            )
    return reasons


def pick(name: str = "auto") -> torch.device:
    if name == "cpu":  # Asking about GPUs would start their driver.
        return torch.device(name)
    found, unusable = available(), unusable_gpus()
    chosen = {"auto": found[0], "cuda": "cuda:0"}.get(name, name)
    if chosen not in found:
        raise UserError(
            f"device={name} is not available here: {unusable.get(chosen, '`segcli info` says why')}. "
            f"Use auto or one of: {', '.join(found)}."
        )
    if name == "auto" and "cuda:0" in unusable:
        console.warn(f"Using {chosen}, since {unusable['cuda:0']}.")
    return torch.device(chosen)


def in_full_float32(run: Callable[[Tensor], Tensor], device: torch.device) -> Callable[[Tensor], Tensor]:
    """`run` without TF32, to whose 10 bits of mantissa cuDNN rounds float32 inputs by default."""

    def run_without_tf32(x: Tensor) -> Tensor:
        convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
        try:
            return run(x)
        finally:
            convolutions.fp32_precision = before

    return run_without_tf32 if device.type == "cuda" else run


def _gpus() -> list[str]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [f"cuda:{index}" for index in range(count)]


def _runs_on(target: str, major: int, minor: int) -> bool:
    """NVIDIA's rules, for a target such as `sm_86`, `sm_90a` or `compute_120`."""
    built = divmod(int(re.sub(r"\D", "", target)), 10)
    if target.endswith("a"):
        return built == (major, minor)
    # The driver compiles PTX for any later GPU. Machine code serves only its own major version.
    is_ptx = target.startswith("compute_") and not target.endswith("f")
    return built <= (major, minor) and (is_ptx or built[0] == major)
