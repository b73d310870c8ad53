"""The choice of the encoder and the patch. Tiny random transformers stand in for the published ones."""

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from segcli import checkpoint, hub, models
from segcli.config import compose
from segcli.data import shapes
from segcli.errors import UserError
from segcli.labelling import audit
from segcli.models import pretrained
from segcli.training.features import choice, trial
from segcli.training.features.choice import LARGER_ENCODER, SMALL_ENCODER, Chooser
from segcli.training.planning.request import Request
from tests.prediction.helpers import spec_of, split_of
from tests.reliability.helpers import last, stopping_after

SETTINGS = "model=dinov2", "model.widths=[8,8,8,8]", "train.precision=float32", "device=cpu"


@pytest.fixture(autouse=True)
def fetched(tmp_path, monkeypatch):
    """The repositories that were asked for."""

    def create(name, **options):
        return timm.create_model("test_vit", embed_dim=128 if name == LARGER_ENCODER else 64, **options)

    def fetch(repository):
        asked.append(repository)
        name = LARGER_ENCODER if repository.endswith("base") else SMALL_ENCODER
        if not (file := tmp_path / name).exists():
            save_file(create(name).state_dict(), file)
        return str(file)

    asked = []
    monkeypatch.setenv("SEGCLI_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(pretrained, "_timm_model", create)
    monkeypatch.setattr(hub, "fetch", fetch)
    monkeypatch.setattr(hub, "check_early", lambda config: None)
    monkeypatch.setattr(choice, "LARGER_WIDTH", 128)
    monkeypatch.setattr(choice, "PROBE_FLOPS", 0)
    return asked


def scoring(monkeypatch, finer=0.0, larger=0.0):
    """Makes the probe gain that much from patches of 8 over 16, and from the larger encoder."""

    def score(model, views):
        return 0.5 + finer * (16 - model.encoder.patch) / 8 + larger * (model.encoder.width > 64)

    monkeypatch.setattr(trial, "held_out_score", score)


def stripes(width, side=272, count=8):
    mask = (torch.arange(side) // width % 2).expand(side, side).short()
    return [((200 * mask).byte().expand(3, -1, -1), mask)] * count


def chosen(*settings, pairs=None, pixels=10**8, open_encoder=True, open_patch=True, patch=16, **spec):
    config, split = (
        compose([*SETTINGS, f"model.patch={patch}", *settings]),
        split_of(spec_of(**spec), pairs or stripes(4)),
    )
    model = checkpoint.build_model(config, split.spec, pretrained=False)
    found = Chooser(model, config, split, torch.device("cpu")).choose(open_encoder, open_patch, pixels)
    return found.config.model.encoder, found.config.model.patch, " ".join(found.lines)


@pytest.mark.parametrize(
    ("finer", "larger", "expected"),
    [
        (0, 0, (SMALL_ENCODER, 16)),
        (0.003, 0.003, (SMALL_ENCODER, 16)),
        (0.05, -0.01, (SMALL_ENCODER, 8)),
        (-0.05, 0.05, (LARGER_ENCODER, 16)),
        (0.05, 0.05, (LARGER_ENCODER, 8)),
    ],
)
def test_a_slower_choice_needs_a_gain_on_the_labels(monkeypatch, finer, larger, expected):
    scoring(monkeypatch, finer, larger)
    *found, said = chosen()
    assert tuple(found) == expected
    assert "s to predict an image" in said and ("faster model" in said) == (expected != (SMALL_ENCODER, 16))


def test_predict_seconds_restrains_upgrades_alone(monkeypatch, fetched):
    scoring(monkeypatch, 0.05, 0.05)
    assert chosen("model.predict_seconds=1e-6")[:2] == (SMALL_ENCODER, 16) and not fetched
    assert 8 < chosen("model.predict_seconds=0.058", open_encoder=False)[1] < 16


def test_what_is_stated_is_kept(monkeypatch):
    scoring(monkeypatch, 0.05, 0.05)
    assert chosen(open_encoder=False)[:2] == (SMALL_ENCODER, 8)
    assert chosen(open_patch=False, patch=20)[:2] == (LARGER_ENCODER, 20)


def test_large_objects_get_no_finer_patches_even_in_small_images(monkeypatch):
    scoring(monkeypatch, finer=0.05)
    assert chosen(pairs=stripes(40, 120), patch=8)[1] == 16
    assert chosen(pairs=stripes(4, 120), patch=8)[1] == 8


def test_more_pixels_than_there_is_time_for_get_coarser_patches_if_those_cost_nothing(monkeypatch):
    scoring(monkeypatch)
    assert chosen(pairs=stripes(68, count=400), pixels=100_000)[1] > 24
    assert chosen(pairs=stripes(68), pixels=100_000)[1] == 16


@pytest.mark.parametrize(
    ("smallest", "pixels", "patch"), [(10, 10**8, 8), (40, 10**8, 16), (10, 1000, 16)], ids=str
)
def test_objects_get_their_patch_by_size_whatever_the_probe_says(monkeypatch, smallest, pixels, patch):
    scoring(monkeypatch, finer=-0.05)
    monkeypatch.setattr(choice, "object_widths", lambda split: [smallest, 50, 50])
    assert chosen(pixels=pixels, instances=True)[1] == patch


def test_a_short_run_tries_nothing(monkeypatch, fetched):
    monkeypatch.setattr(trial, "held_out_score", None)
    assert chosen(pixels=1000)[:2] == (SMALL_ENCODER, 16) and not fetched


def test_without_a_clock_the_machine_is_not_timed(monkeypatch):
    scoring(monkeypatch, 0.05, 0.05)
    monkeypatch.setattr(Chooser, "_measured_speeds", lambda self: (1e6, 1e6))
    assert chosen()[:2] == (LARGER_ENCODER, 8)
    assert chosen("train.time=3m", pixels=0)[:2] == (SMALL_ENCODER, 16)


def without_the_larger(at_hand):
    def fetch(repository):
        if repository.endswith("base"):
            raise UserError("offline")
        return at_hand(repository)

    return fetch


def test_offline_it_takes_what_is_there_and_says_so(monkeypatch):
    scoring(monkeypatch, 0.05, 0.05)
    monkeypatch.setattr(hub, "fetch", without_the_larger(hub.fetch))
    encoder, patch, said = chosen()
    assert (encoder, patch) == (SMALL_ENCODER, 8) and "cannot be downloaded" in said


def test_the_probe_scores_only_what_carries_over_to_other_views():
    model = models.build("dinov2", 2, pretrained=False, mean=[100] * 3, std=[100] * 3).eval()
    random, views = np.random.default_rng(0), stripes(8, 32, 4)
    noise = [(image, torch.from_numpy(random.integers(2, size=(32, 32))).short()) for image, _ in views]
    assert trial.held_out_score(model, views) > 0.9 and trial.held_out_score(model, noise) < 0.6
    assert trial.object_size(stripes(8), 2) == pytest.approx(16, abs=1)


def test_audit_buys_better_features_only_with_time(cli, monkeypatch, tmp_path, fetched):
    data = shapes.write_folder(tmp_path / "data", 6, 48)
    scoring(monkeypatch, -0.05, 0.05)
    monkeypatch.setattr(audit, "audit", lambda split, model: used.append(model) or audit.Audit(None, []))
    used = []
    timed = "audit", "--data", data, "--time", "30m"
    assert cli("audit", "--data", data).code == cli(*timed).code == 0
    assert cli(*timed, f"+model.encoder={SMALL_ENCODER}").code == 0
    monkeypatch.setattr(hub, "fetch", without_the_larger(hub.fetch))
    assert "cannot be downloaded" in cli(*timed).err
    assert [model.encoder.width for model in used] == [64, 128, 64, 64]
    assert "give a unit" in cli("audit", "--data", data, "--time", "30").err


def test_the_choice_is_stored_and_kept_by_resume_and_init(cli, monkeypatch, tmp_path):
    data, run = shapes.write_folder(tmp_path / "data", 10, 48), tmp_path / "run"
    scoring(monkeypatch, -0.05, 0.05)
    monkeypatch.setattr(choice, "TABLE_PIXELS_PER_SECOND", 1000)
    with stopping_after(1):
        first = cli("train", "--data", data, "--out", run, *SETTINGS, "train.max_steps=2")
    assert f"{LARGER_ENCODER} with patches of 16" in first.err
    monkeypatch.setattr(Chooser, "choose", None)
    assert cli("train", "--out", run, "--resume", "model.encoder=null", "model.patch=null").code == 0
    assert "cannot change model.patch" in cli("train", "--out", run, "--resume", "model.patch=8").err
    (note,) = Request(["train.time=1h"], run / "config.yaml").settings().notes
    assert "model.encoder=null model.patch=null" in note
    assert cli("train", "--init", run, "--out", tmp_path / "tuned", "train.max_steps=1").code == 0
    for model in (last(run).config.model, last(tmp_path / "tuned").config.model):
        assert (model.encoder, model.patch) == (LARGER_ENCODER, 16)
