"""A narrow SegNet decoder on a timm feature-pyramid encoder."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segcli.config.model import ModelConfig
from segcli.errors import UserError
from segcli.models.base import CoarseOutput, Cost, Normalize, Outputs, SegNet
from segcli.models.block import Classifier, ConvBlock, DecoderBlock, EncoderBlock
from segcli.models.geometry import Geometry
from segcli.models.initialisation import CLASSIFIER_GAIN, scale_filters, set_gains, start_as_blur
from segcli.models.pooling import Pooling
from segcli.models.pretrained import create_encoder

STRIDES = (2, 4, 8, 16, 32)  # what the entries of `model.widths` belong to
FULL_SIZE_WIDTH = 16
# ResNet-18 and the decoder see about this far. Deeper encoders see further, but faintly.
REACH = 288


class PyramidSegNet(SegNet):
    """Each encoder map is narrowed and pooled for its argmax; the decoder unpools by it and adds the map."""

    def __init__(self, config: ModelConfig, normalize: Normalize, num_classes: int) -> None:
        super().__init__(normalize, num_classes)
        assert config.widths is not None and config.output_stride is not None
        encoder = create_encoder(config, self.in_channels)
        # The image itself is the map at stride 1, unless the encoder has one.
        strides = [1, *encoder.feature_info.reduction()]
        channels = [self.in_channels, *encoder.feature_info.channels()]
        index_of = {stride: index for index, stride in enumerate(strides)}
        widths = {1: FULL_SIZE_WIDTH, **dict(zip(STRIDES, config.widths, strict=True))}
        used = [stride for stride in widths if config.output_stride <= stride <= max(strides)]
        if len(used) < 2 or not set(used) <= set(strides):
            raise UserError(
                f"model.encoder={config.encoder} gives maps at strides {strides[1:]}, but "
                f"model.output_stride={config.output_stride} needs one at every doubling from there. "
                "Raise model.output_stride, or choose another encoder."
            )
        self.maps = [index_of[stride] for stride in used]
        self.multiple = 1 if _rounds_up(encoder, self.in_channels, strides[1:]) else used[-1]
        self.encoder = encoder

        def narrowing(stride: int) -> ConvBlock:
            return ConvBlock([channels[index_of[stride]], widths[stride]], 1 if index_of[stride] else 3)

        pooling, addition = Pooling(config.pool), bool(config.encoder_addition)
        self.bottom = narrowing(used[-1])
        self.laterals, self.narrow, self.decoder = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for coarse, fine in pairwise(reversed(used)):
            self.laterals.append(EncoderBlock(narrowing(fine), pooling, keep_features=addition))
            self.narrow.append(ConvBlock([widths[coarse], widths[fine]], 1, relu=False))
            self.decoder.append(DecoderBlock(ConvBlock([widths[fine]] * 2, 3), pooling))
        # Without addition only their argmax is used, which has no gradient.
        self.laterals.requires_grad_(addition)
        self.classifier = Classifier(widths[used[0]], num_classes)
        self.geometry = Geometry(config.output_stride, 0, used[-1], REACH)
        self.coarse_outputs = [CoarseOutput(widths[stride], stride // used[0]) for stride in used[-2:0:-1]]
        # Later stages double their channels but quarter their pixels, so the first map is the largest.
        first = next(layer for layer in encoder.modules() if isinstance(layer, nn.Conv2d))
        self.cost = Cost(first.out_channels // math.prod(first.stride), pooling.fusable)
        self.adds_maps = addition
        self._favour_the_deep_path()

    def _favour_the_deep_path(self) -> None:
        """Start with the deep features passing through, rather than drowned out by the added maps."""
        for part in (self.bottom, self.laterals, self.narrow, self.decoder):
            scale_filters(part, 0.5)  # before batch norm, smaller weights only learn faster
        set_gains(self.laterals, 0.3)
        set_gains(self.narrow, 2)
        start_as_blur(self.decoder)
        set_gains(self.decoder[-1], 2)
        scale_filters(self.classifier, CLASSIFIER_GAIN)

    def freeze(self, parts: Sequence[str]) -> None:
        super().freeze(parts)
        *earlier, last = dict(self.encoder.named_children())
        follows_a_map = earlier and earlier[-1] in getattr(self.encoder, "return_layers", ())
        if last in parts and self.adds_maps and follows_a_map:
            # The layers before it still learn through the map that the decoder adds.
            self.encoder.get_submodule(last).register_forward_pre_hook(lambda _, inputs: inputs[0].detach())

    def outputs(self, image: Tensor, features: Tensor | None = None) -> Outputs:
        x = self.normalize(image)
        height, width = x.shape[2:]
        if self.multiple > 1:
            x = F.pad(x, (0, -width % self.multiple, 0, -height % self.multiple), mode="replicate")
        pyramid = [x, *self.encoder(x)]
        maps = [pyramid[index] for index in self.maps]

        x, coarse = self.bottom(maps.pop()), []
        for lateral, narrow, stage in zip(self.laterals, self.narrow, self.decoder, strict=True):
            _, switches = lateral(maps.pop())
            x = stage(narrow(x), switches, None if maps else self.classifier)
            if self.training and maps:
                coarse.append(x)

        if self.multiple > 1:
            x = x[..., : self.geometry.outputs(height), : self.geometry.outputs(width)]
        return Outputs(x, coarse)


def _rounds_up(encoder: nn.Module, in_channels: int, strides: list[int]) -> bool:
    """Whether the encoder halves odd sizes as ceil-mode pooling does. Others need a padded input."""
    size = 2 * max(strides) + 1
    encoder.eval()
    try:
        with torch.no_grad():
            maps = encoder(torch.zeros(1, in_channels, size, size))
    except (RuntimeError, AssertionError):
        return False
    finally:
        encoder.train()
    return [found.shape[-1] for found in maps] == [-(-size // stride) for stride in strides]
