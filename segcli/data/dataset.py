"""Opens a data set: finds its pairs, scans them, settles the classes and draws the splits."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256

import numpy as np

from segcli.config.data import DataConfig
from segcli.data import held_out, predictions, shapes
from segcli.data.classes.checkpoint_rules import rules_for
from segcli.data.classes.class_list import settle_classes
from segcli.data.classes.mask_census import Census
from segcli.data.classes.mask_facts import MaskFacts
from segcli.data.classes.masks import UNCOVERED
from segcli.data.classes.strokes import warn_of_full_masks
from segcli.data.classes.table_search import chosen_table, find_table
from segcli.data.classes.tables import ClassTable, Row
from segcli.data.formats.painting import BOXES_REMARK
from segcli.data.io import statistics
from segcli.data.io.decoding import Decoding
from segcli.data.io.images import check_depth, decoding_for
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.search import find_pairs
from segcli.data.layouts.tree import Tree
from segcli.data.loading import MemoryBudget, Split
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.data.scan import scan_samples
from segcli.data.scenes import cut_lone_scene
from segcli.data.spec import IGNORE, REVISION, DataSpec, Label, LabelRules
from segcli.data.split import Candidates, partition
from segcli.errors import UserError
from segcli.machine import usable_memory
from segcli.wording import counted, some

_DIGEST_LENGTH = 16
_MEMORY_SHARE = 0.25


@dataclass
class Dataset:
    spec: DataSpec
    layout: str
    splits: dict[str, Split]
    """Those of train, val and test that hold images."""
    everything: Split
    """Every labelled image, whichever split it is in."""
    fingerprint: str
    """Changes with the images, their labels or the splits, but not with the folder's place."""
    warnings: list[str]
    guesses: list[str]
    own_val: bool
    """Whether the validation split came with the data, rather than being drawn from it."""
    pinned_val: bool


def open_dataset(config: DataConfig, spec: DataSpec | None = None, init: DataSpec | None = None) -> Dataset:
    """Runs every check. With `spec`, reads by a checkpoint's rules and refuses what contradicts them.

    `init` is that of a model to fine-tune. It keeps its validation images and the order of its classes.
    """
    dataset, notes = inspect(config, spec, init)
    notes.raise_problems(most=100)
    assert dataset is not None
    return dataset


def inspect(
    config: DataConfig, spec: DataSpec | None = None, init: DataSpec | None = None
) -> tuple[Dataset | None, Notes]:
    """As much of the data set as can be read, and all that there is to say about it."""
    if spec is not None:
        spec = replace(spec, exif=spec.exif and config.exif, line_width=config.line_width or spec.line_width)
        if spec.revision < REVISION:
            # Older rules hold only for the very files that were trained on by them.
            dataset, notes = _read(config, spec)
            if dataset is not None and not _is_foreign(spec, dataset.fingerprint[:_DIGEST_LENGTH]):
                return dataset, notes
            spec = replace(spec, revision=REVISION)
    return _read(config, spec, init)


def _read(
    config: DataConfig, spec: DataSpec | None, init: DataSpec | None = None
) -> tuple[Dataset | None, Notes]:
    notes = Notes()
    how = Decoding(config.exif, pages=config.channels, line_width=config.line_width)
    how = replace(decoding_for(spec) if spec else how, max_pixels=config.max_pixels, partial=config.partial)
    try:
        if config.root is None and config.partial:
            raise UserError(
                "The built-in set has full masks. Give your strokes with --data, or drop data.partial."
            )
        if config.root is None:
            finding, items = Finding(layout="generated"), shapes.samples()
            content = _content_digest(items)
            tables = [chosen_table(config) or ClassTable(tuple(map(Row, shapes.CLASSES)), "the built-in set")]
        else:
            tree = Tree(config, how.revision)
            finding = find_pairs(tree, config, strict=spec is None)
            notes.extend(finding.notes)
            items = predictions.one_label_each(_scan_files(tree, finding, how, notes), notes)
            items = _without_empty(items, config, notes)
            content = _content_digest(items)
            foreign = _is_foreign(spec, content)
            items = predictions.sort_out(items, config, foreign, notes)
            tables = _tables(tree, finding, config, spec, foreign, notes)
            if items and how.revision > 1 and config.val_share != 0 and not foreign:
                items = cut_lone_scene(items, how, notes)
        dataset = _assemble(finding, items, content, tables, config, spec, init, notes) if items else None
    except UserError as error:
        notes.problems.append(str(error))
        return None, notes
    return dataset, notes


def _is_foreign(spec: DataSpec | None, content: str) -> bool:
    """Whether these are other files than the checkpoint was trained on."""
    return spec is not None and not spec.fingerprint.startswith(content)


