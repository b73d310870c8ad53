"""`segcli train`."""

import inspect
import json
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated

import typer

from segcli import console
from segcli.cli.common import command
from segcli.cli.compare import compare
from segcli.cli.tables import print_table
from segcli.config.cards import DEFAULT_MODEL, DEFAULT_MODEL_WITH_DATA, cards
from segcli.errors import JobError, UserError
from segcli.files import expand_home
from segcli.training.processes import launch
from segcli.training.processes.stopping import Interrupted, exit_status

if TYPE_CHECKING:
    from segcli.training.job import Outcome
    from segcli.training.planning.request import Request


def train(
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="Settings, such as model=basic loss=focal train.lr=1e-3. The models: "
            + "; ".join(f"{name} ({card.summary})" for name, card in cards().items())
            + f". The default is {DEFAULT_MODEL_WITH_DATA} with --data, and {DEFAULT_MODEL} without.",
        ),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Labelled images. Without it: a built-in set of shapes."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run's folder. Default: under runs/.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Settings from YAML, such as a run's config.yaml.")
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="10m", help="Fit the whole run into this time: 90s, 10m, 1h30m.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    init: Annotated[
        Path | None,
        typer.Option(metavar="MODEL", help="Fine-tune this run or checkpoint; classes may differ."),
    ] = None,
    teacher: Annotated[
        Path | None,
        typer.Option(metavar="MODEL", help="Also learn this run's answers. Makes mobile the default model."),
    ] = None,
    unlabelled: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also learn from these images. Makes dinov2 the default model."),
    ] = None,
    devices: Annotated[int, typer.Option(min=1, metavar="N", help="Train on N devices of this machine.")] = 1,
    multirun: Annotated[
        bool, typer.Option("--multirun", "-m", help="Run every combination of KEY=a,b and rank the results.")
    ] = False,
    folds: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Cross-validate: train N runs, each for --time, and score every image."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Train a model, and write its checkpoints, metrics and report to a run folder."""
    started = monotonic()
    settings = list(overrides or [])
    if time is not None:
        settings.append(f"train.time={time}")
    for key, place in {"init": init, "teacher": teacher, "unlabelled": unlabelled}.items():
        if place is not None:
            if key != "unlabelled" and str(place) in cards() and not place.exists():
                raise UserError(
                    f"--{key} takes a trained run, and {place} is a kind of model. "
                    f"Train one with model={place}, and give its folder, such as runs/{place}-1."
                )
            settings.append(f"train.{key}='{expand_home(place).resolve()}'")
    alone = launch.process_count() == 1
    if (multirun or folds is not None) and (devices > 1 or not alone):
        raise UserError(
            "Sweeps and folds run in one process. Leave out --devices or torchrun, or run each alone."
        )
    if folds is not None:
        _check_folds(folds, multirun, settings, config)
    if devices > 1 and launch.by_torchrun():
        raise UserError("torchrun starts the processes itself. Use its --nproc-per-node, not --devices.")
    console.starting()
    if alone and not multirun and not resume:
        _check_early(settings, config, data)
    if devices > 1:
        flags = _flags(data=data, out=out, config=config) + ["--resume"] * resume + ["--json"] * as_json
        raise typer.Exit(launch.launch(["train", *flags, *settings], devices))

    from segcli.training.planning.request import Request

    request = Request(settings, config, data, out and expand_home(out), resume)
    try:
        if folds is not None:
            stopped_by = _cross_validate(request, folds, as_json)
        else:
            stopped_by = _sweep(request, as_json) if multirun else _train_once(request, started, as_json)
    except Interrupted as interruption:
        stopped_by = interruption.signal
        if os.environ.get("RANK", "0") == "0":
            console.note(str(interruption))
            if as_json:
                _print_problem(str(interruption))
    else:
        if as_json and stopped_by and (multirun or folds is not None):
            _print_problem("Stopped before the last run had finished. Continue with --resume.")
    if stopped_by:
        raise typer.Exit(exit_status(stopped_by))


def _print_problem(problem: str) -> None:
    print(json.dumps({"problems": [problem]}))


