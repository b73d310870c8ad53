"""One HTML page with the most suspect labels, each beside what was expected."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from segcli.data import rescale, rescale_mask
from segcli.display import overlay, to_display
from segcli.labelling.audit import SUSPECT, Audit
from segcli.labelling.expectations import Expectations
from segcli.labelling.mistakes import Mistake
from segcli.report.examples import data_uri
from segcli.report.page import write_page

SHOWN = (12, 100)  # the fewest and the most images
LONGEST_SIDE = 600
BOX_MARGIN = 6


def write_audit_report(path: Path, audit: Audit, title: str) -> None:
    split = audit.expectations.split
    rows = [
        {
            "name": split.names[index],
            "mistake": mistake,
            "pictures": _pictures(audit.expectations, index, mistake),
        }
        for index, mistake in audit.ranked[: np.clip(audit.suspects, *SHOWN)]
    ]
    write_page(
        path,
        "audit.html",
        title=title,
        rows=rows,
        images=len(split),
        suspects=audit.suspects,
        threshold=SUSPECT,
        classes=[
            (name, f"#{bytes(color).hex()}")
            for name, color, pixels in zip(
                split.spec.titles, split.spec.colors, split.class_pixels.T, strict=True
            )
            if pixels.any()
        ],
    )


def _pictures(expectations: Expectations, index: int, mistake: Mistake) -> dict[str, str]:
    (image, mask), spec = expectations.split.load(index), expectations.split.spec
    shrink = min(1.0, LONGEST_SIDE / max(mask.shape))
    image, labels = rescale(image, replace(spec, scale=shrink)), rescale_mask(mask.numpy(), shrink)
    expected = Image.fromarray(expectations.of(index).expected.astype(np.int32))
    expected = expected.resize((labels.shape[1], labels.shape[0]), Image.Resampling.NEAREST)
    pictures = {
        "Image": to_display(image, spec),
        "Label": overlay(image, labels, spec, 0.45, outline=1),
        "Expected": overlay(image, expected, spec, 0.45, outline=1),
    }
    for picture in pictures.values() if mistake.box else ():
        for color, margin in (("black", BOX_MARGIN + 2), ("white", BOX_MARGIN)):
            box = np.array(mistake.box) * shrink + np.array([-1, -1, 1, 1]) * margin
            ImageDraw.Draw(picture).rectangle(box.tolist(), outline=color, width=2)
    return {name: data_uri(picture, "jpeg", quality=80, subsampling=0) for name, picture in pictures.items()}
