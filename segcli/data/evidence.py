"""Tests the pairs against their pixels and their readers' remarks, whichever layout found them."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.formats.records import BOXES, OUTSIDE, RUN_ORDER
from segcli.data.grouping import grouped
from segcli.data.lookalikes import correlations
from segcli.data.notes import Notes, named
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.wording import counted

_CURE = "Choose the files with data.images and data.masks, or edit the list that `check --save-list` writes."
_BLOCK = 512  # A mask that went astray is among its neighbours by name, and blocks keep the time linear.
# Fits are correlations of a mask's edges with an image's.
_GOOD_FIT, _FAINT_FIT = 0.6, 0.25
# The fraction of all objects past which a remark stops the run, and the message.
_STOPS = {
    OUTSIDE: (
        0.25,
        "Outlines reach far outside their image: {}. If the images were resized after labelling, use the "
        "originals. Otherwise, cut the outlines at the edge.",
    ),
    **{remark: (0.5, f"{remark}: {{}}. Set data.run_order={order}.") for order, remark in RUN_ORDER.items()},
}


def check_pairs(samples: Sequence[Sample], config: DataConfig, notes: Notes) -> None:
    photos = [sample.label_file for sample in samples if sample.look.mask_is_photo]
    if photos and not str(config.threshold).isdigit():  # With that, the user says that the masks are soft.
        raise UserError(
            f"These hold photos, not labels: {named(photos, 'file')}. {_CURE} "
            "If they are masks that JPEG has blurred, export them again from the labelling tool, as PNG."
        )
    # One mask may suit another image by chance, but not while that image's mask suits a third.
    marked = [sample for sample in samples if sample.look.mask_thumbnail and sample.image.thumbnail]
    astray: list[tuple[Sample, Sample]] = []
    for start in range(0, len(marked), _BLOCK):
        block = marked[start : start + _BLOCK]
        fits = np.abs(
            correlations([s.look.mask_thumbnail for s in block], [s.image.thumbnail for s in block])
        )
        own, best, partner = fits.diagonal(), fits.max(1), fits.argmax(1)
        # The mask must also be the one that suits that image best.
        strays = (2 * np.maximum(own, own[partner]) < best) & (best >= fits.max(0)[partner])
        found = strays & (best > _GOOD_FIT)
        found &= found[partner]
        # Faint objects fit weakly at best. Many masks that each single out one other image are as telling.
        faint = strays & (best > _FAINT_FIT) & (best > 1.5 * np.sort(fits)[:, -2:][:, 0])
        if faint.sum() >= max(4, len(block) / 4):
            found |= faint
        astray += [(block[i], block[partner[i]]) for i in np.flatnonzero(found)]
    if astray:
        sample, other = astray[0]
        notes.problems.append(
            f"The labels of {counted(len(astray), 'image')} fit other images far better than their own: "
            f"{sample.label_file} is paired with {sample.name}, but outlines {other.name}. {_CURE}"
        )


def judge_remarks(samples: Sequence[Sample], partial: bool, notes: Notes) -> None:
    images = grouped((remark, sample.name) for sample in samples for remark in sample.mask.remarks)
    objects = Counter[str]()
    for sample in samples:
        objects.update(sample.mask.remarks)
    total = sum(sample.mask.objects for sample in samples)
    if not partial and 0 < objects[BOXES] == total:
        raise UserError(
            f"{samples[0].label_file}: these labels hold boxes but no outlines. "
            "Label the objects with polygons or a brush."
        )
    for remark, names in images.items():
        which = f"{counted(objects[remark], 'object')} in " * bool(objects[remark])
        which += named(names)
        if remark in _STOPS and objects[remark] > _STOPS[remark][0] * total:
            notes.problems.append(_STOPS[remark][1].format(which))
        else:
            notes.guess(f"{remark}: {which}.")
