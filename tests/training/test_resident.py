"""The loader that keeps a set on the GPU, and the runs that use it, with the CPU standing in for the card."""

import gc
import shutil
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch

from scripts.reliability.kill_check import differences
from segcli import checkpoint, gpu_memory, machine, models
from segcli.config import compose
from segcli.data import IGNORE, shapes
from segcli.data.samples import Scene
from segcli.errors import UserError
from segcli.models.geometry import Geometry
from segcli.models.loss import Criterion
from segcli.training.learning.learner import Learner
from segcli.training.planning import footprint
from segcli.training.processes.cluster import Cluster
from segcli.training.sampling import tiles
from segcli.training.sampling.batches import Batches
from segcli.training.sampling.resident import ResidentBatches, ResidentSet
from tests.conftest import TINY
from tests.prediction.helpers import CPU, random_image, spec_of, split_of
from tests.reliability.helpers import SHORT, stopping_after
from tests.training.helpers import CountedOps

PLAIN = Geometry(1, 0, 4, 8)


def loaders(*settings, geometry=PLAIN, device=CPU, **fields):
    """On noise, where any slip shows, in images larger and smaller than the crop."""
    spec, pairs = spec_of(4, **fields), []
    for seed, size in enumerate([(61, 83), (40, 27), (1, 9), (9, 1), (70, 70)]):
        image, mask = random_image(*size, seed), random_image(*size, seed + 9)[0].long() % 4 - 1
        mask[-1, -1] = 3 if seed == 4 else 0  # off the coarse grid
        pairs.append((image if spec.eight_bit else image[: spec.channels] * 1.01, mask))
    split = split_of(spec, pairs)
    batches = Batches(split, spec, compose(["train.batch_size=24", *settings]), (24, 31), geometry)
    return batches, ResidentBatches(batches, ResidentSet.load(split, device, threads=2))


GREY = {"eight_bit": False, "channels": 1, "mean": (100.0,), "std": (50.0,)}


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ((), {}),
        ((), GREY),
        (("augment.scale=false", "augment.color=false", "augment.crop=false"), {}),
        (("augment.scale_range=[0.3,3]", "augment.vflip=true", "augment.rare_classes=1"), GREY),
        ((), {"partial": True, "scale": 0.7, "geometry": Geometry(2, 5, 4, 8)}),
        (("augment.rotate=true", "augment.rotate_degrees=180", "augment.vflip=true"), GREY),
    ],
    ids=str,
)
def test_the_samples_are_those_of_the_ordinary_loader(settings, options):
    ordinary, resident = loaders(*settings, **options)
    for first in (0, 1001):
        expected, found = ordinary[first], resident[first]
        # The ordinary loader rounds 8-bit pixels after each axis.
        atol = 0.05 if "eight_bit" in options else 1.7
        torch.testing.assert_close(found.image, expected.image, atol=atol, rtol=0)
        assert found.image.is_contiguous(memory_format=torch.channels_last)
        assert found.target.dtype == expected.target.dtype and found.target.shape == expected.target.shape
        assert (found.target != expected.target).sum() <= (2 if "augment.rotate=true" in settings else 0)
        assert {IGNORE, 0, 1, 2} <= set(found.target.unique().tolist())


def test_a_sample_does_not_depend_on_its_batch():
    (_, large), (_, small) = loaders(), loaders("train.batch_size=2")
    assert torch.equal(large[0].image[7:9], small[7].image)
    assert torch.equal(large[0].target[7:9], small[7].target)


def test_a_larger_batch_takes_no_more_ops_on_the_device():
    counts = []
    for size in (2, 24):
        _, resident = loaders(f"train.batch_size={size}")
        plan = resident.plans[0]
        with CountedOps() as ops:
            resident.make(plan)
        counts.append(ops.count)
    assert 0 < counts[0] == counts[1] < 60


