"""Refuses a run that could not work, before it writes anything."""

import torch

from segcli import machine
from segcli.config import Config
from segcli.data import Split
from segcli.errors import UserError
from segcli.models.base import SegNet
from segcli.training.planning.class_weights import class_weights
from segcli.training.processes.cluster import Cluster
from segcli.training.recording.records import tensorboard_writer_type


def check_tools(config: Config, device: torch.device, cluster: Cluster) -> None:
    if config.train.tensorboard and cluster.leads:
        tensorboard_writer_type()
    if config.train.sync_batch_norm and cluster.size > 1 and device.type != "cuda":
        raise UserError("train.sync_batch_norm=true needs CUDA GPUs. Leave it out on a CPU.")


def check_settings(
    config: Config, model: SegNet, split: Split, crop: tuple[int, int], device: torch.device
) -> None:
    train, name, geometry = config.train, config.model.name, model.geometry
    if isinstance(config.loss.class_weights, list):
        class_weights(config.loss, split)
    parts = dict(model.encoder.named_children())
    if unknown := [part for part in train.freeze or [] if part not in parts]:
        raise UserError(
            f"train.freeze names {unknown[0]}, which is no part of this encoder. "
            f"Choose from {', '.join(parts)}, or train all of it with train.freeze=[]."
        )
    if train.batch_size == 1 and max(crop) <= geometry.total_stride and not train.freeze_batch_norm:
        raise UserError(
            f"One crop of {crop[0]}×{crop[1]} pixels is too little for batch norm in {name}. "
            f"Use train.batch_size=2 or a train.crop above {geometry.total_stride}."
        )
    # The system would answer a batch that cannot fit by killing the run without a word.
    # This is a lower bound: the image, its labels, one feature map, and the logits with their gradient.
    height, width = (side + 2 * geometry.border for side in crop)
    floats = model.in_channels + 2 + model.cost.width + 2 * model.num_classes / geometry.stride**2
    needed = 4 * floats * (train.batch_size or 1) * height * width
    if device.type == "cpu" and needed > (present := machine.usable_memory()):
        raise UserError(
            f"A batch of {train.batch_size} crops of {height}×{width} pixels takes over "
            f"{needed / 1e9:,.1f} GB in {name}, and this run may use {present / 1e9:.1f} GB. "
            "Lower train.batch_size, train.crop or model.widths."
        )
