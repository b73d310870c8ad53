"""How a data set was read: all that a checkpoint needs to read other files the same way."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from segcli.config.data import MAX_PIXELS
from segcli.errors import UserError
from segcli.migration import migrate

IGNORE = -1
GROUP_KEY = "group:"
_MAX_STORED_THUMBNAILS = 10_000  # 5 MB

Color = tuple[int, int, int]
Label = int | str
"""What a file says of a pixel: a value (grey colours too), a colour `#rrggbb`, or a name."""


def color_label(color: Color) -> Label:
    red, green, blue = color
    return red if red == green == blue else f"#{red:02x}{green:02x}{blue:02x}"


def label_color(label: Label) -> Color | None:
    """The colour that a label stands for in a colour mask, if it can be one."""
    if isinstance(label, int):
        return (label, label, label) if 0 <= label <= 255 else None
    if len(label) == 7 and label[0] == "#" and not label[1:].strip("0123456789abcdef"):
        red, green, blue = bytes.fromhex(label[1:])
        return red, green, blue
    return None


def brightness(label: Label) -> int:
    return label if isinstance(label, int) else max(label_color(label) or (0,))


@dataclass(frozen=True)
class LabelRules:
    """Turns labels into class indices."""

    table: dict[Label, int] = field(default_factory=dict)
    ranges: tuple[tuple[int, int, int], ...] = ()
    """(first, last, class) for values that the table lacks."""
    rest: int | None = None
    """The class of every other label. None makes them unknown."""
    palette: str = "index"
    threshold: int | None = None
    """If set, labels are first cut into 0 and 255 at this brightness."""
    named: bool = False
    """Whether the class names came from the data or the user, rather than from the values."""
    aliases: dict[str, int] = field(default_factory=dict)
    """Classes by the names they had before merging or ignoring."""
    remap: str = ""
    """The `data.remap` that is built into the table."""

    numbered: bool = False
    """Whether the masks' values number objects of the class `rest`."""
    around_shapes: int | None = None
    """The class beside each shape, in partial labels that outline objects and no background."""

    @property
    def rim_class(self) -> int | None:
        return self.table.get(0) if self.numbered else self.around_shapes

    def class_of(self, label: Label) -> int | None:
        is_shape = isinstance(label, str) and label != "" and label_color(label) is None
        if self.threshold is not None and not is_shape:
            label = 255 if brightness(label) >= self.threshold else 0
        if label in self.table:
            return self.table[label]
        if isinstance(label, int):
            for first, last, index in self.ranges:
                if first <= label <= last:
                    return index
        return self.rest


class Listed(NamedTuple):
    """A row of a run's list."""

    name: str
    labels: str
    split: str
    """Empty for an image that was left out."""
    image_digest: str
    label_digest: str


@dataclass(frozen=True)
class Learnt:
    keys: tuple[str, ...] = ()
    """Hashes of images, which mirroring and turning do not change, and of groups."""
    thumbnails: tuple[str, ...] = ()
    """By these, copies in another size or file format are known."""

    def __or__(self, other: "Learnt") -> "Learnt":
        thumbnails = tuple(dict.fromkeys(self.thumbnails + other.thumbnails))
        return Learnt(tuple(sorted({*self.keys, *other.keys})), thumbnails)


