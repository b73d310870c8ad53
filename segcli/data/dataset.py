"""Opens a data set: finds its samples, scans them, settles the classes and draws the splits."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from pathlib import Path

from segcli.config.data import DataConfig
from segcli.data import evidence, listing, predictions, shapes, statistics
from segcli.data.classes.doubts import are_full_masks
from segcli.data.classes.mask_census import Census
from segcli.data.classes.masks import UNCOVERED
from segcli.data.classes.solver import Classes, solve_classes
from segcli.data.classes.table_search import chosen_table, find_table
from segcli.data.classes.tables import ClassTable, Row
from segcli.data.io.decoding import Decoding
from segcli.data.io.images import decoding_for
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.sample_list import save_list
from segcli.data.layouts.search import find_pairs
from segcli.data.layouts.tree import Tree
from segcli.data.learnt import group_of, learnt_by, learnt_from, learnt_of
from segcli.data.loading import MemoryBudget, Split
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.data.scan import scanned
from segcli.data.scenes import cut_lone_scene
from segcli.data.spec import DataSpec, Label
from segcli.data.split import has_own_validation, split_for_training, split_settings
from segcli.errors import UserError
from segcli.machine import usable_memory
from segcli.wording import counted, some

_MEMORY_SHARE = 0.25


@dataclass
class Dataset(Notes):
    spec: DataSpec
    layout: str
    splits: dict[str, Split]
    """Those of train, val and test that hold images."""
    everything: Split
    """The images of every split."""
    found: Sequence[Sample]
    """Those and the ones that are left out, each with the split that it is in."""
    fingerprint: str
    """Changes with the images, their labels or the splits, but not with the folder's place."""
    own_val: bool
    """Whether the validation split came with the data, rather than being drawn from it."""
    changes: str
    """How it differs from the data of the model that it was opened for. Empty if it does not."""
    groups: str | None

    def unlearnt(self, split: Split, model: DataSpec | None = None) -> Split:
        """Without what a model has learnt from. By default, that for which the data was opened."""
        learnt = learnt_by(model or self.spec, self.found, self.groups)
        names = {sample.name for sample, is_learnt in zip(self.found, learnt, strict=True) if is_learnt}
        return split.subset([index for index, name in enumerate(split.names) if name not in names])


def open_dataset(
    config: DataConfig, spec: DataSpec | None = None, parents: Sequence[DataSpec] = ()
) -> Dataset:
    """Runs every check. With `spec`, reads as that model did and refuses what contradicts it.

    `parents` are the models that a new run starts or learns from. It keeps their validation images and the
    order of their classes, and is not validated on what they have learnt.
    """
    dataset, notes = inspect(config, spec, parents)
    notes.raise_problems(100)
    assert dataset is not None
    return dataset


def inspect(
    config: DataConfig, spec: DataSpec | None = None, parents: Sequence[DataSpec] = ()
) -> tuple[Dataset | None, Notes]:
    """As much of the data set as can be read, and all that there is to say about it."""
    dataset, notes = None, Notes()
    with notes.collecting():
        dataset = _read(config, spec, () if spec else parents, notes)
    notes.warnings[:], notes.problems[:] = dict.fromkeys(notes.warnings), dict.fromkeys(notes.problems)
    return dataset, notes


def with_list(spec: DataSpec, config: DataConfig) -> DataSpec:
    """For a model that was saved without its list, the one that its data gives, if that is as it was."""
    dataset = inspect(config, spec)[0] if spec.learnt is None else None
    return replace(spec, listing=dataset.spec.listing, learnt=dataset.spec.learnt) if dataset else spec


def write_list(config: DataConfig, dataset: Dataset | None, path: Path) -> None:
    """Of data that cannot be read, the pairs that were found, or else its images, to be filled in."""
    if config.root is None:
        raise UserError("The built-in set has no files to list. Give --data with --save-list.")
    if dataset is not None:
        return save_list(dataset.found, config.root, path)
    tree = Tree(config)
    try:
        samples = find_pairs(tree, config).pairs
    except UserError:
        samples = [Sample(name, images=(tree.path(name),)) for name in tree.images]
    return save_list(samples, config.root, path)


