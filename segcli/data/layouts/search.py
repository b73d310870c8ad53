"""Chooses the format that explains a data folder, and completes its pairs."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

from segcli.config.checks import one_of
from segcli.config.data import DataConfig
from segcli.data.classes.masks import MaskFiles
from segcli.data.formats import FORMATS
from segcli.data.io.decoding import count_pages
from segcli.data.layouts import corrections, lists, unread
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.tree import Tree, excludes, has_name, parts_of, selects
from segcli.data.layouts.ultralytics import Project, read_project
from segcli.data.layouts.words import SPLIT_WORDS, VISUALISATION_WORDS, is_mask_folder, split_of, words_of
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.wording import counted, some

_BEST_FORMATS = ("png", "tif", "tiff", "bmp", "jpg", "jpeg")
_PROBED_FOR_STACKS = 50
_FLAWLESS = re.compile(r"(^|/)(good|ok|normal|negatives?|backgrounds?)$", re.IGNORECASE)


def find_pairs(tree: Tree, config: DataConfig, strict: bool = True) -> Finding:
    """With `strict`, a setting that cannot apply is an error. A checkpoint's may be meant for other data."""
    for key, pattern in (("images", tree.chosen_images), ("masks", tree.chosen_masks)):
        if pattern and not any(selects(pattern, file) for file in tree.files):
            raise UserError(
                f"data.{key}={getattr(config, key)} selects no file in {tree.root}. {unread.contents(tree)}"
            )
    for key in ("image_pattern", "mask_pattern") if strict else ():
        if (written := getattr(config, key)) and not any(has_name(written, file) for file in tree.files):
            raise UserError(f"data.{key}={written} selects no file in {tree.root}. {unread.contents(tree)}")
    project = read_project(tree) if tree.revision > 1 and config.classes == "auto" else Project()
    if project.masks_dir and not tree.chosen_masks:
        fitting = (
            pattern
            for pattern in (project.masks_dir, f"*/{project.masks_dir}")
            if any(selects(pattern, f) for f in tree.images)
        )
        tree.chosen_masks = next(fitting, None)
    sealed = corrections.sealed_files(tree, config)
    best = _best_finding(tree, config, bool(sealed))
    if strict:
        _check_settings(tree, best, config, bool(sealed))
    if FORMATS[best.layout].title:
        rule = "A polygon covers the pixels whose centres it encloses. "
        best.notes.guesses.append(
            f"Pixels outside every shape are {'unknown' if config.partial else 'background'} (data.partial). "
            f"{'' if best.layout in ('labelme', 'rle') else rule}"
            "Where shapes overlap and the file states no order, the smaller wins."
        )
    if tree.skipped:
        best.notes.guesses.append(f"Skipped as visualisations: {some(tree.skipped)}.")
    if tree.revision > 1:
        corrections.add_other_kind(tree, best, sealed, config)
        _mention_unread(tree, best, config)
        _refuse_double_labels(best)
        _drop_unwanted(tree, best, config)
        for pair in best.pairs if project.splits else ():
            pair.split = project.split_of(pair.name) or pair.split
    unpaired = _unpaired(tree, best, config)
    best.pairs = lists.apply_split_lists(tree, _in_one_format(best.pairs, best.notes) + unpaired, best.notes)
    _split_by_file_names(best.pairs, best.notes)
    splits = {pair.name: pair.split for pair in best.pairs}
    best.pairs += [replace(pair, split=splits[pair.name]) for pair in best.rivals if pair.name in splits]
    best.pairs.sort(key=lambda pair: pair.name)
    for pair in best.pairs:
        pair.images = tuple(map(tree.path, pair.images or (pair.name,)))
    if tree.revision > 1:
        best.pairs = _as_pages(tree, best.pairs, config, best.notes)
    if best.orphans:
        orphans = list(dict.fromkeys(best.orphans))
        best.notes.warnings.append(
            f"Left out: {counted(len(orphans), 'mask')} without an image ({some(orphans, 10)})."
        )
    return best


