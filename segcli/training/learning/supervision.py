"""Deep supervision: while training, the coarse decoder stages must classify too.

Unpooling scatters each value to one cell in four, so what the encoder's deep layers know reaches the
classifier only faintly at first. A loss on each stage teaches those layers from the first step.
"""

from torch import nn

from segcli.models.base import Outputs, SegNet
from segcli.models.block import Classifier
from segcli.models.fused import accelerate
from segcli.training.sampling.batches import Batch


class Supervised(nn.Module):
    """A model and a classifier for each coarse stage. Those serve training only, and are not exported."""

    def __init__(self, model: SegNet, deep: bool) -> None:
        super().__init__()
        self.model = model
        self.heads = nn.ModuleList(
            nn.Identity() if channels is None else accelerate(Classifier(channels, model.num_classes))
            for channels, _ in (model.coarse_outputs if deep else [])
        )

    def forward(self, batch: Batch) -> Outputs:
        """The model's logits, and each head's."""
        outputs = self.model.outputs(batch.image, batch.features)
        coarse = [head(stage) for head, stage in zip(self.heads, outputs.coarse, strict=False)]
        return Outputs(outputs.logits, coarse).parted(self.model.num_classes)
