"""Opens a data set: finds its samples, scans them, settles the classes and draws the splits."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from pathlib import Path

import numpy as np

from segcli.config.data import DataConfig
from segcli.data import evidence, listing, predictions, shapes
from segcli.data.classes.mask_census import Census
from segcli.data.classes.masks import UNCOVERED
from segcli.data.classes.solver import Classes, solve_classes
from segcli.data.classes.table_search import chosen_table, find_table
from segcli.data.classes.tables import ClassTable, Row
from segcli.data.formats.remarks import judge_remarks
from segcli.data.io import statistics
from segcli.data.io.decoding import Decoding
from segcli.data.io.images import check_range, decoding_for
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.sample_list import save_list
from segcli.data.layouts.search import find_pairs
from segcli.data.layouts.tree import Tree
from segcli.data.learnt import group_of, learnt_by, learnt_from
from segcli.data.loading import MemoryBudget, Split
from segcli.data.lookalikes import Look
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.data.scan import scanned
from segcli.data.scenes import cut_lone_scene
from segcli.data.spec import DataSpec, Label
from segcli.data.split import Indices, Splitter, has_own_validation, split_settings
from segcli.errors import UserError
from segcli.machine import usable_memory
from segcli.wording import counted, some

_MEMORY_SHARE = 0.25


@dataclass
class Dataset:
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
    warnings: list[str]
    guesses: list[str]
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
    notes = Notes()
    try:
        dataset = _Reading(config, spec, () if spec else parents, notes).dataset()
    except UserError as error:
        dataset = None
        notes.problems.append(str(error))
    notes.warnings[:] = dict.fromkeys(notes.warnings)
    return dataset, notes


def with_list(spec: DataSpec, config: DataConfig) -> DataSpec:
    """For a model that was saved without its list, the one that its data gives, if that is as it was."""
    dataset = inspect(config, spec)[0] if spec.learnt is None else None
    return (
        spec if dataset is None else replace(spec, listing=dataset.spec.listing, learnt=dataset.spec.learnt)
    )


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


class _Reading:
    def __init__(
        self, config: DataConfig, model: DataSpec | None, parents: Sequence[DataSpec], notes: Notes
    ) -> None:
        self.config, self.model, self.parents, self.notes = config, model, parents, notes
        exif, bands = config.exif is not False, config.band_numbers
        self.how = Decoding(exif, pages=config.channels, line_width=config.line_width, bands=bands)
        if model is not None:
            self.model = replace(
                model.with_bands(bands),
                exif=model.exif and exif,
                line_width=config.line_width or model.line_width,
            )
            self.how = decoding_for(self.model)
        self.how = replace(self.how, max_pixels=config.max_pixels, partial=bool(config.partial))
        # Groups that a model was trained with hold for what starts from it.
        self.groups = config.groups or next((each.groups for each in parents if each.groups), None)

    def dataset(self) -> Dataset | None:
        config, model, notes = self.config, self.model, self.notes
        tree, finding, samples = self._scanned()
        content = listing.content_digest(samples)
        own_data = model is not None and model.fingerprint.startswith(content)
        samples = predictions.sort_out(samples, config, model is not None and not own_data, notes)
        if not samples:
            return None
        if not own_data:
            notes.problems += finding.doubts.problems
            if not str(config.threshold).isdigit():  # Then the user has said that the masks are soft.
                evidence.refuse_photos(samples)
            evidence.refuse_mispairs(samples, notes)
        channels = self._channels(samples, finding, own_data)
        classes = self._classes(samples, self._tables(tree, finding, own_data), own_data)
        samples, indices = self._divided(samples, finding, classes, content, own_data)
        if tree is None:
            notes.guesses.clear()
        fingerprint, rows = (
            listing.fingerprint_of(content, samples, indices),
            listing.listing_of(samples, indices),
        )
        trained = [samples[index] for index in indices.get("train", ())]
        if model is None:
            _check_classes_occur(classes.names, samples, trained, notes)
            learnt = reduce(or_, (each.learnt for each in self.parents if each.learnt), learnt_from(trained))
            model = self._new_spec(samples, trained, classes, channels, finding)
            model = replace(model, fingerprint=fingerprint, listing=rows, learnt=learnt)
        elif model.learnt is None and fingerprint == model.fingerprint:
            model = replace(model, listing=rows, learnt=learnt_from(trained))
        if any(each.learnt is None and not each.validation_keys for each in (model, *self.parents)):
            notes.warnings.append(
                "The model is from a release that kept no list of its images, and its data has changed or is "
                "gone. Score it only on images that you know it has not learnt from."
            )
        spec = replace(
            model, labels=classes.rules, max_pixels=config.max_pixels, partial=bool(config.partial)
        )

        # The default gives way on a small machine. A size that the user chose holds.
        ceiling = int(_MEMORY_SHARE * usable_memory()) if config.cache_mb == DataConfig.cache_mb else None
        own_val = has_own_validation(samples, config)
        found = [replace(sample, split=row.split or None) for sample, row in zip(samples, rows, strict=True)]
        whole = Split(spec, found, MemoryBudget(config.cache_mb << 20, ceiling))
        return Dataset(
            spec,
            finding.layout,
            {name: whole.subset(members) for name, members in indices.items()},
            whole.subset(sorted(index for members in indices.values() for index in members)),
            found,
            fingerprint,
            notes.warnings,
            notes.guesses,
            own_val,
            "" if fingerprint == spec.fingerprint else listing.changes(spec, rows),
            self.groups,
        )

    def _scanned(self) -> tuple[Tree | None, Finding, list[Sample]]:
        config, notes = self.config, self.notes
        if config.root is None and config.partial:
            raise UserError(
                "The built-in set has full masks. Give your strokes with --data, or drop data.partial."
            )
        if config.root is None:
            return None, Finding(layout="generated"), shapes.samples()
        tree = Tree(config)
        finding = find_pairs(tree, config, strict=self.model is None)
        notes.extend(finding.notes)
        samples = scanned(tree.path(""), finding.pairs, self.how, notes)
        # Doubts wait until it is known whether these are the files that the model has trained on.
        doubts = Notes(notes.guesses, notes.warnings, finding.doubts.problems)
        judge_remarks(samples, self.how.partial, doubts)
        return (
            tree,
            finding,
            _without_empty(predictions.one_label_each(samples, notes), finding, config, doubts),
        )

    def _channels(self, samples: list[Sample], finding: Finding, own_data: bool) -> int:
        images, model = [sample.image for sample in samples], self.model
        channels = model.channels if model else statistics.choose_channels(images, self.config)
        if model is None and finding.band_names and self.config.channels is None:
            channels = images[0].bands
        names = [sample.name for sample in samples]
        statistics.check_images(names, images, channels, self.notes)
        if model is None:
            statistics.check_training_images(names, images, channels, self.config, self.notes)
            # LabelMe and the tools that run in a browser show images upright.
            if self.config.exif is None and finding.layout not in ("labelme", "labelstudio", "via"):
                statistics.check_turns(names, images, self.notes)
        elif not own_data:
            for name, image in zip(names, images, strict=True):
                check_range(image.dtype, image.largest, float(np.mean(image.mean)), model, name)
        return channels

    def _tables(self, tree: Tree | None, finding: Finding, own_data: bool) -> list[ClassTable]:
        """The class table to train by, or those to hold against a checkpoint's."""
        config = self.config
        if tree is None:
            return [chosen_table(config) or ClassTable(tuple(map(Row, shapes.CLASSES)), "the built-in set")]
        if config.classes is None or str(config.classes).lower() == "none":
            return []
        if self.model is None:
            tables = [chosen_table(config, tree.root) or _own_table(tree, finding, self.notes)]
        else:
            tables = [None if own_data else _own_table(tree, finding, self.notes)]
            # A checkpoint carries the table that it was given, so that file need not exist any more.
            with suppress(UserError):
                tables.insert(0, chosen_table(config, tree.root))
        return [table for table in tables if table]

    def _classes(self, samples: list[Sample], tables: list[ClassTable], own_data: bool) -> Classes:
        census = Census([sample.label_file for sample in samples], [sample.mask for sample in samples])
        init = next(iter(self.parents), None)
        return solve_classes(census, tables, self.config, self.notes, self.model, init, own_data)

    def _divided(
        self, samples: list[Sample], finding: Finding, classes: Classes, content: str, own_data: bool
    ) -> tuple[list[Sample], Indices]:
        config, model, notes = self.config, self.model, self.notes
        earlier = [model] if model else list(self.parents) * (config.fold is None)
        # Other settings ask for another split. Those that were left out do not.
        earlier = [
            m for m in earlier if split_settings(config) in (m.split_settings, split_settings(DataConfig()))
        ]
        whole = _counted(samples, classes, self.groups)
        if config.val_share != 0 and (model is None or own_data):
            samples = finding.as_listed(cut_lone_scene(whole, self.how, notes))
        samples = whole if len(samples) == len(whole) else _counted(samples, classes, self.groups)
        if model is None:
            learnt = [np.flatnonzero(learnt_by(parent, samples, self.groups)) for parent in self.parents]
            pinned = next((m.validation_keys for m in earlier if m.validation_keys), frozenset())
            if len(earlier) > 1 and pinned.isdisjoint(sample.key for sample in samples):
                pinned = earlier[-1].validation_keys
            return samples, Splitter(
                samples, config, notes, pinned, frozenset(int(i) for each in learnt for i in each)
            ).divide()
        if earlier and own_data:
            for each in (samples, whole):
                if indices := listing.stored_splits(model.listing, each):
                    return each, indices
        pinned = model.validation_keys if earlier else frozenset()
        unlisted = own_data and model.learnt is None and not pinned
        indices = Splitter(
            samples, config, Notes(), pinned, new_run=False, trained_on=own_data, unlisted=unlisted
        ).divide()
        if unlisted and listing.fingerprint_of(content, samples, indices) != model.fingerprint:
            # The first release neither cut scenes nor looked for near-duplicates.
            plain = [replace(s, image=s.image._replace(thumbnail=""), look=Look(s.key)) for s in whole]
            first = Splitter(plain, config, Notes(), new_run=False, trained_on=True, unlisted=True).divide()
            if listing.fingerprint_of(content, whole, first) == model.fingerprint:
                return whole, first
        return samples, indices

    def _new_spec(
        self, samples: list[Sample], trained: list[Sample], classes: Classes, channels: int, finding: Finding
    ) -> DataSpec:
        config, images = self.config, [sample.image for sample in samples]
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
            scale=config.scale,
            eight_bit=eight_bit,
            exif=self.how.exif,
            bands=self.how.bands,
            pages_are_bands=config.channels is not None or bool(finding.band_names),
            guesses=tuple(self.notes.guesses),
            line_width=config.line_width,
            band_files=finding.band_names if channels == images[0].bands else (),
            mixed_depths=not eight_bit and any(image.dtype == "uint8" for image in images),
            split_settings=split_settings(config),
            groups=self.groups,
        )


