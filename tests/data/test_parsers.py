"""Class tables in their many spellings, and seeded properties of every parser."""

import contextlib
import copy
import csv
import io

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco_mask

from segcli.config.data import DataConfig
from segcli.data.classes.json_tables import parse_json_table
from segcli.data.classes.settings import Settings
from segcli.data.classes.table_search import read_table
from segcli.data.classes.tables import Row
from segcli.data.classes.text_tables import parse_text_table
from segcli.data.formats import FORMATS, coco, geojson, painting
from segcli.data.formats.records import Shape, reading
from segcli.data.io.decoding import Decoding
from segcli.data.io.text import lines_of, read_lines
from segcli.data.layouts.lists import paths_in
from segcli.errors import UserError
from tests.data.helpers import save

NAMES = ("no", "traffic light", "Bürgersteig")
COLORS = ((0, 0, 0), (250, 170, 30), (1, 2, 3))
EXPECTED = {
    "names": [Row(name) for name in NAMES],
    "values": [Row(name, value) for name, value in zip(NAMES, (0, 5, 9), strict=True)],
    "colors": [Row(name, None, color) for name, color in zip(NAMES, COLORS, strict=True)],
}
TABLES = [
    ("names", "txt", "no\ntraffic light\nBürgersteig"),
    ("names", "txt", "# comment\n  no  \n\n\ntraffic light\n\nBürgersteig\n\n"),
    ("names", "txt", "Classes of the survey\n\nno\ntraffic light\nBürgersteig"),
    ("names", "csv", "name\nno\ntraffic light\nBürgersteig"),
    ("names", "txt", "no, traffic light, Bürgersteig"),
    ("names", "json", '["no", "traffic light", "Bürgersteig"]'),
    ("names", "yaml", "nc: 3\nnames: [no, traffic light, Bürgersteig]"),
    ("values", "csv", "Pixel Value, Class\n0, no\n5, traffic light\n9, Bürgersteig"),
    ("values", "csv", "sep=;\nSurvey 2024;;\n;;\nLabel;ID;Note\nno;0;\ntraffic light;5.0;x\nBürgersteig;9;"),
    ("values", "csv", "class,label\n0,no\n5,traffic light\n9,Bürgersteig"),
    ("values", "csv", "Klasse;Wert\nno;0\ntraffic light;5\nBürgersteig;9"),
    ("values", "txt", "0 no\n5 traffic light\n9 Bürgersteig"),
    ("values", "txt", "no: 0\ntraffic light: 5\nBürgersteig: 9"),
    ("values", "json", '{"0": "no", "5": "traffic light", "9": "Bürgersteig"}'),
    ("values", "json", '{"labels": {"no": 0, "traffic light": 5, "Bürgersteig": 9}}'),
    ("values", "yaml", "names:\n  0: no\n  5: traffic light\n  9: Bürgersteig"),
    ("colors", "csv", "name,r,g,b\nno,0,0,0\ntraffic light,250,170,30\nBürgersteig,1,2,3"),
    (
        "colors",
        "csv",
        "Colours\n B ; G ; R ; Name \n 0 ; 0 ; 0 ; no \n30;170;250;traffic light\n3;2;1;Bürgersteig",
    ),
    ("colors", "csv", 'class,color\nno,#000000\ntraffic light,"(250, 170, 30)"\nBürgersteig,010203'),
    (
        "colors",
        "txt",
        "# label:color_rgb:parts:actions\nno:0,0,0::\ntraffic light:250,170,30::\nBürgersteig:1,2,3::",
    ),
    ("colors", "txt", "0 0 0\t\tno\n250 170 30\ttraffic light\n1 2 3 Bürgersteig"),
    ("colors", "txt", "no (0, 0, 0)\ntraffic light (250, 170, 30)\nBürgersteig (1, 2, 3)"),
    ("colors", "json", '{"no": [0, 0, 0], "traffic light": "#FAAA1E", "Bürgersteig": {"color": [1, 2, 3]}}'),
]


@pytest.mark.parametrize(("kind", "suffix", "text"), TABLES)
def test_tables_in_every_encoding(tmp_path, kind, suffix, text):
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")):
        path = save(tmp_path / f"classes.{suffix}", text.replace("\n", newline).encode(encoding))
        assert list(read_table(str(path)).rows) == EXPECTED[kind]


def test_a_windows_file_that_ends_in_an_accent(tmp_path):
    path = save(tmp_path / "classes.txt", "road\r\ncafé".encode("cp1252"))
    assert read_table(str(path)).rows[-1].name == "café"


