"""Image files and mask files, in separate folders or side by side."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from segcli.config.data import DataConfig
from segcli.data.classes.masks import MaskFiles
from segcli.data.classes.tables import ClassTable, Row, clean_name
from segcli.data.grouping import grouped
from segcli.data.io.decoding import LOSSY_SUFFIXES
from segcli.data.io.text import read_lines
from segcli.data.layouts import class_files
from segcli.data.layouts.bands import join_bands
from segcli.data.layouts.entries import UNRELATED, Entry, entries_of
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.matching import Match, Matcher, images_in, per_folder
from segcli.data.layouts.tree import Tree, name_key, selects
from segcli.data.layouts.words import MASK_WORDS, VISUALISATION_WORDS, folded, rank, words_of
from segcli.data.notes import Notes
from segcli.data.samples import LabelSource, Sample
from segcli.errors import UserError
from segcli.wording import some

# Beside its gold masks, the Cell Tracking Challenge has markers, computed masks and faulty ones.
_TRACKING_EXTRAS = re.compile(r"(_[GS]T/TRA|_ST/SEG|_ERR_SEG)$")


def find(tree: Tree, config: DataConfig) -> Finding:
    # COCO's panoptic pictures hold segment ids, which mean nothing without its JSON.
    files = [file for file in tree.images if "panoptic_" not in tree.files[file][0] or config.masks]
    extras = {file for file in files if _TRACKING_EXTRAS.search(tree.files[file][0]) and not config.masks}
    finding = pair_files(tree, config, [file for file in files if file not in extras])
    if extras:
        finding.guess(f"Skipped as markers or computed masks: files like {min(extras)} (data.masks).")
    return finding


def pair_files(tree: Tree, config: DataConfig, files: list[str]) -> Finding:
    chosen = [pattern for pattern in (tree.chosen_images, tree.chosen_masks) if pattern]
    chosen_words = frozenset(word for pattern in chosen for word in words_of(pattern.rpartition("/")[2]))
    entries = entries_of(tree, files, chosen_words)
    finding = Finding()
    entries = [entry for entry in entries if VISUALISATION_WORDS.isdisjoint(entry.words[-1:])] or entries
    entries = entries if config.image_pattern else join_bands(entries, finding)
    allowed = _select(entries, tree.chosen_images, config.image_pattern, "image")
    finding.accounted |= set(tree.images) - {entry.file for entry in allowed}
    reach = UNRELATED if chosen else UNRELATED - 1

    masks_chosen = bool(tree.chosen_masks or config.mask_pattern)
    if masks_chosen:
        masks = _select(entries, tree.chosen_masks, config.mask_pattern, "mask")
    else:
        named = {entry.file for entry in allowed} if tree.chosen_images else set()
        masks = [entry for entry in entries if entry.folder.role == "mask" and entry.file not in named]
    taken = {mask.file for mask in masks}
    images = [entry for entry in allowed if entry.file not in taken]
    if not tree.chosen_images:
        images = [entry for entry in images if entry.folder.role != "mask"] or images
    matches = _match(masks, images, reach)
    matches = _overruled(matches, Matcher(images).by_folder(masks, matches))
    if not masks_chosen:
        marked, more = _match_by_name(entries, allowed, matches, tree, reach)
        images = list(dict.fromkeys(images + [image for match in more for image in match.images]))
        masks, matches = masks + marked, matches + more
    if not matches and len(masks) == len(images) == 1:
        matches = [Match(masks[0], images, 0)]
    matches = _without_figure(matches, finding)

    by_prefix = []
    if 2 * images_in(matches) < len(entries) or config.class_from == "name":
        by_prefix = Matcher(images).by_prefix(masks if masks_chosen else entries)
    numbered = [replace(match, is_object=True) for match in by_prefix if _is_numbered(match)]
    if images_in(numbered) > images_in(matches):
        matches = _overruled(matches, numbered)
    classes = class_files.name_classes(matches, by_prefix, config.class_from, tree, finding)
    matches = list(classes) or matches
    _settle(matches, classes, config.class_from == "auto", tree, finding)
    _name_by_own_tables(tree, finding)

    used = {entry.file for match in matches for entry in (match.mask, *match.images)}
    kinds = {match.mask.folder.kind for match in matches if match.mask.file in finding.accounted}
    used |= {match.mask.file for match in by_prefix if classes}
    lone = [mask for mask in masks if mask.file not in used]
    finding.orphans = list(dict.fromkeys(mask.file for mask in lone if mask.folder.kind in kinds))
    finding.accounted |= {match.mask.file for match in matches} | {mask.file for mask in lone}
    finding.accounted |= {e.file for e in entries if e.folder.role == "mask"} - {e.file for e in images}
    return finding


def _is_numbered(match: Match) -> bool:
    """Whether the mask is x_00001.png or x_object1.png, and no photo's copy such as `x (1).png`."""
    rest = folded(match.mask.stem).removeprefix(folded(match.images[0].stem))
    found = re.fullmatch(r"[\W_]+(?:(mask|object|obj|inst|instance)[\W_]*)?\d+\)?", rest)
    return found is not None and (match.mask.folder.role == "mask" or found[1] is not None)


