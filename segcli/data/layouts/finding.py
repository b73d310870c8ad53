"""What a format reports."""

from dataclasses import dataclass, field

from segcli.data.classes.masks import LabelSource
from segcli.data.classes.tables import ClassTable
from segcli.data.layouts.tree import parts_of
from segcli.data.layouts.words import split_of
from segcli.data.notes import Notes
from segcli.data.samples import Sample


@dataclass
class Finding:
    pairs: list[Sample] = field(default_factory=list)
    orphans: list[str] = field(default_factory=list)
    """Labels whose image is missing."""
    accounted: set[str] = field(default_factory=set)
    """Pictures that are not images short of a mask: the masks themselves, for a start."""
    table: ClassTable | None = None
    """The format's own class table."""
    notes: Notes = field(default_factory=Notes)
    layout: str = ""
    band_names: tuple[str, ...] = ()
    rivals: list[Sample] = field(default_factory=list)
    """Predicted files for images that have other labels. Only the scan can tell which to use."""

    def add(self, image: str | None, written: str, labels: LabelSource, stated_split: str | None) -> None:
        """Pairs labels with the image that their file calls `written`, or notes that it is missing."""
        if image is None:
            self.orphans.append(written)
        else:
            self.pairs.append(Sample(image, labels, stated_split or split_of(parts_of(image)[0])))
