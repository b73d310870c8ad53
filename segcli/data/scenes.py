"""Cuts a lone large image into blocks, so that it can be validated on pixels that did not train."""

from dataclasses import replace
from itertools import pairwise, product
from typing import Any

from segcli.data.io.decoding import Decoding
from segcli.data.layouts.finding import part_name
from segcli.data.notes import Notes
from segcli.data.samples import Sample, Scene, Window
from segcli.data.scan import facts_of

_MIN_SIDE = 256
_MAX_ACROSS = 5


def _cuts(side: int) -> list[slice]:
    count = min(max(side // _MIN_SIDE, 1), _MAX_ACROSS)
    return [slice(start, end) for start, end in pairwise(side * n // count for n in range(count + 1))]


def _within(whole: Any, window: Window, *planes: str) -> Any:
    return replace(whole, **{p: array[window] for p in planes if (array := getattr(whole, p)) is not None})


def cut_lone_scene(samples: list[Sample], how: Decoding, notes: Notes) -> list[Sample]:
    pool = [sample for sample in samples if sample.split != "test"] or samples
    sample = pool[0]
    windows = list(product(_cuts(sample.image.height), _cuts(sample.image.width)))
    if len(pool) > 1 or len(windows) < 2:
        return samples
    picture = sample.picture(how)
    mask, scene = sample.raw_mask(picture, how), Scene(sample)
    blocks = []
    for window in windows:
        name = part_name(sample.name, f"y{window[0].start}x{window[1].start}")
        block = replace(sample, name=name, window=window, scene=scene)
        shown = _within(picture, window, "pixels", "valid", "transparent")
        labels = _within(mask, window, "codes", "valid", "numbers")
        block.image, block.mask, block.look = facts_of(shown, labels, how.pages)
        blocks += [block] * bool(block.mask.labels)
    notes.guess(
        f"{sample.name} is the only image to train on, so it is cut into {len(blocks)} blocks that do not "
        "overlap (data.val_share=0 keeps it whole)."
    )
    return blocks + [other for other in samples if other is not sample]
