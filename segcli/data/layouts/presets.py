"""Public sets whose arrangement other sets and tools copy."""

import re

from segcli.config.data import DataConfig
from segcli.data.classes.masks import MaskFiles
from segcli.data.classes.public_tables import CITYSCAPES_IDS, CITYSCAPES_TRAIN_IDS, PASCAL_VOC
from segcli.data.layouts import folders
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.tree import Tree
from segcli.data.layouts.words import split_of
from segcli.data.samples import Sample

_LABELLED = re.compile("_gt(Fine|Coarse)?_")
_ENDINGS = {
    f"_gt{quality}_{ids}": table
    for quality in ("Fine", "Coarse", "")
    for ids, table in (("labelIds", CITYSCAPES_IDS), ("labelTrainIds", CITYSCAPES_TRAIN_IDS))
}
_VOC_MASKS = re.compile(r"(^|/)SegmentationClass(Aug|PNG)?/", re.IGNORECASE)
_VOC_OTHERS = re.compile(r"(^|/)Segmentation\w+/", re.IGNORECASE)


def cityscapes(tree: Tree, config: DataConfig) -> Finding:
    """Also CVAT's export, ACDC and Dark Zurich."""
    labelled = [file for file in tree.images if _LABELLED.search(file)]
    chosen = set(tree.annotation_files(".png")) if labelled else set()
    for ending, table in _ENDINGS.items():
        masks = [file for file in labelled if file in chosen and tree.files[file][1].endswith(ending)]
        if not masks or (config.mask_pattern and ending not in config.mask_pattern):
            continue
        # CVAT numbers its own classes, and lists them in this file.
        has_own = any(stem == "label_colors" for _, stem, _ in tree.files.values())
        finding = Finding(accounted=set(labelled), table=None if has_own else table)
        finding.guess(f"The masks are the files named *{ending}.png (data.mask_pattern).")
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


def voc(tree: Tree, config: DataConfig) -> Finding:
    """Pascal VOC, and the exports of CVAT and LabelMe."""
    masks = {file for file in tree.images if "lass" in file.lower() and _VOC_MASKS.search(file)}
    if not masks or config.masks:
        return Finding()
    # The extra labels that many add as SegmentationClassAug repeat the challenge's own.
    extra = {file for file in masks if "classaug/" in file.lower()}
    own = {tree.files[file][1] for file in masks - extra}
    repeats = {file for file in extra if tree.files[file][1] in own}
    masks -= repeats
    files = [file for file in tree.images if file in masks or not _VOC_OTHERS.search(file)]
    finding = folders.pair_files(tree, config, files)
    if repeats:
        finding.guess(
            "SegmentationClassAug serves only the images that SegmentationClass lacks (data.masks)."
        )
    # The challenge names its photos by year, and comes with no class table.
    if all(re.fullmatch(r"20\d\d_\d{6}", tree.files[file][1]) for file in masks) or any(
        re.search(r"VOC20\d\d/", tree.path(file)) for file in masks
    ):
        finding.table = PASCAL_VOC
    return finding