def _overruled(matches: list[Match], better: list[Match]) -> list[Match]:
    taken = {match.mask for match in better}
    return [match for match in matches if match.mask not in taken] + better


def _select(entries: list[Entry], folder: str | None, pattern: str | None, role: str) -> list[Entry]:
    """The entries that the settings allow, with the part that * stands for as their stem."""
    if folder:
        entries = [entry for entry in entries if selects(folder, entry.file)]
    if pattern:
        named = [replace(e, stem=key) for e in entries if (key := name_key(pattern, e.file)) is not None]
        in_role = [entry for entry in named if entry.folder.role == role]
        entries = in_role if in_role and not folder else named
    return entries


def _match(masks: list[Entry], images: list[Entry], reach: int) -> list[Match]:
    matches = Matcher(images, reach).by_key(masks)
    twins = {f for m in matches if m.distance == 0 for f in (m.mask.folder, m.images[0].folder)}
    # A stray mask must not take an image from a folder that has its own masks.
    return [m for m in matches if m.distance == 0 or not twins >= {m.mask.folder, m.images[0].folder}]


def _match_by_name(
    entries: list[Entry], allowed: list[Entry], done: list[Match], tree: Tree, reach: int
) -> tuple[list[Entry], list[Match]]:
    """Among files that their folders did not pair: the masks that are named as such, and all matches."""
    used = {entry.file for match in done for entry in (match.mask, *match.images)}
    mask_folders = {match.mask.folder for match in done}
    left = [entry for entry in entries if entry.file not in used and entry.folder not in mask_folders]
    # In a folder of face_mask_1.jpg and face_mask_1_mask.png, one "mask" is part of every name.
    marked: list[Entry] = []
    for group in per_folder(left).values():
        counts = [sum(word in MASK_WORDS for word in entry.marker) for entry in group]
        baseline = min(counts) if min(counts) < max(counts) else 0
        marked += [entry for entry, count in zip(group, counts, strict=True) if count > baseline]
    free = {entry.file for entry in left} - {entry.file for entry in marked}
    matches = _match(marked, [entry for entry in allowed if entry.file in free], reach)
    busy = {entry.folder for match in matches for entry in (match.mask, *match.images)}
    marked = [entry for entry in marked if entry.folder in busy]
    for folder, group in per_folder(left).items():
        if folder not in busy:
            matches += Matcher(group).by_looks(tree)
    return marked, matches


def _without_figure(matches: list[Match], finding: Finding) -> list[Match]:
    """The only pair above several folders of data is a figure for the set's description."""
    folders = Counter(match.images[0].folder.path for match in matches)
    top = min(folders, key=len, default="")
    is_above = all(folder == top or folder.startswith(f"{top}/".lstrip("/")) for folder in folders)
    if folders[top] != 1 or len(folders) < 3 or len(matches) < 5 or not is_above:
        return matches
    figure = next(match for match in matches if match.images[0].folder.path == top)
    finding.accounted |= {figure.mask.file, figure.images[0].file}
    finding.warnings.append(
        f"Left out: {figure.images[0].file}, the only pair above the folders of data. "
        "If it is data, move it into one."
    )
    return [match for match in matches if match is not figure]


