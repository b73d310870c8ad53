"""Starting from another run's weights, also when the classes differ."""

import torch

from segcli.checkpoint import Checkpoint
from segcli.data import DataSpec, background_of
from segcli.errors import UserError
from segcli.models.base import SegNet


def _shared_classes(spec: DataSpec, source: DataSpec) -> dict[int, int]:
    """For each class that the source knows, its index there. Backgrounds match under any name."""
    shared = {
        index: source.classes.index(name) for index, name in enumerate(spec.classes) if name in source.classes
    }
    ours, theirs = background_of(spec), background_of(source)
    return shared if ours is None or theirs is None else {ours: theirs} | shared


@torch.no_grad()
def take_weights(model: SegNet, spec: DataSpec, source: Checkpoint) -> str:
    """Copy all weights; the classifier keeps the classes whose names match. Returns what was done."""
    if source.spec.channels != spec.channels:
        raise UserError(
            f"{source.path} takes {source.spec.channels}-channel images, but this data has {spec.channels}. "
            f"Set data.channels={source.spec.channels}, or train without --init."
        )
    ours, by_class = model.state_dict(), model.class_tensors()
    shared = _shared_classes(spec, source.spec)
    for key in sorted(ours.keys() | source.weights.keys()):
        own, theirs = ours.get(key), source.weights.get(key)
        per_class = int(key in by_class)
        if own is None or theirs is None or own.shape[per_class:] != theirs.shape[per_class:]:
            raise UserError(
                f"The weights of {source.path} ({source.config.model.name}) do not fit this model at {key}. "
                "With --init, leave the model settings out: they come from the checkpoint."
            )
        if per_class:
            own[list(shared)] = theirs[list(shared.values())].to(own.dtype)
        elif not key.startswith("normalize."):
            own.copy_(theirs)
    return f"Starting from {source.path}; it knows {len(shared)} of the {len(spec.classes)} classes by name."
