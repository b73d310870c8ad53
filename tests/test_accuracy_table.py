"""The figures in the docs are those of the results file."""

from dataclasses import replace

from scripts.scoring.plots import plots
from scripts.scoring.results import Result, Row, read_results, read_runs, record
from scripts.scoring.table import pages, summary, table

RESULT = Result("leaves mini 4m", 0, "one CPU", "2.14.1", 100, 1.0, "test", {"mean_iou": 0.5})


def test_the_page_shows_the_results_file():
    (_, rows), results = read_runs(), read_results()
    assert {result.row for result in results} <= {row.name for row in rows}
    for file, text in pages(rows, results).items():
        assert file.read_text(encoding="utf-8") == text


def test_the_plots_show_the_results_files():
    drawings = plots()
    assert drawings
    assert drawings == {file: file.read_text(encoding="utf-8") for file in drawings}


def test_seeds_are_averaged_only_within_one_machine(tmp_path):
    file, rows = tmp_path / "results.jsonl", [Row("leaves", "mini", "4m", [0, 1])]
    file.touch()
    record(RESULT, file)
    record(replace(RESULT, seed=1, scores={"mean_iou": 0.6}), file)
    assert "| 55.0 (50.0–60.0) |" in table(rows, read_results(file))
    record(replace(RESULT, cpu="another CPU", scores={"mean_iou": 0.9}), file)
    record(replace(RESULT, release=True, scores={"mean_iou": 0.3}), file)
    page = next(iter(pages(rows, read_results(file)).values()))
    ours, other = page.split("## another CPU")
    assert "| 55.0 (50.0–60.0) |" in ours and "| 30.0 |" in ours and "| 90.0 |" in other


def test_the_summary_shows_the_one_machine_that_measured_todays_code():
    today = replace(RESULT, row="leaves dinov2 4m")
    old = [
        replace(today, row=f"{data} dinov2 4m", cpu="old CPU", release=True) for data in ("pores", "leaves")
    ]
    assert summary([today, *old]) == summary([today]) and "| 50.0 |" in summary([today])
