"""Settings: their schema, and how they are read. Nothing here imports torch."""

from segcli.config.layers import amend, compose, flatten, from_saved, to_yaml
from segcli.config.schema import AugmentConfig, Config, LossConfig, TrainConfig

__all__ = [
    "AugmentConfig",
    "Config",
    "LossConfig",
    "TrainConfig",
    "amend",
    "compose",
    "flatten",
    "from_saved",
    "to_yaml",
]