def _read(
    config: DataConfig, model: DataSpec | None, parents: Sequence[DataSpec], notes: Notes
) -> Dataset | None:
    exif, bands = config.exif is not False, config.band_numbers
    how = Decoding(exif, pages=config.channels, line_width=config.line_width, bands=bands)
    if model is not None:
        line_width = config.line_width or model.line_width
        model = replace(model.with_bands(bands), exif=model.exif and exif, line_width=line_width)
        how = decoding_for(model)
    how = replace(how, max_pixels=config.max_pixels, partial=bool(config.partial))

    tree = None if config.root is None else Tree(config)
    finding, samples = _find_and_scan(tree, config, how, model is None, notes)
    content = listing.content_digest(samples)
    own_data = model is not None and model.fingerprint.startswith(content)
    if not (samples := predictions.sort_out(samples, config, model is not None and not own_data, notes)):
        return None
    if not own_data:  # What a model has trained on has passed these checks.
        notes.problems += finding.doubts.problems
        evidence.check_pairs(samples, config, notes)
    if model is None:
        statistics.check_for_training(samples, _channels(samples, finding, config), config, notes)
        # LabelMe and the tools that run in a browser show images upright.
        if config.exif is None and finding.layout not in ("labelme", "labelstudio", "via"):
            statistics.check_turns(samples, notes)
    elif not own_data:
        statistics.check_for_model(samples, model, notes)

    census = Census([sample.label_file for sample in samples], [sample.mask for sample in samples])
    if model is not None and not own_data and are_full_masks(census, model, config):
        notes.problems.clear()
        notes.guesses[:] = ["The masks are whole, and 0 is a class. If nobody drew there, set data.ignore=0."]
        return _read(replace(config, partial=False), model, parents, notes)
    tables = _tables(tree, finding, config, model is not None, own_data, notes)
    classes = solve_classes(census, tables, config, notes, model, next(iter(parents), None), own_data)

    # Groups that a model was trained with hold for its scores, and for what starts from it.
    groups = config.groups or next((each.groups for each in (model, *parents) if each and each.groups), None)
    samples = uncut = _counted(samples, classes, groups)
    if config.val_share != 0 and (model is None or own_data):
        blocks = finding.as_listed(cut_lone_scene(uncut, how, notes))
        samples = uncut if len(blocks) == len(uncut) else _counted(blocks, classes, groups)
    if model is None:
        indices = split_for_training(samples, config, parents, groups, notes)
    else:
        samples, indices = listing.splits_of(model, samples, uncut, config, content)
    fingerprint, rows = listing.fingerprint_of(content, samples, indices), listing.rows_of(samples, indices)
    trained = [samples[index] for index in indices.get("train", ())]

    if tree is None:
        notes.guesses.clear()
    if model is None:
        _check_classes_occur(classes.names, samples, trained, notes)
        learnt = reduce(or_, (learnt_of(each, groups) for each in parents), learnt_from(trained))
        model = replace(_new_spec(samples, trained, classes, finding, config), guesses=tuple(notes.guesses))
        model = replace(model, fingerprint=fingerprint, listing=rows, learnt=learnt, groups=groups)
    elif model.learnt is None and fingerprint == model.fingerprint:
        model = replace(model, listing=rows, learnt=learnt_from(trained))
    if any(
        each.learnt is None and each.validation_keys.isdisjoint(s.key for s in samples) for each in parents
    ):
        notes.warnings.append(
            "The model of --init or --teacher is from a release that kept no list of its images, and its "
            "data has changed or is gone. If it has learnt any of these, the scores are too high."
        )
    spec = replace(model, labels=classes.rules, instances=classes.instances)
    spec = replace(spec, max_pixels=config.max_pixels, partial=how.partial)

    own_val, layout = has_own_validation(samples, config), finding.layout
    for sample, row in zip(samples, rows, strict=True):
        sample.split = row.split or None
    # The default gives way on a small machine. A size that the user chose holds.
    ceiling = int(_MEMORY_SHARE * usable_memory()) if config.cache_mb == DataConfig.cache_mb else None
    found = Split(spec, samples, MemoryBudget(config.cache_mb << 20, ceiling))
    splits = {name: found.subset(members) for name, members in indices.items()}
    everything = found.subset([index for index, row in enumerate(rows) if row.split])
    changes = "" if fingerprint == spec.fingerprint else listing.changes(spec, rows)
    return Dataset(
        spec, layout, splits, everything, samples, fingerprint, own_val, changes, groups, **vars(notes)
    )


def _find_and_scan(
    tree: Tree | None, config: DataConfig, how: Decoding, strict: bool, notes: Notes
) -> tuple[Finding, list[Sample]]:
    if tree is None and config.partial:
        raise UserError("The built-in set has full masks. Give strokes with --data, or drop data.partial.")
    if tree is None:
        return Finding(layout="generated"), shapes.samples()
    finding = find_pairs(tree, config, strict=strict)
    notes.extend(finding)
    samples = scanned(tree.path(""), finding.pairs, how, notes)
    # Doubts wait until it is known whether these are the files that a model has trained on.
    doubts = replace(notes, problems=finding.doubts.problems)
    evidence.judge_remarks(samples, how.partial, doubts)
    return finding, _without_empty(predictions.one_label_each(samples, notes), finding, config, doubts)


