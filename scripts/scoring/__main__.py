"""Measures the runs in scripts/scoring/runs.yaml in turn, and rewrites the docs' tables and plots."""

import argparse
from pathlib import Path

from scripts.scoring.plots import plots
from scripts.scoring.results import read_results, read_runs, record
from scripts.scoring.table import pages


def main() -> None:
    sets, rows = read_runs()
    parser = argparse.ArgumentParser(prog="scripts/accuracy", description=__doc__)
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="WORDS",
        help='such as "CamVid dinov2 10m" or leaves; default: all that lack a result on this machine',
    )
    parser.add_argument(
        "--data", type=Path, help="holds the sets' folders; without it, only the pages are written"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"), help="for the run folders")
    parser.add_argument("--release", type=Path, metavar="DIR", help="train with the release unpacked there")
    parser.add_argument("--seeds", type=int, metavar="N", help="only the first N seeds of each row")
    options = parser.parse_args()
    out, release = options.out / "release" if options.release else options.out, options.release
    chosen = []
    for words in options.rows:
        matches = [row for row in rows if set(words.split()) <= set(row.name.split())]
        if not (matches := [row for row in matches if row.name == words] or matches):
            parser.error(f"No row has the words '{words}'. The rows: {'; '.join(row.name for row in rows)}")
        chosen += matches
    if chosen and options.data is None:
        parser.error("Measuring needs --data.")
    if options.data is not None:
        from scripts.scoring.measure import machine, measure, run_folder, train

        here = [each for each in read_results() if (each.cpu, each.torch) == machine() and not chosen]
        done = {(each.row, each.seed) for each in here if each.release == bool(release)}
        for row in chosen or rows:
            for seed in row.seeds[: options.seeds]:
                if (row.name, seed) not in done:
                    if row.teacher and not run_folder(row.teacher, 0, out).exists():
                        teacher = next(each for each in rows if each.name == row.teacher)
                        train(teacher, 0, sets[teacher.data], options.data, out, release)
                    record(measure(row, seed, sets[row.data], options.data, out, release))
    for file, text in (pages(rows, read_results()) | plots()).items():
        file.write_text(text, encoding="utf-8")
        print(f"Wrote {file}")


main()
