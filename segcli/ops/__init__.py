"""SegNet's layers and losses as functions. `docs/layers.md` defines each."""

from segcli.ops._pixel_loss import check_labels
from segcli.ops.avg_pooling import avg_pool
from segcli.ops.losses import cross_entropy, focal_loss, spatial_nll
from segcli.ops.max_pooling import max_pool, unpool
from segcli.ops.normalization import lrn
from segcli.ops.targets import adjust_target

__all__ = [
    "adjust_target",
    "avg_pool",
    "check_labels",
    "cross_entropy",
    "focal_loss",
    "lrn",
    "max_pool",
    "spatial_nll",
    "unpool",
]