def refuse_settings_as_flags(words: Sequence[str]) -> None:
    """Other trainers take `--epochs 10`, so say how that is written here."""
    flags = {*inspect.signature(train).parameters, "help", "json"}
    for flag in (word.partition("=")[0] for word in words if word.startswith("--")):
        name = flag[2:].replace("-", "_")
        if name not in flags:
            from segcli.config import Config, flatten
            from segcli.config.layers import GROUPS

            keys = [key for key in (*GROUPS, *flatten(Config())) if name in (key, key.rpartition(".")[2])]
            if keys:
                settings = " or ".join(f"{key}=VALUE" for key in keys)
                raise UserError(f"{flag} is a setting, not a flag. Write {settings}.")


def _check_early(settings: Sequence[str], file: Path | None, data: Path | None) -> None:
    """A mistake need not wait for torch to load. With --init, the model's settings have to."""
    from segcli import hub
    from segcli.config.layers import compose, given_layers, given_value
    from segcli.files import expand_home

    if given_value(given_layers(settings, file, data), "train.init") is None:
        config = compose(settings, file=file, data_dir=data)
        expand_home(config.data.root or "")  # refuses a drive letter
        hub.check_early(config.model)


def _check_folds(folds: int, multirun: bool, settings: Sequence[str], file: Path | None) -> None:
    from segcli.config.layers import given_layers, given_value

    if folds < 2:
        raise UserError(f"--folds is {folds}. Give 2 or more; 5 is usual.")
    if multirun:
        raise UserError("--folds cross-validates one choice of settings. Leave out --multirun.")
    layers = given_layers(settings, file, None)
    for key in ("data.fold", "data.val_share"):
        if given_value(layers, key) is not None:
            raise UserError(f"--folds chooses the validation images itself. Leave out {key}.")
    if given_value(given_layers(settings, None, None), "data.folds") is not None:
        raise UserError("--folds sets data.folds. Leave that out.")
    if start := given_value(layers, "train.init") or given_value(layers, "train.teacher"):
        console.warn(f"If {start} was trained on some of these images, the folds' scores will be too good.")


def _flags(**paths: Path | None) -> list[str]:
    return [f"--{name}={path}" for name, path in paths.items() if path is not None]


def _train_once(request: "Request", started: float, as_json: bool) -> int:
    """Returns the signal that stopped the run, or 0."""
    from segcli.training import job
    from segcli.training.processes.cluster import join

    with join() as cluster:
        try:
            outcome = job.train(request, started, cluster)
        except (UserError, JobError) as error:
            if as_json and cluster.size > 1 and cluster.leads:  # `join` exits before `main` could say so.
                _print_problem(str(error))
            raise
        if cluster.leads and outcome.stopped_by:
            _show_how_to_resume(outcome)
        if cluster.leads and as_json:
            print(json.dumps(outcome.to_json()))
        elif cluster.leads and not outcome.stopped_by:
            _sum_up(outcome)
    return outcome.stopped_by


def _sweep(request: "Request", as_json: bool) -> int:
    from segcli.training.planning.sweep import combinations

    choices = combinations(request.overrides)

    def sum_up(_: Path, runs: list[Path]) -> None:
        if not as_json or len(runs) == len(choices):  # Or the failure is the one JSON document.
            compare(runs, as_json)

    return _train_each(request, choices, "sweep", ["-m"], sum_up)


def _cross_validate(request: "Request", folds: int, as_json: bool) -> int:
    def sum_up(folder: Path, runs: list[Path]) -> None:
        if len(runs) == folds:
            device = [each for each in request.overrides if each.startswith("device=")]
            _show_folds(folder, runs, device, as_json)

    choices = {
        f"fold-{fold}": [*request.overrides, f"data.folds={folds}", f"data.fold={fold}"]
        for fold in range(folds)
    }
    return _train_each(request, choices, "folds", ["--folds", str(folds)], sum_up)


