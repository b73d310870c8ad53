"""Decodes every pair once, in parallel, and keeps the few facts that the checks need."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from segcli.console import progress
from segcli.data.classes.mask_facts import MaskFacts, mask_facts
from segcli.data.classes.masks import MaskFiles, RawMask
from segcli.data.io.bands import bands_of
from segcli.data.io.decoding import Decoding, Picture
from segcli.data.io.facts import ImageFacts, image_facts
from segcli.data.lookalikes import Look, look_of
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.data.scan_cache import ScanCache
from segcli.errors import UserError
from segcli.machine import decoding_threads

Facts = tuple[ImageFacts, MaskFacts, Look]


def facts_of(picture: Picture, mask: RawMask, channels: int | None = None) -> Facts:
    image = image_facts(picture, channels)
    return image, mask_facts(mask, picture.pixels), look_of(bands_of(picture), image.thumbnail, mask.codes)


def _scan_pair(pair: Sample, how: Decoding) -> Facts | list[str]:
    try:
        picture = pair.picture(how)
    except UserError as error:
        problems = [str(error)]
        if isinstance(pair.labels, MaskFiles) and pair.page is None:
            try:
                pair.labels.read((1, 1), how)
            except UserError as mask_error:
                problems.append(str(mask_error))
        return problems
    try:
        return facts_of(picture, pair.raw_mask(picture, how), how.pages)
    except UserError as error:
        return [str(error)]


def scan_samples(root: str, pairs: list[Sample], how: Decoding) -> list[Facts | list[str]]:
    """For each pair, the facts or else the problems."""
    cache = ScanCache(root, repr(how))
    keys = [cache.key(f"{p.labels.signature}:{p.page}", *p.files) for p in pairs]
    results: dict[int, Facts | list[str]] = {}
    for index, key in enumerate(keys):
        if stored := cache.get(key, len(ImageFacts._fields), len(MaskFacts._fields), len(Look._fields)):
            results[index] = ImageFacts._make(stored[0]), MaskFacts._make(stored[1]), Look._make(stored[2])
    pending = [index for index in range(len(pairs)) if index not in results]
    if pending:
        pool = ThreadPoolExecutor(decoding_threads())
        try:
            with progress("Checking the data", len(pending)) as bar:
                scanned = pool.map(lambda index: _scan_pair(pairs[index], how), pending)
                for index, result in zip(pending, scanned, strict=True):
                    results[index] = result
                    bar.advance()
        finally:  # After Ctrl-C too, so that the next scan goes on from here.
            pool.shutdown(cancel_futures=True)
            cache.save({keys[index]: facts for index, facts in results.items() if isinstance(facts, tuple)})
    return [results[index] for index in range(len(pairs))]


def scanned(root: str, samples: list[Sample], how: Decoding, notes: Notes) -> list[Sample]:
    """The samples that can be read, with their facts. The others become problems."""
    readable = []
    for sample, result in zip(samples, scan_samples(root, samples, how), strict=True):
        if isinstance(result, list):
            notes.problems += result
        else:
            image, mask, look = result
            is_strokes = mask.partial or (how.partial and not (mask.model_classes or mask.complete))
            readable.append(replace(sample, image=image, mask=mask, look=look, is_strokes=is_strokes))
    return readable
