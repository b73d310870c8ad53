"""Pairs what the readers of annotation files give with images."""

import re
from collections.abc import Sequence
from dataclasses import replace

from segcli.config.data import DataConfig
from segcli.data.classes.tables import ClassTable, Row
from segcli.data.formats import Format, geojson, labelme
from segcli.data.formats.attributes import class_attribute
from segcli.data.formats.painting import Document, Options, Shapes, joined
from segcli.data.formats.records import NoOutlinesError, reading
from segcli.data.grouping import grouped
from segcli.data.io.georeference import georeference
from segcli.data.layouts import ultralytics
from segcli.data.layouts.class_files import class_in
from segcli.data.layouts.entries import UNRELATED, entries_of
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.matching import Matcher
from segcli.data.layouts.tree import Tree, parts_of, selects
from segcli.data.layouts.words import split_of
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.wording import counted, some


def find(kind: Format, tree: Tree, config: DataConfig) -> Finding:
    finding = Finding()
    if not (files := _files(kind, tree)):
        return finding
    documents = read_documents(kind, files, tree, config, finding)
    if kind.names_images:
        _pair_listed(documents, tree, finding)
    else:
        _pair_by_name(kind, documents, tree, config, finding)
    if kind.name == "yolo":
        ultralytics.add_backgrounds(tree, finding)
    finding.untouched = bool(documents) and all(document.untouched for document in documents.values())
    return finding


def _files(kind: Format, tree: Tree) -> list[str]:
    if kind.name == "yolo":
        return ultralytics.label_files(tree)
    files = [file for file, its in tree.formats.items() if its is kind]
    stems = {file: tree.files[file][1] for file in files}
    if kind.name == "labelme" and files:  # One that was emptied or cut short shows no sign.
        unsigned = (file for file in tree.annotation_files(".json") if file not in tree.formats)
        return files + [file for file in unsigned if _beside(tree, file)]
    # COCO's own download labels the same photos for several tasks, and Kaggle adds a sample to submit.
    has_tasks = any(stem.startswith("instances_") for stem in stems.values())
    others = "(?i).*submission" + "|captions_|person_keyp|stuff_|panoptic_" * has_tasks
    skipped = {file for file in files if kind.names_images and re.match(others, stems[file])}
    tree.used |= skipped
    return [file for file in files if file not in skipped]


def read_documents(
    kind: Format, files: Sequence[str], tree: Tree, config: DataConfig, finding: Finding
) -> dict[str, Document]:
    """Also settles what holds for all of the files: the class table, and the attribute that names classes."""
    options = Options(config.run_order, max_frames=len(tree.images))
    documents: dict[str, Document] = {}
    if kind.name == "yolo":
        names, finding.table = ultralytics.class_names(tree, config)
        options = replace(options, names=names)
    boxes = []
    for file in files:
        try:
            with reading(tree.path(file)):
                document = kind.read(tree.path(file), options)
        except UserError as error:
            finding.problems.append(str(error))
            if isinstance(error, NoOutlinesError):
                boxes.append(error)
                tree.without_outlines.add(file)
            continue
        finding.guesses += [guess for guess in document.guesses if guess not in finding.guesses]
        documents |= {file: document} if document.entries else {}
    if boxes and len(boxes) == len(finding.problems) and not documents:
        raise boxes[0]
    finding.is_complete = any(document.is_complete for document in documents.values())
    rows: dict[str, Row] = {}
    for file in sorted(documents, key=lambda file: _split(file) is None):
        rows |= {row.name: row for row in documents[file].classes if row.name not in rows}
    if rows:
        ordered = sorted(rows.values(), key=lambda row: (row.value is None, row.value or 0))
        finding.table = ClassTable(tuple(replace(row, value=None) for row in ordered), min(documents))
    if "class_from" in kind.settings and documents:
        shapes = (attributes for document in documents.values() for attributes in document.attributes)
        titles = kind.class_titles
        attribute = class_attribute(shapes, config.class_from, min(documents), finding.doubts, titles)
        for document in documents.values():
            document.entries = [replace(entry, attribute=attribute) for entry in document.entries]
    return documents


def _split(file: str) -> str | None:
    folder, stem, _ = parts_of(file)
    return split_of(stem) or split_of(folder)


def _pair_listed(documents: dict[str, Document], tree: Tree, finding: Finding) -> None:
    first: dict[tuple[str, str | None], Shapes] = {}
    in_a_split, used = set(), {}
    # A file of everything, left beside the files of its splits, adds only what they lack.
    for file in sorted(documents, key=lambda file: _split(file) is None):
        own_split = _split(file)
        for entry in documents[file].entries:
            try:
                image = next(filter(None, (tree.locate(name, file) for name in entry.references)), None)
            except UserError as error:
                finding.problems.append(str(error))
                continue
            if image is None:
                finding.orphans.append(entry.image)
                continue
            tree.used.add(file)
            if own_split is None and image in in_a_split:
                continue
            in_a_split.update([image] if own_split else [])
            split = split_of(entry.subset) or own_split or split_of(parts_of(image)[0])
            other = first.setdefault((image, split), entry)
            if other is entry:
                finding.pairs.append(Sample(image, entry, split))
                used[file] = True
            elif other.record != entry.record:
                raise _labelled_twice(image, tree.relative(other.files[0]), file)
    finding.guess(f"The labels are the objects in {some(used)} (data.masks).")


