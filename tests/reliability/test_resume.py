import shutil
import signal

import pytest
import torch
import yaml
from PIL import Image

from scripts.reliability import kill_check
from scripts.reliability.kill_check import differences
from segcli import checkpoint
from tests.reliability.helpers import (
    RENAME,
    STEP,
    before_call,
    fail,
    last,
    metrics,
    signal_self,
    start,
    stopping_after,
)


@pytest.mark.parametrize(
    "settings",
    [
        "train.average=0.9 train.accumulate=2 loss.num_gradients=200 augment.rotate=true",
        "train.optimizer=sgd train.decay=cosine loss=focal train.freeze_batch_norm=true",
        "train.optimizer=sgd train.momentum=0 train.val_every=null data.val_share=0 train.deep_supervision=1",
    ],
)
def test_a_stopped_run_ends_with_the_same_bits_whatever_the_workers(cli, command, tmp_path, run, settings):
    arguments = (*command, *settings.split())
    assert cli(*arguments, "--out", tmp_path / "whole").code == 0
    with stopping_after(3):
        assert cli(*arguments, "--out", run, "train.workers=2").code == 1
    with stopping_after(3):
        assert cli("train", "--out", run, "--resume", "train.workers=1").code == 1
    assert last(run).step == 6
    assert cli("train", "--out", run, "--resume", "train.workers=0").code == 0
    assert differences(run, tmp_path / "whole") == []


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_the_loss_scaler_resumes_after_skipped_steps(cli, command, tmp_path, run, optimizer):
    heavy = "loss.class_weights=[20,20,20,20]"  # overflows float16 at the scaler's first scale
    arguments = (*command, "train.precision=float16", "train.crop=16", f"train.optimizer={optimizer}", heavy)
    assert cli(*arguments, "--out", tmp_path / "whole").code == 0
    with stopping_after(6):
        cli(*arguments, "--out", run)
    state = last(run).training
    assert state["scaler.scale"] < 2**16 and state["scaler._growth_tracker"] > 0
    assert cli("train", "--out", run, "--resume").code == 0
    assert differences(run, tmp_path / "whole") == []


def test_dropout_in_an_encoder_resumes_exactly(cli, command, tmp_path, run, monkeypatch):
    build = checkpoint.build_model

    def with_dropout(*arguments, **options):
        model = build(*arguments, **options)
        model.normalize.register_forward_hook(lambda layer, _, x: torch.dropout(x, 0.5, layer.training))
        return model

    monkeypatch.setattr(checkpoint, "build_model", with_dropout)
    cli(*command, "--out", tmp_path / "whole")
    with stopping_after(3):
        cli(*command, "--out", run)
    cli("train", "--out", run, "--resume")
    assert differences(run, tmp_path / "whole") == []


def test_the_comparison_notices_another_run(cli, command, reference, run):
    cli(*command, "--out", run, "train.lr=0.0100001")
    assert {found.partition(":")[0] for found in differences(run, reference)} == {
        "best.safetensors",
        "last.safetensors",
        "metrics.jsonl",
    }


# The writes: config, then last, best, metrics and report at each of two validations.
@pytest.mark.parametrize("write", [1, 2, 3, 4, 6, 7, 9])
def test_sigkill_in_each_kind_of_write(cli, command, reference, run, write):
    with start(*command, "--out", run, hooks=[(RENAME, write, signal_self, signal.SIGKILL)]) as child:
        assert child.wait() == -signal.SIGKILL
    assert list(run.glob(".partial-*"))
    finished = cli(*(command if write == 1 else ["train"]), "--out", run, "--resume")
    assert finished.code == 0, finished.err
    assert differences(run, reference) == []


def test_a_few_random_kills(tmp_path):
    landed, found = kill_check.check(tmp_path, kills=4, seed=1, extra=["train.max_steps=30"])
    assert landed.total() == 4 and found == []


def test_time_spent_carries_over_and_counts_against_the_budget(cli, stopped):
    saved = last(stopped)
    saved.progress["seconds"] = 3600.0
    checkpoint.save(saved, saved.path)
    assert cli("train", "--out", stopped, "--resume", "--time", "1h").code == 0
    assert metrics(stopped)[-1]["step"] == 5 and metrics(stopped)[-1]["seconds"] > 3600


def test_a_worse_score_after_resuming_does_not_replace_the_best(cli, stopped, monkeypatch):
    monkeypatch.setattr("segcli.evaluation.intervals.MIN_PAIRED_IMAGES", 5)
    saved = last(stopped)
    saved.progress["peak"]["hits"] = saved.progress["peak"]["totals"]
    saved.progress["history"][0]["mean_iou"] = 1.0
    checkpoint.save(saved, saved.path)
    assert cli("train", "--out", stopped, "--resume").code == 0
    assert checkpoint.load(stopped).step == 4 and last(stopped).step == 8


def test_a_job_script_can_repeat_one_command(cli, command, reference, run):
    with stopping_after(5):
        assert "a new one starts" in cli(*command, "--out", run, "--resume").err
    for expected in ("at step 5", "has finished"):
        finished = cli(*command, "--out", run, "--resume")
        assert finished.code == 0 and expected in finished.err and "Changing" not in finished.err
    assert differences(run, reference) == []


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("train.lr=0.5", "train.lr from 0.01 to 0.5"),
        ("model=basic", "model.name from mini to basic"),
        ("seed=7", "seed from 0 to 7"),
        ("train.batch_size=2", "train.batch_size from 4 to 2"),
        ("data.ignore=1", "data.ignore from auto to 1"),
    ],
)
def test_settings_that_cannot_apply_are_named_and_nothing_changes(cli, stopped, setting, named):
    before = {path.name: path.read_bytes() for path in stopped.iterdir()}
    finished = cli("train", "--out", stopped, "--resume", setting)
    assert finished.code == 2 and named in finished.err and f"--init {stopped}" in finished.err
    assert {path.name: path.read_bytes() for path in stopped.iterdir()} == before