def _show_folds(folder: Path, runs: list[Path], settings: list[str], as_json: bool) -> None:
    from segcli.evaluation.scores import percent, percent_range
    from segcli.evaluation.several_runs import FOLDS_FILE, pool_folds

    result = pool_folds(folder, runs, settings)
    if as_json:
        print(json.dumps(result))
        return
    print_table(
        ("Run", "Images", "mIoU"), ((f["run"], f["images"], percent(f["mean_iou"])) for f in result["folds"])
    )
    console.result("")
    print_table(("Class", "IoU"), ((row["name"], percent(row["iou"])) for row in result["classes"]))
    console.result(
        f"\nCross-validated mIoU: {percent(result['mean_iou'])} over all {result['images']} images "
        f"(95% interval {percent_range(result['mean_iou_interval'])}). "
        f"The folds' standard deviation is {percent(result['mean_iou_deviation'])}."
    )
    console.result(f"Wrote {folder / FOLDS_FILE}")
    console.result("For one model of all these images, train without --folds and with data.val_share=0.")


def _train_each(
    request: "Request",
    choices: dict[str, list[str]],
    kind: str,
    own_flags: list[str],
    sum_up: Callable[[Path, list[Path]], None],
) -> int:
    """Trains each choice of settings in a sub-folder of its name. Returns as `_train_once` does."""
    from segcli.training import job
    from segcli.training.recording import run_folder

    requests = {name: replace(request, overrides=settings) for name, settings in choices.items()}
    for each in requests.values():
        each.new_run()  # a mistake in the last combination should not show up hours later
    if request.out is None and request.resume:
        raise UserError(f"Resuming needs the folder of the {kind}: give --out.")
    if request.out is not None and not request.resume:
        run_folder.require_unused(request.out)
    folder = request.out or run_folder.unused_path(kind)
    flags = _flags(data=request.data_dir, config=request.file, out=folder)
    again = command("train", *own_flags, *flags, "--resume", *request.overrides)
    finished: list[Path] = []
    for number, (name, each) in enumerate(requests.items(), 1):
        varied = [setting for setting in each.overrides if setting not in request.overrides]
        console.note(f"\nRun {number} of {len(requests)}: {' '.join(varied or each.overrides)}")
        try:
            outcome = job.train(replace(each, out=folder / name))
        except Interrupted as interruption:
            console.note(f"Stopped. Continue the {kind} with:\n  {again}")
            return interruption.signal
        except (UserError, JobError) as error:
            if number == 1 and isinstance(error, UserError):
                raise  # most likely all runs share the mistake, and the user is still watching
            console.error(str(error))
            continue
        if outcome.stopped_by:
            step = outcome.progress.step
            console.note(f"Stopped and saved at step {step}. Continue the {kind} with:\n  {again}")
            return outcome.stopped_by
        finished.append(outcome.path)
    if finished:
        sum_up(folder, finished)
    if len(finished) < len(requests):
        raise JobError(f"{len(requests) - len(finished)} of the {len(requests)} runs failed; see above.")
    return 0


def _show_how_to_resume(outcome: "Outcome") -> None:
    flags, processes = ["--out", str(outcome.path), "--resume"], outcome.progress.processes
    how = command("train", *flags, *(["--devices", str(processes)] if processes > 1 else []))
    if launch.by_torchrun():
        how = f"torchrun ... -m segcli train {shlex.join(flags)}"
    console.note(f"Stopped and saved at step {outcome.progress.step}. Continue with:\n  {how}")


def _sum_up(outcome: "Outcome") -> None:
    progress, run = outcome.progress, outcome.path
    score = (progress.best or {}).get("mean_iou")
    best = "" if score is None else f" Best validation mIoU: {100 * score:.1f}, at step {progress.best_step}."
    steps = [
        *([command("eval", run)] if score is not None else []),
        f"{command('predict', run)} IMAGES --out masks",
        command("export", run),
        *([f"{command('train')} --data YOUR_FOLDER --time 10m"] if outcome.config.data.root is None else []),
    ]
    console.result(f"Trained to step {progress.step} in {console.duration(progress.seconds)}.{best}")
    console.result(f"Open {run / 'report.html'} for curves and pictures. Next, try:")
    for step in steps:
        console.result(f"  {step}")
