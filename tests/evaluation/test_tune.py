import json

import numpy as np
import onnx
import pytest

import segcli
from segcli import checkpoint
from segcli.errors import UserError
from segcli.evaluation.objects import Matching
from segcli.evaluation.thresholds import LOGITS, Goal, _choose, _require_reachable


@pytest.fixture(scope="module")
def name(tiny_run):
    return checkpoint.load(tiny_run).spec.classes[1]


@pytest.fixture
def tune(cli, tiny_run, tmp_path, name):
    def run(*flags, model=tiny_run, out=tmp_path / "tuned.safetensors", name=name):
        return cli("tune", model, "--class", name, "--out", out, *flags)

    return run


@pytest.mark.parametrize("level", ["pixel", "object", "image"])
def test_eval_of_the_new_file_gives_what_tune_promised(cli, tune, tiny_run, level):
    flags = ["--split", "train", *([] if level == "pixel" else ["--match-iou", 0, "--min-area", 30])]
    result = tune("--level", level, "--recall", 0.95, "--json", *flags).json()
    for moment, model in ("before", tiny_run), ("after", result["out"]):
        row = cli("eval", model, "--objects", "--json", *flags).json()["classes"][1]
        scores = (
            {"recall": row["accuracy"], "precision": row["precision"]}
            if level == "pixel"
            else row[f"{level}s"]
        )
        for score in "recall", "precision":
            assert result[moment][level][score] == pytest.approx(scores[score], abs=1e-3)
    low, high = result["after"][level]["recall_interval"]
    assert low <= result["after"][level]["recall"] <= high and result["after"][level]["recall"] >= 0.95


def test_the_threshold_travels_and_a_second_tuning_replaces_it(
    cli, tune, tiny_run, tiny_data, tmp_path, name
):
    photo, tuned = min((tiny_data / "images").iterdir()), tmp_path / "tuned.safetensors"
    threshold = tune("--recall", 0.6, "--json").json()["threshold"]
    chances, mask = segcli.load(tiny_run).probabilities(photo), segcli.load(tuned).predict(photo)
    share = chances[1] / (chances[1] + np.delete(chances, 1, 0).max(0))
    assert ((share > threshold) == (mask == 1)).mean() > 0.999 and (mask != chances.argmax(0)).any()

    exported = segcli.load(tuned).export()
    assert (segcli.load(exported).predict(photo) == mask).mean() > 0.999
    metadata = {entry.key: entry.value for entry in onnx.load(exported).metadata_props}
    assert (
        json.loads(metadata["thresholds"])
        == cli("info", tuned, "--json").json()["model"]["thresholds"]
        == {name: threshold}
    )

    assert "threshold goes from" in tune("--recall", 0.2, model=tuned).out
    assert tune("--recall", 0.6, "--json", model=tuned).json()["threshold"] == threshold
    assert (segcli.load(tuned).predict(photo) == mask).mean() > 0.999


def test_the_expected_score_is_at_thresholds_that_other_images_chose(tune, monkeypatch):
    # Each image's one object is found up to a threshold of its own, and the lowest is the hardest.
    found = np.array([limit > LOGITS for limit in (-3, -1, 1)], int)
    counts = np.stack([np.ones_like(found), found, np.tile(np.arange(len(LOGITS))[::-1], (3, 1))], 2)
    monkeypatch.setattr(
        "segcli.evaluation.thresholds._sweep", lambda _, images, *__: ({"object": counts}, images)
    )
    result = tune("--level", "object", "--recall", 1, "--json").json()
    assert [result[moment]["object"]["missed"] for moment in ("after", "expected")] == [0, 1]
    assert "Expected recall of objects 66.7 (95% interval" in tune("--level", "object", "--recall", 1).out


def test_tuning_moves_the_decision_and_not_the_probabilities(cli, tune, tiny_run):
    tuned = tune("--recall", 0.99, "--json").json()["out"]
    before, after = (cli("eval", model, "--json").json() for model in (tiny_run, tuned))
    assert before["confusion"] != after["confusion"]
    for score in "loss", "calibration_error":
        assert after[score] == pytest.approx(before[score], abs=1e-4)


def test_the_cheapest_threshold_that_reaches_the_goal_is_chosen():
    found = np.select([LOGITS < -2, LOGITS < 1], [9, 8], 5)
    totals = np.stack([np.full(len(LOGITS), 10), found, np.ceil((3 - LOGITS).clip(0))], 1)

    def chosen(score, least):
        return LOGITS[_choose(totals, Goal("pore", "object", score, least, Matching()))]

    assert [chosen("recall", 0.9), chosen("recall", 0.8), chosen("precision", 1)] == [-2.2, 0, 3]
    with pytest.raises(UserError, match=r"The most is 90\.0%"):
        _require_reachable(totals, Goal("pore", "object", "recall", 0.95, Matching()), "val")


def test_mistakes_are_explained_and_nothing_is_overwritten(tune, tiny_run, tmp_path):
    mine = tmp_path / "mine.safetensors"
    mine.write_bytes(best := (tiny_run / checkpoint.BEST).read_bytes())
    for done, message in [
        (tune(), "one goal"),
        (tune("--recall", 95), "up to 1"),
        (tune("--recall", 0.9, name="nothing"), "Did you mean"),
        (tune("--recall", 0.9, "--level", "object", name="background"), "no objects"),
        (tune("--recall", 0.9, "--min-area", 4), "--level object"),
        (tune("--recall", 1, "--level", "object", "--match-iou", 1), "No threshold"),
        (tune("--recall", 0.9, out=mine), "not an earlier result"),
        (tune("--recall", 0.9, out=tiny_run / checkpoint.BEST), "tuned.safetensors"),
    ]:
        assert (done.code, message in done.err) == (2, True), done.err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [best]
    assert "one goal" in json.loads(tune("--json").out)["problems"][0]
