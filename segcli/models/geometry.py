"""Where a network's outputs lie in its input."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Geometry:
    stride: int  # input pixels per output
    border: int  # input pixels lost on each side to unpadded convolutions
    total_stride: int  # shifting the input by a multiple of this only shifts the output
    reach: int  # how far from a pixel the input can affect it

    @property
    def margin(self) -> int:
        """The input position of the first output's label, as the losses crop their targets."""
        return self.border + self.stride // 2 if self.border else 0

    def outputs(self, length: int) -> int:
        return (length - 2 * self.border + self.stride - 1) // self.stride

    def target_length(self, length: int) -> int:
        """The length to pad a target to, so that the losses start cropping it at `margin`."""
        return 2 * self.border + self.stride * self.outputs(length)
