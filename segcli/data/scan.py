"""Decodes every pair once, in parallel, and keeps the few facts that the checks need."""

import json
import os
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import sha1

from segcli import __version__
from segcli.console import progress
from segcli.data.classes.mask_facts import MaskFacts, mask_facts
from segcli.data.classes.masks import MaskFiles, RawMask
from segcli.data.io.bands import bands_of
from segcli.data.io.decoding import Decoding, Picture
from segcli.data.io.facts import ImageFacts, image_facts
from segcli.data.lookalikes import Look, look_of
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.data.workers import in_parallel
from segcli.disk_cache import DiskCache
from segcli.errors import JobError, UserError
from segcli.files import atomic_write

Facts = tuple[ImageFacts, MaskFacts, Look]
_CACHE_FORMAT = 8  # Raise this when a file's facts would come out differently.


def facts_of(picture: Picture, mask: RawMask, channels: int | None = None) -> Facts:
    image = image_facts(picture, channels)
    return image, mask_facts(mask, picture.pixels), look_of(bands_of(picture), image.thumbnail, mask.codes)


def _scan_pair(pair: Sample, how: Decoding) -> Facts | list[str]:
    notes, picture = Notes(), None
    with notes.collecting():
        picture = pair.picture(how)
        return facts_of(picture, pair.raw_mask(picture, how), how.pages)
    if picture is None and isinstance(pair.labels, MaskFiles) and pair.page is None:
        with notes.collecting():
            pair.labels.read((1, 1), how)
    return notes.problems


def _cache_key(pair: Sample, root: str) -> str:
    try:
        # A Path for each file would double a cached scan.
        files = [(path.removeprefix(root), os.stat(path)) for path in pair.files]  # noqa: PTH116
    except OSError:
        return ""
    return str([pair.labels.signature, pair.page, *((path, s.st_size, s.st_mtime_ns) for path, s in files)])


def scan_samples(root: str, pairs: list[Sample], how: Decoding) -> list[Facts | list[str]]:
    """For each pair, the facts or else the problems. Facts are kept in the user's cache folder."""
    disk, keys = DiskCache("scans"), [_cache_key(pair, root) for pair in pairs]
    path = disk.file(sha1(ascii((_CACHE_FORMAT, __version__, root, how)).encode()).hexdigest() + ".json")
    results: dict[int, Facts | list[str]] = {}
    with suppress(OSError, ValueError, TypeError, zlib.error):  # Without a cache, the scan is merely slower.
        stored = json.loads(zlib.decompress(path.read_bytes()))
        for index, key in enumerate(keys):
            if key and key in stored:
                image, mask, look = stored[key]
                results[index] = ImageFacts._make(image), MaskFacts(**mask), Look._make(look)
    if pending := [index for index in range(len(pairs)) if index not in results]:
        try:
            with (
                in_parallel(partial(_scan_pair, how=how), [pairs[index] for index in pending]) as scanned,
                progress("Checking the data", len(pending)) as bar,
            ):
                for index, result in zip(pending, scanned, strict=True):
                    results[index] = result
                    bar.advance()
        finally:  # After Ctrl-C too, so that the next scan goes on from here.
            entries = {keys[index]: facts for index, facts in results.items() if isinstance(facts, tuple)}
            content = zlib.compress(json.dumps(entries, separators=(",", ":"), default=vars).encode(), 1)
            with suppress(UserError, JobError):
                disk.make_room(len(content))
                with atomic_write(path, durable=False) as temporary:
                    temporary.write_bytes(content)
    return [results[index] for index in range(len(pairs))]


def scanned(root: str, samples: list[Sample], how: Decoding, notes: Notes) -> list[Sample]:
    """The samples that can be read, with their facts. The others become problems."""
    readable = []
    for sample, result in zip(samples, scan_samples(root, samples, how), strict=True):
        if isinstance(result, list):
            notes.problems += result
        else:
            image, mask, look = result
            is_strokes = mask.complete is False or (how.partial and not (mask.model_classes or mask.complete))
            readable.append(replace(sample, image=image, mask=mask, look=look, is_strokes=is_strokes))
    return readable
