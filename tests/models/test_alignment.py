"""Outputs meet their labels to the pixel, when convolutions crop the map and when the output is strided."""

import numpy as np
import pytest
import torch

from segcli import models
from segcli.config import LossConfig
from segcli.models.dense import FullSize, reflect
from segcli.models.loss import Criterion, align_target

OPTIONS = [
    {"padding": padding, "output_stride": stride} for padding in ("same", "valid") for stride in (1, 2, 4)
]


def transparent(name, **options):
    """A model whose convolutions pass their centre pixel on, so that a bright dot shows where it lands."""
    model = models.build(name, 2, 1, widths=[1, 1, 1], lrn=False, **options).eval()
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d):
                centre = module.kernel_size[0] // 2
                module.weight.zero_()[-1, 0, centre, centre] = 1
        model.classifier.bias.zero_()
    return model


def labelled_positions(model, height, width):
    """For each output, the pixel whose label the training loss gives it: found by classes that spell it."""
    geometry = model.geometry
    positions = []
    for labels in torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij"):
        size = (geometry.outputs(height), geometry.outputs(width))
        logits = torch.zeros(1, max(height, width), *size, requires_grad=True)
        target = align_target(labels[None], geometry)
        Criterion(LossConfig()).pixel_sum(logits, target, geometry.stride).backward()
        positions.append(logits.grad[0].argmin(0))
    return positions


@pytest.mark.parametrize("name", ["mini", "basic"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("size", [(16, 24), (17, 22), (19, 21)])
def test_training_pairs_an_output_with_the_label_that_it_sees(name, options, size):
    model = transparent(name, **options)
    geometry = model.geometry
    height, width = (side + 2 * geometry.border for side in size)
    rows, columns = labelled_positions(model, height, width)
    for output in [(0, 0), (1, 2), (3, 4)]:
        row, column = int(rows[output]), int(columns[output])
        assert (row, column) == tuple(geometry.margin + geometry.stride * index for index in output)
        image = torch.zeros(1, 1, height, width)
        image[0, 0, row, column] = 1
        assert (model(image)[0, 1] > 0.01).nonzero().tolist() == [list(output)]


@pytest.mark.parametrize("name", ["mini", "basic"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_prediction_puts_an_output_back_on_its_pixel(name, options):
    model = FullSize(transparent(name, **options))
    for size, dot in [((37, 42), (0, 0)), ((37, 42), (12, 20)), ((39, 41), (24, 16))]:
        image = torch.zeros(1, 1, *size)
        image[0, 0, *dot] = 1
        response = model(image)[0, 1]
        assert response.shape == size
        assert (response > 0.99).nonzero().tolist() == [list(dot)]


@pytest.mark.parametrize("length", [1, 2, 5])
def test_reflection_may_be_longer_than_the_image(length):
    line = torch.arange(length)
    assert reflect(line, 0, 13, 9).tolist() == np.pad(line.numpy(), (13, 9), mode="reflect").tolist()
