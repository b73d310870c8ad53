"""What the masks of a whole set hold, and what kind of masks that makes them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.classes.mask_facts import MaskFacts
from segcli.data.classes.masks import STRAY_SHARE, UNCOVERED
from segcli.data.spec import Label, brightness, label_color

_SPECK = 4
"""Fewer pixels than this in a file cannot fill an area."""
_MAX_DAB = 64
_MIN_FILES = 10
"""Among fewer files, a class may well occur only once."""


@dataclass
class Census:
    files: Sequence[str]
    masks: Sequence[MaskFacts]
    _totals: dict[tuple[str, str], Counter[Label]] = field(default_factory=dict)

    def of_kind(self, drawn: bool) -> "Census":
        """Only the shapes, or only the mask files."""
        return self.where(lambda mask: mask.named == drawn)

    def where(self, wanted: Callable[[MaskFacts], bool]) -> "Census":
        kept = [index for index, mask in enumerate(self.masks) if wanted(mask)]
        if len(kept) == len(self.masks):
            return self
        return Census([self.files[index] for index in kept], [self.masks[index] for index in kept])

    @property
    def pixels(self) -> int:
        """Those that have a label."""
        return max(sum(sum(mask.counts) for mask in self.masks), 1)

    @property
    def stated_classes(self) -> list[str]:
        """Those that predicted and painted files list. A later round has the longer list."""
        lists = {tuple(mask.model_classes or mask.own_classes) for mask in self.masks}
        ordered = sorted(lists, key=lambda names: (-len(names), names))
        return list(dict.fromkeys(name for names in ordered for name in names))

    @property
    def has_uncovered(self) -> bool:
        return any(UNCOVERED in mask.labels for mask in self.masks)

    @property
    def no_data(self) -> set[int]:
        """The values that occur in masks which call them no data."""
        return {m.no_data for m in self.masks if m.no_data is not None and m.no_data in m.labels}

    def totals(self, palette: str, of: str = "counts") -> Counter[Label]:
        """Pixels per label. Images that serve as pure background have no say."""
        if (palette, of) not in self._totals:
            totals = self._totals[palette, of] = Counter[Label]()
            for mask in self.masks:
                for label, count in zip(mask.read_by(palette), getattr(mask, of), strict=True):
                    totals[label] += count
            totals.pop(UNCOVERED, None)
        return self._totals[palette, of]

    def _files_with(self, palette: str) -> Counter[Label]:
        return Counter(label for mask in self.masks for label in set(mask.read_by(palette)))

    def lone(self, palette: str) -> set[Label]:
        """Labels that only one of many files holds."""
        files = self._files_with(palette)
        return {label for label in files if files[label] == 1 and len(self.masks) >= _MIN_FILES} - {UNCOVERED}

    def recurring(self, palette: str) -> set[Label]:
        """Labels that fill areas in several files, as a class does however small it is."""
        totals, solids, files = self.totals(palette), self.totals(palette, "solid"), self._files_with(palette)
        return {v for v, n in totals.items() if files[v] > 2 and n >= _SPECK * files[v] and 3 * solids[v] > n}

    def specks(self, palette: str) -> set[Label]:
        """Rare labels that are only scattered pixels, or one dab of a brush."""
        totals, solids, files = self.totals(palette), self.totals(palette, "solid"), self._files_with(palette)
        rare, lone = STRAY_SHARE * totals.total(), self.lone(palette)
        limits = {v: _MAX_DAB if v in lone else _SPECK * files[v] * (1 if solids[v] else 4) for v in totals}
        return {label for label, count in totals.items() if count < min(rare, limits[label])}

    def file_with(self, label: Label, palette: str) -> str:
        counts = (dict(zip(mask.read_by(palette), mask.counts, strict=True)) for mask in self.masks)
        return self.files[int(np.argmax([found.get(label, 0) for found in counts]))]

    @property
    def has_palettes(self) -> bool:
        return any(mask.colors is not None for mask in self.masks)

    def palette_colors(self) -> dict[Label, Label]:
        return {i: c for m in self.masks if m.colors for i, c in zip(m.labels, m.colors, strict=True)}

    def palette_modes(self, config: DataConfig) -> list[str]:
        """The ways in which the palette files can be read, best first."""
        if config.palette != "auto":
            return [config.palette]
        if not self.has_palettes:
            return ["index"]
        indexed = [mask for mask in self.masks if mask.colors is not None]
        entries = {entry for mask in indexed for entry in zip(mask.labels, mask.colors or (), strict=True)}
        indices, colors = ({entry[part] for entry in entries} for part in (0, 1))
        one_palette = len({mask.palette_id for mask in indexed}) == 1
        agree = len(indices) == len(entries) and (one_palette or len(colors) == len(entries))
        others = {label for mask in self.masks if mask.colors is None for label in mask.labels} - {UNCOVERED}
        if not agree or any(isinstance(label, str) for label in others):
            return ["color"]
        # Grey files among them hold either the same indices or the same greys.
        greys = all(isinstance(color, int) for color in colors) and len(colors) == len(entries)
        if (greys and others) or len(others & colors) > len(others & indices):
            return ["color", "index"]
        return ["index", "color"]

    def blended_colors(self, palette: str) -> set[Label]:
        """The many rare colours that smoothing leaves between the real ones."""
        totals, solids = self.totals(palette), self.totals(palette, "solid")
        rare = sum(totals.values()) / 100
        blends = {label for label, count in totals.items() if count < rare and 4 * solids[label] < count}
        return blends if len(blends) > 8 and sum(totals[label] for label in blends) < 20 * rare else set()

    def soft_cut(self, palette: str) -> int | None:
        """The middle level, if these are two-class masks blurred by JPEG or anti-aliasing."""
        totals, solids = self.totals(palette), self.totals(palette, "solid")
        lossy = any(mask.lossy for mask in self.masks)
        labels = list(totals)
        whites = {label for label in labels if min(label_color(label) or (0,)) >= 248}
        # Converters leave 254 beside 255. Other whites that fill areas may be codes.
        if len(whites) > 1 and totals.keys() - whites == {0}:
            codes = [v for v in whites - {254, 255} if isinstance(v, int) and 3 * solids[v] > totals[v]]
            return None if codes and not lossy else 128
        levels = np.array([brightness(label) for label in labels])
        if len(labels) < (2 if lossy else 4) or levels.min() < 0:
            return None
        if not (64 <= levels.max() <= 255 or levels.max() == 65535):
            return None
        counts, filled = (np.array([of[label] for label in labels], float) for of in (totals, solids))
        # JPEG overshoots a foreground that is darker than white, so the commonest bright level is its own.
        peak = int(levels[np.argmax(filled * (levels >= 0.6 * levels.max()))])
        top = peak if lossy and 0.6 * levels.max() <= peak <= 0.9 * levels.max() else int(levels.max())
        if not _one_hue(labels, counts * (levels > top / 2), lossy):
            return None
        return (top + 1) // 2 if _is_soft(levels / top, counts, filled, lossy) else None


def _is_soft(levels: np.ndarray, counts: np.ndarray, solids: np.ndarray, lossy: bool) -> bool:
    """Levels run from 0 to 1. A real third class fills areas; a blur only lines the edges."""
    middle, between = (levels > 1 / 8) & (levels < 7 / 8), (levels > 0) & (levels < 1)
    if counts[middle].sum() > counts.sum() / 2:
        return False
    plateaus = solids[middle].sum() / max(counts[levels > 1 / 8].sum(), 1)
    if lossy:
        # Small areas ring throughout, but still leave a peak between the two ends.
        bins = np.histogram(levels.clip(max=1), 8, (0, 1), weights=counts)[0][1:]
        valleys = np.maximum(np.minimum.accumulate(bins), np.minimum.accumulate(bins[::-1])[::-1])
        return bool(plateaus <= 0.2 and (bins - 2 * valleys).max() < 0.15 * bins.sum() + 1)
    if not (levels[between] >= 0.5).any():
        return False
    ends = 1 - counts[between].sum() / counts.sum()
    thin = solids[between].sum() < 0.5 * counts[between].sum() and (ends > 0.6 or len(levels) > 32)
    once_jpeg = (between & (levels >= 7 / 8)).sum() >= 4 and len(levels) > 8 and plateaus <= 0.02
    feathered = between.sum() > 128 and ends > 0.8 and counts[levels == 1].sum() > 5 * counts[between].max()
    return bool(thin or once_jpeg or feathered)


def _one_hue(labels: list[Label], weights: np.ndarray, lossy: bool) -> bool:
    if not weights.any():
        return False
    colors = np.array([label_color(label) or (255, 255, 255) for label in labels], float)
    hues = colors / colors.max(1, keepdims=True).clip(1)
    # The scan turns a JPEG's rare colours into greys, which then say nothing about the hue.
    greys = np.array([isinstance(label, int) for label in labels])
    if lossy and weights[~greys].sum() > weights[greys].sum() / 4:
        weights = weights * (~greys | (weights > weights.sum() / 10))
    off = np.abs(hues - hues[weights.argmax()]).max(1) > (0.5 if lossy else 0.1)
    return bool(weights[off].sum() <= (0.05 if lossy else 0.001) * weights.sum())