def _without_empty(samples: list[Sample], finding: Finding, config: DataConfig, notes: Notes) -> list[Sample]:
    """Tools also export the images that nobody has labelled yet."""
    nothing: tuple[list[Label], ...] = ([],) if config.partial else ([UNCOVERED], [0])
    empty = {sample.name: sample for sample in samples if sample.mask.labels in nothing}
    which = f"{len(empty):,} of {counted(len(samples), 'image')} ({some(empty, 3)})"
    if empty and (config.partial or config.empty == "skip"):
        what, key = ("stroke", "data.partial=true") if config.partial else ("object", "data.empty=skip")
        if len(empty) == len(samples):
            raise UserError(f"No image holds any {what}, so {key} leaves none. Check data.masks.")
        notes.guesses.append(f"Skipped, holding no {what}: {which} ({key.partition('=')[0]}).")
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


def _own_table(tree: Tree, finding: Finding, notes: Notes) -> ClassTable | None:
    if finding.table is None or finding.table.tentative:
        return find_table(tree.root, tree.files, notes, by_content=finding.table is None) or finding.table
    return finding.table


def _counted(samples: list[Sample], classes: Classes, groups: str | None) -> list[Sample]:
    """With their groups, and the pixels of each class."""
    counted_samples = []
    found = [group_of(sample.name, groups) for sample in samples]
    # Roboflow's names tell nothing where every upload was called the same.
    for sample, group in zip(
        samples, found if groups or len(set(found)) > 1 else [""] * len(found), strict=True
    ):
        counts = classes.pixel_counts(sample.mask)
        counted_samples.append(
            replace(
                sample,
                counts=counts,
                object_count=classes.object_count(sample.mask),
                group=(not groups and sample.group) or group,
            )
        )
    return counted_samples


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