def _best_finding(tree: Tree, config: DataConfig, corrected: bool) -> Finding:
    """That of the first format that explains most of the pictures, or else the one with the most pairs."""
    one_of("data.layout", config.layout, ("auto", *FORMATS))
    best, failures = Finding(), Notes()
    # Corrected files are added to the older labels, however far they outnumber those.
    for layout, entry in sorted(FORMATS.items(), key=lambda item: corrected and item[0] == "labelme"):
        if config.layout not in ("auto", layout) or entry.revision > tree.revision:
            continue
        if corrected and layout == "labelme" and best.pairs:
            break
        try:
            finding = entry.find(tree, config)
        except UserError as error:
            finding = Finding(notes=Notes(problems=[str(error)]))
        finding.layout = layout
        failures.problems += finding.notes.problems
        if len(finding.pairs) > len(best.pairs):
            best = finding
            explains_most = 2 * len(best.pairs) > len(tree.images) - len(best.accounted)
            if explains_most or layout in ("voc", "cityscapes"):
                break
    if not best.pairs:
        failures.raise_problems(most=20)
        raise UserError(f"No image with labels was found in {tree.root}. {unread.contents(tree)}")
    return best


def _check_settings(tree: Tree, finding: Finding, config: DataConfig, corrected: bool) -> None:
    particular = {key for entry in FORMATS.values() for key in entry.settings}
    particular -= set(FORMATS["labelme"].settings if corrected else ())
    for key in sorted(particular - set(FORMATS[finding.layout].settings)):
        if str(getattr(config, key)) != str(getattr(DataConfig, key)):
            raise UserError(
                f"data.{key}={getattr(config, key)} does not apply to the {finding.layout} layout. "
                "Drop it, or set data.layout."
            )
    for written, pattern in tree.exclusions.items():
        if not any(excludes(pattern, file) for file in tree.excluded):
            raise UserError(f"data.exclude={written} fits no file in {tree.root}. Correct or drop it.")


def _mention_unread(tree: Tree, finding: Finding, config: DataConfig) -> None:
    if config.layout != "auto" or config.masks or config.mask_pattern:
        return
    used = {tree.relative(path) for pair in finding.pairs + finding.rivals for path in pair.labels.files}
    for kind, files in unread.kinds_of(tree, (file for file in tree.files if file not in used)).items():
        if kind is unread.LABELME_3 and not FORMATS[finding.layout].title:
            raise UserError(
                f"{tree.root} holds {unread.describe(kind, files)}. The masks beside them lack the "
                f"polygons and the class names. {kind.cure} To read only the masks, set "
                f"data.layout={finding.layout}."
            )
        if kind.layout != finding.layout:
            finding.notes.warnings.append(f"Not read: {unread.describe(kind, files)}. {kind.cure}")


def _refuse_double_labels(finding: Finding) -> None:
    first: dict[tuple[str, str | None], Sample] = {}
    for pair in finding.pairs:
        other = first.setdefault((pair.name, pair.split), pair)
        if getattr(other.labels, "record", None) != getattr(pair.labels, "record", None):
            raise UserError(
                f"{pair.name} is labelled twice, in {other.labels.files[0]} and in {pair.labels.files[0]}. "
                "Remove one, or leave its file out with data.exclude."
            )
    finding.pairs = list(first.values())


def _drop_unwanted(tree: Tree, finding: Finding, config: DataConfig) -> None:
    """Applies the settings that choose images, whichever format found them."""
    names = {pair.name for pair in finding.pairs}
    misnamed = {file for file in (*tree.images, *names) if not has_name(config.image_pattern, file)}
    unwanted = names & (tree.excluded | misnamed) | {n for n in names if not selects(tree.chosen_images, n)}
    if unwanted == names:
        keys = [f"data.{key}" for key in ("images", "image_pattern", "exclude") if getattr(config, key)]
        raise UserError(
            f"{' with '.join(keys)} leaves none of the labelled images, such as {min(names)}. "
            "Correct or drop it."
        )
    if tree.excluded:
        finding.notes.guesses.append(f"Left out: {counted(len(tree.excluded), 'file')} (data.exclude).")
    finding.pairs = [pair for pair in finding.pairs if pair.name not in unwanted]
    finding.accounted |= unwanted | tree.excluded | misnamed


def _as_pages(tree: Tree, pairs: list[Sample], config: DataConfig, notes: Notes) -> list[Sample]:
    """A stack of images with a stack of masks is a pair for each page."""
    paged: list[Sample] = []
    stacks: list[str] = []
    for number, pair in enumerate(pairs):
        count = _shared_pages(tree, pair) if stacks or number < _PROBED_FOR_STACKS else 1
        if count in (1, config.channels):
            paged.append(pair)
        else:
            stacks.append(pair.name)
            stem, _, suffix = pair.name.rpartition(".")
            paged += [
                replace(pair, name=f"{stem}#{page + 1:04}.{suffix}", page=page) for page in range(count)
            ]
    if stacks:
        notes.guesses.append(f"Each page is an image: {counted(len(stacks), 'stack')}, such as {stacks[0]}.")
    return paged


