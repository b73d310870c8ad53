"""What every model declares, so that training, prediction and export need not know which one it is."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from segcli import ops
from segcli.models.block import Classifier
from segcli.models.geometry import Geometry
from segcli.models.vit import Standardise


class Normalize(nn.Module):
    """From pixel values as stored to standardised ones, with the paper's LRN in between if asked."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], pixel_max: float, lrn: bool) -> None:
        super().__init__()
        self.lrn = lrn
        self.to_8_bit = 255 / pixel_max
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1))

    def forward(self, image: Tensor) -> Tensor:
        if image.dim() != 4 or image.shape[1] != self.mean.shape[1]:
            raise ValueError(f"The model takes N×{self.mean.shape[1]}×H×W images, not {tuple(image.shape)}.")
        image = image.to(self.mean.dtype)
        if self.lrn:
            # The paper's alpha is meant for the range 0–255; scaling it equals scaling the pixels.
            image = ops.lrn(image, size=5, alpha=1e-4 * self.to_8_bit**2)
        return (image - self.mean) / self.std


class Cost(NamedTuple):
    """What the memory of a forward pass follows from."""

    width: int  # values per input pixel in the largest feature map
    fusable: bool  # whether the fused CPU convolutions, which keep fewer maps, can run all of it


class CoarseOutput(NamedTuple):
    """A decoder stage before the last, which deep supervision can train directly."""

    channels: int | None  # None for a stage that gives logits of its own, for the centres of its cells
    stride: int  # in outputs of the model


class Outputs(NamedTuple):
    logits: Tensor
    coarse: list[Tensor]  # one for each `CoarseOutput`, in training mode only
    object_maps: Tensor | None = None  # once `parted` has taken them from the logits

    def parted(self, classes: int) -> "Outputs":
        if self.logits.shape[1] == classes:
            return self
        coarse = [stage[:, :classes] for stage in self.coarse]
        return Outputs(self.logits[:, :classes], coarse, self.logits[:, classes:])

    def shifted(self, offsets: Tensor) -> "Outputs":
        return self._replace(logits=self.logits + offsets.to(self.logits)[:, None, None])


class SegNet(nn.Module):
    """Maps N×C×H×W pixel values to logits.

    A model is made from `(config, normalize, num_classes)`, sets the attributes below, and defines `outputs`.
    """

    encoder: nn.Module  # `train.freeze` names its children
    classifier: Classifier  # the last layer, whose biases the final calibration moves
    coarse_outputs: list[CoarseOutput]  # coarsest first
    geometry: Geometry  # where the logits lie in the image, and how far they reach
    cost: Cost
    # Set by a model that needs only `encoder(encoder_input(image))` of its encoder: one map, at this stride.
    # While that encoder is frozen, training computes the map once, and serves it from `feature_cache`.
    feature_stride: int | None = None
    feature_cache: Callable[[Tensor], Tensor] | None = None
    standardise: Standardise  # of that map
    # A value for each class, in a model that adds it to its logits outside training. See `biases.margins`.
    margins: Tensor | None
    # Set in a model that tells objects apart. Its classifiers then have further rows, for `objects.flows`.
    object_thresholds: Tensor | None

    def __init__(self, normalize: Normalize, num_classes: int) -> None:
        super().__init__()
        self.normalize = normalize
        self.in_channels = normalize.mean.shape[1]
        self.num_classes = num_classes
        self.register_buffer("margins", None)
        self.register_buffer("object_thresholds", None)

    def forward(self, image: Tensor) -> Tensor:
        return self.outputs(image).logits

    def outputs(self, image: Tensor, features: Tensor | None = None) -> Outputs:
        """`features` stand in for the encoder's, in a model that has a `feature_stride`."""
        raise NotImplementedError

    def encoder_input(self, image: Tensor) -> Tensor:
        return self.normalize(image)

    def features(self, image: Tensor) -> Tensor:
        """The encoder's map, in a model that has a `feature_stride`."""
        return (self.feature_cache or self.encoder)(self.encoder_input(image))

    def prefer_16_bits(self, bfloat16: bool = True) -> None:
        """Run the parts that gain from it in 16 bits on a CPU. Integers round far less than `bfloat16`."""

    def freeze(self, parts: Sequence[str]) -> None:
        """Keep these children of the encoder as they are, which saves their backward pass."""
        for name in parts:
            self.encoder.get_submodule(name).requires_grad_(False)

    def pretrained_parameters(self) -> dict[nn.Parameter, float]:
        """The parameters that published weights fill, each with its share of the encoder's learning rate."""
        return dict.fromkeys(self.encoder.parameters(), 1.0)

    def tuned_by_muon(self) -> set[Tensor]:
        """The encoder's filters that learn faster by Muon than by AdamW, although they may be pretrained."""
        return set()

    def class_tensors(self) -> set[str]:
        """The keys of the state whose first axis runs over the classes, and then over any object maps."""
        layers = ((name, layer) for name, layer in self.named_modules() if isinstance(layer, Classifier))
        keys = {f"{name}.{key}" for name, layer in layers for key in layer.state_dict()}
        return keys if self.margins is None else keys | {"margins"}
