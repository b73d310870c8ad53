"""A second set of labels: LabelMe files are joined, a copy is skipped, and others stop the run."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.formats import FORMATS
from segcli.data.formats.records import RUN_ORDER
from segcli.data.io.decoding import Decoding
from segcli.data.io.seals import has_seal
from segcli.data.layouts import annotations, folders
from segcli.data.layouts.accounting import such_as
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.tree import Tree, parts_of, selects
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.wording import counted

_COMPARED_IMAGES = 10


def sealed_files(tree: Tree, config: DataConfig) -> set[str]:
    """The LabelMe files that began as predictions."""
    if config.layout != "auto":
        return set()
    paths = (tree.path(file) for file, kind in tree.formats.items() if kind.name == "labelme")
    return set(filter(has_seal, paths))


def join_labelme(tree: Tree, finding: Finding, sealed: set[str], config: DataConfig) -> None:
    taken = finding.accounted | {pair.name for pair in finding.pairs}
    may_mix = finding.layout in ("folders", "labelme") and not taken.issuperset(tree.images)
    if config.layout != "auto" or not (may_mix or (sealed and finding.layout != "labelme")):
        return
    found = Finding()
    with suppress(UserError):  # The images are then reported as having no labels.
        if finding.layout == "labelme":
            found = folders.find(tree, config)
        else:
            # A file that lies among the masks must not take its namesake there for its image.
            masks = tree.label_files(finding.pairs)
            found = annotations.find(FORMATS["labelme"], tree.without(masks) if sealed else tree, config)
    places = {parts_of(pair.name)[0] for pair in finding.pairs}
    stems = {parts_of(pair.name)[1] for pair in finding.pairs}

    def is_wanted(pair: Sample) -> bool:
        folder, stem, _ = parts_of(pair.name)
        # A namesake elsewhere is most often the original that a mask was converted from.
        is_new = finding.layout == "folders" and stem not in stems
        return pair.labels.files[0] in sealed or (
            may_mix and pair.name not in taken and (folder in places or is_new)
        )

    if sealed:
        finding.problems += found.problems
        finding.orphans += [file for file in found.orphans if tree.path(file) in sealed]
    if not (pairs := list(filter(is_wanted, found.pairs))):
        return
    added = {pair.name for pair in pairs}
    finding.pairs = [pair for pair in finding.pairs if pair.labels.files or pair.name not in added]
    labelled = {pair.name for pair in finding.pairs}
    for pair in pairs:
        (finding.predicted if pair.name in labelled else finding.pairs).append(pair)
    finding.accounted |= tree.label_files(pairs)
    finding.guess(
        f"LabelMe JSON and other labels are read together: {counted(len(pairs), 'image')}, such as "
        f"{pairs[0].name}, by {tree.relative(pairs[0].labels.files[0])} and the like (data.layout)."
    )


def skip_or_refuse(tree: Tree, best: Finding, other: Finding) -> None:
    used = tree.label_files(best.pairs + best.predicted)
    pairs = [p for p in other.pairs if p.name not in tree.excluded and selects(tree.chosen_images, p.name)]
    if not (files := tree.label_files(pairs) - used):
        return
    best.accounted |= files
    which = such_as(sorted(files), FORMATS[other.layout].title if other.layout in FORMATS else "mask")
    if other.untouched:
        best.guess(f"Skipped, as uncorrected predictions: {which}.")
    elif _add_nothing(tree, {pair.name: pair for pair in best.pairs}, pairs, other.layout):
        best.guess(f"Skipped, as the images compared gain no labels from them: {which} (data.layout).")
    else:
        first, second = (f"data.layout={finding.layout}" for finding in (best, other))
        best.doubts.doubt(
            f"The images have two sets of labels: {min(used)} and the like, and {which}.",
            {"to use the first": first, "for the second": second},
        )


def _add_nothing(tree: Tree, used: dict[str, Sample], others: list[Sample], layout: str) -> bool:
    if any(o.name not in used or o.split not in (None, "train", used[o.name].split) for o in others):
        return False
    try:
        return all(_repeats(tree, used[o.name], o) for o in others[:: len(others) // _COMPARED_IMAGES + 1])
    except UserError:
        return layout == "matlab"  # Such a file may hold anything, as Oxford Pets' do.


def _repeats(tree: Tree, used: Sample, other: Sample) -> bool:
    """Whether both draw the same regions, but for a pixel along the outlines."""
    used, how = replace(used, images=tuple(map(tree.path, used.images or (used.name,)))), Decoding()
    picture = used.picture(how)
    first, second = (replace(used, labels=each.labels).raw_mask(picture, how) for each in (used, other))
    by_rows = RUN_ORDER["rows"] in second.remarks
    codes = second.codes.T.reshape(second.codes.shape) if by_rows else second.codes
    # Each label of the first stands for the label of the second that it most often lies on.
    pairs = first.codes.astype(np.int64) << 32 | codes.astype(np.int64) & 0xFFFFFFFF
    values, counts = np.unique(pairs, return_counts=True)
    commonest = {value >> 32: value for value in values[np.argsort(counts)].tolist()}
    differs = ~np.isin(pairs, list(commonest.values()))
    is_blank = codes.min() == codes.max() and first.codes.min() < first.codes.max()
    blocks = differs[1:, 1:] & differs[:-1, :-1] & differs[1:, :-1] & differs[:-1, 1:]
    return not is_blank and not blocks.any()