def _shared_pages(tree: Tree, pair: Sample) -> int:
    paths = (*pair.labels.files, tree.path(pair.name))
    are_tiffs = len(paths) == 2 and all(path.lower().endswith((".tif", ".tiff")) for path in paths)
    count = count_pages(paths[0]) if are_tiffs and isinstance(pair.labels, MaskFiles) else 1
    return count if count > 1 and count == count_pages(paths[1]) else 1


def _in_one_format(pairs: list[Sample], notes: Notes) -> list[Sample]:
    """Of a set that comes as both PNG/ and TIF/, one copy, so that its twins cannot straddle the splits."""
    places = {}
    for folder in {parts_of(pair.name)[0] for pair in pairs}:
        words = words_of(folder)
        if formats := [word for word in words if word in _BEST_FORMATS]:
            places[folder] = _BEST_FORMATS.index(formats[0]), tuple(w for w in words if w not in formats)
    if len({merit for merit, _ in places.values()}) < 2:
        return pairs
    copies = defaultdict(list)
    for pair in pairs:
        folder, stem, _ = parts_of(pair.name)
        if folder in places:
            copies[places[folder][1], stem].append((places[folder][0], pair.name))
    spare = {name for group in copies.values() for merit, name in group if merit > min(group)[0]}
    if spare:
        notes.guesses.append(
            f"Skipped as copies in another file format: {counted(len(spare), 'image')}, "
            f"such as {min(spare)} (data.images)."
        )
    return [pair for pair in pairs if pair.name not in spare]


def _split_by_file_names(pairs: list[Sample], notes: Notes) -> None:
    """GlaS keeps train_1.bmp and testA_1.bmp in one folder."""
    if any(pair.split for pair in pairs):
        return
    splits = []
    for pair in pairs:
        first_word = "".join(words_of(parts_of(pair.name)[1])[:1])
        if first_word not in SPLIT_WORDS:
            return
        splits.append(SPLIT_WORDS[first_word])
    if "train" in splits and len(set(splits)) > 1:
        notes.guesses.append("The splits are those that the file names start with.")
        for pair, split in zip(pairs, splits, strict=True):
            pair.split = split


def _unpaired(tree: Tree, finding: Finding, config: DataConfig) -> list[Sample]:
    """Reports the images without labels, and returns those that serve as background."""
    paired = {pair.name for pair in finding.pairs}
    left = [file for file in tree.images if file not in paired and file not in finding.accounted]
    if not left:
        return []
    places = {parts_of(name)[0] for name in paired}
    stems = {parts_of(name)[1] for name in paired}
    elsewhere = Counter(tree.files[file][0] for file in left)
    copies = Counter(tree.files[file][0] for file in left if tree.files[file][1] in stems)
    lone, unlabelled = [], set()
    for file in left:
        folder, stem, _ = tree.files[file]
        if not selects(tree.chosen_images, file) or not VISUALISATION_WORDS.isdisjoint(words_of(stem)[-1:]):
            continue
        if folder in places or _FLAWLESS.search(folder):
            lone.append(file)
        elif split_of(folder) in ("val", "test") or is_mask_folder(folder):
            unlabelled.add(folder)
        elif copies[folder] == elsewhere[folder] and config.unpaired == "background" and len(places) == 1:
            unlabelled.add(folder)  # The same photos again, at another size or from another sensor.
        else:
            lone.append(file)
    if unlabelled:
        finding.notes.guesses.append(f"Skipped, having no labels: {some(sorted(unlabelled))}.")
    if lone and config.unpaired == "background":
        finding.notes.guesses.append(
            f"Used as pure background: {counted(len(lone), 'image')} without a mask."
        )
        splits = {parts_of(pair.name)[0]: pair.split for pair in finding.pairs}
        return [
            Sample(file, MaskFiles(()), splits.get(tree.files[file][0], split_of(tree.files[file][0])))
            for file in lone
        ]
    if lone and config.partial:
        finding.notes.guesses.append(
            f"Skipped, having no labels: {counted(len(lone), 'image')} ({some(lone, 3)})."
        )
    elif lone:
        finding.notes.warnings.append(
            f"Left out: {counted(len(lone), 'image')} without a mask ({some(lone, 10)}). "
            "data.unpaired=background uses such images as pure background."
        )
    return []
