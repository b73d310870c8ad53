"""Images that come as a file for each band, such as red_1.tif and nir_1.tif, or nnU-Net's x_0000.png."""

import re
from collections import defaultdict
from dataclasses import replace

from segcli.data.layouts.entries import Entry
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.words import MASK_WORDS
from segcli.wording import some

_COLORS = ("red", "green", "blue", "nir")
_BAND = re.compile(
    r"(?<![a-z0-9])(red|green|blue|nir|swir\d?|v[vh]|b\d\d?a?|(?:band|ch)_?\d+)(?![a-z0-9])", re.IGNORECASE
)
_CHANNEL = re.compile(r"(?<=_)(\d{4})(?=\.\w+$|$)")


def _order(band: str) -> tuple[int, int, str]:
    return _COLORS.index(band) if band in _COLORS else len(_COLORS), int(re.sub(r"\D", "", band) or 0), band


def join_bands(entries: list[Entry], finding: Finding) -> list[Entry]:
    """One entry for each image, under the name that its bands share."""
    groups: dict[str, dict[str, Entry]] = defaultdict(dict)
    others, in_masks = [], set()
    for entry in entries:
        pattern = _CHANNEL if entry.folder.path.endswith(("imagesTr", "imagesTs")) else _BAND
        bands = [band.lower() for band in pattern.findall(entry.file)]
        if bands and entry.folder.role != "mask" and MASK_WORDS.isdisjoint(entry.marker):
            shared = replace(entry, stem=pattern.sub("", entry.stem).strip(" _.-"))
            groups[pattern.sub("", entry.file)][bands[-1]] = shared
        else:
            in_masks.update(bands)
            others.append(entry)
    names = sorted({band for group in groups.values() for band in group}, key=_order)
    complete = sum(len(group) == len(names) for group in groups.values())
    are_few = 2 * complete < len(groups) or len(others) > 9 * len(groups)
    # Where masks have such names too, they tell apart red and green apples, or the wells of a plate.
    if len(names) < 2 or in_masks.intersection(names) or are_few:
        return entries
    finding.band_names = tuple(names)
    finding.guess(f"Each image is a file for each band: {some(names, 16)} (data.image_pattern).")
    for group in groups.values():
        files = tuple(group[name].file for name in names if name in group)
        finding.accounted.update(files[1:])
        if len(files) == len(names):
            others.append(replace(group[names[0]], bands=files))
        else:
            finding.problems.append(
                f"{files[0]} has no file for the band {some(name for name in names if name not in group)}. "
                "Add it, or remove the image's other files."
            )
    return others
