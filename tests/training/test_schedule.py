import json
import pkgutil
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import pytest

from segcli.config import TrainConfig, compose
from segcli.evaluation.intervals import Score
from segcli.training import job
from segcli.training.planning import recipe
from segcli.training.planning.request import Request
from segcli.training.planning.schedule import Schedule
from segcli.training.recording.progress import Progress
from tests.conftest import TINY
from tests.reliability.helpers import STEP


def rates(**settings):
    schedule = Schedule(TrainConfig(max_steps=100, warmup=0.1, **settings), 10, 1)
    return [schedule.rate(Progress("", step=step)) for step in range(100)]


@pytest.mark.parametrize(("decay", "halfway"), [("poly", 0.5**0.9), ("cosine", 0.5), ("constant", 1)])
def test_the_rate_warms_up_and_then_decays(decay, halfway):
    found = rates(decay=decay)
    assert found[:10] == pytest.approx(np.arange(1, 11) / 10)
    assert found[55] == pytest.approx(halfway)
    assert found[10:] == sorted(found[10:], reverse=True)
    assert found[-1] > 0


def test_the_first_limit_ends_the_run():
    assert Schedule(TrainConfig(epochs=3), 2.5, 1).steps == 8
    assert Schedule(TrainConfig(epochs=3, max_steps=5), 2.5, 1).steps == 5


@pytest.mark.parametrize(("step_seconds", "validation_seconds"), [(0.1, 3), (4, 30), (0.01, 0.2)])
def test_a_time_budget_holds_setup_and_validations_too(step_seconds, validation_seconds):
    schedule = Schedule(TrainConfig(time="10m"), 60, validation_seconds / step_seconds)
    progress = Progress("", seconds=9, setup_seconds=9)
    while not schedule.finished(progress):
        if schedule.validation_due(progress):
            progress.record({"step": progress.step, "seconds": progress.seconds}, schedule.share(progress))
            progress.seconds += validation_seconds
            progress.validation_seconds = validation_seconds
        else:
            last_rate = schedule.rate(progress)
            progress.step += 1
            progress.seconds += step_seconds
    assert 560 < progress.seconds <= 600
    assert last_rate < 0.03
    assert progress.step * step_seconds > 520


def test_patience_counts_validations_since_the_highest_score():
    schedule, progress = Schedule(TrainConfig(max_steps=100, patience=2), 10, 1), Progress("")
    finished = []
    for progress.step, score in enumerate([0.3, 0.2, 0.4, 0.4, 0.1], 1):
        progress.record({"step": progress.step, "mean_iou": score}, 0)
        finished.append(schedule.finished(progress))
    assert finished == [False, False, False, False, True]


def kept_step(*steps):
    """Each step gives its images' IoUs, in percent."""
    progress = Progress("")
    for step, hits in enumerate(steps, 1):
        score = Score("mIoU", np.array(hits)[:, None], np.full((len(hits), 1), 100))
        progress.record({"step": step, "mean_iou": score.value}, 0, score)
        progress = Progress(**json.loads(json.dumps(vars(progress))))
    return progress.best_step


def test_an_earlier_step_is_kept_only_where_it_is_better_beyond_chance():
    peak, noise = np.array([90, 80, 70, 60, 50, 40, 85, 75]), np.array([3, -3] * 4)
    assert kept_step([100] * 3, [60] * 3) == 2
    assert kept_step(peak, peak - 1 + noise) == 2
    assert kept_step(peak, peak - 6 + noise) == 1
    # Each is within chance of the one before, but the third is not of the first.
    assert kept_step(peak, peak - 2 + noise, peak - 4, peak - 6 + noise) == 2


def completed(size, count, *overrides):
    return recipe.complete(
        compose(overrides, data_dir=Path("photos")), np.array([size] * count), processes=1
    ).train


def test_the_recipe_follows_the_data():
    assert completed((40, 900), 50).crop == [40, 224]
    assert completed((360, 480), 400).crop < completed((2000, 3000), 400).crop
    assert completed((360, 480), 400).batch_size > completed((2000, 3000), 400).batch_size
    assert completed((360, 480), 2000).max_steps == pytest.approx(
        5 * completed((360, 480), 400).max_steps, 0.01
    )


def test_a_new_decoder_on_frozen_features_forgets_faster_with_fewer_labels():
    decays = [completed((360, 480), count, "model=dinov2").weight_decay for count in (3, 30, 300, 3000)]
    assert decays == [1.0, 0.29, 0.03, 0.01]


@pytest.mark.parametrize("other", ["model=resnet18", "train.freeze=[]", "model.pretrained=false"])
def test_an_encoder_that_learns_keeps_the_usual_weight_decay(other):
    model = [] if other.startswith("model=") else ["model=dinov2"]
    assert completed((360, 480), 3, *model, other).weight_decay == 0.01


