"""Runs a network over an image block by block, so that memory does not follow the image's size.

Each tile is run with its surroundings and keeps only its middle. Tiles start on the network's pooling
grid, so a kept pixel is computed as in the whole image, and there is nothing to blend.
An image may be a NumPy array or a tensor, and its results are of the same kind.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from segcli.data import DataSpec, rescale, scaled_size
from segcli.errors import UserError
from segcli.machine import usable_memory
from segcli.objects import flows
from segcli.prediction.arrays import Array, argmax, constant, like, log, mirror, softmax
from segcli.prediction.network import Network
from segcli.prediction.regions import Region, Resize, Size, mirrored, relative, split_evenly, with_context

# What the image, its resized copies and one tile may take together, and what a tile gets regardless.
MEMORY_BYTES, MIN_TILE_BYTES = 1_400_000_000, 600_000_000
# On a GPU, a share of its free memory. More than the limit gains nothing, and overflows 32-bit indices.
GPU_SHARE, GPU_BYTE_LIMITS = 0.5, (100_000_000, 16_000_000_000)
# Of the original images, which wait in the host's memory.
MAX_BATCH_PIXELS, MAX_BATCH_IMAGES = 8_000_000, 32
LOGIT_MAPS = 4
# Deep encoders see further, but so faintly that more context costs time and changes next to no pixel.
CONTEXT_PIXELS, CONTEXT_STRIDES = 192, 6
# In cells of an encoder that attends within windows. Each tile is one window, with the margin that its own
# windows have, so that no margin is computed twice.
WINDOW_CELLS, WINDOW_MARGIN = 26, 2
BLOCK_VALUES = 1 << 22
MIN_PROBABILITY = float(np.finfo(np.float32).tiny)
SCALE_LIMITS = (0.1, 4.0)

Parts = Iterator[tuple[Region, Array]]


@dataclass(frozen=True)
class Options:
    """How to predict. `tile` is the side of a tile without its context: None picks it, 0 never tiles."""

    tile: int | None = None
    flip: bool = False
    scales: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        if self.tile is not None and self.tile < 0:
            raise UserError(f"The tile size is {self.tile}. Give pixels, or 0 for whole images.")
        low, high = SCALE_LIMITS
        if not self.scales or not all(low <= scale <= high for scale in self.scales):
            raise UserError(
                f"The scales are {list(self.scales)}. Give factors from {low:g} to {high:g}, "
                "such as 0.75,1,1.25."
            )


class Block(NamedTuple):
    """K×h×w logits for one region of the original image."""

    region: Region
    logits: Array

    def labels(self) -> Array:
        return argmax(self.logits)


@dataclass(frozen=True)
class Segmenter:
    """A network, the rules of its data, and the options to predict with."""

    network: Network
    spec: DataSpec
    options: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        if self.options.flip or self.options.scales != (1,):
            self.network.require_probabilities("--flip or --scales")

    def maps(self, image: Array) -> Parts:
        """All of the network's maps, in parts that cover a C×H×W image at its own size, each pixel once."""
        scaled, views = self._views(image)
        enlarge = Resize(_size(scaled), _size(image))
        tile, context = self._tiling([image, scaled, *views], max(map(_size, views), key=math.prod))
        batches = [view[None] for view in views]
        for region in self._plan(enlarge, tile):
            maps = self._averaged(batches, enlarge.source, enlarge.needs(region), context)
            yield from _strips(maps[0], enlarge, region)

    def blocks(self, image: Array) -> Iterator[Block]:
        """The classes' logits among the `maps`."""
        return (Block(region, maps[: len(self.spec.classes)]) for region, maps in self.maps(image))

    def calibrated(self, logits: Array) -> Array:
        """…×K×h×w logits without the offsets of `tune`, which move the decision and not the probabilities."""
        return logits - self._offsets(logits) if self.network.offsets else logits

    def batch_size(self, size: Size) -> int:
        """How many images of that size `maps_of_each` may get. Only a GPU gains from several."""
        if (room := self._gpu_bytes()) is None or self.options.tile:
            return 1
        view = scaled_size(*scaled_size(*size, self.spec.scale), max(1, *self.options.scales))
        fitting = room // (self._bytes_per_pixel() * math.prod(view))
        return max(min(fitting, MAX_BATCH_PIXELS // math.prod(size), MAX_BATCH_IMAGES), 1)

    def maps_of_each(self, images: Sequence[Array]) -> list[Parts]:
        """The `maps` of tensors, which pass through the network together if they are of one size."""
        import torch

        if len(images) == 1 or len(set(map(_size, images))) > 1:
            return [self.maps(image) for image in images]
        scaled, views = zip(*map(self._views, images), strict=True)
        enlarge = Resize(_size(scaled[0]), _size(images[0]))
        (region,) = self._plan(enlarge, tile=0)
        stacks = [torch.stack(alike) for alike in zip(*views, strict=True)]
        maps = self._averaged(stacks, enlarge.source, enlarge.needs(region), self.network.reach)
        return [_strips(each, enlarge, region) for each in maps]

    def mask(self, image: Array) -> Array:
        """H×W class indices, on the CPU."""
        return self.gather(image)[0]

    def gather(
        self, image: Array, look: Callable[[Block], object] | None = None, parts: Parts | None = None
    ) -> tuple[Array, flows.ObjectMaps | None]:
        """The mask and any object maps, from the image's `parts`. `look` is shown each block's logits."""
        classes, thresholds = len(self.spec.classes), self.network.object_thresholds
        mask = like(np.empty(_size(image), np.uint8 if classes <= 256 else np.int32), image)
        values = np.empty((len(flows.MAPS) if thresholds else 0, *_size(image)), np.float16)
        for region, maps in parts or self.maps(image):
            block = Block(region, maps[:classes])
            mask[region], like(values, image)[:, *region] = block.labels(), maps[classes:]
            if look is not None:
                look(block)
        return mask, thresholds and flows.ObjectMaps(values, thresholds)

    def _offsets(self, logits: Array) -> Array:
        return constant(self.network.offsets or [0], logits)[:, None, None]

    def _views(self, image: Array) -> tuple[Array, list[Array]]:
        """The image at the model's scale, and that at each of the options' scales."""
        scaled = rescale(image, self.spec)
        return scaled, [rescale(scaled, replace(self.spec, scale=scale)) for scale in self.options.scales]

    def _bytes_per_pixel(self) -> int:
        outputs = len(self.spec.classes) + len(flows.MAPS) * bool(self.network.object_thresholds)
        return 4 * (self.network.working_floats() + LOGIT_MAPS * outputs)

    def _gpu_bytes(self) -> int | None:
        free, (least, most) = self.network.free_gpu_bytes(), GPU_BYTE_LIMITS
        return None if free is None else min(max(int(GPU_SHARE * free), least), most)

    def _tiling(self, images: list[Array], largest_view: Size) -> tuple[int, int]:
        """The side of a tile (0 for none) and of the context around it, to fit in memory beside `images`."""
        stride, tile = self.network.total_stride, self.options.tile
        context = min(self.network.reach, max(CONTEXT_PIXELS, CONTEXT_STRIDES * stride))
        if tile is not None:
            return tile, context
        held = sum({id(image): image.nbytes for image in images}.values())
        on_host = min(max(MIN_TILE_BYTES, MEMORY_BYTES - held), usable_memory() // 3)
        affordable = (self._gpu_bytes() or on_host) // self._bytes_per_pixel()
        if math.prod(largest_view) <= affordable:
            return 0, context
        side = math.isqrt(affordable)
        if self.network.windowed and self._gpu_bytes() is None:
            return max(stride, min(side, WINDOW_CELLS * stride)), WINDOW_MARGIN * stride
        # Where memory is short, as with hundreds of classes, a quarter of each pass is still kept.
        context = -(-min(context, side // 4) // stride) * stride
        return max(stride, side - 2 * context), context

    def _plan(self, enlarge: Resize, tile: int) -> list[Region]:
        """The regions of the original image that are predicted in one go."""
        height, width = enlarge.target
        rows, columns = slice(0, height), slice(0, width)
        zoom = max(self.options.scales)
        if tile == 0:
            return [(rows, columns)]
        longest, stride = int(tile / zoom * height / enlarge.source[0]), self.network.total_stride
        return list(product(split_evenly(rows, longest, stride), split_evenly(columns, longest, stride)))

    def _averaged(self, views: list[Array], size: Size, region: Region, context: int) -> Array:
        """The maps of a region at the model's scale. Several views give the log of the mean probability."""
        passes = list(product(views, [False, True] if self.options.flip else [False]))
        classes, total = len(self.spec.classes), None
        for view, flip in passes:
            shrink = Resize(_size(view), size)
            held = shrink.needs(region)
            maps = shrink.apply(self._one_pass(view, held, context, flip), held, region)
            if len(passes) == 1:
                return maps
            share = maps / len(passes)
            share[:, :classes] = softmax(self.calibrated(maps[:, :classes])) / len(passes)
            total = share if total is None else total + share
        assert total is not None
        total[:, :classes] = log(total[:, :classes].clip(min=MIN_PROBABILITY)) + self._offsets(total)
        return total

    def _one_pass(self, view: Array, region: Region, context: int, flip: bool) -> Array:
        """The network's maps for a region, which it sees with its context."""
        height, width = _size(view)
        rows, columns = region
        if flip:
            # The pooling grid starts at the mirrored image's left edge.
            columns = mirrored(columns, width)
        seen_rows = with_context(rows, height, context, self.network.total_stride)
        seen_columns = with_context(columns, width, context, self.network.total_stride)
        if flip:
            tile = mirror(view[..., seen_rows, mirrored(seen_columns, width)])
        else:
            tile = view[..., seen_rows, seen_columns]
        maps = self.network(tile)[..., relative(rows, seen_rows), relative(columns, seen_columns)]
        if flip and self.network.object_thresholds:
            maps[:, len(self.spec.classes) + flows.RIGHT] *= -1
        return mirror(maps) if flip else maps


def _strips(maps: Array, enlarge: Resize, region: Region) -> Parts:
    """A region of the original image, from maps at the model's scale."""
    (rows, columns), held = region, enlarge.needs(region)
    for strip in split_evenly(rows, BLOCK_VALUES // (len(maps) * (columns.stop - columns.start))):
        yield (strip, columns), enlarge.apply(maps, held, (strip, columns))


def _size(image: Array) -> Size:
    return image.shape[-2], image.shape[-1]
