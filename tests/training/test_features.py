"""Training on cached features, with a tiny random transformer."""

import itertools
import os
import pickle
import platform
import shutil
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import segcli
from scripts.reliability.kill_check import differences
from segcli import checkpoint, disk_cache, models
from segcli.config import AugmentConfig, compose
from segcli.data import shapes
from segcli.features.cache import RELEASE_EVERY, FeatureCache
from segcli.models.vit import VitEncoder
from segcli.training.features import encoding
from segcli.training.features.views import Views
from segcli.training.learning import biases, recalibration
from segcli.training.planning.request import Start
from segcli.training.processes import sharing
from segcli.training.processes.cluster import Cluster
from segcli.training.trainer import Trainer
from tests.prediction.helpers import random_image, spec_of, split_of
from tests.reliability.helpers import last, metrics, stopping_after, with_splits
from tests.reliability.ranks import train_pair


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SEGCLI_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/features"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return with_splits(shapes.write_folder(tmp_path_factory.mktemp("data"), 20, 48), training=16)


@pytest.fixture
def train(cli, tiny_dinov2, data, tmp_path):
    def run(*arguments, name="run", code=0):
        finished = cli("train", "--data", data, "--out", tmp_path / name, *tiny_dinov2, *arguments)
        assert finished.code == code, finished.err
        return finished

    return run


@pytest.fixture
def encoded(monkeypatch):
    """Grows by one for each image that an encoder is run on."""
    images, forward = [], VitEncoder.forward
    monkeypatch.setattr(VitEncoder, "forward", lambda self, x: images.extend(x) or forward(self, x))
    return images


def new_cache(seed=0):
    torch.manual_seed(seed)
    return FeatureCache(models.build("dinov2", 2, encoder="test_vit", pretrained=False).encoder.eval(), 16)


def test_features_are_found_by_their_image_and_their_encoder(encoded):
    image = torch.randn(1, 3, 40, 50)
    first = new_cache()(image)
    assert torch.equal(new_cache()(image.clone()), first) and len(encoded) == 1
    torch.testing.assert_close(first, new_cache().encoder(image), atol=5e-3, rtol=0)
    assert not torch.equal(new_cache(seed=1)(image), first)
    image[0, 0, 0, 0] += 1
    assert not torch.equal(new_cache()(image), first)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_computing_many_features_returns_the_memory_that_is_freed_between_lasting_objects():
    cache, resident = new_cache(), lambda: psutil.Process().memory_info().rss
    cache(torch.randn(RELEASE_EVERY - 1, 3, 16, 16))
    blocks = [torch.ones(25_000) for _ in range(2000)]
    del blocks[::2]  # 100 MB
    before = resident()
    cache(torch.randn(1, 3, 16, 16))
    assert before - resident() > 50e6


@pytest.mark.parametrize("damage", ["flipped bit", "cut short", "empty"])
def test_a_damaged_file_is_computed_again(damage):
    cache, image = new_cache(), torch.randn(3, 32, 32)
    expected, file = cache(image[None]), cache.store(image)
    whole = file.read_bytes()
    damaged = {
        "flipped bit": whole[:300] + bytes([whole[300] ^ 1]) + whole[301:],
        "cut short": whole[:-100],
        "empty": b"",
    }
    file.write_bytes(damaged[damage])
    assert torch.equal(cache(image[None]), expected) and file.read_bytes() == whole


def test_the_cache_keeps_to_its_cap_by_dropping_the_oldest(cache_folder, monkeypatch):
    cache, images = new_cache(), torch.randn(6, 3, 32, 32)
    monkeypatch.setattr(disk_cache, "CAP_BYTES", 3.5 * new_cache().store(images[0]).stat().st_size)
    files = []
    for age, image in enumerate(images):
        files.append(cache.store(image))
        os.utime(files[-1], (age, age))
        cache.store(images[0])  # stays in use
    assert set(cache_folder.iterdir()) == {files[0], *files[-2:]}


def test_runs_that_share_the_cache_keep_to_its_cap_together(cache_folder, monkeypatch):
    caches = new_cache(), new_cache()
    monkeypatch.setattr(disk_cache, "CAP_BYTES", cap := 6 * caches[0].size_of(32, 32))
    for cache in caches * 5:
        cache.store(torch.randn(3, 32, 32))
    assert sum(file.stat().st_size for file in cache_folder.iterdir()) <= cap


def test_a_cache_that_cannot_be_written_names_the_cure(train, cache_folder, monkeypatch, tmp_path):
    cache_folder.parent.mkdir()
    cache_folder.touch()
    assert "SEGCLI_CACHE_DIR" in train("train.max_steps=1", code=2).err
    monkeypatch.setenv("SEGCLI_CACHE_DIR", str(tmp_path / "other"))
    train("train.max_steps=1")