def test_the_recipe_keeps_what_the_user_set():
    train = completed(
        (360, 480), 400, "train.crop=64", "train.batch_size=3", "train.weight_decay=0", "train.epochs=2"
    )
    assert (train.crop, train.batch_size, train.weight_decay, train.max_steps) == ([64, 64], 3, 0, None)


def on_gpu(crops, *overrides, count=367, processes=1):
    config = compose(overrides, data_dir=Path("photos"))
    train = recipe.complete(config, np.array([(360, 480)] * count), processes, crops).train
    return train.batch_size, round(train.lr, 4), train.max_steps


def test_a_gpu_takes_a_larger_batch_in_fewer_steps_at_a_higher_rate():
    assert [on_gpu(crops) for crops in (0, 3, 23, 24, 5000)] == [
        (6, 0.01, 4213),
        (6, 0.01, 4213),
        (12, 0.0141, 2979),
        (24, 0.02, 2106),
        (48, 0.02, 2106),
    ]
    assert on_gpu(5000, "train.crop=384")[0] == 16


def test_a_batch_stays_a_small_part_of_the_data_and_of_the_run():
    assert on_gpu(5000, count=10) == on_gpu(0, count=10)
    assert on_gpu(5000, processes=8)[0] == 12
    assert on_gpu(5000, "train.epochs=20")[0] == 12


def test_a_gpu_keeps_what_the_user_set():
    assert on_gpu(5000, "train.batch_size=6") == on_gpu(0)
    assert on_gpu(5000, "train.lr=0.003", "train.max_steps=70") == (48, 0.003, 70)


@pytest.fixture
def timed_run(tiny_data, tmp_path, monkeypatch):
    """On a clock that only steps and saves move. Gives the time that it took, and the run's progress."""

    def run(*settings, save_seconds, first_step=1, on_gpu=False):
        clock = [0.0]

        def taking(target, seconds):
            original = pkgutil.resolve_name(target)

            def slow(*arguments):
                clock[0] += next(seconds)
                return original(*arguments)

            monkeypatch.setattr(target, slow)

        for module in ("job", "trainer", "loop"):
            monkeypatch.setattr(f"segcli.training.{module}.monotonic", lambda: clock[0])
        monkeypatch.setattr("segcli.training.trainer.Schedule", lambda *args: Schedule(*args[:3], on_gpu))
        taking(STEP, chain([first_step], repeat(1)))
        taking("segcli.checkpoint.save", repeat(save_seconds))
        outcome = job.train(Request((*TINY, *settings), data_dir=tiny_data, out=tmp_path / "run"))
        return clock[0], outcome.progress

    return run


@pytest.mark.parametrize(("save_seconds", "every"), [(8, 180), (8, 5), (0.1, 180)])
def test_a_timed_run_leaves_time_for_slow_saves(timed_run, save_seconds, every):
    settings = "train.time=80s", "train.val_every=1000", f"train.save_seconds={every}"
    seconds, progress = timed_run(*settings, save_seconds=save_seconds)
    assert 60 < seconds <= 80 and progress.step >= 15


def test_a_gpus_slow_first_step_does_not_end_a_timed_run(timed_run):
    seconds, progress = timed_run("train.time=60s", save_seconds=0.1, first_step=30, on_gpu=True)
    assert seconds <= 60 and progress.step >= 20


@pytest.mark.parametrize(("on_gpu", "validations"), [(False, 3), (True, 2)])
def test_on_a_gpu_slow_validations_are_spaced_by_the_clock(timed_run, on_gpu, validations):
    _, progress = timed_run("train.max_steps=50", save_seconds=2, on_gpu=on_gpu)
    assert len(progress.history) == validations


def test_a_validation_that_would_use_up_the_time_waits_for_the_end():
    """Only one that begins at the end of the schedule comes with the recalibration."""
    schedule = Schedule(TrainConfig(time="10m", val_every=100), 60, 30)
    early, late = (Progress("", step=1000, seconds=spent, validation_seconds=30) for spent in (500, 540))
    assert schedule.share(late) < 1
    assert schedule.validation_due(early) and not schedule.validation_due(late)


def test_under_a_clock_slow_saves_make_validations_rarer():
    schedule = Schedule(TrainConfig(time="10m"), 60, 1)
    history = [{"step": 100, "seconds": 30}]
    quick, slow = (Progress("", step=400, seconds=100, validation_seconds=s, history=history) for s in (1, 5))
    assert schedule.validation_due(quick) and not schedule.validation_due(slow)


def test_small_images_get_finer_patches():
    config = compose(["model=dinov2"])
    patches = [recipe.complete(config, np.array([size]), 1).model.patch for size in ((96, 96), (360, 480))]
    assert patches == [8, 16]
