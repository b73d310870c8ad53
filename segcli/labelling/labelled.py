"""Finds the images that have labels already, so that none is suggested again."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from segcli.config.data import DataConfig
from segcli.data import DataSpec, Tree, decoding_for, find_pairs, scan_samples


@dataclass
class Labelled:
    spec: DataSpec
    images: set[Path] = field(default_factory=set)
    masks: set[Path] = field(default_factory=set)
    thumbnails: dict[str, str] = field(default_factory=dict)
    """By the digest of each image's pixels."""

    def add(self, config: DataConfig, with_predictions: bool = False) -> None:
        """A prediction that nobody has corrected is no label, unless `with_predictions`."""
        tree = Tree(config)
        # An image that is only taken for background has no labels of its own.
        finding = find_pairs(tree, replace(config, unpaired="skip"), strict=False)
        pairs = finding.pairs
        for pair, facts in zip(
            pairs, scan_samples(tree.path(""), pairs, decoding_for(self.spec)), strict=True
        ):
            self.masks.update(Path(file).resolve() for file in pair.labels.files)
            if isinstance(facts, tuple):
                if facts[1].untouched and not with_predictions and config.predictions != "trust":
                    continue
                self.thumbnails[facts[0].digest] = facts[0].thumbnail
            self.images.update(Path(file).resolve() for file in pair.images)
