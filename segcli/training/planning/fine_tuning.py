"""Starting from another run's weights, also when the classes differ."""

import torch

from segcli.checkpoint import Checkpoint
from segcli.data import DataSpec, match_classes
from segcli.errors import UserError
from segcli.models.base import SegNet
from segcli.objects import flows


@torch.no_grad()
def take_weights(model: SegNet, spec: DataSpec, source: Checkpoint) -> str:
    """Copy all weights; the classifier keeps the classes whose names match. Returns what was done."""
    if source.spec.channels != spec.channels:
        raise UserError(
            f"{source.path} takes {source.spec.channels}-channel images, but this data has {spec.channels}. "
            f"Set data.channels={source.spec.channels}, or train without --init."
        )
    ours, weights, by_class = model.state_dict(), source.model.state_dict(), model.class_tensors()
    shared = {
        index: known for index, known in enumerate(match_classes(spec, source.spec)) if known is not None
    }
    # The rows of the object maps follow those of the classes. A model without them gives or takes none.
    maps = flows.MAPS if spec.instances and source.spec.instances else ()
    rows = shared | {len(spec.classes) + row: len(source.spec.classes) + row for row in maps}
    for key in sorted((ours.keys() | weights.keys()) - {"object_thresholds"}):
        own, theirs = ours.get(key), weights.get(key)
        per_class = int(key in by_class)
        if own is None or theirs is None or own.shape[per_class:] != theirs.shape[per_class:]:
            raise UserError(
                f"The weights of {source.path} ({source.config.model.name}) do not fit this model at {key}. "
                "With --init, leave the model settings out: they come from the checkpoint."
            )
        if per_class:
            own[list(rows)] = theirs[list(rows.values())].to(own.dtype)
        elif not key.startswith("normalize."):
            own.copy_(theirs)
    return f"Starting from {source.path}; it knows {len(shared)} of the {len(spec.classes)} classes by name."
