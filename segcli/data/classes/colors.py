"""Colours for the classes that the data gives none."""

import colorsys

from segcli.data.spec import Color

_FIRST_COLORS = bytes.fromhex(
    "282c34 f05a46 3296f0 fac832 3cbe78 aa64e6 46d7dc f582be a06e3c b4dc50 1e32aa "
    "961428 ebebe1 0f693c e114c8 ff8c00 5f1e78 afbeff 788287 ffcdaa 6e730a"
)


def default_color(index: int) -> Color:
    """Dark for class 0, which is usually the background, and well apart for the others."""
    shade = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.9 - index % 2 * 0.4, 1 - index % 3 * 0.22)
    red, green, blue = _FIRST_COLORS[3 * index : 3 * index + 3] or (round(255 * part) for part in shade)
    return red, green, blue
