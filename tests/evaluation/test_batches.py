"""Scoring on a GPU, with the CPU standing in for the card."""

import weakref
from dataclasses import replace

import numpy as np
import pytest

from segcli import gpu_memory
from segcli.config import LossConfig
from segcli.evaluation import evaluate_segmenter
from segcli.models.loss import Criterion
from tests.prediction.helpers import random_image, random_model, segmenter_of, spec_of, split_of


def watched(segmenter):
    shapes = []

    def run(images):
        shapes.append((len(images), *images.shape[2:]))
        return segmenter.network.run(images)

    return replace(segmenter, network=replace(segmenter.network, run=run)), shapes


@pytest.mark.parametrize(
    ("scale", "options"), [(1, {}), (0.6, {"flip": True, "scales": (0.75, 1.5)}), (1, {"tile": 0})]
)
def test_batches_of_one_size_give_the_scores_of_single_images(monkeypatch, scale, options):
    spec, sizes = spec_of(scale=scale), [(20, 30), (30, 20)] * 3 + [(9, 9), (20, 30)]
    pairs = [
        (random_image(*size, n), random_image(*size, n + 9)[0].long() % 4 - 1) for n, size in enumerate(sizes)
    ]
    model = random_model(widths=(4, 4))
    model.classifier.bias.data -= model(pairs[0][0][None]).detach().mean((0, 2, 3))  # so that each class wins
    segmenter, shapes = watched(segmenter_of(model, spec, **options))
    arguments, shard = (segmenter, split_of(spec, pairs), Criterion(LossConfig())), range(1, 8)
    alone = evaluate_segmenter(*arguments, indices=shard)
    assert {shape[0] for shape in shapes} == {1}

    shapes.clear()
    monkeypatch.setattr(gpu_memory, "free", lambda _: 10**9)
    together = evaluate_segmenter(*arguments, indices=shard)
    assert {shape[0] for shape in shapes} == {1, 3}
    assert np.array_equal(together.confusion, alone.confusion) and (alone.predicted > 0).sum() > 1
    for found, expected in zip(together.images, alone.images, strict=True):
        assert (found.name, found.boundary_f1) == (expected.name, expected.boundary_f1)
        assert found.loss_sum == pytest.approx(expected.loss_sum, rel=1e-6)
    assert together.confidence.losses == pytest.approx(alone.confidence.losses, rel=1e-6)


@pytest.mark.parametrize(
    ("free", "batch", "tiled"), [(4 * 10**8, 1, True), (4 * 10**9, 1, False), (8 * 10**9, 2, False)]
)
def test_tiles_and_batches_follow_the_free_memory(monkeypatch, free, batch, tiled):
    monkeypatch.setattr(gpu_memory, "free", lambda _: free)
    segmenter, seen = segmenter_of(random_model()), []
    network = replace(segmenter.network, run=lambda tile: seen.append(tile[0, 0].numel()) or tile)
    segmenter = replace(segmenter, network=replace(network, width=20, fusable=False))
    assert segmenter.batch_size((1500, 1500)) == batch
    list(segmenter.blocks(random_image(1500, 1500)))
    assert (len(seen) > 1) == tiled
    assert max(seen) * 4 * segmenter.network.working_floats() < free / 2


def test_on_a_cpu_an_image_is_freed_before_the_next_is_read(monkeypatch):
    split = split_of(spec_of(), [(random_image(9, 9), random_image(9, 9)[0].long() % 3)] * 3)
    load, read = split.load, []

    def watching(index):
        assert not any(image() is not None for image in read)
        image, mask = load(index)
        read.append(weakref.ref(image))
        return image, mask

    monkeypatch.setattr(split, "load", watching)
    evaluate_segmenter(segmenter_of(random_model()), split, None)
    assert len(read) == 3
