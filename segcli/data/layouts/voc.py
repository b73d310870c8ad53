"""Pascal VOC, and the exports of CVAT and LabelMe that copy it."""

import re

from segcli.config.data import DataConfig
from segcli.data.classes import public_tables
from segcli.data.layouts import folders
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.tree import Tree

_MASKS = re.compile(r"(^|/)SegmentationClass(Aug|PNG)?/", re.IGNORECASE)
_OTHERS = re.compile(r"(^|/)Segmentation\w+/", re.IGNORECASE)


def find(tree: Tree, config: DataConfig) -> Finding:
    masks = {file for file in tree.images if "lass" in file.lower() and _MASKS.search(file)}
    if not masks or config.masks:
        return Finding()
    # The extra labels that many add as SegmentationClassAug repeat the challenge's own.
    extra = {file for file in masks if "classaug/" in file.lower()}
    own = {tree.files[file][1] for file in masks - extra}
    repeats = {file for file in extra if tree.files[file][1] in own}
    masks -= repeats
    finding = folders.pair_files(
        tree, config, [f for f in tree.images if f in masks or not _OTHERS.search(f)]
    )
    if repeats:
        finding.notes.guesses.append(
            "SegmentationClassAug serves only the images that SegmentationClass lacks (data.masks)."
        )
    # The challenge names its photos by year, and comes with no class table.
    if all(re.fullmatch(r"20\d\d_\d{6}", tree.files[file][1]) for file in masks) or any(
        re.search(r"VOC20\d\d/", tree.path(file)) for file in masks
    ):
        finding.table = public_tables.PASCAL_VOC
    return finding
