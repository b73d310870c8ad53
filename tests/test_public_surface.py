"""A snapshot of what outside programs see, so that no change to it goes unnoticed."""

import inspect
import json
import os
import re
from enum import EnumType
from pathlib import Path
from typing import get_args, get_type_hints

import onnx
import pytest
import typer
from PIL import Image

import segcli
from segcli.api import Model
from segcli.cli.app import app
from segcli.config import Config, flatten
from tests.conftest import TINY
from tests.labelling.test_audit import ENCODER

PINNED = Path(__file__).with_name("public_surface.txt")
ROOT = Path(__file__).parents[1]


def signature_lines(name, function):
    yield f"python {name}"
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"python {name} {place} {parameter.name}{default}"


def python_lines():
    for module in ("ops", "nn", "models"):
        for name in getattr(segcli, module).__all__:
            yield from signature_lines(f"{module}.{name}", getattr(getattr(segcli, module), name))
    yield from signature_lines("backends.use", segcli.backends.use)
    yield from signature_lines("load", Model.load)
    for name in ("train", "sweep", "cross_validate", "check"):
        yield from signature_lines(name, getattr(segcli, name))
    yield from (f"python {name}" for name in segcli.__all__ if name.endswith("Error"))
    for name in ("predict", "probabilities", "objects", "unlike_training", "evaluate", "export"):
        yield from signature_lines(f"load().{name}", getattr(Model, name))


def default_lines(name, value):
    if value is not None and value is not False:
        yield f"default {name}={value}"


def choices(function, parameter):
    hint = get_type_hints(function)[parameter]
    return [choice for kind in (hint, *get_args(hint)) if isinstance(kind, EnumType) for choice in kind]


def flag_lines(command, path):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for position, argument in enumerate(arguments):
        yield f"argument {path} {position} {argument.name}"
    for option in (each for each in command.params if each not in arguments):
        name = f"{path} {option.opts[0]}"
        yield from (f"flag {path} {flag}" for flag in option.opts)
        yield from (f"choice {name} {choice}" for choice in choices(command.callback, option.name))
        yield from default_lines(name, option.default)
    for name, inner in getattr(command, "commands", {}).items():
        yield from flag_lines(inner, f"{path} {name}")


def field_lines(prefix, value):
    if isinstance(value, list):
        for item in value:
            yield from field_lines(f"{prefix}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}.{key}"
            # What `info` finds depends on the machine.
            if isinstance(item, str | bool) and not prefix.startswith("json info"):
                yield f"{prefix}.{key} {type(item).__name__}"
            # These hold the config keys, which have lines of their own.
            if key not in ("config", "settings"):
                yield from field_lines(f"{prefix}.{key}", item)


@pytest.fixture(scope="module")
def surface(cli, tiny_run, tiny_data, tmp_path_factory):
    model, out = segcli.load(tiny_run), tmp_path_factory.mktemp("surface")
    goal = ("--class", model.classes[1], "--level", "image", "--recall", 0.5)
    Image.new("RGB", (48, 48)).save(black := tmp_path_factory.mktemp("unfamiliar") / "black.png")
    inputs, run = (tiny_data / "images", black), tmp_path_factory.mktemp("run")
    tuned = out / "tuned.safetensors"
    extras = ("--objects", "--areas", "--overlays", "--confidence", "--probabilities")
    forms = (f"--annotations={form}" for form in ("labelme", "coco", "geojson"))
    quantised = ("--size", 16, "--int8", "--output", "mask")
    outputs = {
        "predict": cli("predict", tiny_run, *inputs, "--out", out, *extras, *forms, "--json").json(),
        "train": cli("train", "--data", tiny_data, "--out", run, *TINY, "train.max_steps=1", "--json").json(),
        "eval": cli("eval", tiny_run, "--objects", "--json").json(),
        "tune": cli("tune", tiny_run, *goal, "--out", tuned, "--json").json(),
        "suggest": cli("suggest", tiny_run, black, "--json").json(),
        "audit": cli("audit", "--data", tiny_data, "--json", *ENCODER).json(),
        "check": cli("check", "--data", tiny_data, "--json").json(),
        "info": cli("info", tiny_run, "--json").json(),
        "compare": cli("compare", tiny_run, tuned, "--json").json(),
        "export": cli("export", tiny_run, "--out", out, *quantised, "--json").json(),
        "metrics": json.loads((tiny_run / "metrics.jsonl").read_text().splitlines()[-1]),
    }
    for by_device in ("backends", "reasons"):
        outputs["info"][by_device].pop("mps", None)
    exported = onnx.load(outputs["export"]["path"])
    results = (file.relative_to(out) for file in out.rglob("[!.0-9]*") if file.is_file() and file != tuned)
    reading = {key: value for key, value in flatten(Config()).items() if re.match(r"data\.(?!cache)", key)}
    return {
        *python_lines(),
        *(f"python load().{name}" for name in ("classes", "colors", "path") if hasattr(model, name)),
        *flag_lines(typer.main.get_command(app), "segcli"),
        *(f"key {key}" for key in flatten(Config())),
        *(line for key, value in reading.items() for line in default_lines(key, value)),
        *(f"result {file.as_posix()}" for file in results),
        *(f"onnx value {value.name}" for value in (*exported.graph.input, *exported.graph.output)),
        *(f"onnx metadata {entry.key}" for entry in exported.metadata_props if "onnx." not in entry.key),
        *(f"group {file.parent.name}={file.stem}" for file in ROOT.glob("conf/*/*.yaml")),
        *(line for name, output in outputs.items() for line in field_lines(f"json {name}", output)),
        *(
            f"column {table.name} {name}"
            for table in out.glob("*/*.csv")
            for name in re.findall(r"\w+", table.read_text().partition("\n")[0])
        ),
        *(f"file {file.name}" for file in tiny_run.iterdir() if not file.name.startswith(".")),
    }


def test_the_snapshot_is_current(surface):
    if os.environ.get("UPDATE_SURFACE"):
        PINNED.write_text("".join(f"{line}\n" for line in sorted(surface)))
    pinned = set(PINNED.read_text().splitlines())
    changes = [
        *(f"- {line}" for line in sorted(pinned - surface)),
        *(f"+ {line}" for line in sorted(surface - pinned)),
    ]
    assert not changes, (
        f"UPDATE_SURFACE=1 rewrites {PINNED.name}. A lost line needs an upgrade step in the changelog:\n"
        + "\n".join(changes)
    )


def test_every_key_and_flag_is_documented(surface):
    pages = [page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md")]
    sections = [section for page in pages for section in page.split("\n#")]

    def is_documented(kind, *words):
        if kind == "flag":  # on a page about its command
            return any(
                " ".join(words[:2]) in page and re.search(rf"[`[ ]{words[-1]}\b", page) for page in pages
            )
        group, _, name = words[0].rpartition(".")  # in full, or in its group's table
        return any(
            re.search(rf"`{words[0]}[`=]", section)
            or (f"`{group}.*`" in section.partition("\n")[0] and f"`{name}`" in section)
            for section in sections
        )

    lines = (line for line in surface if line.startswith(("key ", "flag ")))
    assert not {line for line in lines if not is_documented(*line.split())}
