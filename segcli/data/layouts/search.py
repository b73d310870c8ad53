"""Chooses the format that explains a data folder, and completes its pairs."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial

from segcli.config.checks import one_of
from segcli.config.data import DataConfig
from segcli.data.classes.masks import MaskFiles
from segcli.data.formats import FORMATS
from segcli.data.formats.records import NoOutlinesError
from segcli.data.grouping import grouped
from segcli.data.io.decoding import shared_pages
from segcli.data.layouts import annotations, folders, given_splits, lists, presets, sample_list, second_labels
from segcli.data.layouts.accounting import account_for_files, contents
from segcli.data.layouts.finding import Finding, part_name
from segcli.data.layouts.project import Project
from segcli.data.layouts.tree import Tree, excludes, has_name, parts_of, selects
from segcli.data.layouts.words import MASK_WORDS, VISUALISATION_WORDS, is_mask_folder, split_of, words_of
from segcli.data.notes import Notes, named
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.wording import counted, some

_MASK_SETTINGS = ("palette", "threshold", "class_from")
# In the order in which they are tried, each with those keys that only some layouts have.
_MASK_LAYOUTS = {
    "cityscapes": (presets.cityscapes, _MASK_SETTINGS[:1]),
    "voc": (presets.voc, _MASK_SETTINGS),
    "lists": (lists.find, _MASK_SETTINGS[:2]),
    "folders": (folders.find, _MASK_SETTINGS),
}
_SETTINGS = {name: keys for name, (_, keys) in _MASK_LAYOUTS.items()}
_SETTINGS |= {name: kind.settings for name, kind in FORMATS.items()}
_BEST_FORMATS = ("png", "tif", "tiff", "bmp", "jpg", "jpeg")
_PROBED_FOR_STACKS = 50
_TIFF = re.compile(r"\.tiff?$", re.IGNORECASE)
_FLAWLESS = re.compile(r"(^|/)(good|ok|normal|negatives?|backgrounds?)$", re.IGNORECASE)


class NoLabelsError(UserError):
    """The folder holds nothing that could be a label."""


def find_pairs(tree: Tree, config: DataConfig, strict: bool = True) -> Finding:
    """With `strict`, doubts and settings that cannot apply are errors. A model's may be for other data."""
    finding = _listed(tree, config) if tree.rows else _in_folder(tree, config, strict)
    finding.guesses += finding.doubts.guesses
    if strict:
        finding.problems += finding.doubts.problems
        finding.doubts.problems.clear()
    return finding


def _in_folder(tree: Tree, config: DataConfig, strict: bool) -> Finding:
    choices = [("images", tree.chosen_images, selects), ("masks", tree.chosen_masks, selects)]
    choices += [(key, getattr(config, key), has_name) for key in ("image_pattern", "mask_pattern") if strict]
    for key, pattern, fits in choices:
        if pattern and not any(fits(pattern, file) for file in tree.files):
            setting = f"data.{key}={getattr(config, key)}"
            raise UserError(f"{setting} selects no file in {tree.root}. {contents(tree)}")
    project = tree.project if config.classes == "auto" else Project()
    if project.masks_dir and not tree.chosen_masks:
        patterns = (project.masks_dir, f"*/{project.masks_dir}")
        tree.chosen_masks = next((p for p in patterns if any(selects(p, file) for file in tree.images)), None)
    sealed = second_labels.sealed_files(tree, config)
    best, *others = _findings(tree, config, bool(sealed))
    if strict:
        _check_settings(tree, best, config, bool(sealed))
    if best.layout in FORMATS and best.layout not in ("cellpose", "matlab"):
        rule = "A polygon covers the pixels whose centres it encloses. "
        best.guess(
            f"Pixels outside every shape are {'unknown' if config.partial else 'background'} (data.partial). "
            f"{'' if best.layout in ('labelme', 'rle', 'yolo') else rule}"
            "Where shapes overlap and the file states no order, the smaller wins."
        )
    if tree.skipped:
        best.guess(f"Skipped as visualisations: {some(tree.skipped)}.")
    if tree.saved_lists:
        best.guess(f"Not read, unless it is given as --data: {some(tree.saved_lists)}.")
    second_labels.join_labelme(tree, best, sealed, config)
    _drop_unwanted(tree, best, config)
    for other in others:
        second_labels.skip_or_refuse(tree, best, other)
    for pair in best.pairs if (tree.project if best.layout == "yolo" else project).splits else ():
        pair.split = tree.project.split_of(pair.name) or pair.split
    unpaired = _unpaired(tree, best, config)
    best.pairs = given_splits.apply_lists(tree, _in_one_format(best.pairs, best) + unpaired, best)
    given_splits.apply_file_names(best.pairs, best)
    account_for_files(tree, best, config)
    splits = {pair.name: pair.split for pair in best.pairs}
    best.pairs += [replace(pair, split=splits[pair.name]) for pair in best.predicted if pair.name in splits]
    best.pairs.sort(key=lambda pair: pair.name)
    for pair in best.pairs:
        pair.images = tuple(map(tree.path, pair.images or (pair.name,)))
    best.pairs = _as_pages(tree, best.pairs, config, best)
    if orphans := list(dict.fromkeys(best.orphans)):
        best.warnings.append(
            f"Left out: {counted(len(orphans), 'mask')} without an image ({some(orphans, 10)})."
        )
    return best


