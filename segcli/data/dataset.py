"""Opens a data set: finds its pairs, scans them, settles the classes and draws the splits."""

import numpy as np

from segcli.config.data import DataConfig
from segcli.data import shapes
from segcli.data.display import default_color
from segcli.data.spec import IGNORE, DataSpec, LabelRules
from segcli.data.split import Dataset, MemoryBudget, Split
from segcli.errors import UserError


def open_dataset(config: DataConfig, spec: DataSpec | None = None) -> Dataset:
    """Runs every check. With `spec`, reads by a checkpoint's rules."""
    if config.root is not None:
        raise UserError("Only the built-in set can be opened.")
    drawings = [shapes.Drawing(*shapes.draw(i)) for i in range(sum(shapes.COUNTS.values()))]
    sample = np.stack([drawing.image[::4, ::4] for drawing in drawings]).reshape(-1, 3)
    classes = range(len(shapes.CLASSES))
    spec = spec or DataSpec(
        shapes.CLASSES,
        tuple(map(default_color, classes)),
        3,
        tuple(sample.mean(0).tolist()),
        tuple(sample.std(0).tolist()),
        scale=config.scale,
        labels=LabelRules({255: IGNORE, **{i: i for i in classes}}, named=True),
    )
    counts = np.stack([np.bincount(d.mask.ravel() + 1, minlength=5) for d in drawings])
    names = [f"{index:04d}.png" for index in range(len(drawings))]
    sizes = [(shapes.SIZE, shapes.SIZE)] * len(names)
    budget = MemoryBudget(config.cache_mb << 20)
    whole = Split(spec, drawings, names, sizes, counts[:, 1:], counts[:, 0], budget)
    cut = shapes.COUNTS["train"]
    splits = {"train": whole.subset(range(cut)), "val": whole.subset(range(cut, len(names)))}
    return Dataset(spec, "generated", splits, whole, "generated")
