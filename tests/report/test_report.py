import base64
import io
import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image

from segcli.data import IGNORE
from segcli.evaluation.counting import count
from segcli.report import read_history, render_examples, write_report
from segcli.report.charts import training_charts
from segcli.report.examples import ERROR_COLOR
from tests.prediction.helpers import random_image, spec_of, split_of

MARKUP = '"><script src=x>{{ 7*7 }}</script>'
HISTORY = [
    {"step": 10 * n, "seconds": n, "train_loss": 1 / n, "loss": 2 / n, "mean_iou": n / 5} for n in (1, 2, 4)
]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def scored(spec, images=8, names=None):
    """Image n is wrong in its first 4n columns."""
    truth = (torch.arange(40) // 20)[:, None].repeat(1, 50)
    truth[-3:] = IGNORE
    split = split_of(spec, [(random_image(40, 50), truth)] * images, names)

    def predict(index, _=None):
        return torch.where(torch.arange(50) < 4 * index, 2, truth.clamp(min=0))

    evaluation = count(lambda index: (truth, predict(index), 1.0, None), split, spec)
    return {"evaluation": evaluation, "examples": render_examples(evaluation, split, spec, predict)}


def decoded(uri):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])))).astype(int)


@pytest.mark.parametrize(
    ("images", "worst", "best"), [(8, [7, 6, 5], [0, 1, 2]), (3, [2, 1], [0]), (1, [0], [])]
)
def test_examples_are_the_worst_and_the_best_each_once(images, worst, best):
    examples = scored(spec_of(), images)["examples"]
    assert [example.counts.index for example in examples if example.worst] == worst
    assert [example.counts.index for example in examples if not example.worst] == best


def test_pictures_show_the_classes_and_the_errors():
    spec = spec_of()
    pictures = {key: decoded(uri) for key, uri in scored(spec)["examples"][0].pictures.items()}
    assert tuple(pictures["Truth"][25, 5]) == (*spec.colors[1], 255)
    assert pictures["Truth"][39, 5, 3] == 0
    assert tuple(pictures["Prediction"][25, 5, :3]) == spec.colors[2]
    marked = np.abs(pictures["Errors"] - ERROR_COLOR).max(2) < 60
    assert marked[:37, :28].all()
    assert marked.sum() == 37 * 28


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    spec = replace(spec_of(4), classes=(f"a{MARKUP}", "b\udcff", "c", "absent"))
    content = scored(spec, 2, [f"file{MARKUP}", "b"])
    settings = {"seed": 0, "data": {"root": f"root{MARKUP}", "remap": {f"key{MARKUP}": [1, None]}}}
    write_report(
        tmp_path / "r.html", spec=spec, settings=settings, history=HISTORY, title=MARKUP, step=20, **content
    )
    page = Page(tmp_path / "r.html")
    assert not {"script", "link", "iframe"} & {tag for tag, _ in page.tags}
    sources = [attributes[key] for _, attributes in page.tags for key in ("src", "href") if key in attributes]
    assert len(sources) == 8
    assert all(source.startswith("data:image/") for source in sources)
    assert not re.search(r"url\(|@import|\bnan\b", page.text)
    assert all(f"{word}{MARKUP}" in page.text for word in ("a", "file", "root", "remap.key"))
    assert all(text in page.text for text in ("ignored", "neither truth nor prediction"))
    assert f"{100 * content['evaluation'].mean_iou:.1f}" in page.text


def test_a_run_without_validation_gets_its_loss_curve(tmp_path):
    history = [{"step": 5, "train_loss": 0.5, "loss": None}, {"step": 9, "train_loss": float("nan")}]
    assert training_charts(history) == []  # One dot is no curve.
    history.append({"step": 12, "train_loss": 0.4})
    write_report(tmp_path / "r.html", spec=spec_of(), settings={}, history=history)
    page = Page(tmp_path / "r.html")
    assert [tag for tag, _ in page.tags if tag in ("polyline", "circle", "table")] == [
        "polyline",
        "circle",
        "circle",
    ]
    assert "no scores" in page.text


def test_a_rare_class_that_is_never_found_gets_its_share_and_advice(tmp_path):
    spec, empty = spec_of(2), torch.zeros(100, 100, dtype=torch.int64)
    truths = [empty.index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(1)), empty]
    split = split_of(spec, [(random_image(100, 100), truth) for truth in truths])
    evaluation = count(lambda index: (truths[index], empty, 0.0, None), split, spec)
    examples = render_examples(evaluation, split, spec, lambda *_: empty)
    write_report(tmp_path / "r.html", spec=spec, settings={}, evaluation=evaluation, examples=examples)
    text = Page(tmp_path / "r.html").text
    assert all(words in text for words in ("0.005", "c1 has an IoU of 0", "train longer"))
    assert "Best images" not in text


def test_the_matrix_of_many_classes_stays_small(tmp_path):
    spec, truth = spec_of(300), torch.arange(300).view(15, 20)
    evaluation = count(
        lambda _: (truth, truth, 0.0, None), split_of(spec, [(random_image(15, 20), truth)]), spec
    )
    write_report(tmp_path / "r.html", spec=spec, settings={}, evaluation=evaluation)
    assert "40 commonest of the 300" in Page(tmp_path / "r.html").text
    assert (tmp_path / "r.html").stat().st_size < 300_000


@pytest.mark.parametrize("losses", [[0.0, 0.0], [3.0, 3.0], [1e-7, 2e-7], [0.31, 8e5]])
def test_every_point_lies_inside_its_axes(losses):
    (chart,) = training_charts([{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)])
    for step, loss in chart.lines["Validation"]:
        assert chart.x.start <= chart.x.place(step) <= chart.x.end
        assert chart.y.end <= chart.y.place(loss) <= chart.y.start
    assert 2 <= len(chart.y.ticks) <= 8


def test_history_leaves_out_a_line_that_is_being_written(tmp_path):
    (tmp_path / "m.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"st')
    assert read_history(tmp_path / "m.jsonl") == [{"step": 1}, {"step": 2}]
