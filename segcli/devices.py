"""Choosing the device that a job runs on."""

import torch

from segcli.errors import UserError


def available() -> list[str]:
    """The usable devices, best first."""
    gpus = (
        [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    )
    return [*gpus, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]


def pick(name: str = "auto") -> torch.device:
    found = available()
    chosen = {"auto": found[0], "cuda": "cuda:0"}.get(name, name)
    if chosen not in found:
        raise UserError(
            f"device={name} is not available here; `segcli info` says why. "
            f"Use auto or one of: {', '.join(found)}."
        )
    return torch.device(chosen)
