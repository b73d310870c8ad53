"""Small models and in-memory splits."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from segcli import models
from segcli.data import DataSpec, Sample, Split
from segcli.data.classes.colors import default_color
from segcli.data.loading import MemoryBudget
from segcli.prediction import Network, Options, Segmenter

CPU = torch.device("cpu")


def spec_of(classes=3, **fields):
    colors = tuple(map(default_color, range(classes)))
    spec = DataSpec(tuple(f"c{index}" for index in range(classes)), colors, 3, (128.0,) * 3, (64.0,) * 3)
    return replace(spec, **fields)


def segmenter_of(model, spec=None, **options):
    return Segmenter(Network.from_model(model, CPU), spec or spec_of(model.num_classes), Options(**options))


def random_model(name="mini", classes=3, widths=(8, 8, 8), **options):
    """Untrained, in float64 so that rounding decides no pooling tie."""
    torch.manual_seed(0)
    model = models.build(
        name, classes, mean=[128] * 3, std=[64] * 3, pretrained=False, widths=widths, **options
    )
    return model.double().eval()


def random_image(height, width, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (3, height, width), dtype=torch.uint8, generator=generator)


def all_logits(segmenter, image):
    logits = torch.full((len(segmenter.spec.classes), *image.shape[1:]), torch.nan)
    for (rows, columns), block in segmenter.blocks(image):
        assert logits[:, rows, columns].isnan().all(), "a pixel was predicted twice"
        logits[:, rows, columns] = block
    return logits


@dataclass
class Pair:
    image: torch.Tensor
    mask: torch.Tensor

    def arrays(self, spec):
        return self.image.permute(1, 2, 0).numpy(), self.mask.numpy().astype(np.int16)


def split_of(spec, pairs, names=None):
    names = names or [f"{index}.png" for index in range(len(pairs))]
    samples = []
    for name, (image, mask) in zip(names, pairs, strict=True):
        counts = np.roll(np.bincount(mask.flatten() + 1, minlength=len(spec.classes) + 1), -1)
        samples.append(Sample.made(name, Pair(image, mask), tuple(mask.shape), counts))
    return Split(spec, samples, MemoryBudget(0))
