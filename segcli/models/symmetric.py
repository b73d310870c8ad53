"""SegNet as in the paper (arXiv 1511.00561): an encoder, and its mirror image as the decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segcli.config.model import ModelConfig
from segcli.models.base import CoarseOutput, Cost, Normalize, Outputs, SegNet
from segcli.models.block import Classifier, ConvBlock, DecoderBlock, EncoderBlock
from segcli.models.geometry import Geometry
from segcli.models.pooling import Pooling


class SymmetricSegNet(SegNet):
    kernel: int = 3
    depths: tuple[int, ...]  # convolutions per stage; the last entry serves any further stages
    decoder_relu: bool = True
    mirrored_classifier: bool = False  # the mirror of the first convolution gives the logits
    encoder: nn.ModuleList

    def __init__(self, config: ModelConfig, normalize: Normalize, num_classes: int) -> None:
        super().__init__(normalize, num_classes)
        assert config.widths is not None and config.output_stride is not None
        padded = config.padding == "same"
        self.pooling = pooling = Pooling(config.pool, *config.pooling)
        self.encoder, self.decoder = nn.ModuleList(), nn.ModuleList()
        self.lost: list[int] = []  # cells lost on each side by each stage and its mirror together
        self.coarse_outputs = []
        border = reach = 0

        for level, width in enumerate(config.widths):
            depth = self.depths[min(level, len(self.depths) - 1)]
            down = [config.widths[level - 1] if level else self.in_channels, *[width] * depth]
            up = down[::-1]
            if level == 0:
                up = up[:-1] if self.mirrored_classifier else [*up[:-1], width]
            scale = pooling.stride**level
            decoded = scale >= config.output_stride
            block = ConvBlock(down, self.kernel, padded=padded)
            keep_features = decoded and bool(config.encoder_addition)
            self.encoder.append(EncoderBlock(block, pooling, keep_features=keep_features))
            if decoded:
                if not self.decoder:
                    features = up[-1]
                else:
                    self.coarse_outputs.insert(0, CoarseOutput(up[-1], scale // config.output_stride))
                block = ConvBlock(up, self.kernel, padded=padded, relu=self.decoder_relu)
                self.decoder.insert(0, DecoderBlock(block, pooling))
            radius = depth * (self.kernel // 2) * (2 if decoded else 1)
            self.lost.insert(0, 0 if padded else radius)
            border += self.lost[0] * scale
            reach += (radius + pooling.window - 1 + (pooling.stride if pooling.kind == "avg" else 0)) * scale

        self.classifier = Classifier(features, num_classes, self.kernel if self.mirrored_classifier else 1)
        self.cost = Cost(config.widths[0], pooling.fusable)
        levels = len(config.widths)
        self.geometry = Geometry(
            config.output_stride, border, pooling.stride**levels, reach + 2 * config.output_stride
        )
        # Windows that overhang their padding shrink the map; this much more input makes up for it.
        overhang = max(pooling.window - 2 * pooling.padding - pooling.stride, 0)
        self.slack = overhang * sum(pooling.stride**level for level in range(levels))

    def outputs(self, image: Tensor, features: Tensor | None = None) -> Outputs:
        x = self.normalize(image)
        height, width = x.shape[2:]
        border = self.geometry.border
        if border and not torch.compiler.is_exporting() and min(height, width) <= 2 * border:
            raise ValueError(
                f"With padding=valid this model needs at least {2 * border + 1} pixels each way, "
                f"not {height}×{width}. Pad the image, or use padding=same."
            )
        if self.slack:
            x = F.pad(x, (0, self.slack, 0, self.slack), mode="replicate")

        stack = []
        for stage in self.encoder:
            x, switches = stage(x)
            stack.append(switches)

        trimmed, coarse = 0, []
        for stage, lost in zip(self.decoder, self.lost, strict=False):
            head = self.classifier if stage is self.decoder[-1] else None
            x = stage(x, stack.pop().trimmed(trimmed, self.pooling.stride), head)
            trimmed = trimmed * self.pooling.stride + lost
            if self.training and head is None:
                coarse.append(x)

        if not self.pooling.tiles:
            x = x[..., : self.geometry.outputs(height), : self.geometry.outputs(width)]
        return Outputs(x, coarse)