def _scan_files(tree: Tree, finding: Finding, how: Decoding, notes: Notes) -> list[Sample]:
    items, remarks, objects = [], defaultdict(list), Counter[str]()
    for pair, result in zip(finding.pairs, scan_samples(tree.path(""), finding.pairs, how), strict=True):
        if isinstance(result, list):
            notes.problems += result
            continue
        name = pair.name
        items.append(replace(pair, image=result[0], mask=result[1]))
        for remark, count in result[1].remarks.items():
            remarks[remark].append(name)
            objects[remark] += count
    if (
        how.revision > 1
        and not how.partial
        and 0 < objects[BOXES_REMARK] == sum(item.mask.objects for item in items)
    ):
        raise UserError(
            f"{items[0].label_file}: these labels hold boxes but no outlines. "
            "Label the objects with polygons or a brush."
        )
    for remark, names in remarks.items():
        which = f"{counted(objects[remark], 'object')} in " * bool(objects[remark])
        notes.warnings.append(f"{remark}: {which}{counted(len(names), 'image')} ({some(names, 3)}).")
    return items


def _without_empty(items: list[Sample], config: DataConfig, notes: Notes) -> list[Sample]:
    """Tools also export the images that nobody has labelled yet."""
    nothing: tuple[list[Label], ...] = ([],) if config.partial else ([UNCOVERED], [0])
    empty = {item.name: item for item in items if item.mask.labels in nothing}
    which = f"{len(empty):,} of {counted(len(items), 'image')} ({some(empty, 3)})"
    if empty and (config.partial or config.empty == "skip"):
        what, key = ("stroke", "data.partial=true") if config.partial else ("object", "data.empty=skip")
        if len(empty) == len(items):
            raise UserError(f"No image holds any {what}, so {key} leaves none. Check data.masks.")
        notes.guesses.append(f"Skipped, holding no {what}: {which} ({key.partition('=')[0]}).")
        return [item for item in items if item.name not in empty]
    drawn = [item for item in empty.values() if item.mask.named]
    if 2 * len(drawn) > len(items) and config.unpaired == "skip":
        notes.warnings.append(
            f"No object is drawn in {which}, which count as pure background. "
            "If they are not labelled yet, set data.empty=skip."
        )
    return items


def _own_table(tree: Tree, finding: Finding, notes: Notes) -> ClassTable | None:
    if finding.table is None or finding.table.tentative:
        found = find_table(tree.root, tree.files, notes, by_content=finding.table is None)
        return found or finding.table
    return finding.table


def _tables(
    tree: Tree, finding: Finding, config: DataConfig, spec: DataSpec | None, foreign: bool, notes: Notes
) -> list[ClassTable]:
    """The class table to train by, or those to hold against a checkpoint's."""
    if config.classes is None or str(config.classes).lower() == "none":
        return []
    if spec is None:
        tables = [chosen_table(config, tree.root) or _own_table(tree, finding, notes)]
    else:
        tables = [_own_table(tree, finding, notes) if foreign else None]
        # A checkpoint carries the table that it was given, so that file need not exist any more.
        with suppress(UserError):
            tables.insert(0, chosen_table(config, tree.root))
    return [table for table in tables if table]


def _content_digest(items: list[Sample]) -> str:
    facts = [(i.name, i.split, i.image.digest, i.mask.digest, i.mask.labels, i.mask.colors) for i in items]
    return sha256(json.dumps(facts).encode()).hexdigest()[:_DIGEST_LENGTH]


def _count_classes(masks: Sequence[MaskFacts], rules: LabelRules, classes: int) -> np.ndarray:
    """Images × (classes + 1), with the ignored pixels last."""
    columns: dict[Label, int] = {}
    counts = np.zeros((len(masks), classes + 1), np.int64)
    rows, places, amounts = [], [], []
    for row, mask in enumerate(masks):
        labels = mask.read_by(rules.palette)
        for label in labels:
            if label not in columns:
                index = rules.class_of(label)
                columns[label] = IGNORE if index is None else index
        rows += [row] * len(labels)
        places += [columns[label] for label in labels]
        amounts += mask.counts
    np.add.at(counts, (np.array(rows, int), np.array(places, int)), np.array(amounts, np.int64))
    counts[:, IGNORE] += [mask.without_data for mask in masks]
    return counts


