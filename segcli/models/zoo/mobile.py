"""A SegNet on a MobileNet encoder, shaped by what is quick in onnxruntime and in 8 bits."""

from collections import OrderedDict
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from segcli.config.model import ModelConfig
from segcli.errors import UserError
from segcli.models.base import CoarseOutput, Cost, Normalize, Outputs, SegNet
from segcli.models.block import AddEnlarged, Classifier, ConvBlock, DecoderBlock, EncoderBlock
from segcli.models.geometry import Geometry
from segcli.models.initialisation import scale_filters, set_gains, start_as_blur
from segcli.models.pooling import Pooling
from segcli.models.pretrained import create_encoder

STRIDES = (2, 4, 8, 16, 32)  # of the encoder's parts
FULL_SIZE_WIDTH = 16
REACH = 288


class Mobile(SegNet):
    """The coarse maps say what is there, and are joined by interpolation. Unpooling then places the edges."""

    encoder: nn.Sequential

    def __init__(self, config: ModelConfig, normalize: Normalize, num_classes: int) -> None:
        super().__init__(normalize, num_classes)
        assert config.widths is not None and config.output_stride is not None
        self.encoder, channels = _by_stride(create_encoder(config, self.in_channels), config)
        channels[1] = self.in_channels
        widths = {1: FULL_SIZE_WIDTH, **dict(zip(STRIDES, config.widths, strict=False))}

        self.bottom = ConvBlock([channels[32], widths[16]], 1)
        self.joins = nn.ModuleList(ConvBlock([channels[stride], widths[stride]], 1) for stride in (16, 8))
        self.context = nn.ModuleList(ConvBlock([widths[stride], widths[8]], 3) for stride in (16, 8))

        self.strides = [stride for stride in (4, 2, 1) if stride >= config.output_stride]
        levels = [widths[stride] for stride in (8, *self.strides)]
        pooling, addition = Pooling(config.pool), bool(config.encoder_addition)
        self.laterals = nn.ModuleList(
            EncoderBlock(
                ConvBlock([channels[stride], widths[stride]], 3 if stride == 1 else 1),
                pooling,
                keep_features=addition,
            )
            for stride in self.strides
        )
        # Without addition only their argmax is used, which has no gradient.
        self.laterals.requires_grad_(addition)
        self.narrow = nn.ModuleList(ConvBlock(step, 1, relu=False) for step in pairwise(levels))
        self.decoder = nn.ModuleList(DecoderBlock(ConvBlock([width] * 2, 3), pooling) for width in levels[1:])
        self.coarse_classifiers = nn.ModuleList(Classifier(width, num_classes) for width in levels[:-1])
        self.classifier = Classifier(levels[-1], num_classes)
        self.add_enlarged = AddEnlarged()

        last = config.output_stride
        self.coarse_outputs = [
            CoarseOutput(widths[8], 16 // last),
            *(CoarseOutput(None, 2 * stride // last) for stride in self.strides),
        ]
        self.geometry = Geometry(last, 0, max(STRIDES), REACH)
        self.cost = Cost(max(channels[2] // 4, levels[-1] // last**2), fusable=False)
        for part in (self.bottom, self.joins, self.context, self.laterals, self.narrow, self.decoder):
            scale_filters(part, 0.5)  # Before batch norm, smaller weights only learn faster.
        set_gains(self.laterals, 0.5)
        set_gains(self.joins[-1], 0.5)
        set_gains(self.narrow, 2)
        start_as_blur(self.decoder)

    def tuned_by_muon(self) -> set[Tensor]:
        layers = self.encoder.modules()
        return {layer.weight for layer in layers if isinstance(layer, nn.Conv2d) and layer.groups == 1}

    def outputs(self, image: Tensor, features: Tensor | None = None) -> Outputs:
        maps = {1: (x := self.normalize(image))}
        # The parts before the finest map that the decoder reads run as one, which need not store theirs.
        first = STRIDES.index(max(self.geometry.stride, 2)) + 1
        for stride, part in zip(
            STRIDES[first - 1 :], (self.encoder[:first], *self.encoder[first:]), strict=True
        ):
            maps[stride] = x = part(x)

        middle = self.context[0](self.add_enlarged(self.joins[0](maps[16]), self.bottom(maps[32])))
        x = self.context[1](self.add_enlarged(self.joins[1](maps[8]), middle))
        logits = [self.coarse_classifiers[0](x)]
        heads: list[Any] = [*self.coarse_classifiers[1:], self.classifier]
        for stride, lateral, narrow, stage, head in zip(
            self.strides, self.laterals, self.narrow, self.decoder, heads, strict=True
        ):
            _, switches = lateral(maps[stride])
            if head is self.classifier:
                own = stage(narrow(x), switches, head)
            else:
                own = head(x := stage(narrow(x), switches))
            # A narrow stage cannot carry every class, so it only corrects the coarser logits.
            logits.append(self.add_enlarged(own, logits[-1]))
        return Outputs(logits.pop(), [middle, *logits] if self.training else [])


def _by_stride(net: Any, config: ModelConfig) -> tuple[nn.Sequential, dict[int, int]]:
    """timm's layers in one part for each stride, and the channels that each part gives."""
    from timm.models._efficientnet_blocks import ConvBnAct

    if not all(hasattr(net, name) for name in ("conv_stem", "bn1", "blocks")):
        raise _no_mobilenet(config)
    stages = [nn.Sequential(net.conv_stem, net.bn1, getattr(net, "act1", nn.Identity())), *net.blocks]
    if isinstance(stages[-1][-1], ConvBnAct):
        stages.pop()  # It only widens the last map for ImageNet's classifier.
    parts: dict[int, nn.Sequential] = {}
    channels, size = {}, 2 * max(STRIDES)
    x = torch.zeros(1, net.conv_stem.in_channels, size, size)
    for stage in stages:
        with torch.no_grad():
            x = stage.eval()(x)
        stride = size // x.shape[-1]
        parts.setdefault(stride, nn.Sequential()).extend(stage)
        channels[stride] = x.shape[1]
    if tuple(parts) != STRIDES:
        raise _no_mobilenet(config)
    encoder = nn.Sequential(
        OrderedDict((f"stage{number}", part) for number, part in enumerate(parts.values(), 1))
    )
    _split_norms(encoder)
    return encoder.train(), channels


def _split_norms(module: nn.Module) -> None:
    """timm's batch norm holds its activation, which neither our kernels nor SyncBatchNorm know of."""
    from timm.layers import BatchNormAct2d

    for name, child in module.named_children():
        if isinstance(child, BatchNormAct2d):
            norm = nn.BatchNorm2d(child.num_features, child.eps)
            norm.load_state_dict(child.state_dict())
            setattr(module, name, nn.Sequential(norm, child.act))
        else:
            _split_norms(child)


def _no_mobilenet(config: ModelConfig) -> UserError:
    return UserError(
        f"model.encoder={config.encoder} is not of timm's MobileNet or EfficientNet family. "
        f"Use one such as {config.card.defaults['encoder']}, or choose another model."
    )