def test_changes_that_apply_are_named_and_outlast_a_crash(cli, stopped):
    changes = ("train.max_steps=10", "train.batch_size=2", "train.accumulate=2")
    with before_call(STEP, 1, fail, MemoryError()):
        finished = cli("train", "--out", stopped, "--resume", *changes)
    assert "Changing train.max_steps from 8 to 10." in finished.err
    assert "Changing train.batch_size from 4 to 2." in finished.err
    assert cli("train", "--out", stopped, "--resume").code == 0
    assert last(stopped).step == 10 and last(stopped).progress["samples"] == 40


def test_data_may_move(cli, stopped, own_data, reference):
    finished = cli("train", "--out", stopped, "--resume", "--data", own_data)
    assert finished.code == 0 and "Changing data.root" in finished.err
    assert differences(stopped, reference) == []


def remove_a_pair(data):
    for folder in ("images", "masks"):
        (data / folder / "train/0003.png").unlink()


def mirror(file):
    Image.open(file).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(file)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (remove_a_pair, "missing (images/train/0003.png)"),
        (lambda data: mirror(data / "masks/train/0003.png"), "with other labels"),
        (lambda data: mirror(data / "images/train/0003.png"), "with other pixels"),
    ],
)
def test_changed_data_is_refused(cli, stopped, own_data, change, named):
    change(own_data)
    finished = cli("train", "--out", stopped, "--resume", "--data", own_data)
    assert finished.code == 2 and str(own_data) in finished.err and named in finished.err
    assert last(stopped).step == 5


def test_a_finished_run_can_be_extended_and_validates_on_the_way(cli, reference, run):
    shutil.copytree(reference, run)
    assert cli("train", "--out", run, "--resume", "train.epochs=10", "train.val_every=null").code == 0
    steps = [line["step"] for line in metrics(run)]
    assert metrics(run)[:2] == metrics(reference) and steps[-1] == 40 and len(steps) > 3
    assert metrics(run)[2]["lr"] > 0
    saved = yaml.safe_load((run / "config.yaml").read_text())["train"]
    assert (saved["epochs"], saved["max_steps"]) == (10, None)


@pytest.mark.parametrize("resume", [[], ["--resume"]])
def test_a_length_on_the_command_line_replaces_that_of_the_file(cli, stopped, tmp_path, resume):
    out = stopped if resume else tmp_path / "again"
    assert (
        cli("train", "--config", stopped / "config.yaml", "--out", out, *resume, "train.epochs=3").code == 0
    )
    assert last(out).step == 12


def test_mistakes_about_the_folder(cli, command, stopped, tmp_path):
    def refusal(*arguments):
        finished = cli(*arguments)
        assert finished.code == 2
        return finished.err

    assert "--out RUN" in refusal("train", "--resume")
    assert "holds no run to resume" in refusal("train", "--resume", "--out", tmp_path / "typo")
    assert "already holds a run" in refusal(*command, "--out", stopped)
    assert "is not empty" in refusal(*command, "--out", tmp_path)
    assert "is a file" in refusal(*command, "--out", stopped / "config.yaml")
    shutil.copy(stopped / checkpoint.BEST, stopped / checkpoint.LAST)
    assert "holds no training state" in refusal("train", "--resume", "--out", stopped)
    (stopped / checkpoint.LAST).unlink()
    assert "has lost its last.safetensors" in refusal("train", "--resume", "--out", stopped)
    assert not (tmp_path / "typo").exists()


def test_a_lost_best_checkpoint_does_not_end_the_run(cli, stopped):
    (stopped / checkpoint.BEST).unlink()
    finished = cli("train", "--out", stopped, "--resume")
    assert finished.code == 0 and "best.safetensors does not exist" in finished.err


def test_a_config_of_the_users_own_is_not_taken_for_a_run(cli, command, run):
    run.mkdir()
    (run / "config.yaml").write_text("seed: 0  # mine\n")
    finished = cli(*command, "--config", run / "config.yaml", "--out", run, "--resume")
    assert finished.code == 2 and "is not empty" in finished.err
    assert [path.read_text() for path in run.iterdir()] == ["seed: 0  # mine\n"]


def test_init_alone_takes_the_data_and_the_model_of_its_source(cli, reference, run, data):
    """The cure that several refusals give. These widths would not do for the default model with data."""
    for out, given in ((run, []), (run.with_name("other"), ["--data", data, "model.widths=[8,16]"])):
        finished = cli("train", "--init", reference, "--out", out, "train.max_steps=1", *given)
        assert finished.code == 0 and ("Without --data" in finished.err) == (not given), finished.err
        assert last(out).config.data == last(reference).config.data


def test_a_time_that_start_up_uses_up_draws_a_warning(cli, command, run):
    finished = cli(*command, "--out", run, "--time", "0.001s")
    assert finished.code == 0 and "Start-up took" in finished.err and last(run).step == 1
