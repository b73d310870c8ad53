"""Measures the runs in scripts/scoring/runs.yaml in turn, and rewrites the docs' table and plots."""

import argparse
from pathlib import Path

from scripts.scoring.plots import plots
from scripts.scoring.results import read_results, read_runs, record
from scripts.scoring.table import PAGE, table, with_table


def main() -> None:
    sets, rows = read_runs()
    parser = argparse.ArgumentParser(prog="scripts/accuracy", description=__doc__)
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="WORDS",
        help='such as "CamVid dinov2 10m" or leaves; default: all that lack a result',
    )
    parser.add_argument(
        "--data", type=Path, help="holds the sets' folders; without it, only the table is written"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"), help="for the run folders")
    options = parser.parse_args()
    chosen = []
    for words in options.rows:
        matches = [row for row in rows if set(words.split()) <= set(row.name.split())]
        if not (matches := [row for row in matches if row.name == words] or matches):
            parser.error(f"No row has the words '{words}'. The rows: {'; '.join(row.name for row in rows)}")
        chosen += matches
    if chosen and options.data is None:
        parser.error("Measuring needs --data.")
    done = set() if chosen else {(result.row, result.seed) for result in read_results()}
    if options.data is not None:
        from scripts.scoring.measure import measure, run_folder, train

        for row in chosen or rows:
            for seed in row.seeds:
                if (row.name, seed) not in done:
                    if row.teacher and not run_folder(row.teacher, 0, options.out).exists():
                        teacher = next(each for each in rows if each.name == row.teacher)
                        train(teacher, 0, sets[teacher.data], options.data, options.out)
                    record(measure(row, seed, sets[row.data], options.data, options.out))
    results = read_results()
    PAGE.write_text(with_table(PAGE.read_text(encoding="utf-8"), rows, results), encoding="utf-8")
    for file, drawing in plots().items():
        file.write_text(drawing, encoding="utf-8")
    print(table(rows, results), end="")


main()
