"""Chooses the format that explains a data folder, and completes its pairs."""

import re
from collections import Counter, defaultdict

from segcli.config.checks import one_of
from segcli.config.data import DataConfig
from segcli.data.formats import FORMATS, lists
from segcli.data.masks import MaskFiles
from segcli.data.notes import Notes, counted, some
from segcli.data.pairing.finding import Finding, Pair
from segcli.data.pairing.tree import Tree, parts_of, selects
from segcli.data.pairing.words import SPLIT_WORDS, VISUALISATION_WORDS, is_mask_folder, split_of, words_of
from segcli.errors import UserError

_BEST_FORMATS = ("png", "tif", "tiff", "bmp", "jpg", "jpeg")
_FLAWLESS = re.compile(r"(^|/)(good|ok|normal|negatives?|backgrounds?)$", re.IGNORECASE)


def find_pairs(tree: Tree, config: DataConfig) -> Finding:
    """The first layout that explains most of the pictures, or else the one with the most pairs."""
    for key, pattern in (("images", tree.chosen_images), ("masks", tree.chosen_masks)):
        if pattern and not any(selects(pattern, file) for file in tree.files):
            raise UserError(f"data.{key}={pattern} selects no file in {tree.root}.\n{_contents(tree)}")
    one_of("data.layout", config.layout, ("auto", *FORMATS))
    tried = tuple(FORMATS) if config.layout == "auto" else (config.layout,)
    best, failures = Finding(), Notes()
    for layout in tried:
        try:
            finding = FORMATS[layout].find(tree, config)
        except UserError as error:
            finding = Finding(notes=Notes(problems=[str(error)]))
        finding.layout = layout
        failures.problems += finding.notes.problems
        if len(finding.pairs) > len(best.pairs):
            best = finding
            if 2 * len(best.pairs) > len(tree.images) - len(best.accounted) or layout in (
                "voc",
                "cityscapes",
            ):
                break
    if not best.pairs:
        failures.raise_problems(most=20)
        raise UserError(
            f"No image with labels was found in {tree.root}.\n{_contents(tree)}\n"
            "Name the folders with data.images and data.masks, or the files with data.image_pattern and "
            "data.mask_pattern."
        )
    if FORMATS[best.layout].drawn:
        best.notes.guesses.append(
            "Pixels outside every shape are background; where shapes overlap, the smaller wins."
        )
    if tree.skipped:
        best.notes.guesses.append(f"Skipped as visualisations: {some(tree.skipped)}.")
    unpaired = _unpaired(tree, best, config)
    best.pairs = lists.apply_split_lists(tree, _in_one_format(best.pairs, best.notes) + unpaired, best.notes)
    _split_by_file_names(best.pairs, best.notes)
    best.pairs.sort(key=lambda pair: pair.name)
    if best.orphans:
        orphans = list(dict.fromkeys(best.orphans))
        best.notes.warnings.append(
            f"Left out: {counted(len(orphans), 'mask')} without an image ({some(orphans, 10)})."
        )
    return best


def _in_one_format(pairs: list[Pair], notes: Notes) -> list[Pair]:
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


def _split_by_file_names(pairs: list[Pair], notes: Notes) -> None:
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


def _unpaired(tree: Tree, finding: Finding, config: DataConfig) -> list[Pair]:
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
            Pair(file, MaskFiles(()), splits.get(tree.files[file][0], split_of(tree.files[file][0])))
            for file in lone
        ]
    if lone:
        finding.notes.warnings.append(
            f"Left out: {counted(len(lone), 'image')} without a mask ({some(lone, 10)}). "
            "data.unpaired=background uses such images as pure background."
        )
    return []


def _contents(tree: Tree) -> str:
    if not tree.files:
        return "The folder holds no files."
    sizes = Counter(parts[0] for parts in tree.files.values())
    examples = {parts[0]: file for file, parts in reversed(tree.files.items())}
    lines = [f"\n  {counted(size, 'file')} like {examples[folder]}" for folder, size in sizes.most_common(6)]
    return "The folder holds:" + "".join(lines)
