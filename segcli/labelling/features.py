"""A frozen encoder's features, shared with training and kept from one round to the next."""

from torch import Tensor

from segcli import checkpoint, devices
from segcli.config import Config
from segcli.data import Split
from segcli.errors import UserError
from segcli.models.base import SegNet
from segcli.models.vit import VitEncoder
from segcli.training.features import cache as feature_cache
from segcli.training.learning.learner import cpu_has_bfloat16
from segcli.training.planning import recipe

CACHE_SHARE = 0.6  # More would push out what training needs, and then this command's own first images.


def pretrained_model(config: Config, split: Split) -> SegNet:
    """The model that training would start from. Only its encoder is of use."""
    config = recipe.complete(config, recipe.scaled_sizes(split, split.spec), 1)
    model = checkpoint.build_model(config, split.spec, pretrained=True)
    if model.feature_stride is None:
        raise UserError(f"model={config.model.name} has no features that can be audited with. Leave it out.")
    model.eval().requires_grad_(False).to(devices.pick(config.device))
    cache_features(model, config)
    return model


def cache_features(model: SegNet, config: Config) -> None:
    """Serves the features as training does, so that each finds the other's. A GPU is quicker without."""
    if model.feature_stride is None or not model.normalize.mean.is_cpu:
        return
    assert isinstance(model.encoder, VitEncoder)
    if config.train.precision == "auto" and cpu_has_bfloat16():
        model.prefer_bfloat16()
    cache = feature_cache.FeatureCache(model.encoder, model.feature_stride)
    room = CACHE_SHARE * feature_cache.CAP_BYTES

    def features(images: Tensor) -> Tensor:
        nonlocal room
        room -= len(images) * cache.size_of(*images.shape[2:])
        return cache(images) if room > 0 else cache.encoder(images)

    model.feature_cache = features