@pytest.mark.parametrize(
    "names",
    [
        ["background", "type 1", "type 2"],
        ["class 0", "class 1"],
        ["0", "1", "2"],
        ["wall", "person, individual"],
        ["background", "label", "class"],
    ],
)
def test_names_that_look_like_columns(names):
    assert [row.name for row in parse_text_table(names, "x").rows] == names


@pytest.mark.parametrize(
    ("suffix", "text", "words"),
    [
        ("csv", "name,r,g,b\na,0,0,0\nb,300,0,0", "line 3"),
        ("csv", "id,name\n0,a\n1,b\n,c", "line 4"),
        ("csv", "id,name\n0,a\n0,b", "both a and b"),
        ("txt", "0 a\n1 b\n2 c\nd", "line 4"),
        ("txt", "", "names no classes"),
        ("txt", "\n".join(f"c{n}" for n in range(4097)), "limit of 4,096"),
        ("yaml", "names: " + "[" * 5000, "nested too deeply"),
        (
            "yaml",
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
            + "names: *a60",
            "aliases",
        ),
        ("yaml", "names: &a [*a]", "nested too deeply"),
        ("yaml", "names:\n  0: a\n  0: b", "line 3"),
    ],
    ids=range(10),
)
def test_mistakes_in_tables(tmp_path, suffix, text, words):
    with pytest.raises(UserError, match=words):
        read_table(str(save(tmp_path / f"classes.{suffix}", text)))


quick = settings(max_examples=60)
names = st.text("xyzé東 ,;\"'-/", min_size=1, max_size=8).map(lambda text: " ".join(f"k{text}".split()))
levels = st.integers(0, 255)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text("01#a:", max_size=7)
keys = st.sampled_from(["names", "name", "id", "color", "0", "size", "counts"])
documents = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=6) | st.dictionaries(keys, inner), max_leaves=14
)


@quick
@given(
    st.lists(st.tuples(names, st.tuples(levels, levels, levels)), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.permutations(range(5)),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_table_that_csv_writes_reads_back(tmp_path_factory, entries, delimiter, order, encoding):
    rows = [Row(name, 3 * index, color) for index, (name, color) in enumerate(entries)]
    text = io.StringIO()
    for cells in [("Name", "ID", "R", "G", "B"), *((row.name, row.value, *row.color) for row in rows)]:
        csv.writer(text, delimiter=delimiter).writerow([cells[column] for column in order])
    path = save(tmp_path_factory.getbasetemp() / "table.csv", text.getvalue().encode(encoding))
    assert list(parse_text_table(read_lines(str(path)), "x").rows) == rows


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from([*'01 ,;:\t\n\n"#(²', "255", "name", "id", "r,g,b", "a", "color"])).map("".join),
    documents,
)
@example("0 a\n1 b", {"names": ["a", "b"]})
@example("a:b", ["a"])
def test_tables_and_settings_fail_only_with_a_message(text, document):
    for parse in (lambda: parse_text_table(lines_of(text), "x"), lambda: parse_json_table(document, "x")):
        with contextlib.suppress(UserError):
            assert all(row.name for row in parse().rows)
    for setting in (text, document):
        with contextlib.suppress(UserError):
            assert all(
                source and target
                for source, target in Settings.of(DataConfig(ignore=setting, remap=setting)).rules
            )


@quick
@given(
    st.lists(st.from_regex(r"[a-z/][a-zé/\\:_ ]{0,8}\.(png|JPG)", fullmatch=True), max_size=3),
    st.sampled_from([" ", "\t", ", ", ";"]),
)
def test_paths_on_a_line(paths, separator):
    assert paths_in(separator.join(paths)) == paths


@quick
@given(arrays(bool, (6, 9)))
def test_run_lengths_read_back(covered):
    counts = coco_mask.encode(np.asfortranarray(covered, np.uint8))["counts"].decode()
    objects = coco.Objects([("a", {"segmentation": {"size": [6, 9], "counts": counts}})])
    np.testing.assert_array_equal(
        painting.Shapes(("x",), coco.draw, objects).read((6, 9), Decoding()).codes, covered
    )


@quick
@given(st.lists(st.tuples(st.integers(0, 39), st.integers(0, 29)), min_size=3, max_size=6))
@example([(2, 2), (30, 5), (12, 25)])
def test_polygons_match_pycocotools_on_the_whole_image(points):
    outline = np.ravel(points).astype(float).tolist()
    expected = coco_mask.decode(coco_mask.frPyObjects([outline], 30, 40))[..., 0]
    patch = painting.rasterise(Shape("a", "polygon", [outline]), (30, 40), Decoding())
    if patch.remark:  # It is too thin, and drawn as a line.
        assert expected.sum() <= 2
    else:
        assert (painting.paint([patch], (30, 40)).codes != expected).sum() <= 2


