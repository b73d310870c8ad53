import csv

from segcli.prediction.tables import write_csv


def test_text_never_becomes_a_formula_and_numbers_stay_numbers(tmp_path):
    texts = ["=1+1", "+a", "-a", "@a", " =a", "\t=a", "\r=a", 'é,"b"', "bad\udcff"]
    write_csv(tmp_path / "t.csv", ["=head"], [texts, [-0.5, 7, float("nan")]])
    with (tmp_path / "t.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [
            ["'=head"],
            ["'=1+1", "'+a", "'-a", "'@a", "' =a", "\\t=a", "\\r=a", 'é,"b"', "bad\\udcff"],
            ["-0.5", "7", ""],
        ]
