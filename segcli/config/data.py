"""Settings for finding, labelling and splitting a data set."""

import re
from dataclasses import dataclass
from typing import Any

from segcli.config.checks import one_of, require, within

MAX_PIXELS = 250_000_000


@dataclass
class DataConfig:
    """The `data.*` keys. Each overrides a choice that is otherwise made from the files."""

    root: str | None = None
    """The data folder. None is the built-in generated set."""
    layout: str = "auto"
    """How images and labels are arranged: auto, or the name of a format."""
    images: str | None = None
    """The image folder, relative to the root. Wildcards select several."""
    masks: str | None = None
    """The mask folder or annotation file, relative to the root. Wildcards select several."""
    image_pattern: str | None = None
    """Image file names, with * for the part that the mask shares: `*_sat.jpg`."""
    mask_pattern: str | None = None
    """Mask file names, with * for the part that the image shares: `*_road.png`."""
    unpaired: str = "skip"
    """What to do with an image that has no mask: skip, or use it as pure background."""
    empty: str = "auto"
    """An image whose labels hold no object: background, skip, or auto, which asks if most are so."""
    partial: bool | None = None
    """Whether the labels are strokes, so that what nobody drew is unknown. None asks if they look so."""
    instances: Any = "auto"
    """Whether the labels hold separate objects, such as masks of object numbers: auto, true or false."""
    predictions: str = "train"
    """Labels that segcli predicted and nobody corrected: train on them only, skip them, or trust them."""
    exclude: Any = None
    """Files and folders to leave out, with wildcards: `blurred,*_old.jpg`."""
    allow_outside: bool = False
    """Whether a path in an annotation file may lead outside the data folder."""

    classes: Any = "auto"
    """The class table: auto, none, a file, or a list of names in label order."""
    class_from: str = "auto"
    """What names an object's class: auto, a mask's folder, file name or values, or a shape's attribute."""
    colors: Any = None
    """Display colours, `#rrggbb` or [r, g, b] for each class."""
    ignore: Any = "auto"
    """Labels left out of loss and scores: auto, none, or values, colours and class names."""
    remap: Any = None
    """Labels to merge, as FROM:TO pairs. `foreground` merges all but the background."""
    palette: str = "auto"
    """How palette masks are read: auto, index or color."""
    threshold: Any = "auto"
    """The grey level at which two-class masks turn to foreground: auto, none or a number."""
    line_width: int | None = None
    """The width in pixels at which lines are drawn. None is 10 for LabelMe, and otherwise 3."""
    run_order: str = "columns"
    """Whether the run lengths in a CSV file go down the columns or along the rows."""

    channels: int | None = None
    """The number of channels that images are converted to. None takes it from the files."""
    bands: Any = None
    """The bands that the model sees, counted from 1: a number or a list. None is all of them."""
    exif: bool | None = None
    """Whether images are turned upright by EXIF. None does, but stops if the labels may not be."""
    scale: float = 1.0
    """Shrinks images for the model. Scores and predicted masks keep the original size."""
    max_pixels: int = MAX_PIXELS
    """Larger images are refused before they are decoded."""
    cache_mb: int = 1024
    """Memory for decoded images, in MiB per process."""

    val_share: float | None = None
    """The share held out for validation. None keeps the data's own split, or else takes 0.2."""
    groups: str | None = None
    """A regular expression on image paths. Images with the same match stay on one side."""
    fold: int | None = None
    """The cross-validation fold to validate on, from 0."""
    folds: int = 5
    """The number of cross-validation folds."""
    split_seed: int = 0
    """Seeds the validation split alone, so that runs with different seeds share it."""

    @property
    def band_numbers(self) -> tuple[int, ...]:
        text = "" if self.bands is None else re.sub(r"[][()']", "", str(self.bands)).strip(", ")
        valid = self.bands is None or re.fullmatch(r"[1-9]\d{0,3}(, *[1-9]\d{0,3})*", text) is not None
        require(valid, "data.bands", self.bands, "use a number from 1, or a list such as [1,2,4]")
        return tuple(map(int, text.split(","))) if text else ()

    def __post_init__(self) -> None:
        one_of("data.unpaired", self.unpaired, ("skip", "background"))
        one_of("data.empty", self.empty, ("auto", "background", "skip"))
        one_of("data.predictions", self.predictions, ("train", "skip", "trust"))
        one_of("data.run_order", self.run_order, ("columns", "rows"))
        within("data.line_width", self.line_width, 1, 1000)
        one_of("data.palette", self.palette, ("auto", "index", "color"))
        for key, pattern in (("image_pattern", self.image_pattern), ("mask_pattern", self.mask_pattern)):
            require(pattern is None or "*" in pattern, f"data.{key}", pattern, "put a * for the shared part")
        is_level = re.fullmatch(r"auto|none|[1-9][0-9]*", str(self.threshold).lower()) is not None
        require(is_level, "data.threshold", self.threshold, "use auto, none or a whole number above 0")
        if self.partial:
            unknown = "with data.partial=true, what nobody drew is unknown. Drop one of the two"
            require(self.unpaired == "skip", "data.unpaired", self.unpaired, unknown)
            require(not str(self.threshold).isdigit(), "data.threshold", self.threshold, unknown)
        one_of("data.instances", str(self.instances).lower(), ("auto", "true", "false"))
        within("data.channels", self.channels, 1)
        chosen_once = not self.band_numbers or self.channels is None
        require(chosen_once, "data.channels", self.channels, "data.bands already sets their number")
        require(0 < self.scale <= 1, "data.scale", self.scale, "use a value above 0 and up to 1")
        within("data.max_pixels", self.max_pixels, 1)
        within("data.cache_mb", self.cache_mb, 0)
        share = self.val_share
        require(share is None or 0 <= share < 1, "data.val_share", share, "use a value from 0 to below 1")
        within("data.folds", self.folds, 2)
        within("data.fold", self.fold, 0, self.folds - 1)
        require(
            share is None or self.fold is None, "data.val_share", share, "data.fold already sets the split"
        )
        try:
            re.compile(self.groups or "")
        except re.error as error:
            require(False, "data.groups", self.groups, f"it is not a regular expression ({error})")
