"""Cityscapes, and those that copy it: CVAT's export, ACDC and Dark Zurich."""

import re

from segcli.config.data import DataConfig
from segcli.data.classes import public_tables
from segcli.data.classes.masks import MaskFiles
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.tree import Tree
from segcli.data.layouts.words import split_of
from segcli.data.samples import Sample

_LABELLED = re.compile("_gt(Fine|Coarse)?_")
_ENDINGS = {
    "_gtFine_labelIds": public_tables.CITYSCAPES_IDS,
    "_gtFine_labelTrainIds": public_tables.CITYSCAPES_TRAIN_IDS,
    "_gtCoarse_labelIds": public_tables.CITYSCAPES_IDS,
    "_gtCoarse_labelTrainIds": public_tables.CITYSCAPES_TRAIN_IDS,
    "_gt_labelIds": public_tables.CITYSCAPES_IDS,
    "_gt_labelTrainIds": public_tables.CITYSCAPES_TRAIN_IDS,
}


def find(tree: Tree, config: DataConfig) -> Finding:
    labelled = [file for file in tree.images if _LABELLED.search(file)]
    chosen = set(tree.annotation_files(".png")) if labelled else set()
    for ending, table in _ENDINGS.items():
        masks = [file for file in labelled if file in chosen and tree.files[file][1].endswith(ending)]
        if not masks or (config.mask_pattern and ending not in config.mask_pattern):
            continue
        # CVAT numbers its own classes, and lists them in this file.
        has_own = any(stem == "label_colors" for _, stem, _ in tree.files.values())
        finding = Finding(accounted=set(labelled), table=None if has_own else table)
        finding.notes.guesses.append(f"The masks are the files named *{ending}.png (data.mask_pattern).")
        for mask in masks:
            folder, stem, _ = tree.files[mask]
            key = stem.removesuffix(ending)
            names = tree.same_stem(key + "_leftImg8bit") or tree.same_stem(key + "_rgb_anon")
            images = sorted(names, key=lambda name: split_of(tree.files[name][0]) != split_of(folder))
            if images:
                finding.pairs.append(Sample(images[0], MaskFiles((tree.path(mask),)), split_of(folder)))
            else:
                finding.orphans.append(mask)
        return finding
    return Finding()
