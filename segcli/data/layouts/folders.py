"""Image files and mask files, in separate folders or side by side."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

from segcli.config.data import DataConfig
from segcli.data.classes.masks import MaskFiles, NamedMask
from segcli.data.classes.tables import ClassTable, Row, clean_name
from segcli.data.io.decoding import LOSSY_SUFFIXES
from segcli.data.io.text import read_lines
from segcli.data.layouts import class_files
from segcli.data.layouts.bands import join_bands
from segcli.data.layouts.beside import match_beside
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.keys import UNRELATED, Entry, Match, Matcher, by_folder, describe_folders
from segcli.data.layouts.tree import Tree, selects
from segcli.data.layouts.words import MASK_WORDS, VISUALISATION_WORDS, rank, words_of
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.wording import counted, some


def find(tree: Tree, config: DataConfig) -> Finding:
    # COCO's panoptic pictures hold segment ids, which mean nothing without its JSON.
    files = [file for file in tree.images if "panoptic_" not in tree.files[file][0] or config.masks]
    return pair_files(tree, config, files)


def pair_files(tree: Tree, config: DataConfig, files: list[str]) -> Finding:
    chosen = [pattern for pattern in (tree.chosen_images, tree.chosen_masks) if pattern]
    chosen_words = frozenset(word for pattern in chosen for word in words_of(pattern.rpartition("/")[2]))
    folders = describe_folders({tree.files[file][0] for file in files}, chosen_words)
    entries = [Entry(file, folders[tree.files[file][0]], *tree.files[file][1:]) for file in files]
    finding = Finding()
    if tree.revision > 1:
        entries = [entry for entry in entries if VISUALISATION_WORDS.isdisjoint(entry.words[-1:])] or entries
        entries = entries if config.image_pattern else join_bands(entries, finding)
    allowed = _select(entries, tree.chosen_images, config.image_pattern, "image")
    finding.accounted |= set(tree.images) - {entry.file for entry in allowed}
    reach = UNRELATED if chosen else UNRELATED - 1

    if tree.chosen_masks or config.mask_pattern:
        masks = _select(entries, tree.chosen_masks, config.mask_pattern, "mask")
        taken = {mask.file for mask in masks}
        images = [entry for entry in allowed if entry.file not in taken]
        if not tree.chosen_images:
            images = [entry for entry in images if entry.folder.role != "mask"] or images
        matches = _match(masks, images, tree, reach)
    else:
        named = {entry.file for entry in allowed} if tree.chosen_images else set()
        masks = [entry for entry in entries if entry.folder.role == "mask" and entry.file not in named]
        images = [entry for entry in allowed if entry.folder.role != "mask" or entry.file in named]
        matches = _match(masks, images, tree, reach)
        matches += _objects_of_one_image(masks, images, matches)
        marked, more = _match_by_name(entries, allowed, matches, tree, reach)
        images += [image for match in more for image in match.images]
        masks, matches = masks + marked, matches + more

    classes = {}
    if tree.revision > 1:
        if not matches and len(masks) == len(images) == 1:
            matches = [Match(masks[0], images, 0)]
        matches = _without_figure(matches, finding)
        by_prefix = []
        if 2 * len({match.images[0] for match in matches}) < len(entries) or config.class_from == "name":
            chosen_masks = masks if tree.chosen_masks or config.mask_pattern else entries
            by_prefix = class_files.match_by_prefix(chosen_masks, images)
        classes = class_files.name_classes(matches, by_prefix, config.class_from, tree, finding.notes)
    matches = list(classes) or matches
    _settle(matches, classes, tree, finding)
    if tree.revision > 1:
        _name_by_own_tables(tree, finding)
    paired = {image.file for match in matches for image in match.images}
    matched = {match.mask.file for match in matches}
    kinds = {_kind(match.mask) for match in matches if match.mask.file in finding.accounted}
    kinds_used = {kind[0] for kind in kinds}
    lone = [mask for mask in masks if mask.file not in matched and mask.file not in paired]
    finding.orphans = list(dict.fromkeys(mask.file for mask in lone if mask.folder.kind in kinds_used))
    finding.accounted |= matched | {mask.file for mask in lone}
    finding.accounted |= {e.file for e in entries if e.folder.role == "mask"} - {e.file for e in images}
    return finding


def _select(entries: list[Entry], folder: str | None, pattern: str | None, role: str) -> list[Entry]:
    """The entries that the settings allow, with the part that * stands for as their stem."""
    if folder:
        entries = [entry for entry in entries if selects(folder, entry.file)]
    if pattern:
        expression = re.compile("(.*)".join(map(re.escape, pattern.split("*"))), re.IGNORECASE)
        named = []
        for entry in entries:
            match = expression.fullmatch(entry.stem + entry.suffix)
            if not match or pattern.endswith("*"):
                match = expression.fullmatch(entry.stem) or match
            if match:
                named.append(replace(entry, stem=match[1]))
        in_role = [entry for entry in named if entry.folder.role == role]
        entries = in_role if in_role and not folder else named
    return entries


def _match(masks: list[Entry], images: list[Entry], tree: Tree, reach: int) -> list[Match]:
    matcher = Matcher(images, reach, tree.revision)
    matches = [match for group in by_folder(masks).values() for match in matcher.match(group)]
    twins = {f for m in matches if m.distance == 0 for f in (m.mask.folder, m.images[0].folder)}
    # A stray mask must not take an image from a folder that has its own masks.
    return [m for m in matches if m.distance == 0 or not twins >= {m.mask.folder, m.images[0].folder}]


def _objects_of_one_image(masks: list[Entry], images: list[Entry], matches: list[Match]) -> list[Match]:
    """x/images/x.png with a file per object in x/masks/."""
    busy = {match.mask.folder for match in matches}
    lone = {
        (folder.split, folder.place): group
        for folder, group in by_folder(images).items()
        if len(group) == 1 and group[0].stem in folder.path.split("/")
    }
    return [
        Match(mask, lone[mask.folder.split, mask.folder.place], 0)
        for mask in masks
        if mask.folder not in busy and (mask.folder.split, mask.folder.place) in lone
    ]


def _match_by_name(
    entries: list[Entry], allowed: list[Entry], done: list[Match], tree: Tree, reach: int
) -> tuple[list[Entry], list[Match]]:
    """Among files that their folders did not pair: the masks that are named as such, and all matches."""
    used = {entry.file for match in done for entry in (match.mask, *match.images)}
    mask_folders = {match.mask.folder for match in done}
    left = [entry for entry in entries if entry.file not in used and entry.folder not in mask_folders]
    # In a folder of face_mask_1.jpg and face_mask_1_mask.png, one "mask" is part of every name.
    marked: list[Entry] = []
    for group in by_folder(left).values():
        counts = [sum(word in MASK_WORDS for word in entry.marker) for entry in group]
        usual = min(counts) if min(counts) < max(counts) else 0
        marked += [entry for entry, count in zip(group, counts, strict=True) if count > usual]
    free = {entry.file for entry in left} - {entry.file for entry in marked}
    matches = _match(marked, [entry for entry in allowed if entry.file in free], tree, reach)
    busy = {entry.folder for match in matches for entry in (match.mask, *match.images)}
    marked = [entry for entry in marked if entry.folder in busy]
    for folder, group in by_folder(left).items():
        if folder not in busy:
            matches += match_beside(group, tree)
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
    finding.notes.warnings.append(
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
        names = [clean_name(line) for line in read_lines(table) if line.strip()]
        pair.labels = NamedMask((pair.labels.files[0], table), tuple(names))
        rows.update(dict.fromkeys(map(Row, names)))
    finding.table = ClassTable(tuple(rows), "each mask's label_names.txt") if rows else None


def _kind(mask: Entry) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return mask.folder.kind, mask.marker


def _merit(match: Match) -> tuple[int, int, bool]:
    mask = match.mask
    return rank(mask.folder.kind) + rank(mask.marker), match.distance, mask.suffix in LOSSY_SUFFIXES


def _are_parts(masks: list[Entry], image: Entry) -> bool:
    """Whether each holds one object. x_labelIds and x_labelTrainIds are rivals, x_mask and x_mask_1 parts."""
    if len({(mask.folder, mask.marker, mask.suffix) for mask in masks}) > 1:
        return False
    wordings = {tuple(word for word in mask.words if not word.isdigit()) for mask in masks}
    return len(wordings) == 1 or image.stem in masks[0].folder.path.split("/")[:-1]


def _settle(matches: list[Match], classes: dict[Match, str], tree: Tree, finding: Finding) -> None:
    """Gives each image its mask, where several compete."""
    rivals = defaultdict(list)
    for match in matches:
        if len(match.images) > 1:
            finding.notes.problems.append(
                f"{tree.path(match.mask.file)} fits {some(image.file for image in match.images)}. "
                "Choose with data.images or data.image_pattern."
            )
        rivals[match.images[0]].append(match)
    if classes:
        for image, group in rivals.items():
            labels = class_files.class_masks((classes[match], tree.path(match.mask.file)) for match in group)
            finding.accounted.update(match.mask.file for match in group)
            finding.pairs.append(
                Sample(image.file, labels, image.folder.split or group[0].mask.folder.split, image.bands)
            )
        return
    beaten: dict[object, tuple[str, str]] = {}
    for group in rivals.values():
        if len(group) > 1:
            group.sort(key=_merit)
            for match in group[1:]:
                if _merit(match) > _merit(group[0]) and _kind(match.mask) != _kind(group[0].mask):
                    beaten.setdefault(_kind(match.mask), (group[0].mask.file, match.mask.file))
    for winner, loser in beaten.values():
        finding.notes.guesses.append(f"Masks like {winner} are used, not those like {loser} (data.masks).")
    joined, example = 0, None
    for image, group in rivals.items():
        masks = [match.mask for match in group]
        if beaten or len(group) > 1:
            # A kind that lost once is not used at all: DRIVE's test images have only the field of view.
            kept = [match for match in group if _kind(match.mask) not in beaten]
            masks = [match.mask for match in kept if _merit(match) == _merit(kept[0])]
        if len(masks) > 1 and not _are_parts(masks, image):
            raise UserError(
                f"{tree.path(image.file)} has several masks: {some(mask.file for mask in masks)}. "
                "Choose with data.masks or data.mask_pattern. If each holds one class, set "
                "data.class_from=folder or data.class_from=name."
            )
        if masks:
            joined += len(masks) > 1
            example = example or f"{image.file} with {masks[0].file}"
            finding.accounted.add(masks[0].file)
            source = MaskFiles(tuple(tree.path(mask.file) for mask in masks))
            finding.pairs.append(
                Sample(image.file, source, image.folder.split or masks[0].folder.split, image.bands)
            )
    if example:
        finding.notes.guesses.append(f"Files are paired by name, as {example} (data.images, data.masks).")
    if joined:
        finding.notes.guesses.append(
            f"Several mask files are joined into one for {counted(joined, 'image')}."
        )
