"""Accounts for the files that no layout has used, by what they hold, and says what to do about them."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from segcli.config.data import DataConfig
from segcli.data.classes.table_search import find_table
from segcli.data.formats import FORMATS
from segcli.data.grouping import grouped
from segcli.data.io.decoding import IMAGE_SUFFIXES
from segcli.data.io.text import head
from segcli.data.layouts import given_splits
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.names import Names
from segcli.data.layouts.tree import Tree
from segcli.data.layouts.words import SPLIT_WORDS, split_of
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.wording import counted, some

# Prose, programs, and the outlines that Cellpose adds to its masks.
_PASSED_OVER = re.compile(
    r"(?i).*(read_?me|licen[cs]e|copying|citation|changelog|_cp_outlines"
    r"|\.(md|rst|html?|pdf|py|ipynb|log)$)"
)
# The search for classes reads these, and the search for a place on the map.
_READ_LATER = re.compile(
    r"(?i).*(class|label_?(map|name|colou?r)|labels\.|names|colou?r|palette|\.(..w|wld|aux\.xml)$)"
)
_OWN_OUTPUT = re.compile(r'"(segcli|guesses|miou)"')
_RUN_FILES = ("/metrics.jsonl", "/folds.json")
_GEOMETRY = re.compile(
    r"(?i)polygon|points|segmentation|vert(ex|ices)|contour|outline|coordinates|\brle\b|wkt"
)
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_ONLY_NUMBERS = re.compile(r"(?m)^\S{0,40}(?:[ \t,]++[\d.]++){6,}+\s*$")
_NUMBERS_IN_A_CELL = re.compile(r"(?<![\d.])(?:\d[\d.]*+[,)\]]*+ [(\[]*+){5}")
_SPLIT_TITLE = re.compile(r"(?i)split|subset|partition|is_?(train|val|test)\w*")
_CELL = re.compile(r"[\w.\-/\\ ]+")
_READ_BYTES = 1 << 20
_READ_PER_KIND = 30


class Kind(NamedTuple):
    title: str
    suffixes: tuple[str, ...]
    sign: str
    """A regular expression to seek in the start of a file, if the suffix does not tell."""
    cure: str


_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".7z", ".rar")
_VOLUMES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd")
_WAY_OUT = (
    "Any layout can be given to --data as a CSV file with the columns image,labels,split,group. "
    "`segcli check --save-list FILE.csv` writes one to edit."
)
_EXPORT = "Export the labels as CVAT for images, COCO or masks."
_UNKNOWN = Kind("annotation", (), "", _EXPORT)
_JSON = (".json",)
_SUPERVISELY = Kind("Supervisely JSON", _JSON, '"(classTitle|geometryType)"', "Export as masks or as COCO.")
_KINDS = (
    _SUPERVISELY,
    Kind("ISAT JSON", _JSON, r'"description"\s*:\s*"ISAT"', "Convert them to COCO or VOC in ISAT."),
    Kind("Label Studio JSON-MIN", _JSON, r'^\W*\[(?!.*"result").*"(polygon|brush)labels"', "Export as JSON."),
    Kind("VIA CSV", (".csv",), "region_shape_attributes", "Export the annotations as JSON."),
    Kind("LabelMe 3 XML", (".xml",), "<annotation>.*<(polygon|segm)>", _EXPORT),
    Kind("ASAP XML", (".xml",), "<ASAP_Annotations", "Convert them to GeoJSON or masks."),
    Kind("Pascal VOC box", (".xml",), "<bndbox>", "Boxes have no outlines: use polygons or a brush."),
    Kind("archive", _ARCHIVES, "", "Unpack it, and give --data that folder."),
    Kind("NIfTI or other volume", _VOLUMES, "", "Save the slices as PNG or as TIFF stacks."),
    Kind("DICOM", (".dcm",), "", "Save the images as 16-bit PNG or TIFF."),
    Kind("HDF5 or NumPy archive", (".h5", ".hdf5", ".npz"), "", "Save each image's labels as a PNG mask."),
    Kind("GIS layer", (".shp", ".gpkg", ".kml"), "", "Save the layer as GeoJSON."),
)
_BY_TASK = re.compile(r"(^|/)task-\d+-annotation-\d+-by-[^/]*$")


def account_for_files(tree: Tree, finding: Finding, config: DataConfig) -> None:
    samples = finding.pairs
    used = tree.used | finding.accounted | tree.label_files(samples + finding.predicted)
    runs = tuple(file.rpartition("/")[0] + "/" for file in tree.files if file.endswith(_RUN_FILES))
    left = [
        file
        for file, (_, _, suffix) in tree.files.items()
        if suffix not in IMAGE_SUFFIXES and file not in used and not file.startswith(runs)
        if not _PASSED_OVER.match(file.rpartition("/")[2])
    ]
    if not left:
        return
    # Those who say where the labels are need not be asked about others.
    is_chosen = config.layout != "auto" or config.masks or config.mask_pattern
    names, with_labels = Names(sample.name for sample in samples), []
    label_suffixes = set(FORMATS[finding.layout].suffixes if finding.layout in FORMATS else ()) - {".txt"}
    for file, text in _texts(tree, left):
        words = set(_words(text, names))
        splits = {SPLIT_WORDS.get(word.lower()) for word in words} - {None}
        may_label = not is_chosen and file not in tree.without_outlines
        if not text and tree.files[file][2] in label_suffixes:
            finding.doubts.problems.append(f"{tree.path(file)} is empty. Export it again, or remove it.")
        elif splits and given_splits.apply_table(tree, file, samples, names, finding):
            used.add(file)
        elif may_label and _gives_labels(tree, file, text, words, names):
            with_labels.append(file)
        elif _gives_splits(tree.files[file][1], len(splits), words, samples, names):
            finding.doubts.problems.append(
                f"{tree.path(file)} seems to give the images splits, in a way that segcli cannot read. "
                f"To do without it, set data.exclude={file}. {_WAY_OUT}"
            )
    for kind, alike in grouped((_kind_of(tree, file), file) for file in with_labels).items():
        # These sets come with the polygons that their masks were drawn from.
        if finding.layout != "cityscapes" and (kind, finding.layout) != (_SUPERVISELY, "folders"):
            finding.doubts.doubt(
                f"{tree.root} holds {such_as(alike, kind.title)}, whose outlines are not read. {kind.cure}",
                {"to use only the other labels": f"data.layout={finding.layout}"},
            )
    others = [file for file in left if file not in used and not _READ_LATER.match(file.rpartition("/")[2])]
    with suppress(UserError):  # A class table may have any name. Its faults are told when it is used.
        if others and (table := find_table(tree.root, tree.files, Notes())):
            others = [file for file in others if file != table.source]
    if others:
        finding.guess(
            f"No labels or splits are taken from {counted(len(others), 'file')}: {some(others, 3)}."
        )


def _texts(tree: Tree, files: list[str]) -> Iterator[tuple[str, str]]:
    """The start of each text file that segcli did not write. Of many alike, the first few stand for all."""
    seen = Counter[tuple[str, str]]()
    for file in files:
        seen[kind := tree.files[file][::2]] += 1
        if seen[kind] <= _READ_PER_KIND and "\0" not in head(tree.path(file), 512):
            text = head(tree.path(file), _READ_BYTES)
            if not _OWN_OUTPUT.search(text):
                yield file, text


def _words(text: str, names: Names) -> Iterator[str]:
    """Those that may be data. In a sentence, a number is no image, and `test` alone is no split."""
    for words in map(str.split, set(_CELL.findall(text))):
        if len(words) == 1 or all(word.isdigit() or word.lower() in (*SPLIT_WORDS, "-") for word in words):
            yield from words
        elif any(map(names.find, texts := [word for word in words if not word.isdigit()])):
            yield from texts


def _are_points(text: str) -> bool:
    """Whether it starts with numbers between which the same marks recur, as between each x and y."""
    gaps = _NUMBER.split(text)[1:16]
    return any(
        gaps[i : i + 3] == gaps[i + step : i + step + 3]
        for step in (2, 3, 4)
        for i in range(min(4, len(gaps) - step - 2))
    )


def _gives_labels(tree: Tree, file: str, text: str, words: set[str], names: Names) -> bool:
    """Whether it holds outlines, and names an image or is named after one."""
    stem = tree.files[file][1]
    is_named = any(tree.same_stem(stem[: cut.start()]) for cut in re.finditer(r"[ _.-]|$", stem))
    if (suffix := tree.files[file][2]) == ".txt" and is_named and _ONLY_NUMBERS.match(text):
        return True
    if suffix in (".csv", ".tsv"):  # The title of a column lies far from its numbers.
        has_outlines = bool(_GEOMETRY.search(text) and _NUMBERS_IN_A_CELL.search(text))
    else:
        has_outlines = any(_are_points(text[m.end() : m.end() + 1000]) for m in _GEOMETRY.finditer(text))
    return has_outlines and (is_named or any(names.find(word) for word in words if not word.isdigit()))


def _gives_splits(stem: str, splits: int, words: set[str], samples: list[Sample], names: Names) -> bool:
    divides = splits > 1 or any(map(_SPLIT_TITLE.fullmatch, words))
    if given_splits.has_splits(samples) or not (divides or split_of(stem)):
        return False
    # Among measurements, whole numbers are not those of images.
    has_fractions = any(re.fullmatch(r"-?\d*\.\d+", word) for word in words)
    named = set().union(*(names.find(word) for word in words if not (has_fractions and word.isdigit())))
    if divides:
        return len(named) > len(samples) / 2 or (len(named) > 1 and "split" in stem.lower())
    return 0 < len(named) < len(samples) and not has_fractions


def _kind_of(tree: Tree, file: str) -> Kind:
    suffix = ".nii.gz" if file.endswith(".nii.gz") else tree.files[file][2]
    kinds = [kind for kind in _KINDS if suffix in kind.suffixes]
    start = head(tree.path(file)) if any(kind.sign for kind in kinds) else ""
    return next((kind for kind in kinds if re.search(kind.sign, start, re.DOTALL)), _UNKNOWN)


def such_as(files: list[str], title: str) -> str:
    return f"{counted(len(files), title + ' file')}, such as {files[0]}"


def contents(tree: Tree) -> str:
    """What a folder holds in which no labels were found."""
    if not tree.files:
        return "The folder holds no files."
    readable = {file: kind for file, kind in tree.formats.items() if kind.name != "coco"}
    kinds = grouped((_kind_of(tree, file), file) for file in tree.files if file not in readable)
    kinds.pop(_UNKNOWN, None)
    for file, its in readable.items():
        kinds[Kind(its.title, (), "", "No image that they label was found.")].append(file)
    if by_task := [file for file in tree.files if _BY_TASK.search(file)]:
        cure = "They are named by task, not by image. Label Studio's JSON export links the two: use that."
        kinds[Kind("Label Studio brush", (), "", cure)] = by_task
    lines = [f"{such_as(files, kind.title)}. {kind.cure}" for kind, files in kinds.items()]
    named = {file for files in kinds.values() for file in files}
    others = {file: (parts[0], parts[2]) for file, parts in tree.files.items() if file not in named}
    examples = {place: file for file, place in reversed(others.items())}
    lines += [
        f"{counted(size, 'file')} like {examples[place]}"
        for place, size in Counter(others.values()).most_common(6)
    ]
    if not kinds:
        lines[-1] += (
            "\nName the folders with data.images and data.masks, "
            "or the files with data.image_pattern and data.mask_pattern."
        )
    return "The folder holds:" + "".join(f"\n  {line}" for line in lines) + f"\n{_WAY_OUT}"
