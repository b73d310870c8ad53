"""Colours for the classes that the data gives none."""

import colorsys

from segcli.data.spec import Color

_FIRST_COLORS: tuple[Color, ...] = (
    (40, 44, 52),
    (240, 90, 70),
    (50, 150, 240),
    (250, 200, 50),
    (60, 190, 120),
    (170, 100, 230),
    (70, 215, 220),
    (245, 130, 190),
    (160, 110, 60),
    (180, 220, 80),
    (30, 50, 170),
    (150, 20, 40),
    (235, 235, 225),
    (15, 105, 60),
    (225, 20, 200),
    (255, 140, 0),
    (95, 30, 120),
    (175, 190, 255),
    (120, 130, 135),
    (255, 205, 170),
    (110, 115, 10),
)


def default_color(index: int) -> Color:
    """Dark for class 0, which is usually the background, and well apart for the others."""
    if index < len(_FIRST_COLORS):
        return _FIRST_COLORS[index]
    shade = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.9 - index % 2 * 0.4, 1 - index % 3 * 0.22)
    red, green, blue = (round(part * 255) for part in shade)
    return red, green, blue
