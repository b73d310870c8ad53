"""`segcli train`."""

import inspect
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any

import typer

from segcli import console
from segcli.cli.common import command
from segcli.cli.compare import compare
from segcli.cli.tables import print_table
from segcli.config.cards import DEFAULT_MODEL, DEFAULT_MODEL_WITH_DATA, cards
from segcli.errors import JobError, UserError
from segcli.files import expand_home
from segcli.startup import quick_start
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
        typer.Option(metavar="DIR", help="Also learn from these images."),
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
    if folds is not None and multirun:
        raise UserError("--folds cross-validates one choice of settings. Leave out --multirun.")
    if devices > 1 and launch.by_torchrun():
        raise UserError("torchrun starts the processes itself. Use its --nproc-per-node, not --devices.")
    if os.environ.get("RANK", "0") != "0":
        console.finish_json()
    console.starting()
    if alone and not multirun and not resume:
        _check_early(settings, config, data)
    if devices > 1:
        flags = _flags(data=data, out=out, config=config) + ["--resume"] * resume + ["--json"] * as_json
        console.finish_json()  # The leading process prints it.
        raise typer.Exit(launch.launch(["train", *flags, *settings], devices))

    with quick_start():
        from segcli.training.planning.request import Request

    request = Request(settings, config, data, out and expand_home(out), resume)
    try:
        if multirun or folds is not None:
            stopped_by = _train_series(request, folds, as_json)
        else:
            stopped_by = _train_once(request, started, as_json)
    except Interrupted as interruption:
        stopped_by = interruption.signal
        if os.environ.get("RANK", "0") == "0":
            console.note(str(interruption))
            console.json_result({"problems": [str(interruption)]})
    if stopped_by:
        raise typer.Exit(exit_status(stopped_by))


def refuse_settings_as_flags(words: Sequence[str]) -> None:
    """Other trainers take `--epochs 10`, so say how that is written here."""
    flags = {*inspect.signature(train).parameters, "help", "json"}
    for flag in (word.partition("=")[0] for word in words if word.startswith("--")):
        name = flag[2:].replace("-", "_")
        if name not in flags:
            from segcli.config import Config, flatten
            from segcli.config.values import GROUPS

            keys = [key for key in (*GROUPS, *flatten(Config())) if name in (key, key.rpartition(".")[2])]
            if keys:
                settings = " or ".join(f"{key}=VALUE" for key in keys)
                raise UserError(f"{flag} is a setting, not a flag. Write {settings}.")


def _check_early(settings: Sequence[str], file: Path | None, data: Path | None) -> None:
    """A mistake need not wait for torch to load. With --init, the model's settings have to."""
    from segcli import hub
    from segcli.config.layers import compose, given_layers, given_value

    layers = given_layers(settings, file, data)
    if given_value(layers, "train.init") is None:
        config = compose(settings, file=file, data_dir=data)
        expand_home(config.data.root or "")  # refuses a drive letter
        if given_value(layers, "model.name"):  # The default gives way to a model that is at hand.
            hub.check_early(config.model)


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
            console.json_result({"problems": [str(error)]})  # `join` exits before `main` could say so.
            raise
        console.json_result(outcome.to_json())
        if cluster.leads and outcome.stopped_by:
            _show_how_to_resume(outcome)
        elif cluster.leads and not as_json:
            _sum_up(outcome)
    return outcome.stopped_by


def _train_series(request: "Request", folds: int | None, as_json: bool) -> int:
    from segcli.training.planning.sweep import combinations
    from segcli.training.series import Series

    series = (
        Series.sweep(request, combinations(request.overrides))
        if folds is None
        else Series.folds(request, folds)
    )
    try:
        stopped_by = series.train()
    except Interrupted as interruption:
        stopped_by = interruption.signal
    if stopped_by:
        flags = _flags(data=request.data_dir, config=request.file, out=series.folder)
        again = command(
            "train", "-m" if folds is None else f"--folds={folds}", *flags, "--resume", *request.overrides
        )
        console.note(f"Continue the {series.kind} with:\n  {again}")
        console.json_result(
            {"problems": ["Stopped before the last run had finished. Continue with --resume."]}
        )
    elif folds is None:
        if series.finished:
            _compare(series.finished, as_json)
        series.require_complete()
    else:
        console.json_result(result := series.pool_folds())
        if not as_json:
            _show_folds(series.folder, result)
    return stopped_by


def _compare(runs: list[Path], as_json: bool) -> None:
    from segcli.training.planning.sweep import compared

    if as_json:
        console.json_result(compared(runs))
        return
    try:
        compare(runs)
    except UserError as error:  # The runs themselves are sound.
        console.warn(f"The runs are in {runs[0].parent}, but their scores do not compare. {error}")


def _show_folds(folder: Path, result: dict[str, Any]) -> None:
    from segcli.evaluation.intervals import describe, leading, leading_name, percent
    from segcli.evaluation.several_runs import FOLDS_FILE

    key, name = leading(result), leading_name(result, result["partial"])
    print_table(("Run", "Images", name), ((f["run"], f["images"], percent(f[key])) for f in result["folds"]))
    console.result("")
    print_table(("Class", "IoU"), ((row["name"], percent(row["iou"])) for row in result["classes"]))
    score = describe(name, result[key], result[f"{key}_interval"], result["images"])
    console.result(
        f"\nCross-validated {score}. The folds' deviation is {percent(result[f'{key}_deviation'])}."
    )
    console.result(f"Wrote {folder / FOLDS_FILE}")
    console.result("For one model of all these images, train without --folds and with data.val_share=0.")


def _show_how_to_resume(outcome: "Outcome") -> None:
    flags, processes = ["--out", str(outcome.path), "--resume"], outcome.progress.processes
    how = command("train", *flags, *(["--devices", str(processes)] if processes > 1 else []))
    if launch.by_torchrun():
        how = f"torchrun ... -m segcli train {shlex.join(flags)}"
    console.note(f"Stopped and saved at step {outcome.progress.step}. Continue with:\n  {how}")


def _sum_up(outcome: "Outcome") -> None:
    from segcli.training.recording.progress import headline

    progress, run, kept = outcome.progress, outcome.path, outcome.progress.best or {}
    score = kept.get("mean_iou")
    best = "" if score is None else f" Kept step {progress.best_step}, with a validation {headline(kept)}."
    steps = [
        *([command("eval", run)] if score is not None else []),
        f"{command('predict', run)} IMAGES --out masks" + " --objects --overlays" * ("object_f1" in kept),
        command("export", run),
        *([f"{command('train')} --data YOUR_FOLDER --time 10m"] if outcome.config.data.root is None else []),
    ]
    console.result(f"Trained to step {progress.step} in {console.duration(progress.seconds)}.{best}")
    console.result(f"Open {run / 'report.html'} for curves and pictures. Next, try:")
    for step in steps:
        console.result(f"  {step}")