@pytest.mark.parametrize("name", ["mini", "resnet18", "mobile", "dinov2"])
def test_a_step_reads_nothing_back_from_the_device(name, monkeypatch):
    """Meta tensors have no values, so whatever would wait for a GPU fails on them."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It does not know them.
    meta, config = torch.device("meta"), compose(["train.weight_decay=0", "train.deep_supervision=0.4"])
    with meta:
        model = models.build(name, 4, pretrained=False)
    _, resident = loaders("augment.rotate=true", geometry=model.geometry, device=meta)
    learner = Learner(model, Criterion(config.loss, [1, 2, 3, 4]), config, meta, Cluster())
    assert learner.backward([resident[0]], 0).is_meta
    _, muon = learner.optimizers
    muon.step()
    assert muon.state


def test_the_blocks_of_one_scene_decode_it_once():
    split = loaders()[0].split
    pair = mock.Mock()
    pair.arrays.side_effect = lambda spec: time.sleep(0.05) or split.samples[4].arrays(spec)
    scene = Scene(pair)
    blocks = [
        replace(s, source=None, scene=scene, window=(slice(s.size[0]), slice(min(s.size[1], 70))))
        for s in split.samples
    ]
    ResidentSet.load(replace(split, samples=blocks), CPU, threads=4)
    assert pair.arrays.call_count == 1


@pytest.mark.parametrize(("memory", "threads"), [(10**5, 1), (10**6, 2), (10**9, 8)])
def test_fewer_images_are_decoded_at_once_where_the_hosts_memory_is_short(monkeypatch, memory, threads):
    split, pools = loaders()[0].split, mock.Mock(wraps=ThreadPoolExecutor)
    monkeypatch.setattr(machine, "usable_memory", lambda: memory)
    monkeypatch.setattr("segcli.training.sampling.resident.ThreadPoolExecutor", pools)
    assert len(ResidentSet.load(split, CPU, threads=8).images) == len(split)
    pools.assert_called_once_with(threads)


def test_an_image_that_has_grown_does_not_overwrite_the_next():
    ordinary, _ = loaders()
    split = replace(ordinary.split)
    split.sizes = [(2, 2), *split.sizes[1:]]
    with pytest.raises(UserError, match=r"0\.png has grown"):
        ResidentSet.load(split, CPU, threads=1)


def test_a_crops_footprint_follows_its_area_and_the_models_width():
    def measured(width, side):
        return footprint.bytes_per_crop(models.build("basic", 2, widths=[width] * 2), (side, side), CPU)

    assert measured(16, 128) == pytest.approx(4 * measured(16, 64), rel=0.1)
    assert measured(32, 128) > 1.5 * measured(16, 128) > 4 * 16 * 128**2


def test_a_large_crops_footprint_is_found_without_holding_it(monkeypatch):
    model, seen = models.build("basic", 2, widths=[8] * 2), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[2:]))
    whole = footprint.bytes_per_crop(model, (48, 200), CPU)
    monkeypatch.setattr(footprint, "LARGEST_MEASURED", 64)
    assert footprint.bytes_per_crop(model, (48, 200), CPU) == pytest.approx(whole, rel=0.02)
    assert seen == [(48, 200), (48, 64)]


@pytest.fixture
def card(monkeypatch):
    return lambda free: monkeypatch.setattr(gpu_memory, "free", lambda _: free)


def test_a_run_on_a_resident_set_resumes_exactly(cli, tiny_data, tmp_path, card, monkeypatch):
    card(10**9)
    monkeypatch.setattr(Batches, "__getitem__", lambda *_: pytest.fail("the host made a batch"))
    monkeypatch.setattr("segcli.training.learning.recalibration.batch_count", lambda *_: 2)
    train = "train", "--data", tiny_data, *TINY, *SHORT
    whole = cli(*train, "--out", tmp_path / "whole")
    assert whole.code == 0 and "so they stay there" in whole.err
    with stopping_after(3):
        assert cli(*train, "--out", tmp_path / "stopped").code == 1
    assert cli("train", "--out", tmp_path / "stopped", "--resume", "train.workers=2").code == 0
    assert not differences(tmp_path / "whole", tmp_path / "stopped")


def test_a_set_that_does_not_fit_takes_the_ordinary_loader(cli, tiny_data, tmp_path, card, monkeypatch):
    card(200_000)
    monkeypatch.setattr(ResidentSet, "load", lambda *_: pytest.fail("it does not fit"))
    finished = cli("train", "--data", tiny_data, "--out", tmp_path / "run", *TINY, "train.max_steps=1")
    assert finished.code == 0 and "the CPU makes the crops" in finished.err


def test_large_images_on_the_card_take_no_tiles(cli, tiny_data, tmp_path, card, monkeypatch):
    monkeypatch.setattr(tiles, "MIN_PIXELS", 1)
    for name, free, kinds in (("host", None, ("train", "val")), ("card", 10**9, ("val",))):
        card(free)
        run = cli(
            "train", "--data", tiny_data, "--out", tmp_path / name, *TINY, "train.max_steps=1", "--json"
        )
        assert f"to decode {sum(run.json()['images'][kind] for kind in kinds)} large image" in run.err


def test_a_run_frees_the_card_for_the_next_of_a_sweep(cli, tiny_data, tmp_path, card, monkeypatch):
    card(10**9)
    held, init = [], ResidentBatches.__init__
    monkeypatch.setattr(
        ResidentBatches, "__init__", lambda *args: held.append(weakref.ref(args[2].pixels)) or init(*args)
    )
    gc.disable()
    try:
        assert cli("train", "--data", tiny_data, "--out", tmp_path / "run", *TINY, *SHORT).code == 0
        assert held and held[0]() is None
    finally:
        gc.enable()


def test_a_teachers_targets_and_unlabelled_images_lie_there_too(
    cli, tiny_data, tiny_run, tmp_path, card, monkeypatch
):
    shapes.write_folder(tmp_path / "more", 6, 40)
    shutil.rmtree(tmp_path / "more" / "masks")
    seen, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda self, *args: seen.extend(args[0]) or step(self, *args))
    train = "train", "--data", tiny_data, "--teacher", tiny_run, "--unlabelled", tmp_path / "more" / "images"
    for name, free in (("host", None), ("card", 10**9)):
        card(free)
        finished = cli(*train, *TINY, "train.batch_size=32", "train.max_steps=1", "--out", tmp_path / name)
        assert finished.code == 0 and ("so they stay there" in finished.err) == bool(free)
    assert torch.equal(seen[0].target, seen[1].target)
    torch.testing.assert_close(seen[0].image, seen[1].image, atol=1.7, rtol=0)


def test_a_resumed_run_keeps_its_batch_and_rate_on_another_card(cli, tiny_data, tmp_path, card):
    def trained(name, free, *arguments):
        card(free)
        assert cli("train", "--out", tmp_path / name, *arguments).code == 0
        train = checkpoint.load(tmp_path / name / checkpoint.LAST).config.train
        return train.batch_size, train.lr

    new = "--data", tiny_data, *TINY, "train.batch_size=null", "train.crop=8", "train.max_steps=1"
    assert trained("small", 200_000, *new) == (8, 0.005)
    assert trained("large", 10**9, *new) == (32, 0.01)
    assert trained("small", 10**9, "--resume", "train.max_steps=2") == (8, 0.005)
    assert trained("large", None, "--resume", "train.max_steps=2") == (32, 0.01)


@pytest.mark.parametrize("tunes", [False, True])
def test_cudnn_times_its_algorithms_in_steps_only(tunes):
    config, seen = compose(["train.weight_decay=0"]), []
    learner = Learner(models.build("mini", 4, widths=[4]), Criterion(config.loss), config, CPU, Cluster())
    learner.tunes_convolutions = tunes
    learner.model.classifier.weight.register_hook(lambda _: seen.append(torch.backends.cudnn.benchmark))
    learner.step([loaders()[0][0]], 0.01, 0)
    assert seen == [tunes] and not torch.backends.cudnn.benchmark