def _labelled_twice(image: str, first: str, second: str) -> UserError:
    if first == second:
        return UserError(f"{image} is labelled twice in {first}. Remove one of its entries.")
    return UserError(
        f"{image} is labelled twice: {first} labels it otherwise than {second}. "
        "Choose a file with data.masks, or leave one out with data.exclude."
    )


def _pair_by_name(
    kind: Format, documents: dict[str, Document], tree: Tree, config: DataConfig, finding: Finding
) -> None:
    paired = _images_of(kind, list(documents), tree, finding)
    sources: dict[str, list[str]] = grouped((image, file) for file, image in paired.items())
    if paired or kind.name == "labelme":
        finding.orphans += [file for file in documents if file not in paired]
    own = True
    if kind.name == "geojson" and documents and not sources:
        # Layers of a map, which lie over every image that has a place on it.
        images = [file for file in tree.images if selects(tree.chosen_images, file)]
        own = len(images) == 1
        sources = {image: list(documents) for image in images if own or georeference(tree.path(image))}
        finding.guess(
            f"The shapes in {some(documents)} are laid over {counted(len(sources), 'image')} (data.masks)."
        )
    is_open = "class_from" in kind.settings and config.class_from == "auto"
    classes = _file_classes(documents, sources, bool(paired), finding.doubts) if is_open else {}
    for image, files in sources.items():
        if paired and len(files) > 1 and not classes and not all(file.endswith(".roi") for file in files):
            raise _labelled_twice(image, *files[:2])
        parts = [documents[file].entries[0] for file in files]
        if kind.name == "geojson":
            parts = [geojson.laid_over(part, tree.path(image), own) for part in parts]
        split = split_of(parts_of(image)[0]) or split_of(parts_of(files[0])[0])
        finding.pairs.append(Sample(image, joined(parts, [classes[f] for f in files if classes]), split))


def _file_classes(
    documents: dict[str, Document], sources: dict[str, list[str]], by_name: bool, doubts: Notes
) -> dict[str, str]:
    """A GIS keeps each class in a layer of its own: roads.geojson, or labels/roads/x.geojson."""
    names = {}
    for image, files in sources.items():
        for file in files:
            folder, stem, _ = parts_of(file)
            place = folder.rpartition("/")[2] if by_name else stem
            names[file] = class_in(place, f"{image.replace('/', ' ') * by_name} geojson json roi rois")
    has_attribute = any(documents[file].entries[0].attribute for file in names)
    if has_attribute or "" in names.values() or len(set(names.values())) < 2:
        return {}
    doubts.problems.clear()
    doubts.guesses[:] = [
        f"Each file holds one class: {some(sorted(set(names.values())), 8)} (data.class_from). "
        "data.remap=foreground makes them one class."
    ]
    return names


def _beside(tree: Tree, file: str) -> list[str]:
    folder, stem, _ = tree.files[file]
    return [image for image in tree.same_stem(stem) if tree.files[image][0] == folder]


def _images_of(kind: Format, files: list[str], tree: Tree, finding: Finding) -> dict[str, str]:
    images = _images_of_folders(files, tree) if kind.name == "imagej" else {}
    for file in files if kind.name == "labelme" else ():
        with finding.collecting():
            images |= {file: image} if (image := _labelme_image(tree, file)) else {}
    # Loose matching would give a README.txt to an image.
    named = [file for file in files if file not in images]
    named = [file for file in named if kind.name != "yolo" or tree.same_stem(tree.files[file][1])]
    if not named or kind.name == "labelme":
        return images
    entries = entries_of(tree, named + [file for file in tree.images if selects(tree.chosen_images, file)])
    pictures = [entry for entry in entries[len(named) :] if entry.folder.role != "mask"]
    for match in Matcher(pictures, UNRELATED).by_key(entries[: len(named)]):
        images[match.mask.file] = match.only_image(tree, finding).file
    return images


def _images_of_folders(files: list[str], tree: Tree) -> dict[str, str]:
    """RoiSet.zip and 0012-0034.roi are named after no image, but their folder is, or holds only that one."""
    in_folder, images = grouped((tree.files[image][0], image) for image in tree.images), {}
    for file in files:
        folder, stem, _ = tree.files[file]
        near = in_folder[folder] or tree.same_stem(folder.rpartition("/")[2])
        if len(near) == 1 and (re.fullmatch(r"RoiSet|\d{4}(-\d+)+", stem) or not in_folder[folder]):
            images[file] = near[0]
    return images


def _labelme_image(tree: Tree, file: str) -> str | None:
    """The image beside the file, since imagePath goes stale. Failing that, the one it names, or its copy."""
    if len(beside := _beside(tree, file)) == 1:
        return beside[0]
    with reading(tree.path(file)):
        stated = labelme.load(tree.path(file))
    copy = file if stated.imageData else None
    try:
        return tree.locate(stated.imagePath, file) or tree.locate(tree.files[file][1], file) or copy
    except UserError:
        if copy is None:
            raise
        return copy
