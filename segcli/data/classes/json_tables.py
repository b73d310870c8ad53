"""Class tables in JSON and YAML."""

from dataclasses import replace
from typing import Any

from segcli.data.classes.tables import ClassTable, NotATableError, Row, clean_name, parse_color, parse_integer
from segcli.errors import UserError

HOLDERS = "names|classes|class_names|id2label|labels|categories|label_map|label2id|colors"
"""The keys under which a document keeps its classes."""
_PALETTES = ("palette", "colors", "segmentation_colors")
_NAMES = ("readable", "name", "title", "class_name", "classname", "class", "label")
_VALUES = ("pixel_value", "value", "id", "index", "class_id", "label_id")
_COLORS = ("color", "colour", "rgb", "color_rgb")


def parse_json_table(document: Any, source: str, held: bool = False) -> ClassTable:
    """With `held`, the classes must lie under a key such as `names`: the file has other uses."""
    colors = None
    if isinstance(document, dict) and isinstance(document.get("label_mapping"), dict):
        return _mapped(document, source)
    if isinstance(document, dict) and "regions_class_order" in document:
        return _from_regions(document, source)
    while isinstance(document, dict):
        fields = {str(key).lower(): value for key, value in document.items()}
        holder = next((key for key in HOLDERS.split("|") if isinstance(fields.get(key), list | dict)), None)
        if holder is None:
            break
        document, held, colors = fields[holder], False, _first(fields, _PALETTES)
    if isinstance(document, list) and document and isinstance(document[0], dict):
        held = held and "pixel_value" not in document[0]  # No other list has that key.
    if held or not isinstance(document, list | dict):
        raise NotATableError(f"{source}: holds no list of classes. Put one under `names` or `classes`.")
    try:
        items = document.items() if isinstance(document, dict) else ((None, item) for item in document)
        rows = [_row(key, item) for key, item in items]
    except ValueError as error:
        raise NotATableError(f"{source}: {error}. Give each class a name, and a value or a colour.") from None
    if len({row.value is None for row in rows}) > 1:
        lacking = next(row.name for row in rows if row.value is None)
        raise UserError(f"{source}: {lacking} has no value, though other classes do. Give it one.")
    if isinstance(colors, list) and len(colors) == len(rows):
        # The list follows the values, whichever order a mapping's keys were saved in.
        rows.sort(key=lambda row: row.value or 0)
        rows = [replace(row, color=row.color or parse_color(c)) for row, c in zip(rows, colors, strict=True)]
    return ClassTable(tuple(rows), source)


def _mapped(document: dict[str, Any], source: str) -> ClassTable:
    """Ultralytics' label_mapping sends the masks' values to class numbers, or to `ignore_label`."""
    table = parse_json_table(document.get("names"), source)
    names = {value: row.name for value, row in zip(table.values(), table.rows, strict=True)}
    mapped = {}
    for value, target in document["label_mapping"].items():
        number = parse_integer(target)
        name = "void" if target == "ignore_label" or number == 255 else names.get(number)
        if name is None or parse_integer(value) is None:
            raise UserError(
                f"{source}: label_mapping sends {value} to a class that `names` lacks. Mend that line."
            )
        mapped[parse_integer(value)] = name
    unmapped = {value: name for value, name in names.items() if name not in mapped.values()}
    return ClassTable(tuple(Row(name, value) for value, name in (unmapped | mapped).items()), source)


def _from_regions(document: dict[str, Any], source: str) -> ClassTable:
    """nnU-Net's regions overlap. regions_class_order gives the value that each alone stands for."""
    labels, order = document.get("labels"), document["regions_class_order"]
    if not isinstance(labels, dict) or not isinstance(order, list):
        return parse_json_table(labels, source)
    regions = [name for name in labels if name not in ("background", "ignore")]
    return parse_json_table(labels | dict(zip(regions, order, strict=False)), source)


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _row(key: Any, item: Any) -> Row:
    if isinstance(item, dict):
        fields = {str(name).lower(): value for name, value in item.items()}
        color = parse_color(_first(fields, _COLORS) or fields)
        name_keys = (*_NAMES, *(key for key in fields if key.endswith("_name") and key != "file_name"))
        name, value = _first(fields, name_keys), parse_integer(_first(fields, _VALUES))
        if name is None and key is None and value is not None:
            return Row(str(value), value, color)
        if name is None and key is None and len(item) == 1:
            return _row(*next(iter(item.items())))
        if name is None:
            return Row(clean_name(key), value, color)
        return Row(clean_name(name), parse_integer(key) if value is None else value, color)
    if key is None:
        return Row(clean_name(item))
    if (value := parse_integer(key)) is not None and not parse_color(item):
        return Row(clean_name(item), value)
    if color := parse_color(key):
        return Row(clean_name(item), color=color)
    row = Row(clean_name(key), parse_integer(item), parse_color(item))
    if row.value is None and row.color is None:
        raise ValueError(f"{row.name} has neither a value nor a colour")
    return row
