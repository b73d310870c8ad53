"""Joins LabelMe files to labels of another format: corrected predictions, or a few images drawn later."""

from contextlib import suppress

from segcli.config.data import DataConfig
from segcli.data.formats import FORMATS
from segcli.data.io.seals import has_seal
from segcli.data.layouts import annotations, folders
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.tree import Tree, parts_of
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.wording import counted


def sealed_files(tree: Tree, config: DataConfig) -> set[str]:
    """The LabelMe files that began as predictions."""
    if config.layout != "auto":
        return set()
    paths = (tree.path(file) for file, kind in tree.formats.items() if kind.name == "labelme")
    return set(filter(has_seal, paths))


def add_other_kind(tree: Tree, finding: Finding, sealed: set[str], config: DataConfig) -> None:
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
            masks = {tree.relative(path) for pair in finding.pairs for path in pair.labels.files}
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
        finding.notes.problems += found.notes.problems
        finding.orphans += [file for file in found.orphans if tree.path(file) in sealed]
    if not (pairs := list(filter(is_wanted, found.pairs))):
        return
    added = {pair.name for pair in pairs}
    finding.pairs = [pair for pair in finding.pairs if pair.labels.files or pair.name not in added]
    labelled = {pair.name for pair in finding.pairs}
    for pair in pairs:
        (finding.rivals if pair.name in labelled else finding.pairs).append(pair)
    finding.accounted.update(tree.relative(path) for pair in pairs for path in pair.labels.files)
    finding.notes.guesses.append(
        f"LabelMe JSON and other labels are read together: {counted(len(pairs), 'image')}, such as "
        f"{pairs[0].name}, by {tree.relative(pairs[0].labels.files[0])} and the like (data.layout)."
    )
