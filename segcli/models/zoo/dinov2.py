"""A SegNet decoder on DINOv2's features (arXiv 2304.07193), with a small detail path."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segcli.config.model import DEFAULT_PATCH, ModelConfig
from segcli.models.base import CoarseOutput, Cost, Normalize, Outputs, SegNet
from segcli.models.block import AddEnlarged, Classifier, ConvBlock, DecoderBlock, EncoderBlock
from segcli.models.geometry import Geometry
from segcli.models.initialisation import scale_filters, set_gains, start_as_blur
from segcli.models.pooling import Pooling
from segcli.models.pretrained import create_transformer
from segcli.models.vit import STAGES, Standardise, VitEncoder, grid_stride

FULL_SIZE_WIDTH = STEM_WIDTH = 16
FEATURE_WIDTH = 128
# Attention spans a whole window, but what lies further away than this changes few pixels.
REACH = 96
# A transformer forgets what it knows at the rates that suit a convolutional encoder.
TUNING_SHARE, SHARE_PER_STAGE = 0.03, 0.6
MAX_BAND_GROUPS = 4  # Each group of three bands costs a pass of the encoder.


class Dinov2(SegNet):
    """The features say what is there. The detail path's argmaxes and maps say exactly where."""

    encoder: VitEncoder
    encoder_mean: Tensor
    encoder_std: Tensor
    band_mix: Tensor | None
    margins: Tensor

    def __init__(self, config: ModelConfig, normalize: Normalize, num_classes: int) -> None:
        super().__init__(normalize, num_classes)
        assert config.widths is not None and config.output_stride is not None
        patch = config.patch or DEFAULT_PATCH
        self.feature_stride = grid = max(grid_stride(patch), 2 * config.output_stride)
        vit = create_transformer(config)
        bands = min(config.encoder_bands or self.in_channels, self.in_channels)
        groups = min(-(-bands // 3), MAX_BAND_GROUPS)
        self.encoder = VitEncoder(vit, patch, groups, grid)
        # The bands after the third fill the other groups: repeated if too few, and averaged if too many.
        mix = F.adaptive_avg_pool1d(torch.eye(bands - 3), 3 * groups - 3).T if groups > 1 else None
        self.register_buffer("band_mix", None if mix is None else mix[..., None, None], persistent=False)
        for name in ("mean", "std"):
            self.register_buffer(f"encoder_{name}", torch.tensor(vit.pretrained_cfg[name]).view(1, 3, 1, 1))

        first = config.output_stride
        by_stride = {1: FULL_SIZE_WIDTH, **dict(zip((2, 4, 8), config.widths, strict=False))}
        widths = [width for stride, width in by_stride.items() if first <= stride < grid]
        pooling, addition = Pooling(config.pool), bool(config.encoder_addition)
        self.stem = nn.Sequential(
            nn.Conv2d(self.in_channels, STEM_WIDTH, 2 * first + 1, first, first, bias=False),
            nn.BatchNorm2d(STEM_WIDTH),
            nn.ReLU(inplace=True),
        )
        self.detail = nn.ModuleList(
            EncoderBlock(ConvBlock([before, width, width], 3), pooling, keep_features=addition)
            for before, width in pairwise([STEM_WIDTH, *widths])
        )
        self.standardise = Standardise(self.encoder.out_channels)
        self.reduce = ConvBlock([self.encoder.out_channels, FEATURE_WIDTH], 1)
        self.bottom = ConvBlock([FEATURE_WIDTH + widths[-1], config.widths[-1]], 3)
        levels = [config.widths[-1], *reversed(widths)]
        self.narrow = nn.ModuleList(ConvBlock(step, 1, relu=False) for step in pairwise(levels))
        self.decoder = nn.ModuleList(DecoderBlock(ConvBlock([width] * 2, 3), pooling) for width in levels[1:])
        self.coarse_classifiers = nn.ModuleList(Classifier(width, num_classes) for width in levels[:-1])
        self.classifier = Classifier(levels[-1], num_classes)
        self.add_enlarged = AddEnlarged()
        # A token also knows where in its patch things lie, so each quarter of the patch gets its own values.
        self.quarters = ConvBlock([FEATURE_WIDTH, 4 * widths[-1]], 1, relu=False)
        self.margins = torch.zeros(num_classes)

        self.coarse_outputs = [CoarseOutput(None, 2**level) for level in range(len(widths), 0, -1)]
        self.geometry = Geometry(first, 0, grid * max(patch // grid, 1), REACH)
        self.cost = Cost(self.encoder.out_channels * 8 // grid**2, fusable=False)
        for part in (self.reduce, self.bottom, self.detail, self.narrow, self.decoder):
            scale_filters(part, 0.5)  # Before batch norm, smaller weights only learn faster.
        set_gains(self.detail, 0.5)
        set_gains(self.narrow, 2)
        start_as_blur(self.decoder)

    def encoder_input(self, image: Tensor) -> Tensor:
        if self.band_mix is None:
            return self._as_photo(image)
        others = self.normalize(image).narrow(1, 3, self.band_mix.shape[1])
        return torch.cat([self._as_photo(image), F.conv2d(others, self.band_mix)], 1)

    def _as_photo(self, image: Tensor) -> Tensor:
        """The first three bands, or grey three times, standardised as the encoder's own images were."""
        bands = [band % self.in_channels for band in range(3)]
        if self.normalize.to_8_bit != 1:
            # Deeper images have no agreed white, so the data's own statistics bring them to that range.
            return self.normalize(image)[:, bands]
        return (image[:, bands].to(self.encoder_mean.dtype) / 255 - self.encoder_mean) / self.encoder_std

    def prefer_16_bits(self, bfloat16: bool = True) -> None:
        self.encoder.prefer_16_bits(bfloat16)

    def pretrained_parameters(self) -> dict[nn.Parameter, float]:
        parts = [self.encoder.get_submodule(name) for name in reversed(("embedding", *STAGES))]
        return {
            parameter: TUNING_SHARE * SHARE_PER_STAGE**depth
            for depth, part in enumerate(parts)
            for parameter in part.parameters()
        }

    def outputs(self, image: Tensor, features: Tensor | None = None) -> Outputs:
        x, stack = self.stem(self.normalize(image)), []
        for stage in self.detail:
            x, switches = stage(x)
            stack.append(switches)
        reduced = self.reduce(self.standardise(self.features(image) if features is None else features))
        x = self.bottom(torch.cat([reduced, x], 1))

        coarse = [self.coarse_classifiers[0](x)]
        heads = [*self.coarse_classifiers[1:], self.classifier]
        for narrow, stage, head in zip(self.narrow, self.decoder, heads, strict=True):
            switches = stack.pop()
            if stage is self.decoder[0]:
                x, (height, width) = stage(narrow(x), switches), switches.size
                x = x + F.pixel_shuffle(self.quarters(reduced), 2).narrow(2, 0, height).narrow(3, 0, width)
                own = head(x)
            elif head is self.classifier:
                own = stage(narrow(x), switches, head)
            else:
                own = head(x := stage(narrow(x), switches))
            # Each stage only corrects the coarser logits, which few labels suffice to learn.
            coarse.append(self.add_enlarged(own, coarse[-1]))
        logits = coarse.pop()
        return Outputs(logits, coarse) if self.training else Outputs(logits + self.margins[:, None, None], [])