@dataclass(frozen=True)
class DataSpec:
    """Classes, pixel statistics and reading rules. Statistics are in stored units."""

    classes: tuple[str, ...]
    colors: tuple[Color, ...]
    channels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pixel_max: float = 255.0
    """255 for 8-bit images, otherwise the largest value in the set."""
    scale: float = 1.0
    eight_bit: bool = True
    exif: bool = True
    pages_are_bands: bool = False
    max_pixels: int = MAX_PIXELS
    labels: LabelRules = field(default_factory=LabelRules)
    guesses: tuple[str, ...] = ()
    fingerprint: str = ""
    """That of the data set that this spec was made from."""
    line_width: int | None = None
    band_files: tuple[str, ...] = ()
    """The bands in order, if each came in a file of its own."""
    mixed_depths: bool = False
    """Whether 8-bit images were trained on as stored, among deeper ones."""
    usual: tuple[tuple[float, float], ...] = ()
    """The range of each trait of the training images, outside which `predict` flags an image."""
    partial: bool = False
    """Whether the labels are strokes, outside of which every pixel is ignored."""
    bands: tuple[int, ...] = ()
    """The file's bands that the model sees, counted from 1. Empty for all."""
    value_scaling: str | None = None
    """The scale and offset that the training images state, if any. None for a model that did not look."""
    instances: bool = False
    """Whether the labels hold separate objects."""
    listing: tuple[Listed, ...] = ()
    """The run's images. Exports and runs of format 1 list only those of validation, without names."""
    learnt: Learnt | None = None
    """What it and the models before it have learnt from. None for format 1."""
    tuned_on: tuple[str, ...] = ()
    """Hashes of the images that chose its thresholds."""
    split_settings: str = ""
    """The settings by which the splits were drawn."""
    groups: str | None = None

    @property
    def validation_keys(self) -> frozenset[str]:
        return frozenset(row.image_digest for row in self.listing if row.split == "val")

    def for_export(self) -> "DataSpec":
        """Exported files get passed on, so they hold no names, groups or thumbnails of the user's images."""
        listing = tuple(Listed("", "", "val", key, "") for key in sorted(self.validation_keys))
        learnt = self.learnt and Learnt(tuple(k for k in self.learnt.keys if not k.startswith(GROUP_KEY)))
        return replace(self, guesses=(), listing=listing, learnt=learnt)

    def with_bands(self, bands: tuple[int, ...]) -> "DataSpec":
        """The same model for files in which its bands have these numbers. Empty keeps its own."""
        if bands and len(bands) != self.channels:
            raise UserError(
                f"data.bands names {len(bands)} band(s), but the model takes {self.channels}. Name as many."
            )
        return replace(self, bands=bands or self.bands)

    @property
    def titles(self) -> tuple[str, ...]:
        """The classes for people to read. A bare number would pass for a class's index."""
        if self.labels.named:
            return tuple(self.classes)
        return tuple(
            f"value {name}" if name.isdigit() else name.replace("#", "colour #") for name in self.classes
        )

    def to_json(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        fields = asdict(replace(self, listing=(), learnt=None))
        # Pairs, since JSON would turn the value 1 and the name "1" into the same key.
        fields["labels"]["table"] = list(self.labels.table.items())
        learnt = self.learnt and {
            "keys": list(self.learnt.keys),
            "thumbnails": list(self.learnt.thumbnails[:_MAX_STORED_THUMBNAILS]),
        }
        return _nested(fields, list) | {"listing": list(map(list, self.listing)), "learnt": learnt}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DataSpec":
        """Raises KeyError, TypeError or ValueError if `stored` is not a spec."""
        fields = _nested(migrate({"spec": dict(stored)})["spec"], tuple)
        fields["listing"] = tuple(map(Listed._make, fields["listing"]))
        fields["learnt"] = Learnt(**fields["learnt"]) if fields.get("learnt") else None
        rules = dict(fields.pop("labels"))
        spec = cls(**fields, labels=LabelRules(**{**rules, "table": dict(rules["table"])}))
        if len(spec.colors) != len(spec.classes):
            raise ValueError("the numbers of classes and colours differ")
        if not len(spec.mean) == len(spec.std) == spec.channels:
            raise ValueError("the statistics do not match the number of channels")
        if not 0 < spec.scale <= 1:
            raise ValueError("the scale is not between 0 and 1")
        return spec


def _nested(value: Any, sequence: type) -> Any:
    if isinstance(value, dict):
        return {key: _nested(item, sequence) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return sequence(_nested(item, sequence) for item in value)
    return value
