"""`segcli info`."""

import platform
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from segcli import __version__, console
from segcli.startup import quick_start
from segcli.wording import counted

LIBRARIES = ("torch", "torchvision", "timm", "onnx", "onnxruntime")


def info(
    model: Annotated[Path | None, typer.Argument(help="A run folder or checkpoint to describe.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show versions, devices, which kernels run and why, and what a checkpoint holds."""
    console.starting()
    with quick_start():
        facts = _installation()
    if model is not None:
        facts["model"] = _model(model)
    if as_json:
        console.json_result(facts)
        return
    rows = {
        "versions": ", ".join(
            f"{name} {version or 'not found'}" for name, version in facts["versions"].items()
        ),
        "devices": f"{', '.join(facts['devices'])} ({counted(facts['threads'], 'CPU thread')})",
        **{name: f"{facts['backends'].get(name) or 'none'}: {why}" for name, why in facts["reasons"].items()},
    }
    if found := facts.get("model"):
        rows |= {
            "file": f"{found['path']} (format {found['format']}, from segcli {found['version']})",
            "model": f"{found['title']}, {found['parameters']:,} parameters, "
            f"{found['channels']}-channel input",
            "classes": ", ".join(found["classes"]),
            "data": found["config"]["data"]["root"] or "built-in shapes",
            "step": f"{found['step']}{', resumable' if found['resumable'] else ''}",
            "validation": _validation(found["scores"], found["partial"]),
        }
        if found["temperature"] != 1:
            rows["temperature"] = f"{found['temperature']:g}, built into the weights"
        if found["thresholds"]:
            rows["thresholds"] = ", ".join(
                f"{name} {value:.5g}" for name, value in found["thresholds"].items()
            )
    for name, text in rows.items():
        console.result(f"{name:<13}{text}")


def _validation(scores: dict[str, Any], strokes: bool) -> str:
    from segcli.training.recording.progress import headline

    if scores.get("mean_iou") is None:
        return "none at this step"
    hint = "" if "images" in scores else " (`segcli eval` gives its images and its interval)"
    return headline({"strokes": strokes} | scores) + hint


def _installation() -> dict[str, Any]:
    import torch

    from segcli import backends, devices

    versions = {name: _version(name) for name in LIBRARIES}
    routes = backends.describe()
    return {
        "versions": {"segcli": __version__, "python": platform.python_version(), **versions},
        "devices": devices.available(),
        "threads": torch.get_num_threads(),
        "backends": {name: route.path for name, route in routes.items()},
        "reasons": {name: route.reason for name, route in routes.items()} | devices.unusable_gpus(),
    }


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def _model(path: Path) -> dict[str, Any]:
    from segcli import checkpoint

    saved = checkpoint.load(path)
    return {
        "path": str(saved.path),
        "format": saved.format,
        "version": saved.version,
        "name": saved.config.model.name,
        "title": saved.config.model.title,
        "parameters": sum(parameter.numel() for parameter in saved.model.parameters()),
        "channels": saved.spec.channels,
        "classes": list(saved.spec.classes),
        "step": saved.step,
        "resumable": saved.progress is not None,
        "scores": saved.scores,
        "partial": saved.spec.partial,
        "thresholds": saved.thresholds,
        "temperature": saved.temperature,
        "config": asdict(saved.config),
    }
