"""A contact sheet of images with their masks laid over them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from segcli.data import Dataset, Split
from segcli.display import overlay, to_display
from segcli.files import atomic_write

_MAX_IMAGES = 12
_PAIRS_ACROSS = 3
_CELL = 260
_GAP = 12
_LINE = 22
_MAX_CLASSES = 60
_PAPER, _INK = (250, 250, 250), (30, 30, 30)


def _choose(dataset: Dataset) -> list[tuple[str, Split, int]]:
    """Images that show each class, the rarest first, and then others from all over the set."""
    places = [(name, split, index) for name, split in dataset.splits.items() for index in range(len(split))]
    pixels = np.concatenate([split.class_pixels for split in dataset.splits.values()])
    chosen: list[int] = []
    for column in np.argsort(pixels.sum(0), kind="stable"):
        if pixels[:, column].any() and not pixels[chosen, column].any():
            chosen.append(int(pixels[:, column].argmax()))
    chosen += np.linspace(0, len(places) - 1, _MAX_IMAGES).round().astype(int).tolist()
    return [places[place] for place in sorted(list(dict.fromkeys(chosen))[:_MAX_IMAGES])]


def _thumbnails(split: Split, index: int) -> list[Image.Image]:
    pixels, mask = split.samples[index].arrays(split.spec)
    step = max(1, max(mask.shape) // (4 * _CELL))
    image, mask = pixels[::step, ::step].transpose(2, 0, 1), mask[::step, ::step]
    size = [max(1, round(side * _CELL / max(mask.shape))) for side in mask.shape]
    pictures = (to_display(image, split.spec), overlay(image, mask, split.spec, 0.55))
    return [picture.resize((size[1], size[0]), Image.Resampling.BILINEAR) for picture in pictures]


def _shortened(text: str, length: int) -> str:
    text = " ".join(text.encode("utf-8", "replace").decode().split())
    return text if len(text) <= length else f"{text[: length // 2]}...{text[-(length // 2 - 3) :]}"


def write_preview(dataset: Dataset, path: Path) -> None:
    font = ImageFont.load_default(13)
    cells = [
        (f"{name}: {split.names[index]}", _thumbnails(split, index))
        for name, split, index in _choose(dataset)
    ]
    across = min(len(cells), _PAIRS_ACROSS)
    pair_width = 2 * _CELL + 2 + _GAP
    row_height = max(pair[0].height for _, pair in cells) + _LINE + _GAP
    width = across * pair_width + _GAP

    shown = np.flatnonzero(dataset.everything.class_pixels.any(0))
    entries = [
        (_shortened(dataset.spec.classes[i], 30), dataset.spec.colors[i]) for i in shown[:_MAX_CLASSES]
    ]
    if len(shown) > _MAX_CLASSES:
        entries.append((f"and {len(shown) - _MAX_CLASSES} more", _PAPER))
    legend, x, y = [], _GAP, _GAP
    for name, color in entries:
        length = round(font.getlength(name)) + 36
        if x + length > width:
            x, y = _GAP, y + _LINE
        legend.append((x, y, name, color))
        x += length
    top = y + _LINE + _GAP

    sheet = Image.new("RGB", (width, top + -(-len(cells) // across) * row_height), _PAPER)
    pen = ImageDraw.Draw(sheet)
    for x, y, name, color in legend:
        pen.rectangle((x, y, x + 14, y + 14), fill=color, outline=_PAPER if color is _PAPER else _INK)
        pen.text((x + 20, y), name, _INK, font)
    for number, (caption, pair) in enumerate(cells):
        x, y = _GAP + number % across * pair_width, top + number // across * row_height
        pen.text((x, y), _shortened(caption, 64), _INK, font)
        sheet.paste(pair[0], (x, y + _LINE - 2))
        sheet.paste(pair[1], (x + pair[0].width + 2, y + _LINE - 2))
    with atomic_write(path) as temporary:
        sheet.save(temporary)