SQUARE = [[1, 1], [4, 1], [4, 4], [1, 4]]
VALID = {
    "coco": {
        "images": [{"id": 1, "file_name": "a.png", "height": 10, "width": 10}],
        "categories": [{"id": 1, "name": "a", "supercategory": "b"}],
        "annotations": [
            {"image_id": 1, "category_id": 1, "segmentation": [[1, 1, 4, 1, 4, 4]]},
            {"image_id": 1, "category_id": 1, "segmentation": {"size": [10, 10], "counts": [3, 2]}},
            {"image_id": 1, "category_id": 1, "bbox": [1, 1, 2, 2], "attributes": {"rotation": 30}},
        ],
        "segcli": {"classes": ["a"]},
    },
    "labelme": {
        "imageHeight": 10,
        "flags": {},
        "shapes": [
            {"label": "a", "shape_type": kind, "points": SQUARE[:count]}
            for kind, count in (("polygon", 4), ("circle", 2), ("rectangle", 2), ("line", 2), ("point", 1))
        ],
        "segcli": {"classes": ["background", "a"], "digest": "0"},
    },
    "via": {
        "a": {
            "filename": "a.png",
            "regions": [
                {"shape_attributes": shape, "region_attributes": {"class": {"a": True}}}
                for shape in (
                    {"name": "polygon", "all_points_x": [1, 4, 4], "all_points_y": [1, 1, 4]},
                    {"name": "ellipse", "cx": 4, "cy": 4, "rx": 2, "ry": 3, "theta": 1},
                )
            ],
        }
    },
    "labelstudio": [
        {
            "data": {"image": "a.png"},
            "annotations": [
                {
                    "result": [
                        {"type": "polygonlabels", "value": {"points": [[0, 0], [50, 0], [50, 50]]}},
                        {"type": "rectangle", "id": "r", "value": {"x": 9, "y": 9, "width": 30, "height": 9}},
                        {"type": "labels", "id": "r", "value": {"labels": ["a"]}},
                    ]
                }
            ],
        }
    ],
    "geojson": {
        "features": [
            {
                "geometry": {"type": "Polygon", "coordinates": [SQUARE]},
                "properties": {"classification": {"name": "a"}},
            }
        ]
    },
}


def painted(layout, path):
    with reading(str(path)):
        entries = FORMATS[layout].read(str(path), painting.Options()).entries
    labels = [geojson.laid_over(e, "a.png", True) if layout == "geojson" else e for e in entries]
    return sum(np.count_nonzero(each.read((10, 10), Decoding()).codes) for each in labels)


def places_in(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places_in(value[key])]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("layout", VALID)
@settings(max_examples=120)
@given(st.integers(0, 200), documents)
@example(None, None)
def test_a_damaged_file_fails_only_with_a_message(tmp_path_factory, layout, place, value):
    document, folder = copy.deepcopy(VALID[layout]), tmp_path_factory.mktemp("file")
    if place is None:
        assert painted(layout, save(folder / "a.json", document)) > 5
        return
    places = places_in(document)
    parent, key = places[place % len(places)]
    parent[key] = value
    with contextlib.suppress(UserError):
        assert painted(layout, save(folder / "a.json", document)) <= 100


@pytest.mark.parametrize(
    ("layout", "text"),
    [
        ("yolo", "0 0.1 0.1 0.5 0.1 0.5 0.5"),
        ("rle", "image,rle\na.png,1 4 11 4"),
        (
            "cvat",
            '<annotations><image><polygon label="a" points="1,1;5,1;5,5" z_order="1"/></image></annotations>',
        ),
    ],
)
@quick
@given(st.integers(0, 200), st.text("01.-e \nnaf,;"))
@example(0, "")
def test_damaged_text_fails_only_with_a_message(tmp_path_factory, layout, text, place, inserted):
    place %= len(text)
    path = save(tmp_path_factory.getbasetemp() / "labels.txt", text[:place] + inserted + text[place:])
    with contextlib.suppress(UserError) if inserted else contextlib.nullcontext():
        assert painted(layout, path) > 5 or inserted


def test_a_fault_of_ours_is_not_blamed_on_the_file():
    def draw(record, size, how):
        yield record[3]

    with pytest.raises(IndexError):
        painting.Shapes(("x",), draw, ()).read((5, 7), Decoding())
