"""The conventions of a YOLO project: which text files are labels, their class names, and backgrounds."""

from segcli.config.data import DataConfig
from segcli.data.classes.table_search import chosen_table, find_table
from segcli.data.classes.tables import ClassTable, Row, is_background
from segcli.data.formats import yolo
from segcli.data.formats.records import NoOutlinesError
from segcli.data.io.text import head, lines_of
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.tree import Tree, parts_of
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.wording import counted


def label_files(tree: Tree) -> list[str]:
    """The text files that are named after an image, if they hold outlines, and any like them beside them."""
    texts = tree.annotation_files(".txt")
    named = dict.fromkeys(file for file in texts if tree.same_stem(tree.files[file][1]))
    lines = ((f, line) for f in named for line in lines_of(head(tree.path(f))) if yolo.SIGN.fullmatch(line))
    file, fields = "", list[str]()
    for file, line in lines:  # noqa: B007
        if len(fields := yolo.fields_of(line)) > 5:
            break
    if not file:
        return []
    # After its box, a pose has x, y and a visibility of 0, 1 or 2 for each key point.
    flags = {field.rstrip("0").rstrip(".") if "." in field else field for field in fields[7::3]}
    if tree.project.pose_file or (len(fields) % 3 == 2 and "2" in flags and flags <= {"0", "1", "2"}):
        tree.without_outlines.update(named)
        raise NoOutlinesError(
            f"{tree.path(tree.project.pose_file or file)}: these are YOLO pose labels, which hold key points "
            "but no outlines. Export the labels for segmentation."
        )
    if len(fields) == 5:
        raise NoOutlinesError(
            f"{tree.path(file)}: these YOLO labels hold boxes but no outlines. Export them for segmentation."
        )
    folders = {tree.files[file][0] for file in named}
    lone = (file for file in texts if file not in named and tree.files[file][0] in folders)
    return [*named, *(file for file in lone if yolo.SIGN.match(head(tree.path(file), 200).rstrip("-e")))]


def add_backgrounds(tree: Tree, finding: Finding) -> None:
    """In this format, an image without objects needs no label file."""
    splits = {tree.files[pair.name][0]: pair.split for pair in finding.pairs}
    paired = {pair.name for pair in finding.pairs}
    unwanted = {parts_of(file)[1] for file in tree.excluded if file.endswith(".txt")}
    beside = [file for file in tree.images if tree.files[file][0] in splits]
    lone = [file for file in beside if file not in paired and tree.files[file][1] not in unwanted]
    finding.pairs += [Sample(file, split=splits[tree.files[file][0]]) for file in lone]
    if lone:
        finding.guess(
            f"Used as pure background, as YOLO does: {counted(len(lone), 'image')} "
            "without a label file (data.empty)."
        )


def class_names(tree: Tree, config: DataConfig) -> tuple[dict[int, str], ClassTable | None]:
    """Class numbers are named by the data's own table or, failing that, by the user's."""
    try:
        is_off = str(config.classes).lower() == "none"
        table = None if is_off else find_table(tree.root, tree.files, Notes(), by_content=False)
    except UserError:
        if config.classes == "auto":
            raise
        table = None
    if table is None and (table := chosen_table(config, tree.root)):
        first = is_background(table.rows[0].name) and not table.has_values
        table = ClassTable(table.rows[first:], table.source)
    if table is None:
        return {}, None
    names = {value: row.name for value, row in table.by_value.items()}
    return names, ClassTable(tuple(map(Row, names.values())), table.source)
