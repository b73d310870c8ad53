"""The tables in the README and in docs/results.md, made from the results. None mixes two machines."""

from collections import Counter
from pathlib import Path
from statistics import fmean

from scripts.scoring.results import Result, Row

PAGE, README = (Path(__file__).parents[2] / name for name in ("docs/results.md", "README.md"))
START, END = "<!-- scripts/accuracy writes this table -->\n", "<!-- end of the table -->\n"
SCORES = {"mean_iou": "mIoU", "pixel_accuracy": "G", "mean_accuracy": "C", "boundary_f1": "BF"}
OBJECT_F1, AREA, CALIBRATION, INT8 = "object_f1", "area_error", "calibration_error", "int8_mean_iou"
COUNT = "count_error"
COLUMNS = SCORES | {OBJECT_F1: "OF", COUNT: "Count", AREA: "Area", CALIBRATION: "CE", INT8: "int8"}
# The README's columns: each one's data and time.
SUMMARY = {
    "Ten CamVid images, 3 min": ("CamVid-10", "3m"),
    "CamVid, 10 min": ("CamVid", "10m"),
    "Tiny pores, 4 min": ("pores", "4m"),
    "Leaves, 4 min": ("leaves", "4m"),
}


def pages(rows: list[Row], results: list[Result]) -> dict[Path, str]:
    sections = [
        f"## {machine}\n\n{table(rows, [each for each in results if each.machine == machine])}"
        for machine in machines(results)
    ]
    return {PAGE: _filled(PAGE, "\n".join(sections)), README: _filled(README, summary(results))}


def machines(results: list[Result]) -> list[str]:
    """First the one on which today's code has the most results, which the README shows."""
    today, ever = (Counter(each.machine for each in results if not each.release or old) for old in (0, 1))
    return sorted(ever, key=lambda machine: (-today[machine], -ever[machine], machine))


def runs_of(name: str, results: list[Result], release: bool) -> list[Result]:
    return [each for each in results if (each.row, each.release) == (name, release)]


def table(rows: list[Row], results: list[Result]) -> str:
    """A line for each row that one machine has measured, with the means over its seeds."""
    header = ["Data", "Model", "Time", "Features", "Seeds", "Steps", *COLUMNS.values(), "GB"]
    lines = [_line(header), "|---|---|" + "--:|" * (len(header) - 2)]
    for row in rows:
        for runs in filter(None, (runs_of(row.name, results, release) for release in (False, True))):
            peaks = [run.peak_gb for run in runs if run.peak_gb is not None]
            cells = [
                row.data if runs[0].split == "test" else f"{row.data} ({runs[0].split})",
                _title(" ".join([row.model, *row.options]), runs[0].release),
                row.time,
                " or ".join(sorted({run.features or "" for run in runs})),
                str(len(runs)),
                f"{fmean(run.steps for run in runs):,.0f}",
                *(_score(runs, name) for name in COLUMNS),
                f"{max(peaks):.1f}" if peaks else "",
            ]
            lines.append(_line(cells))
    return "\n".join([*lines, ""])


def summary(results: list[Result]) -> str:
    machine = machines(results)[0]
    results = [each for each in results if each.machine == machine]
    measured = {each.row for each in results if not each.release}
    columns = {title: run for title, run in SUMMARY.items() if "{} dinov2 {}".format(*run) in measured}
    lines = [_line(["`model=`", *columns]), "|---|" + "--:|" * len(columns)]
    for model in ("dinov2", "resnet18", "mobile"):
        for release in (False, True):
            runs = [runs_of(f"{data} {model} {time}", results, release) for data, time in columns.values()]
            if any(runs):
                lines.append(_line([_title(model, release), *(_score(each, "mean_iou") for each in runs)]))
    return "\n".join([*lines, "", f"Test mIoU, with its range over seeds. Measured on: {machine}.", ""])


def _filled(file: Path, text: str) -> str:
    page = file.read_text(encoding="utf-8")
    return page[: page.index(START)] + START + text + page[page.index(END) :]


def _title(model: str, release: bool) -> str:
    return f"`{model}`{', last release' * release}"


def _score(runs: list[Result], name: str) -> str:
    if not (values := [100 * run.scores[name] for run in runs if name in run.scores]):
        return ""
    spread = (
        f" ({min(values):.1f}–{max(values):.1f})"
        if len(values) > 1 and name in ("mean_iou", OBJECT_F1)
        else ""
    )
    return f"{fmean(values):{'+' * (name in (COUNT, AREA))}.1f}{spread}"


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
