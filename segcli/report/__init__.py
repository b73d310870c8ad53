"""One self-contained HTML page about a training run or an evaluation."""

from segcli.report.charts import read_history
from segcli.report.examples import Example, pick_examples, render_examples
from segcli.report.misses import render_misses
from segcli.report.page import write_report

__all__ = ["Example", "pick_examples", "read_history", "render_examples", "render_misses", "write_report"]