def _assemble(
    finding: Finding,
    items: list[Sample],
    content: str,
    tables: list[ClassTable],
    config: DataConfig,
    spec: DataSpec | None,
    init: DataSpec | None,
    notes: Notes,
) -> Dataset:
    layout, revision = finding.layout, spec.revision if spec else REVISION
    names, images = [item.name for item in items], [item.image for item in items]
    census = Census([item.label_file for item in items], [item.mask for item in items])
    channels = spec.channels if spec else statistics.choose_channels(images, config)
    if spec is None and finding.band_names and config.channels is None:
        channels = images[0].bands
    statistics.check_images(names, images, channels, notes)
    if spec is None:
        classes = settle_classes(census, next(iter(tables), None), config, notes, init)
        class_names, rules = classes.names, classes.rules
    else:
        class_names = spec.classes
        for item in items if _is_foreign(spec, content) else ():
            check_depth(item.image.dtype, spec, item.name)
        to_check: Sequence[ClassTable | None] = tables
        for table in to_check or [None]:
            rules = rules_for(census, table, config, spec, notes)
    if config.partial:
        warn_of_full_masks(census, len(class_names), notes)
    elif init is not None and init.partial:
        notes.warnings.append(
            "The model of --init learnt from strokes, but these labels are read as full masks. "
            "If any are strokes, set data.partial=true again."
        )
    counts = _count_classes(census.masks, rules, len(class_names))
    uncorrected = {i for i, item in enumerate(items) if item.mask.untouched and config.predictions != "trust"}
    all_uncorrected = len(uncorrected) == len(items)
    candidates = Candidates(
        names,
        [image.digest for image in images],
        [item.split for item in items],
        counts[:, :-1],
        [item.images[0] if item.scene or item.page is not None else "" for item in items],
        [image.thumbnail for image in images] if revision > 1 else [],
        () if all_uncorrected else uncorrected,
        held_out.pinned(config, spec, init),
    )
    indices, own_val, pinned_val = partition(
        candidates, config, notes, training=not _is_foreign(spec, content)
    )
    fingerprint = (
        content + sha256(json.dumps(indices).encode() + counts.astype("<i8").tobytes()).hexdigest()[:8]
    )
    if layout == "generated":
        notes.guesses.clear()
    if spec is None:
        scored = set(indices.get("val", ())) - uncorrected
        # An earlier validation image stays one while it waits to be corrected.
        awaited = [i for i in uncorrected if held_out.image_key(images[i].digest) in candidates.pinned]
        _warn_of_absent_classes(class_names, counts, indices, notes)
        eight_bit = statistics.is_eight_bit(images)
        mean, std = statistics.normalisation(
            [images[index] for index in indices["train"]], channels, eight_bit
        )
        spec = DataSpec(
            classes=class_names,
            colors=classes.colors,
            channels=channels,
            mean=mean,
            std=std,
            pixel_max=255.0 if eight_bit else max(image.largest for image in images) or 1.0,
            scale=config.scale,
            eight_bit=eight_bit,
            exif=config.exif,
            pages_are_bands=config.channels is not None or bool(finding.band_names),
            guesses=tuple(notes.guesses),
            fingerprint=fingerprint,
            revision=REVISION,
            line_width=config.line_width,
            band_files=finding.band_names if channels == images[0].bands else (),
            mixed_depths=not eight_bit and any(image.dtype == "uint8" for image in images),
            held_out=held_out.keys_of(images[i].digest for i in (*scored, *awaited)),
            split_settings=held_out.split_settings(config),
        )
    notes.warnings[:] = dict.fromkeys(notes.warnings)
    spec = replace(
        spec, labels=rules, max_pixels=config.max_pixels, partial=config.partial, uncorrected=all_uncorrected
    )
    items = [replace(item, counts=row) for item, row in zip(items, counts, strict=True)]
    # The default gives way on a small machine. A size that the user chose holds.
    ceiling = int(_MEMORY_SHARE * usable_memory()) if config.cache_mb == DataConfig.cache_mb else None
    budget = MemoryBudget(config.cache_mb << 20, ceiling)
    whole = Split(spec, items, budget)
    splits = {name: whole.subset(chosen) for name, chosen in indices.items()}
    everything = whole.subset(sorted(index for chosen in indices.values() for index in chosen))
    return Dataset(
        spec,
        layout,
        splits,
        everything,
        fingerprint,
        notes.warnings,
        notes.guesses,
        own_val,
        pinned_val,
    )


def _warn_of_absent_classes(
    names: Sequence[str], counts: np.ndarray, indices: dict[str, list[int]], notes: Notes
) -> None:
    anywhere, trained = counts[:, :-1].sum(0) > 0, counts[indices["train"], :-1].sum(0) > 0
    if len(names) >= 2 and anywhere.sum() < 2 and not notes.problems:
        found = some(name for name, occurs in zip(names, anywhere, strict=True) if occurs) or "none"
        notes.problems.append(
            f"Fewer than two classes occur in the masks (found: {found}), but training needs two. "
            "Check data.masks and data.ignore."
        )
    for where, absent in (("any mask", ~anywhere), ("the training split", anywhere & ~trained)):
        if absent.any():
            listed = some((name for name, flag in zip(names, absent, strict=True) if flag), 20)
            them = "it" if absent.sum() == 1 else "them"
            notes.warnings.append(
                f"No pixels in {where} belong to {listed}, so the model cannot learn {them}."
            )
