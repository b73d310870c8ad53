"""A small 3×3 SegNet that learns quickly from scratch."""

from segcli.config.model import ModelConfig
from segcli.models.base import Normalize
from segcli.models.initialisation import CLASSIFIER_GAIN, scale_filters, start_as_blur, start_as_mixing
from segcli.models.symmetric import SymmetricSegNet


class Mini(SymmetricSegNet):
    depths = (1, 2)

    def __init__(self, config: ModelConfig, normalize: Normalize, num_classes: int) -> None:
        super().__init__(config, normalize, num_classes)
        start_as_mixing(self.encoder[1:])  # The first stage stays random, to find edges.
        start_as_blur(self.decoder)
        scale_filters(self.classifier, CLASSIFIER_GAIN)
