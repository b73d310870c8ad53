"""What a layout reports."""

from dataclasses import dataclass, field

from segcli.data.classes.tables import ClassTable
from segcli.data.notes import Notes
from segcli.data.samples import Sample


@dataclass
class Finding(Notes):
    pairs: list[Sample] = field(default_factory=list)
    orphans: list[str] = field(default_factory=list)
    """Labels whose image is missing."""
    accounted: set[str] = field(default_factory=set)
    """Pictures that are not images short of a mask: the masks themselves, for a start."""
    table: ClassTable | None = None
    """The format's own class table."""
    doubts: Notes = field(default_factory=Notes)
    """On labels or splits that may have been missed. They stop no model that was trained on this reading."""
    layout: str = ""
    band_names: tuple[str, ...] = ()
    predicted: list[Sample] = field(default_factory=list)
    """Predicted files for images that have other labels. Only the scan can tell which to use."""
    is_complete: bool = False
    """Whether an image without shapes shows background by the format's convention."""
    untouched: bool = False
    """Whether the labels are all predictions that nobody has corrected."""
    blocks: dict[str, tuple[str | None, str]] = field(default_factory=dict)
    """The split and the group that a list gives each block of a lone scene."""

    def as_listed(self, samples: list[Sample]) -> list[Sample]:
        """Once a lone scene is cut, keeps the blocks that the list has, in its splits."""
        if not self.blocks:
            return samples
        kept = [sample for sample in samples if sample.window is None or sample.name in self.blocks]
        for sample in (sample for sample in kept if sample.window):
            sample.split, sample.group = self.blocks[sample.name]
        return kept


def part_name(name: str, part: str) -> str:
    """That of an image's page or block."""
    stem, _, suffix = name.rpartition(".")
    return f"{stem}#{part}.{suffix}"
