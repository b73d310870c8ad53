"""What a format reports."""

from dataclasses import dataclass, field

from segcli.data.labels.tables import ClassTable
from segcli.data.masks import LabelSource
from segcli.data.notes import Notes
from segcli.data.pairing.tree import parts_of
from segcli.data.pairing.words import split_of


@dataclass
class Pair:
    name: str
    """The image, relative to the data folder."""
    labels: LabelSource
    split: str | None = None
    bands: tuple[str, ...] = ()
    """The image's files, if it has one for each band."""
    page: int | None = None
    """The page, if the image and its mask are stacks."""


@dataclass
class Finding:
    pairs: list[Pair] = field(default_factory=list)
    orphans: list[str] = field(default_factory=list)
    """Labels whose image is missing."""
    accounted: set[str] = field(default_factory=set)
    """Pictures that are not images short of a mask: the masks themselves, for a start."""
    table: ClassTable | None = None
    """The format's own class table."""
    notes: Notes = field(default_factory=Notes)
    layout: str = ""
    band_names: tuple[str, ...] = ()
    rivals: list[Pair] = field(default_factory=list)
    """Predicted files for images that have other labels. Only the scan can tell which to use."""

    def add(self, image: str | None, written: str, labels: LabelSource, stated_split: str | None) -> None:
        """Pairs labels with the image that their file calls `written`, or notes that it is missing."""
        if image is None:
            self.orphans.append(written)
        else:
            self.pairs.append(Pair(image, labels, stated_split or split_of(parts_of(image)[0])))
