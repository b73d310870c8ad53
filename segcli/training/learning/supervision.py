"""Deep supervision: while training, the coarse decoder stages must classify too.

Unpooling scatters each value to one cell in four, so what the encoder's deep layers know reaches the
classifier only faintly at first. A loss on each stage teaches those layers from the first step.
"""

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from segcli.models.base import SegNet
from segcli.models.block import Classifier


class Supervised(nn.Module):
    """A model and a classifier for each coarse stage. Those serve training only, and are not exported."""

    def __init__(self, model: SegNet, deep: bool) -> None:
        super().__init__()
        self.model = model
        decoder: Any = model.get_submodule("decoder")
        self._stages = list(decoder)[:-1] if deep else []
        self.heads = nn.ModuleList(
            Classifier(stage.block.convs[-1].out_channels, model.num_classes) for stage in self._stages
        )
        # Each head's stride, in outputs of the model.
        self.strides = [
            stage.pooling.stride ** (len(self._stages) - index) for index, stage in enumerate(self._stages)
        ]

    def forward(self, image: Tensor) -> list[Tensor]:
        """The model's logits, then each head's."""
        maps: list[Tensor] = []
        with ExitStack() as hooks:
            for stage in self._stages:
                hooks.enter_context(stage.register_forward_hook(lambda _, __, output: maps.append(output)))
            logits = self.model(image)
        return [logits, *(head(features) for head, features in zip(self.heads, maps, strict=True))]
