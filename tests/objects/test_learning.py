"""A model that learns to tell touching objects apart, through every command."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.measure import label

import segcli
from segcli import checkpoint, models
from segcli.config import compose
from segcli.config.data import DataConfig
from segcli.data import IGNORE, MemoryBudget, PixelSize, Sample, Split, open_dataset
from segcli.evaluation import thresholds
from segcli.evaluation.objects import Matching
from segcli.objects import Finder, ObjectMaps, find_objects, flows
from segcli.prediction import Network, Options, Segmenter
from segcli.training.planning.object_sizes import OPEN_KEYS, fit_to_objects
from segcli.training.sampling.batches import Batches
from segcli.training.sampling.resident import ResidentBatches, ResidentSet
from segcli.training.targets.objects import pack, unpack, with_objects
from tests.conftest import TINY
from tests.data.helpers import save
from tests.labelling.test_audit import ENCODER
from tests.objects.helpers import SPEC, disc, rows, touching_pairs
from tests.prediction.helpers import CPU

EXAMPLE = Path(__file__).parents[2] / "examples" / "segment.py"


def true_maps(numbers):
    maps = flows.encode(torch.from_numpy(numbers.astype(np.int64))[None], 1)[0][0]
    maps[flows.CONTACT :] = maps[flows.CONTACT :].logit(0.01)
    return ObjectMaps(maps.numpy(), flows.Thresholds(contact=0.3))


def same_objects(one, other):
    return np.array_equal(label(one), label(other))


def awkward_objects():
    """A ring round a disc, two long bars side by side, a hook, and a speck on a giant."""
    size = (120, 160)
    numbers = disc(25, 25, 20, size) * 1 + disc(25, 25, 9, size)
    numbers[52:57, 5:150], numbers[57:62, 5:150] = 3, 4
    numbers[5:45, 60:100], numbers[12:45, 67:93] = 5, 0
    numbers[disc(60, 92, 27, size)], numbers[disc(90, 92, 3, size)] = 6, 7
    return numbers


def test_true_maps_give_back_long_concave_and_unequal_objects():
    numbers = awkward_objects()
    maps = true_maps(numbers)
    assert same_objects(flows.decode(numbers > 0, maps), numbers)
    assert flows.decode(numbers < 0, maps).max() == 0


def test_each_object_gets_its_commonest_class_and_no_data_none():
    numbers = disc(20, 32, 11) + 2 * disc(43, 32, 11)
    mask = numbers.astype(np.uint8)
    mask[30:34, 18:22], mask[:2] = 2, 255
    found = find_objects(mask, SPEC, Finder(PixelSize()), true_maps(numbers))
    assert found.classes.tolist() == [1, 2]
    np.testing.assert_array_equal(found.mask[2:], numbers[2:])
    assert (found.mask[:2] == 255).all() and not found.numbers[:2].any()


def test_unknown_pixels_teach_nothing():
    numbers = np.where(disc(32, 32, 12), disc(32, 32, 10), IGNORE)
    _, weights = flows.encode(torch.from_numpy(numbers.astype(np.int64))[None], 1)
    np.testing.assert_array_equal(weights[0] > 0, numbers != IGNORE)


def test_packed_masks_keep_classes_and_numbers():
    mask, numbers = np.array([[0, 2, 2, IGNORE, 1]], np.int16), np.array([[0, 32767, 32768, 5, 0]])
    classes, unpacked = unpack(torch.from_numpy(pack(mask, numbers)).long(), SPEC)
    assert classes.tolist() == mask.tolist() and unpacked.tolist() == [[0, 32767, 1, IGNORE, IGNORE]]


@pytest.mark.parametrize("options", [Options(16), Options(16, flip=True)])
def test_objects_cross_the_seams_of_tiles_and_flows_are_mirrored(options):
    def run(tiles):
        numbers = tiles[0, 0].numpy()
        logits = np.stack([numbers == 0, numbers > 0, numbers < 0]).astype(np.float32)
        return torch.from_numpy(np.concatenate([logits, true_maps(numbers).values]))[None]

    numbers = touching_pairs(0)[1]
    network = Network(run, 8, 24, CPU, object_thresholds=flows.Thresholds())
    mask, maps = Segmenter(network, SPEC, options).gather(np.stack([numbers] * 3))
    np.testing.assert_allclose(maps.values, true_maps(numbers).values, atol=0.01)
    assert same_objects(find_objects(mask, SPEC, Finder(PixelSize()), maps).numbers, numbers)


@pytest.mark.parametrize("name", ["basic", "vgg16", "mini", "resnet18", "mobile", "dinov2"])
def test_every_model_gives_the_maps(name):
    options = {"dinov2": {"encoder": "test_vit"}, "vgg16": {"widths": [4] * 5}}.get(name, {})
    model = models.build(name, 3, instances=True, pretrained=False, **options).eval()
    assert model.num_classes == 3 and model(torch.zeros(1, 3, 32, 32)).shape[1] == 3 + len(flows.MAPS)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("pairs")
    for seed, split in enumerate(["train"] * 10 + ["val"] * 3 + ["new"] * 2):
        image, numbers = touching_pairs(seed)
        save(root / ("new" if split == "new" else f"data/{split}/images") / f"{seed}.png", image)
        if split != "new":
            save(root / f"data/{split}/masks/{seed}.png", numbers)
    return root / "data"


@pytest.fixture(scope="module")
def train(cli, data, tmp_path_factory):
    def run(*settings, steps=4, out=None, base=TINY):
        out = out or tmp_path_factory.mktemp("run") / "run"
        length = f"train.max_steps={steps}"
        done = cli("train", "--data", data, "--out", out, "data.instances=true", *base, length, *settings)
        assert done.code == 0, done.err
        return out

    return run


@pytest.fixture(scope="module")
def run(train):
    return train("train.lr=0.02", "model.widths=[16,16]", steps=200)


def test_training_parts_the_pairs_and_leads_with_objects(cli, run):
    scores, kept = cli("eval", run, "--json").json(), checkpoint.load(run).scores
    assert scores["object_f1"] > 0.9
    assert kept["object_f1"] == pytest.approx(scores["object_f1"], abs=0.03)
    assert kept["mean_iou"] == pytest.approx(scores["mean_iou"], abs=1e-3)
    assert "Object F1" in cli("info", run).out and "Objects counted" in (run / "report.html").read_text(
        "utf-8"
    )
    compared = cli("compare", run, run / checkpoint.LAST, "--json").json()
    assert compared[0]["scores"]["object_f1"] == pytest.approx(scores["object_f1"], abs=0.03)
    assert len(segcli.load(run).objects(touching_pairs(99)[0])) == 6


@pytest.mark.parametrize("flags", [[], ["--int8", "--output", "mask"]])
def test_an_export_counts_alike_in_predict_and_without_segcli(cli, run, data, tmp_path, flags):
    file, image = tmp_path / "model.onnx", data.parent / "new" / "13.png"
    exported = cli("export", run, "--out", file, *flags, "--json").json()
    assert not flags or exported["int8"]["object_f1"] > 0.9
    code = "import sys; sys.modules['torch'] = None; from segcli.cli import main; main()"
    subprocess.run(
        [sys.executable, "-c", code, "predict", file, image, "--objects", "--out", tmp_path / "out"],
        check=True,
    )
    assert len(rows(tmp_path / "out/objects/objects.csv")) == 6
    subprocess.run([sys.executable, EXAMPLE, file, image, tmp_path / "numbers.png"], check=True)
    numbers = np.asarray(Image.open(tmp_path / "numbers.png"))
    assert numbers.max() == 6 and same_objects(numbers, segcli.load(file).numbers(image))


def test_the_example_shows_the_model_its_own_band(cli, run, tmp_path):
    saved, image = checkpoint.load(run), touching_pairs(99)[0]
    checkpoint.save(replace(saved, spec=saved.spec.with_bands((3,))), blue := tmp_path / "blue.safetensors")
    model = tmp_path / "blue.onnx"
    assert cli("export", blue, "--out", model).code == 0
    save(photo := tmp_path / "photo.png", np.dstack([image.T, image[::-1], image]))
    subprocess.run([sys.executable, EXAMPLE, model, photo, tmp_path / "numbers.png"], check=True)
    assert same_objects(np.asarray(Image.open(tmp_path / "numbers.png")), segcli.load(run).numbers(image))


def test_a_pt2_keeps_the_maps_out_of_its_logits(cli, run, tmp_path):
    done = cli("export", run, "--out", tmp_path / "model.pt2")
    assert done.code == 0 and "objects, float32 N×4×H×W" in done.out
    logits, maps = torch.export.load(tmp_path / "model.pt2").module()(torch.zeros(1, 1, 40, 48))
    assert logits.shape == (1, 2, 40, 48) and maps.shape == (1, 4, 40, 48)


def test_tune_gives_each_object_its_commonest_class():
    numbers = disc(32, 32, 11) * 1
    mask, margin = numbers.astype(np.int16), np.where(disc(32, 32, 3), 1, -1).astype(np.float32)
    sample = Sample.made("cell", None, mask.shape, np.bincount(mask.ravel(), minlength=4))
    lead, goal = (
        thresholds._Lead(margin, mask, true_maps(numbers)),
        thresholds.Goal("", "object", "recall", 1, Matching()),
    )
    cuts = thresholds._counts(Split(SPEC, [sample], MemoryBudget(0)), 0, mask, lead, 2, goal, np.zeros(1))
    assert next(cuts)["object"].false == 0


def test_saved_objects_that_touch_are_scored_apart(cli, run, data, tmp_path):
    scored = ["--data", data, "data.instances=true", "--split", "val", "--json"]
    assert cli("eval", data / "val/masks", *scored).json()["object_f1"] == 1
    assert cli("predict", run, data / "val/images", "--objects", "--out", tmp_path).code == 0
    expected = cli("eval", run, "--json").json()["object_f1"]
    for folder in tmp_path, tmp_path / "objects":
        assert cli("eval", folder, *scored, "data.predictions=trust").json()["object_f1"] == expected
    assert cli("predict", run, data / "val/images", "--min-area", 10_000, "--out", tmp_path).code == 0
    stale = cli("eval", tmp_path, *scored, "data.predictions=trust")
    assert stale.code == 2 and "Predict again with --objects" in stale.err


def test_init_keeps_the_bands_and_the_summary_leads_to_the_count(cli, data, train, tmp_path):
    first = train("data.bands=1")
    settings = "data.instances=true", "train.crop=32", "train.max_steps=1"
    done = cli("train", "--data", data, "--init", first, "--out", tmp_path / "next", *settings)
    assert checkpoint.load(tmp_path / "next").spec.bands == (1,) and "--objects" in done.out


def test_weights_alone_carry_the_maps(cli, run, tmp_path):
    assert cli("export", run, "--out", tmp_path / "weights.safetensors", "--json").json()["agreement"] == 1


def test_tune_suggest_and_audit_take_it(cli, run, data, tmp_path):
    goal = ["--class", "foreground", "--level", "object", "--recall", 0.9]
    tuned = cli("tune", run, *goal, "--out", tmp_path / "tuned.safetensors", "--json").json()
    assert tuned["after"]["object"]["recall"] >= 0.9
    assert cli("suggest", run, data.parent / "new", "--count", 1, "--out", tmp_path / "next").code == 0
    (document,) = (tmp_path / "next").rglob("1?.json")
    assert len(json.loads(document.read_bytes())["shapes"]) == 6
    assert cli("audit", "--data", data, "--report", tmp_path / "audit.html", *ENCODER).code == 0


def test_a_resumed_run_goes_on_and_init_crosses_between_the_kinds(train, run, tmp_path):
    shutil.copytree(run, longer := tmp_path / "longer")
    assert checkpoint.load(train("--resume", steps=202, out=longer, base=()) / checkpoint.LAST).step == 202
    base, still = ("--init", run, "train.crop=32"), "train.lr=1e-9"
    again, semantic = (
        train(still, base=base),
        train(still, "data.instances=false", "data.remap={0:a,'*':b}", base=base),
    )
    weights = [
        checkpoint.load(each).weights["classifier.weight"]
        for each in (run, again / checkpoint.LAST, semantic)
    ]
    torch.testing.assert_close(weights[1], weights[0])
    assert len(weights[2]) == 2
    assert checkpoint.load(train(base=("--init", semantic, "train.crop=32"))).spec.instances


def test_a_teachers_objects_fill_the_unlabelled_images(train, run, data):
    settings = "model=mobile", "model.pretrained=false", "train.batch_size=2"
    student = train("--teacher", run, "--unlabelled", data.parent / "new", base=settings, steps=2)
    masks = [np.load(file)["0"] for file in (student / "targets").glob("*.npz")]
    assert [len(np.unique(mask[mask > 0] >> 16)) for mask in masks] == [6, 6]
    assert checkpoint.load(student).config.model.output_stride == 2


@pytest.mark.parametrize(
    "settings",
    [
        ("loss=focal", "data.partial=true", *TINY),
        ("model=dinov2", *ENCODER, "train.freeze=[embedding,stage1,stage2,stage3,stage4]"),
    ],
)
def test_other_losses_partial_labels_and_cached_features(train, settings):
    assert "object_f1" in checkpoint.load(train(base=settings)).scores


def test_only_wide_objects_are_shrunk_and_only_where_the_scale_is_open(cli, tmp_path):
    wide = disc(70, 70, 55, (140, 260)) + 2 * disc(182, 70, 55, (140, 260))
    fibres = np.indices(wide.shape)[0] // 10
    for name, numbers in {"wide": wide, "fibres": fibres}.items():
        for seed in range(3):
            noise = np.random.default_rng(seed).integers(0, 255, wide.shape, np.uint8)
            save(tmp_path / f"{name}/images/{seed}.png", noise)
            save(tmp_path / f"{name}/masks/{seed}.png", numbers.astype(np.uint8))
        config = compose(["data.instances=true"], data_dir=tmp_path / name)
        split = open_dataset(config.data).splits["train"]
        assert fit_to_objects(config, split, OPEN_KEYS)[0].data.scale == (0.25 if name == "wide" else 1)
    for settings, scale in ([], 0.25), (["data.scale=1"], 1):
        out, common = tmp_path / str(scale), ["data.instances=true", "train.max_steps=1", *TINY]
        assert cli("train", "--data", tmp_path / "wide", "--out", out, *common, *settings).code == 0
        assert checkpoint.load(out).spec.scale == scale


@pytest.mark.slow
def test_two_processes_agree_on_the_thresholds(cli, data, tmp_path):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        "-m",
        "segcli",
    ]
    settings = ["--data", data, "--out", tmp_path / "run", "data.instances=true", "train.max_steps=60", *TINY]
    subprocess.run([*command, "train", *settings], check=True)
    kept, scores = checkpoint.load(tmp_path / "run").scores, cli("eval", tmp_path / "run", "--json").json()
    assert kept["images"] == 3 and kept["object_f1"] == pytest.approx(scores["object_f1"], abs=0.05)


def test_folds_pool_the_objects(cli, data, tmp_path):
    result = cli(
        "train",
        "--data",
        data,
        "--out",
        tmp_path,
        "data.instances=true",
        *TINY,
        "train.max_steps=2",
        "--folds",
        2,
        "--json",
    ).json()
    assert "object_f1" in result and all("object_f1" in fold for fold in result["folds"])


def test_the_resident_loader_gives_the_same_numbers(run, data):
    saved = checkpoint.load(run)
    config = replace(saved.config, augment=replace(saved.config.augment, rotate=True))
    split = with_objects(open_dataset(DataConfig(root=str(data), instances=True)).splits["train"])
    batches = Batches(split, split.spec, config, (32, 32), saved.model.geometry)
    ordinary, resident = batches[0], ResidentBatches(batches, ResidentSet.load(split, CPU, 1))[0]
    assert ordinary.numbers.max() > 2 and (ordinary.numbers == resident.numbers).float().mean() > 0.999


def test_the_overlay_leaves_uncounted_pixels_untinted(cli, run, data, tmp_path):
    saved, image = checkpoint.load(run), data.parent / "new" / "13.png"
    weights = saved.weights | {"object_thresholds": torch.tensor(flows.Thresholds(centre=2))}
    checkpoint.save(replace(saved, weights=weights), model := tmp_path / "doubtful.safetensors")
    assert cli("predict", model, image, "--objects", "--overlays", "--out", tmp_path).code == 0
    assert np.asarray(Image.open(tmp_path / "13.png")).any() and not rows(tmp_path / "objects/objects.csv")
    assert np.ptp(np.asarray(Image.open(tmp_path / "overlays/13.png")), 2).max() < 16
