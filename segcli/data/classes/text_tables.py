"""Class tables in CSV and plain text: a name on each line, with a value, a colour, both or neither."""

import re
from collections import Counter

from segcli.data.classes.tables import ClassTable, NotATableError, Row, clean_name, parse_color, parse_integer
from segcli.data.io.text import cells_of
from segcli.errors import UserError

Line = tuple[int, str]

# For each kind of column, its usual headings, best first.
_HEADINGS = {
    "name": "name classname labelname categoryname names classnames title class classes label labels "
    "category description",
    "value": "pixelvalue value pixel maskvalue greyvalue grayvalue grey gray id index idx classid labelid "
    "categoryid classindex code number no class label",
    "color": "color colour rgb colorrgb colourrgb hex hexcolor hexcode rgbvalues",
    "red": "r red",
    "green": "g green",
    "blue": "b blue",
}
_LABELMAP = re.compile(r"(.+?): *(\d+ *, *\d+ *, *\d+) *(?::[^:]*){0,2}")
# Neither a colour nor a spreadsheet's error, such as #REF!, starts a comment.
_COMMENT = re.compile(r"#(?![0-9a-fA-F]{6}\b|N/A\b|[A-Z/0]+[!?])|//|sep=.$")
_MARK = r"(?:\s*[:=]\s*|\s+)"
_RGB = r"(?P<color>#[0-9a-fA-F]{6}|[(\[]?\d+[ ,]+\d+[ ,]+\d+[)\]]?)"
_NAME = r"(?P<name>.*?[^\W\d].*?)"
_SPACED = [
    re.compile(pattern)
    for pattern in (
        rf"(?P<value>\d+){_MARK}{_RGB}{_MARK}{_NAME}",
        rf"(?P<value>\d+){_MARK}{_NAME}{_MARK}{_RGB}",
        rf"{_RGB}{_MARK}{_NAME}",
        rf"{_NAME}{_MARK}{_RGB}",
        rf"(?P<value>-?\d+)(?:[.)]\s+|\s+-\s+|{_MARK}){_NAME}",
        rf"{_NAME}{_MARK}(?P<value>-?\d+)",
    )
]
_TITLE = re.compile(r"\b(classes|labels|legend|categories|names|list|table)\b|:$", re.IGNORECASE)
_MAX_LINE = 1000
_MAX_TITLES = 5


def parse_text_table(text_lines: list[str], source: str) -> ClassTable:
    lines = [(number, line.strip()) for number, line in enumerate(text_lines, 1)]
    lines = [(n, line) for n, line in lines if line.strip(',;\t |"') and not _COMMENT.match(line.lstrip('"'))]
    if any("\0" in line for _, line in lines):
        raise UserError(f"{source}: not a text file. Save the class table as CSV.")
    if len(lines) == 1 and re.fullmatch(r"[^,]+(,[^,]+)+", lines[0][1]):
        cells = _cells(lines[0][1], ",")
        if all(cell and parse_integer(cell) is None for cell in cells) and len(_columns(cells)) < 2:
            return ClassTable(tuple(Row(clean_name(cell)) for cell in cells), source)
    # Tabs at either end of a line may stand for empty cells.
    rows = _with_header([(number, text_lines[number - 1]) for number, _ in lines], source)
    if rows is None:
        rows = _without_header(lines, source) or _names_only(lines, source)
    return ClassTable(tuple(rows), source)


def _cells(line: str, delimiter: str) -> list[str]:
    return cells_of(line, delimiter) or [line]


def _columns(cells: list[str]) -> dict[str, int]:
    """Which column holds what, if these cells are headings."""
    words = [re.sub(r"\(.*\)|[\W_]", "", cell.casefold()[:100]) for cell in cells]
    columns: dict[str, int] = {}
    for kind, headings in _HEADINGS.items():
        places = (words.index(heading) for heading in headings.split() if heading in words)
        if free := [place for place in places if place not in columns.values()]:
            columns[kind] = free[0]
    return columns


def _with_header(lines: list[Line], source: str) -> list[Row] | None:
    for position, (_, line) in enumerate(lines[: _MAX_TITLES + 1]):
        for delimiter in ",;\t|":
            cells = _cells(line, delimiter)
            columns = _columns(cells)
            if len(cells) < 2 or any(parse_integer(cell) is not None or parse_color(cell) for cell in cells):
                continue
            if len(columns) < 2 - (position == 0 and "name" in columns):
                continue
            body = [(number, _cells(text, delimiter)) for number, text in lines[position + 1 :]]
            body = [(number, row) for number, row in body if row != cells]
            if len(columns) == 1 and _has_numbers(body):
                continue  # They may be values under a heading that is not known here.
            return _by_columns(body, columns, len(cells), source)
    return None


def _has_numbers(body: list[tuple[int, list[str]]]) -> bool:
    return any(parse_integer(cell) is not None or parse_color(cell) for _, row in body for cell in row)