def _without_empty(samples: list[Sample], finding: Finding, config: DataConfig, notes: Notes) -> list[Sample]:
    """Tools also export the images that nobody has labelled yet."""
    nothing: tuple[list[Label], ...] = ([],) if config.partial else ([UNCOVERED], [0])
    empty = {sample.name: sample for sample in samples if sample.mask.labels in nothing}
    which = f"{len(empty):,} of {counted(len(samples), 'image')} ({some(empty, 3)})"
    if empty and (config.partial or config.empty == "skip"):
        what, key = ("stroke", "data.partial=true") if config.partial else ("object", "data.empty=skip")
        if len(empty) == len(samples):
            raise UserError(f"No image holds any {what}, so {key} leaves none. Check data.masks.")
        notes.guess(f"Skipped, holding no {what}: {which} ({key.partition('=')[0]}).")
        return [sample for sample in samples if sample.name not in empty]
    # An image without a label file is empty by its format's convention, or by the user's setting.
    listed = sum(s.mask.named and bool(s.labels.files) and not s.mask.model_classes for s in empty.values())
    if 2 * listed > len(samples) and config.empty == "auto" and not finding.is_complete:
        notes.doubt(
            f"No object is drawn in {which}.",
            {
                "if they are not labelled yet": "data.empty=skip",
                "if they are pure background": "data.empty=background",
            },
        )
    return samples


def _channels(samples: list[Sample], finding: Finding, config: DataConfig) -> int:
    if config.bands is not None or (finding.band_names and config.channels is None):
        return samples[0].image.bands
    return config.channels or statistics.choose_channels([sample.image for sample in samples])


def _tables(
    tree: Tree | None, finding: Finding, config: DataConfig, has_model: bool, own_data: bool, notes: Notes
) -> list[ClassTable]:
    """The class table to train by, or those to hold against a model's."""
    if tree is None:
        return [chosen_table(config) or ClassTable(tuple(map(Row, shapes.CLASSES)), "the built-in set")]
    if str(config.classes).lower() == "none":
        return []
    chosen = own = None
    # A model carries the table that it was given, so that file need not exist any more.
    with suppress(UserError) if has_model else nullcontext():
        chosen = chosen_table(config, tree.root)
    if not own_data and (has_model or chosen is None) and ((own := finding.table) is None or own.tentative):
        own = find_table(tree.root, tree.files, notes, by_content=own is None) or own
    return [table for table in (chosen, own) if table]


def _counted(samples: list[Sample], classes: Classes, pattern: str | None) -> list[Sample]:
    """With their groups, and the pixels and objects of each class."""
    groups = [group_of(sample.name, pattern) for sample in samples]
    # Roboflow's names tell nothing where every upload was called the same.
    is_telling = len(set(groups)) > 1
    for sample, group in zip(samples, groups, strict=True):
        sample.group = group if pattern else sample.group or group * is_telling
        sample.counts = classes.pixel_counts(sample.mask)
        sample.object_count = classes.object_count(sample.mask)
    return samples


def _new_spec(
    samples: list[Sample], trained: list[Sample], classes: Classes, finding: Finding, config: DataConfig
) -> DataSpec:
    images, channels = [sample.image for sample in samples], _channels(samples, finding, config)
    eight_bit = statistics.is_eight_bit(images)
    mean, std = statistics.normalisation([sample.image for sample in trained], channels, eight_bit)
    return DataSpec(
        classes=classes.names,
        instances=classes.instances,
        colors=classes.colors,
        channels=channels,
        mean=mean,
        std=std,
        pixel_max=255.0 if eight_bit else max(image.largest for image in images) or 1.0,
        value_scaling=images[0].scaling,
        scale=config.scale,
        eight_bit=eight_bit,
        exif=config.exif is not False,
        bands=config.band_numbers,
        pages_are_bands=config.channels is not None or bool(finding.band_names),
        line_width=config.line_width,
        band_files=finding.band_names if channels == images[0].bands else (),
        mixed_depths=not eight_bit and any(image.dtype == "uint8" for image in images),
        split_settings=split_settings(config),
    )


def _check_classes_occur(
    names: Sequence[str], samples: list[Sample], trained: list[Sample], notes: Notes
) -> None:
    anywhere, in_train = (
        sum((s.counts for s in each), 0 * samples[0].counts)[:-1] > 0 for each in (samples, trained)
    )
    if len(names) >= 2 and anywhere.sum() < 2 and not notes.problems:
        found = some(name for name, occurs in zip(names, anywhere, strict=True) if occurs) or "none"
        notes.problems.append(
            f"Fewer than two classes occur in the masks (found: {found}), but training needs two. "
            "Check data.masks and data.ignore."
        )
    for where, absent in (("any mask", ~anywhere), ("the training split", anywhere & ~in_train)):
        if absent.any():
            listed = some((name for name, flag in zip(names, absent, strict=True) if flag), 20)
            them = "it" if absent.sum() == 1 else "them"
            notes.warnings.append(
                f"No pixels in {where} belong to {listed}, so the model cannot learn {them}."
            )
