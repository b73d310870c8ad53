"""The settings of the commands that use a frozen encoder, but train nothing."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from segcli.config import Config, compose
from segcli.errors import UserError


def settings(command: str, data: Path, overrides: Sequence[str]) -> Config:
    config = compose(["model=dinov2", *overrides], data_dir=data)
    for override in overrides:
        if override.lstrip("+").partition("=")[0].partition(".")[0] not in ("data", "model", "device"):
            raise UserError(f"{override} has no effect on {command}, which takes data.*, model.* and device.")
    # All images are taken together, so no split is drawn.
    return replace(config, data=replace(config.data, cache_mb=0, val_share=0, fold=None))
