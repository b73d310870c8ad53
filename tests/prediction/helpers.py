"""Small networks whose right answers are known."""

import torch

from segcli import models
from segcli.prediction import Network, Options, Segmenter

CPU = torch.device("cpu")


def segmenter_of(model, spec, **options):
    return Segmenter(Network.from_model(model, CPU), spec, Options(**options))


def random_model(name="mini", classes=3, **options):
    torch.manual_seed(0)
    return models.build(name, classes, mean=[128] * 3, std=[64] * 3, pretrained=False, **options).eval()


def random_image(height, width):
    return torch.randint(
        256, (3, height, width), dtype=torch.uint8, generator=torch.Generator().manual_seed(1)
    )
