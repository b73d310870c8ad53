"""The figures in docs/accuracy.md are those of the results file."""

from dataclasses import replace

from scripts.scoring.plots import plots
from scripts.scoring.results import Result, Row, read_results, read_runs, record
from scripts.scoring.table import PAGE, table, with_table

RESULT = Result("leaves mini 4m", 0, "one CPU", "2.14.1", 100, 1.0, "test", {"mean_iou": 0.5})


def test_the_page_shows_the_results_file():
    (_, rows), results, page = read_runs(), read_results(), PAGE.read_text(encoding="utf-8")
    assert {result.row for result in results} <= {row.name for row in rows}
    assert page == with_table(page, rows, results)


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
    elsewhere = replace(RESULT, cpu="another CPU")
    record(elsewhere, file)
    assert read_results(file) == [elsewhere]
