"""The U-Net and FPN of segmentation_models.pytorch, trained in stock PyTorch on segcli's batches."""

from time import monotonic

import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from torch import Tensor

from segcli.config import Config
from segcli.data import IGNORE, Dataset, DataSpec
from segcli.models.base import Cost, Normalize, SegNet
from segcli.models.geometry import Geometry
from segcli.models.zoo.resnet18 import REACH
from segcli.training.planning import recipe
from segcli.training.planning.class_weights import class_weights
from segcli.training.sampling.batches import Batches

MULTIPLE = 32


class Peer(SegNet):
    """Shaped like our models, so that the same code scores both."""

    def __init__(self, architecture: str, spec: DataSpec) -> None:
        super().__init__(Normalize(spec.mean, spec.std, spec.pixel_max, lrn=False), len(spec.classes))
        self.network = smp.create_model(
            architecture,
            "tu-resnet18.a1_in1k",
            encoder_weights=True,
            in_channels=spec.channels,
            classes=len(spec.classes),
        )
        self.geometry = Geometry(1, 0, MULTIPLE, REACH)
        self.cost = Cost(width=16, fusable=False)

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        padded = F.pad(self.normalize(image), (0, -width % MULTIPLE, 0, -height % MULTIPLE), mode="replicate")
        return self.network(padded)[..., :height, :width]


def train_peer(architecture: str, config: Config, dataset: Dataset) -> tuple[Peer, int]:
    """The trained model and its steps. The peer gets the whole budget for steps, with no validation."""
    split, budget = dataset.splits["train"], config.train.seconds
    assert budget is not None
    sizes = recipe.scaled_sizes(split, dataset.spec)
    config = recipe.complete(config, sizes, processes=1)
    torch.manual_seed(config.seed)
    model = Peer(architecture, dataset.spec).to(memory_format=torch.channels_last)
    batches = Batches(split, dataset.spec, config, recipe.crop_size(config, sizes), model.geometry)
    weight = torch.tensor(class_weights(config.loss, split))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    started, step = monotonic(), 0
    while (share := (monotonic() - started) / budget) < 1:
        optimizer.param_groups[0]["lr"] = 2e-3 * (1 - share) ** 0.9
        batch = batches[step * batches.batch_size]
        F.cross_entropy(model(batch.image), batch.target, weight, ignore_index=IGNORE).backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
    return model.eval(), step
