"""Says what the label files are that go unread, and what to do about them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from segcli.data.io.text import head
from segcli.data.layouts.tree import Tree
from segcli.wording import counted


class Kind(NamedTuple):
    title: str
    suffixes: tuple[str, ...]
    sign: str
    """A regular expression to seek in the start of a file, if the suffix does not tell."""
    cure: str


_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".7z", ".rar")
_VOLUMES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd")
WAY_OUT = (
    "Any layout can be given to --data as a CSV file with the columns image,labels,split,group. "
    "`segcli check --save-list FILE.csv` writes one to edit."
)
_EXPORT = "Export the labels as CVAT for images, COCO or masks."
_UNKNOWN = Kind("annotation", (), "", _EXPORT)
_JSON = (".json",)
SUPERVISELY = Kind("Supervisely JSON", _JSON, '"(classTitle|geometryType)"', "Export as masks or as COCO.")
_KINDS = (
    SUPERVISELY,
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


def kinds_of(tree: Tree, files: Iterable[str], or_unknown: bool = False) -> dict[Kind, list[str]]:
    found = defaultdict(list)
    for file in files:
        suffix = ".nii.gz" if file.endswith(".nii.gz") else tree.files[file][2]
        kinds = [kind for kind in _KINDS if suffix in kind.suffixes]
        start = head(tree.path(file)) if any(kind.sign for kind in kinds) else ""
        if match := next((kind for kind in kinds if re.search(kind.sign, start, re.DOTALL)), None):
            found[match].append(file)
        elif or_unknown:
            found[_UNKNOWN].append(file)
    return found


def describe(kind: Kind, files: list[str]) -> str:
    return f"{counted(len(files), kind.title + ' file')}, such as {files[0]}"


def contents(tree: Tree) -> str:
    """What a folder holds in which no labels were found."""
    if not tree.files:
        return "The folder holds no files."
    readable = {file: kind for file, kind in tree.formats.items() if kind.name != "coco"}
    kinds = kinds_of(tree, (file for file in tree.files if file not in readable))
    for file, its in readable.items():
        kinds[Kind(its.title, (), "", "No image that they label was found.")].append(file)
    if by_task := [file for file in tree.files if _BY_TASK.search(file)]:
        cure = "They are named by task, not by image. Label Studio's JSON export links the two: use that."
        kinds[Kind("Label Studio brush", (), "", cure)] = by_task
    lines = [f"{describe(kind, files)}. {kind.cure}" for kind, files in kinds.items()]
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
    return "The folder holds:" + "".join(f"\n  {line}" for line in lines) + f"\n{WAY_OUT}"