def _name_by_own_tables(tree: Tree, finding: Finding) -> None:
    """LabelMe's export numbers each image's classes anew, and lists them beside its mask."""
    tables = [pair.labels.files[0].rpartition("/")[0] + "/label_names.txt" for pair in finding.pairs]
    if len(set(tables)) < len(tables) or not all(tree.relative(table) in tree.files for table in tables):
        return
    rows: dict[Row, None] = {}
    for pair, table in zip(finding.pairs, tables, strict=True):
        tree.used.add(tree.relative(table))
        names = [clean_name(line) for line in read_lines(table) if line.strip()]
        pair.labels = MaskFiles((pair.labels.files[0], table), "named", tuple(names))
        rows.update(dict.fromkeys(map(Row, names)))
    finding.table = ClassTable(tuple(rows), "each mask's label_names.txt") if rows else None


def _kind(mask: Entry) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return mask.folder.kind, mask.marker


def _merit(match: Match) -> tuple[int, int, bool]:
    mask = match.mask
    return rank(mask.folder.kind) + rank(mask.marker), match.distance, mask.suffix in LOSSY_SUFFIXES


def _are_objects(matches: list[Match]) -> bool:
    """Whether each holds one object: x_mask and x_mask_1 do, but x_labelIds and x_labelTrainIds compete."""
    masks = [match.mask for match in matches]
    if len({(mask.folder, mask.marker, mask.suffix) for mask in masks}) > 1:
        return False
    wordings = {tuple(word for word in mask.words if not word.isdigit()) for mask in masks}
    return len(wordings) == 1 or matches[0].images[0].stem in masks[0].folder.path.split("/")


def _best_kinds(groups: Iterable[list[Match]], notes: Notes) -> list[list[Match]]:
    """Of each image's masks, the best. A kind that loses once is never used, as DRIVE's field of view."""
    ranked = [sorted(group, key=_merit) if len(group) > 1 else group for group in groups]
    beaten: dict[object, tuple[str, str]] = {}
    for best, *others in ranked:
        for match in others:
            if _merit(match) > _merit(best) and _kind(match.mask) != _kind(best.mask):
                beaten.setdefault(_kind(match.mask), (best.mask.file, match.mask.file))
    for winner, loser in beaten.values():
        notes.guess(f"Masks like {winner} are used, not those like {loser} (data.masks).")
    kept = ([match for match in group if not beaten or _kind(match.mask) not in beaten] for group in ranked)
    return [group[:1] + [m for m in group[1:] if _merit(m) == _merit(group[0])] for group in kept if group]


def _settle(
    matches: list[Match], classes: dict[Match, str], guessed: bool, tree: Tree, finding: Finding
) -> None:
    """Gives each image its labels: its best mask, or its files for each class or object."""
    by_image = grouped((match.only_image(tree, finding), match) for match in matches)
    groups = list(by_image.values()) if classes else _best_kinds(by_image.values(), finding)
    objects = any(group[0].is_object or len({classes.get(m) for m in group}) < len(group) for group in groups)
    for group in groups:
        image, masks = group[0].images[0], [match.mask for match in group]
        if not classes and len(group) > 1 and not _are_objects(group):
            raise UserError(
                f"{tree.path(image.file)} has several masks: {some(mask.file for mask in masks)}. "
                "Choose with data.masks or data.mask_pattern. If each holds one class, set "
                "data.class_from=folder or data.class_from=name."
            )
        paths = tuple(tree.path(mask.file) for mask in masks)
        labels: LabelSource = MaskFiles(paths, "objects" if objects else "mask")
        if classes:
            named = zip((classes[match] for match in group), paths, strict=True)
            labels = class_files.class_masks(named, objects, guessed)
        finding.accounted.update(mask.file for mask in masks)
        finding.pairs.append(
            Sample(image.file, labels, image.folder.split or masks[0].folder.split, image.bands)
        )
    if groups:
        example = f"{groups[0][0].images[0].file} with {groups[0][0].mask.file}"
        finding.guess(f"Files are paired by name, as {example} (data.images, data.masks).")
    if objects:
        finding.guess("Each mask file is one object, and an image's files are joined.")
