"""The table in docs/accuracy.md, made from the results."""

from pathlib import Path
from statistics import fmean

from scripts.scoring.results import Result, Row

PAGE = Path(__file__).parents[2] / "docs" / "accuracy.md"
START, END = "<!-- scripts/accuracy writes this table -->\n", "<!-- end of the table -->\n"
SCORES = {"mean_iou": "mIoU", "pixel_accuracy": "G", "mean_accuracy": "C", "boundary_f1": "BF"}
OBJECT_F1, AREA, CALIBRATION, INT8 = "object_f1", "area_error", "calibration_error", "int8_mean_iou"


def table(rows: list[Row], results: list[Result]) -> str:
    """A line for each row that has been measured, with the means over its seeds."""
    header = [
        "Data",
        "Model",
        "Time",
        "Seeds",
        "Steps",
        *SCORES.values(),
        "OF",
        "Area",
        "CE",
        "int8",
        "GB",
        "Machine",
    ]
    lines = [_line(header), "|---|---|" + "--:|" * (len(header) - 3) + "---|"]
    machines: dict[str, str] = {}
    for row in rows:
        if not (runs := [result for result in results if result.row == row.name]):
            continue
        letter = machines.setdefault(f"{runs[0].cpu}, torch {runs[0].torch}", chr(ord("A") + len(machines)))
        peaks = [run.peak_gb for run in runs if run.peak_gb is not None]
        cells = [
            row.data if runs[0].split == "test" else f"{row.data} ({runs[0].split})",
            f"`{' '.join([row.model, *row.options])}`",
            row.time,
            str(len(runs)),
            f"{fmean(run.steps for run in runs):,.0f}",
            *(_score(runs, name) for name in (*SCORES, OBJECT_F1, AREA, CALIBRATION, INT8)),
            f"{max(peaks):.1f}" if peaks else "",
            letter,
        ]
        lines.append(_line(cells))
    return "\n".join([*lines, "", *(f"- {letter}: {machine}" for machine, letter in machines.items()), ""])


def with_table(page: str, rows: list[Row], results: list[Result]) -> str:
    return page[: page.index(START)] + START + table(rows, results) + page[page.index(END) :]


def _score(runs: list[Result], name: str) -> str:
    if not (values := [100 * run.scores[name] for run in runs if name in run.scores]):
        return ""
    spread = (
        f" ({min(values):.1f}–{max(values):.1f})"
        if len(values) > 1 and name in ("mean_iou", OBJECT_F1)
        else ""
    )
    return f"{fmean(values):{'+' * (name == AREA)}.1f}{spread}"


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