def _by_columns(
    body: list[tuple[int, list[str]]], columns: dict[str, int], width: int, source: str
) -> list[Row]:
    def is_numeric(kind: str) -> bool:
        cells = [cell for _, row in body for cell in row[columns[kind] :][:1]]
        return 2 * sum(parse_integer(cell) is not None for cell in cells) > len(cells)

    # `class` and `label` head names as often as numbers.
    if "name" in columns and "value" in columns and not is_numeric("value"):
        if is_numeric("name"):
            columns["name"], columns["value"] = columns["value"], columns["name"]
        elif not _has_numbers([(number, row[columns["value"] :][:1]) for number, row in body]):
            del columns["value"]
    if "name" not in columns:
        others = [index for index in range(width) if index not in columns.values()]
        if not others:
            raise NotATableError(f"{source}: no column holds class names. Head one with `name`.")
        columns["name"] = others[0]
    rows = []
    for number, cells in body:
        field = {kind: "".join(cells[index : index + 1]) for kind, index in columns.items()}
        channels = [field[kind] for kind in ("red", "green", "blue") if kind in field]
        written = channels if len(channels) == 3 else field.get("color")
        if columns.get("color") == width - 1 and len(cells) == width + 2:
            written = ",".join(cells[-3:])
        elif any(cells[width:]):
            raise UserError(f"{source}, line {number}: more cells than headings. Put the name in quotes.")
        color = parse_color(written) or parse_color(f"#{written}")
        value = parse_integer(field.get("value"))
        lacks_color = color is None and written and (value is None or re.search(r"\d", str(written)))
        faults = {
            "a class name": not field["name"],
            "a whole number as the value": "value" in field and value is None,
            "a colour, as #rrggbb or three numbers up to 255": lacks_color,
        }
        if expected := next(filter(faults.get, faults), None):
            raise UserError(f"{source}, line {number}: expected {expected}, but found {', '.join(cells)}.")
        rows.append(Row(clean_name(field["name"]), value, color))
    return rows


def _row(line: str) -> Row | None:
    """A line with a name and a value or colour, told apart by their looks."""
    if len(line) > _MAX_LINE:
        return None
    if match := _LABELMAP.fullmatch(line.strip('"').rstrip(",;")):
        color = parse_color(match[2])
        return Row(clean_name(match[1]), None, color) if color else None
    for delimiter in "\t;,|":
        cells = [cell for cell in _cells(line, delimiter) if cell]
        numbers = [number for cell in cells if (number := parse_integer(cell)) is not None]
        colors = [color for cell in cells if (color := parse_color(cell))]
        names = [cell for cell in cells if parse_integer(cell) is None and not parse_color(cell)]
        if len(numbers) in (3, 4) and (color := parse_color(numbers[-3:])):
            colors, numbers = [color], numbers[:-3]
        if len(names) == 1 and len(numbers) <= 1 and (numbers or colors) and "(" not in names[0][-4:]:
            return Row(clean_name(names[0]), next(iter(numbers), None), next(iter(colors), None))
    for pattern in _SPACED:
        if match := pattern.fullmatch(line):
            fields = match.groupdict()
            color = parse_color(fields.get("color"))
            if "color" in fields and color is None:
                return None
            name = clean_name(fields["name"].strip("\"'") or fields["name"])
            return Row(name, parse_integer(fields.get("value")), color)
    return None


def _without_header(lines: list[Line], source: str) -> list[Row]:
    rows = [_row(line) for _, line in lines]
    forms = [row and (row.value is None, row.color is None) for row in rows]
    form, count = next(iter(Counter(filter(None, forms)).most_common(1)), (None, 0))
    first = forms.index(form) if form else 0
    if form is None or first > _MAX_TITLES or 2 * count <= len(lines) - first:
        return []
    kept = [row for row in rows[first:] if row]
    # In "background, type 1, type 2" the numbers belong to the names.
    spaced = all(re.fullmatch(r"[^\d,;:=\t|]+( +\d+)?", line) for _, line in lines[first:])
    repeated = len({row.name for row in kept}) < len(kept)
    if (spaced and (repeated or (count < len(lines) and kept[0].value != 0))) or count <= min(first, 1):
        return []
    for (number, line), other in zip(lines[first:], forms[first:], strict=True):
        if other != form:
            raise UserError(
                f"{source}, line {number}: `{line}` is not like the other lines. Mend or remove it."
            )
    return kept


def _names_only(lines: list[Line], source: str) -> list[Row]:
    gaps = [index for index in range(1, len(lines)) if lines[index][0] > lines[index - 1][0] + 1]
    # A title is a phrase set off by the only empty line, or a heading such as "name" or "Classes:".
    if len(gaps) == 1 and gaps[0] <= 3 and len(lines) - gaps[0] >= 2 and " " in lines[0][1]:
        if not any(_TITLE.search(line) for _, line in lines[: gaps[0]]):
            raise UserError(
                f"{source}, line {lines[0][0]}: `{lines[0][1]}` may be a title or the first class. "
                "If it is a class, remove the empty line below; if it is a title, put # before it."
            )
        lines = lines[gaps[0] :]
    for index, (_, line) in enumerate(lines[:_MAX_TITLES]):
        heading = re.sub(r"[\W_]", "", line.casefold()) in _HEADINGS["name"].split()[:6]
        is_first_title = index == 0 and line.casefold() in ("class", "classes", "labels")
        if heading or is_first_title or line.endswith(":"):
            lines = lines[index + 1 :]
            break
    for number, line in lines:
        if len(line) > _MAX_LINE or re.search(r"[,;\t]\s*\d+\s*([,;\t]|$)", line):
            raise NotATableError(
                f"{source}, line {number}: cannot tell the columns apart. Head them name,value or name,r,g,b."
            )
    return [Row(clean_name(line.strip(",;").strip('"').strip() or line)) for _, line in lines]