def _listed(tree: Tree, config: DataConfig) -> Finding:
    is_saved = tree.rows[0].folder == str(tree.root)
    finding = sample_list.find(tree, config, _of_masks(tree, config)[0] if is_saved else Finding())
    if not finding.pairs:
        raise UserError(
            f"{config.root}: no row has labels. Write each image's file of labels under `labels`."
        )
    _drop_unwanted(tree, finding, config)
    lone = [row for row in tree.rows if not row.labels and not row.is_background]
    if config.unpaired == "background":
        finding.pairs += [
            Sample(tree.relative(r.images[0]), MaskFiles(()), r.split, r.images, r.group) for r in lone
        ]
    elif lone:
        finding.guess(
            f"Skipped, having no labels: {counted(len(lone), 'row')}, as {lone[0].where} (data.unpaired)."
        )
    finding.pairs = _as_pages(tree, sorted(finding.pairs, key=lambda pair: pair.name), config, finding)
    return finding


def _attempt(layout: str, tree: Tree, config: DataConfig) -> Finding:
    find = partial(annotations.find, FORMATS[layout]) if layout in FORMATS else _MASK_LAYOUTS[layout][0]
    finding = Finding()
    try:
        finding = find(tree, config) if config.layout in ("auto", layout) else finding
    except UserError as error:
        (finding.doubts if isinstance(error, NoOutlinesError) else finding).problems.append(str(error))
    finding.layout = layout
    return finding


def _explains_most(tree: Tree, finding: Finding) -> bool:
    is_named = finding.layout in ("voc", "cityscapes") and bool(finding.pairs)
    return is_named or 2 * len(finding.pairs) > len(tree.images) - len(finding.accounted)


def _of_masks(tree: Tree, config: DataConfig) -> list[Finding]:
    """Those of the layouts of mask files, as far as one that explains most pictures. The best is first."""
    findings = []
    for layout in _MASK_LAYOUTS:
        findings.append(_attempt(layout, tree, config))
        if findings[-1].pairs and _explains_most(tree, findings[-1]):
            break
    return sorted(findings, key=lambda finding: -len(finding.pairs))


def _findings(tree: Tree, config: DataConfig, corrected: bool) -> list[Finding]:
    """The one to use, and then any others that label images too."""
    one_of("data.layout", config.layout, ("auto", *_SETTINGS))
    masks, *looser = _of_masks(tree, config)
    shapes = [_attempt(layout, tree, config) for layout in FORMATS]
    usable = [finding for finding in (masks, *shapes) if finding.pairs]
    if masks.pairs and not _explains_most(tree, masks) and len(usable) > 1:
        # A few pictures that merely pair up are no labels.
        files = tree.label_files(masks.pairs)
        usable = usable if masks.layout != "folders" or any(map(tree.is_named_as_mask, files)) else usable[1:]
    # Corrected files are added to the older labels, however far they outnumber those.
    usable.sort(
        key=lambda finding: (
            finding.untouched or (corrected and finding.layout == "labelme"),
            finding.layout != "cellpose",  # Its own file is the one that corrections are saved to.
            not (finding is masks and _explains_most(tree, masks)),
            -len(finding.pairs),
        )
    )
    failures = Notes()
    for finding in (masks, *looser, *shapes):
        if not usable:
            failures.problems += finding.problems + finding.doubts.problems
        elif finding is not usable[0] and finding.layout != "folders":
            # The fault of a particular format stands, even where a looser reading finds pairs.
            failures.problems += finding.problems
    if failures.problems and usable and usable[0].layout != "folders":
        failures.problems[-1] += f" To read only the other labels, set data.layout={usable[0].layout}."
    elif failures.problems and usable and _explains_most(tree, masks):
        failures.problems[-1] += " To read only the masks, set data.layout=folders."
    failures.raise_problems(20)
    if not usable:
        raise NoLabelsError(f"No image with labels was found in {tree.root}. {contents(tree)}")
    return usable