def views_of(sizes, rare=(), **augment):
    """Each image is 100 times its mask. Those in `rare` hold class 2 as well."""
    pairs = []
    for index, size in enumerate(sizes):
        mask = (random_image(size[0] // 8, size[1] // 8, index)[0] % 2).repeat_interleave(8, 0)
        mask = mask.repeat_interleave(8, 1).long()
        mask[:8, :8] = 2 if index in rare else 0
        pairs.append(((100 * mask).to(torch.uint8).expand(3, -1, -1), mask))
    return Views(split_of(spec_of(), pairs), AugmentConfig(**augment), side=64), pairs


def test_the_first_round_shows_each_image_as_it_is_and_the_second_its_mirror_image():
    views, pairs = views_of([(40, 48)] * 3, scale=False)
    assert sorted(map(views.image_of, range(3))) == [0, 1, 2]
    for number in range(3):
        image, mask = pairs[views.image_of(number)]
        assert torch.equal(views.make(number)[0], image) and torch.equal(views.make(number)[1], mask)
        assert torch.equal(views.make(number + 3)[1], mask.flip(-1))


def test_later_views_differ_and_keep_image_and_mask_together():
    views, _ = views_of([(48, 56)], vflip=True, rotate=True)
    made = [views.make(number) for number in range(8)]
    assert len({mask.numpy().tobytes() for _, mask in made}) == 8
    for image, mask in made:
        assert ((image[0].float() - 100 * mask).abs() > 90)[mask >= 0].float().mean() < 0.02


def test_a_large_image_gets_several_views_after_every_image_has_one():
    views, _ = views_of([(128, 192), (32, 32)])
    assert [views.image_of(number) for number in range(2, 7)] == [0] * 5 and len(views.round) == 7
    assert views.make(6)[1].shape == (64, 64)
    images, pixels = views.coverage(2)
    assert images == 2 and pixels == pytest.approx((64 * 64 + 32 * 32) / (128 * 192 + 32 * 32))


def test_one_round_shows_every_pixel_of_a_large_image_and_rare_classes_first():
    mask = torch.zeros(100, 200, dtype=torch.long)
    mask[:, :100], mask[-2:, -2:] = 1, 2
    rows, columns = torch.meshgrid(torch.arange(100), torch.arange(200), indexing="ij")
    image = torch.stack([rows, columns, rows]).to(torch.uint8)
    views = Views(split_of(spec_of(), [(image, mask)]), AugmentConfig(), side=64)
    seen = torch.zeros(100, 200, dtype=torch.bool)
    for number in range(len(views.round)):
        seen[tuple(views.make(number)[0][:2].long())] = True
    assert len(views.round) == 8 and seen.all() and views.coverage(8) == (1, 1)
    assert 2 in views.make(0)[1]


def test_images_with_a_rare_class_come_early():
    rare = range(0, 200, 10)
    views = [views_of([(16, 16)] * 200, rare, rare_classes=share)[0] for share in (0, 0.9)]
    plain, early = (sum(each.image_of(number) in rare for number in range(30)) for each in views)
    assert early >= 2 * plain + 3


@pytest.mark.parametrize("crop", ["32", "[20,70]"])
def test_each_crop_comes_with_the_features_of_its_own_pixels(
    tiny_dinov2, data, monkeypatch, cache_folder, crop
):
    def patch_means(encoder, image):
        means = torch.nn.functional.avg_pool2d(image[:, :1], 8, ceil_mode=True)
        return means.expand(-1, encoder.out_channels, -1, -1)

    monkeypatch.setattr(VitEncoder, "forward", patch_means)
    config = compose(
        [*tiny_dinov2, f"train.crop={crop}", "augment.color=false", "augment.scale=false"], data_dir=data
    )
    trainer = Trainer(Start(config), Cluster())
    encoder = encoding.Encoder(trainer.model, trainer.config, trainer.crop, trainer.progress, Cluster())
    features, _, _ = encoder.encode(trainer.split, None, 100, float("inf"))
    batches = trainer.make_batches(trainer.split, features, trainer.config)
    model, batch = trainer.model, batches[0]
    torch.testing.assert_close(pickle.loads(pickle.dumps(batches))[0], batch, rtol=0, atol=0)
    expected = patch_means(model.encoder, model.encoder_input(batch.image))
    assert batch.features.shape == expected.shape
    torch.testing.assert_close(batch.features[..., :2, :4], expected[..., :2, :4], atol=2e-3, rtol=0)
    shutil.rmtree(cache_folder.parent)  # as another run may, to make room
    torch.testing.assert_close(batches[0], batch, rtol=0, atol=0)


def test_it_learns_from_features_that_are_computed_once(cli, train, encoded, tmp_path, data, cache_folder):
    told = train("train.max_steps=40", "train.val_every=10").err
    assert "16 views of 16 of the 16 training images" in told and len(encoded) == 16 + 4
    losses = [line["train_loss"] for line in metrics(tmp_path / "run")]
    assert losses[-1] < 0.8 * losses[0]
    assert "found in the cache: 16;" in train("train.max_steps=40", "seed=1", "loss=focal", name="again").err
    assert len(encoded) == 16 + 4

    # The checkpoint alone gives what the cache did.
    shutil.rmtree(cache_folder)
    saved = checkpoint.load(tmp_path / "run")
    scores = cli("eval", tmp_path / "run", "--json").json()
    assert scores["mean_iou"] == pytest.approx(saved.scores["mean_iou"], abs=0.01)
    image = np.zeros((700, 90, 3), np.uint8)
    assert segcli.load(tmp_path / "run", tile=256).predict(image).shape == (700, 90)
    assert not cache_folder.exists()


def test_margins_favour_classes_with_few_examples():
    pixels = np.array([[80_000, 5000, 0, 1, 0], [80_000, 0, 0, 0, 2500], [0, 0, 0, 0, 2500]])
    split = SimpleNamespace(class_pixels=pixels * 32, spec=SimpleNamespace(scale=0.5))
    assert biases.margins(split).tolist() == pytest.approx([0.25, 2, 0, 6, 2**0.5])


def test_margins_move_the_predictions_and_not_what_is_learnt(train, tmp_path, monkeypatch):
    monkeypatch.setattr(recalibration, "batch_count", lambda *_: 2)
    logits, margins = [], torch.tensor([0.0, 3, 0, 1])
    for share in 0, 1:
        monkeypatch.setattr(biases, "margins", lambda _, share=share: share * margins)
        train("train.max_steps=2", name=str(share))
        train("--resume", "train.max_steps=3", name=str(share))
        logits.append(last(tmp_path / str(share)).model.eval()(random_image(32, 32)[None]))
    torch.testing.assert_close(logits[1], logits[0] + margins[:, None, None])


def test_short_of_time_it_uses_part_of_the_data_and_says_so(cli, train, monkeypatch, tmp_path):
    ticks = itertools.count()
    monkeypatch.setattr(sharing, "monotonic", lambda: 120 * next(ticks))  # two minutes for each image
    told = train("train.max_steps=30", "--time", "40m").err
    assert "9 views of 9 of the 16 training images, about 56% of the training pixels" in told
    assert "validation on 2 of its 4 images" in told
    monkeypatch.setattr(sharing, "monotonic", lambda: 0)
    told = train("--resume", "train.max_steps=32", "--time", "40m").err
    assert "9 views of 9" in told and "validation on 2 of" in told and "--init" in told
    scores = checkpoint.load(tmp_path / "run").scores
    assert (scores["images"], scores["share_scored"]) == (2, 0.5)


def test_it_resumes_to_the_same_bits_without_its_cache(cli, train, tmp_path, cache_folder):
    length = "train.max_steps=8", "train.val_every=4", "train.average=0.9"
    train(*length, name="whole")
    with stopping_after(5):
        train(*length, code=1)
    shutil.rmtree(cache_folder)
    assert cli("train", "--out", tmp_path / "run", "--resume", "train.workers=1").code == 0
    assert differences(tmp_path / "run", tmp_path / "whole") == []


def test_two_processes_share_the_features_out(tiny_dinov2, data, tmp_path):
    command = "train", "--data", data, "--out", tmp_path / "run", *tiny_dinov2, "train.max_steps=6"
    statuses, outputs = train_pair(*command)
    assert statuses == [0, 0], outputs
    assert "16 views of 16" in outputs[0] and outputs[1] == "" and last(tmp_path / "run").step == 6


def test_the_last_stages_can_be_tuned_and_init_takes_them_over(cli, train, tmp_path, cache_folder):
    train("train.max_steps=1", name="frozen")
    shutil.rmtree(cache_folder)
    train("train.max_steps=3", "train.freeze=[embedding,stage1,stage2]")
    before, after = checkpoint.load(tmp_path / "frozen").weights, last(tmp_path / "run").weights
    moved = {
        key.split(".")[1]
        for key in before
        if key.startswith("encoder.") and not before[key].equal(after[key])
    }
    assert moved == {"stage3", "stage4"} and not cache_folder.exists()

    renamed = "data.classes=[background,circle,other,more]"
    finished = cli(
        "train", "--init", tmp_path / "run", "--out", tmp_path / "next", "train.max_steps=1", renamed
    )
    assert finished.code == 0, finished.err
    key = "encoder.stage4.0.mlp.fc1.weight"
    assert last(tmp_path / "next").weights[key].equal(after[key])
