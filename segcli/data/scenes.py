"""Cuts a lone large image into blocks, so that it can be validated on pixels that did not train."""

from dataclasses import replace
from itertools import pairwise, product

from segcli.data.io.decoding import Decoding
from segcli.data.notes import Notes
from segcli.data.samples import Sample, Scene
from segcli.data.scan import facts_of

_MIN_SIDE = 256
_MAX_ACROSS = 5


def _cuts(side: int) -> list[slice]:
    count = min(max(side // _MIN_SIDE, 1), _MAX_ACROSS)
    return [slice(start, end) for start, end in pairwise(side * n // count for n in range(count + 1))]


def cut_lone_scene(samples: list[Sample], how: Decoding, notes: Notes) -> list[Sample]:
    pool = [sample for sample in samples if sample.split != "test"] or samples
    sample = pool[0]
    windows = list(product(_cuts(sample.image.height), _cuts(sample.image.width)))
    if len(pool) > 1 or len(windows) < 2:
        return samples
    picture = sample.picture(how)
    mask, scene = sample.raw_mask(picture, how), Scene(sample)
    stem, _, suffix = sample.name.rpartition(".")
    blocks = []
    for window in windows:
        shown, labelled = (None if valid is None else valid[window] for valid in (picture.valid, mask.valid))
        block = replace(
            sample, name=f"{stem}#y{window[0].start}x{window[1].start}.{suffix}", window=window, scene=scene
        )
        numbers = None if mask.numbers is None else mask.numbers[window]
        block.image, block.mask, block.look = facts_of(
            replace(
                picture,
                pixels=picture.pixels[window],
                valid=shown,
                transparent=None if picture.transparent is None else picture.transparent[window],
            ),
            replace(mask, codes=mask.codes[window], valid=labelled, numbers=numbers),
            how.pages,
        )
        blocks += [block] * bool(block.mask.labels)
    notes.guesses.append(
        f"{sample.name} is the only image to train on, so it is cut into {len(blocks)} blocks that do not "
        "overlap (data.val_share=0 keeps it whole)."
    )
    return blocks + [other for other in samples if other is not sample]
