import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from segcli import checkpoint
from segcli.evaluation.counting import count
from segcli.evaluation.several_runs import difference
from tests.conftest import TINY
from tests.prediction.helpers import random_image, spec_of, split_of


def scored(wrong_columns):
    truth = (torch.arange(10) // 5)[:, None].repeat(1, 100)
    split = split_of(spec_of(2), [(random_image(10, 100), truth)] * len(wrong_columns))
    return count(
        lambda index: (
            truth,
            torch.where(torch.arange(100) < wrong_columns[index], 1 - truth, truth),
            0,
            None,
        ),
        split,
        split.spec,
        boundary=False,
    ).score


def test_a_small_gain_on_every_image_is_real_though_the_intervals_overlap():
    wrong = np.arange(2, 50, 6)
    one, other = scored(wrong - 1), scored(wrong)
    found = difference(one, other)
    assert one.interval[0] < other.value
    assert found["real"] and 0 < found["interval"][0] < found["mean_iou"] < found["interval"][1]
    assert not difference(scored(wrong + [2, -2] * 4), other)["real"]
    assert not difference(other, other)["real"]
    assert not difference(scored(wrong[:3] - 1), scored(wrong[:3]))["real"]


def test_compare_tests_the_difference_of_two_runs(cli, tiny_run, tmp_path):
    saved = checkpoint.load(tiny_run)
    saved.weights["classifier.bias"][0] += 100
    checkpoint.save(replace(saved, scores={"mean_iou": 0.0}), tmp_path / checkpoint.BEST)
    first, second = cli("compare", tmp_path, tiny_run, "--split", "train", "--json").json()
    scores = [
        cli("eval", run, "--split", "train", "--json").json()["mean_iou"] for run in (tmp_path, tiny_run)
    ]
    assert first["difference"] is None and second["difference"]["real"]
    assert second["difference"]["mean_iou"] == pytest.approx(scores[0] - scores[1])
    assert "#2 against #1: -" in cli("compare", tmp_path, tiny_run).out


def test_runs_without_their_data_compare_only_if_they_were_validated_alike(cli, tiny_run, tmp_path):
    saved = checkpoint.load(tiny_run)
    saved.config.data.root = str(tmp_path / "gone")
    for name in "ab":
        checkpoint.save(saved, tmp_path / name / checkpoint.BEST)
    done = cli("compare", tmp_path)
    assert f"{100 * saved.scores['mean_iou']:.1f}" in done.out and "scores from training" in done.err
    checkpoint.save(
        replace(saved, spec=replace(saved.spec, fingerprint="other")), tmp_path / "b" / checkpoint.BEST
    )
    assert cli("compare", tmp_path).code == 2


def test_folds_score_every_image_once_and_resume(cli, tiny_data, tmp_path):
    command = ("train", "--data", tiny_data, "--out", tmp_path, "--folds", 3, *TINY, "train.max_steps=4")
    done = cli(*command)
    assert "20 images" in done.out, done.err
    result = json.loads((tmp_path / "folds.json").read_text())
    folds = [cli("eval", tmp_path / f"fold-{n}" / checkpoint.LAST, "--json").json() for n in range(3)]
    assert [fold["mean_iou"] for fold in result["folds"]] == [fold["mean_iou"] for fold in folds]
    splits = cli("check", "--data", tiny_data, "--json").json()["splits"].values()
    assert (
        np.sum(result["confusion"], 1).tolist() == np.sum([split["pixels"] for split in splits], 0).tolist()
    )
    assert cli(*command, "--resume").out == done.out


@pytest.mark.parametrize(
    ("words", "message"),
    [([1], "2 or more"), ([2, "-m"], "--multirun"), ([2, "data.fold=0"], "data.fold"), ([30], "cannot fill")],
)
def test_folds_that_cannot_work_are_refused(cli, tiny_data, tmp_path, words, message):
    done = cli("train", "--data", tiny_data, "--out", tmp_path, *TINY, "--folds", *words)
    assert (done.code, message in done.err) == (2, True), done.err