def _check_settings(tree: Tree, finding: Finding, config: DataConfig, corrected: bool) -> None:
    particular = {key for keys in _SETTINGS.values() for key in keys}
    particular -= set(_SETTINGS["labelme"] if corrected else ())
    for key in sorted(particular - set(_SETTINGS[finding.layout])):
        if str(getattr(config, key)) != str(getattr(DataConfig, key)):
            raise UserError(
                f"data.{key}={getattr(config, key)} does not apply to the {finding.layout} layout. "
                "Drop it, or set data.layout."
            )
    for written, pattern in tree.exclusions.items():
        if not any(excludes(pattern, file) for file in tree.excluded):
            raise UserError(f"data.exclude={written} fits no file in {tree.root}. Correct or drop it.")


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
        finding.guess(f"Left out: {counted(len(tree.excluded), 'file')} (data.exclude).")
    finding.pairs = [pair for pair in finding.pairs if pair.name not in unwanted]
    finding.accounted |= unwanted | tree.excluded | misnamed


def _as_pages(tree: Tree, pairs: list[Sample], config: DataConfig, notes: Notes) -> list[Sample]:
    """A stack of images with a stack of masks is a pair for each page."""
    paged: list[Sample] = []
    stacks: list[str] = []
    for number, pair in enumerate(pairs):
        paths = (tree.path(pair.name), *pair.labels.files)
        may_be_stacks = pair.page is None and isinstance(pair.labels, MaskFiles) and len(paths) == 2
        is_probed = may_be_stacks and (stacks or number < _PROBED_FOR_STACKS)
        count = shared_pages(*paths) if is_probed and all(map(_TIFF.search, paths)) else 1
        if count in (1, config.channels):
            paged.append(pair)
        else:
            stacks.append(pair.name)
            paged += [replace(pair, name=part_name(pair.name, f"{n + 1:04}"), page=n) for n in range(count)]
    if stacks:
        notes.guess(f"Each page is an image: {counted(len(stacks), 'stack')}, such as {stacks[0]}.")
    return paged


def _in_one_format(pairs: list[Sample], notes: Notes) -> list[Sample]:
    """Of a set that comes as both PNG/ and TIF/, one copy, so that its twins cannot straddle the splits."""
    places = {}
    for folder in {parts_of(pair.name)[0] for pair in pairs}:
        words = words_of(folder)
        if formats := [word for word in words if word in _BEST_FORMATS]:
            places[folder] = _BEST_FORMATS.index(formats[0]), tuple(w for w in words if w not in formats)
    if len({merit for merit, _ in places.values()}) < 2:
        return pairs
    names = ((pair.name, *parts_of(pair.name)[:2]) for pair in pairs)
    copies = grouped(((places[f][1], stem), (places[f][0], name)) for name, f, stem in names if f in places)
    spare = {name for group in copies.values() for merit, name in group if merit > min(group)[0]}
    if spare:
        notes.guess(
            f"Skipped as copies in another file format: {counted(len(spare), 'image')}, "
            f"such as {min(spare)} (data.images)."
        )
    return [pair for pair in pairs if pair.name not in spare]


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
        if config.layout in FORMATS and not MASK_WORDS.isdisjoint(words_of(stem)[-1:]):
            continue  # A mask, where other labels were chosen.
        # The same photos again, at another size or from another sensor, are no background.
        is_copy = copies[folder] == elsewhere[folder] and config.unpaired == "background" and len(places) == 1
        is_apart = is_copy or split_of(folder) in ("val", "test") or is_mask_folder(folder)
        if folder not in places and (
            file.startswith(tree.results) or (is_apart and not _FLAWLESS.search(folder))
        ):
            unlabelled.add(folder)
        else:
            lone.append(file)
    if unlabelled:
        finding.guess(f"Skipped, having no labels: {some(sorted(unlabelled))}.")
    if lone and config.unpaired == "background":
        finding.guess(f"Used as pure background: {counted(len(lone), 'image')} without a mask.")
        splits = {parts_of(pair.name)[0]: pair.split for pair in finding.pairs}
        homes = {file: tree.files[file][0] for file in lone}
        return [Sample(file, split=splits.get(home, split_of(home))) for file, home in homes.items()]
    if lone and config.partial:
        finding.guess(f"Skipped, having no labels: {named(lone)}.")
    elif lone:
        finding.warnings.append(
            f"Left out: {counted(len(lone), 'image')} without a mask ({some(lone, 10)}). "
            "data.unpaired=background uses such images as pure background."
        )
    return []
