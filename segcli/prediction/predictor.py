"""Prediction from Python."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from segcli import onnx_file
from segcli.config.data import DataConfig
from segcli.data import DataSpec
from segcli.errors import UserError
from segcli.files import expand_home
from segcli.objects import ObjectRules, find_objects
from segcli.prediction.answers import answer
from segcli.prediction.inputs import Input, read_input
from segcli.prediction.network import Network
from segcli.prediction.regions import Region
from segcli.prediction.segmenter import Options, Segmenter
from segcli.prediction.unfamiliar import unlike_training

if TYPE_CHECKING:
    from segcli.checkpoint import Checkpoint

ImageLike = str | PathLike[str] | Image.Image | NDArray[Any]


class Predictor:
    """A trained model that reads images as its training did, and tiles large ones."""

    def __init__(self, segmenter: Segmenter) -> None:
        self._segmenter = segmenter
        self.classes = list(segmenter.spec.classes)
        self.colors = list(segmenter.spec.colors)

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        *,
        device: str = "auto",
        tile: int | None = None,
        flip: bool = False,
        scales: Sequence[float] = (1.0,),
        bands: int | Sequence[int] | None = None,
    ) -> Self:
        """Open a run folder, a checkpoint or an ONNX export, with the options of `segcli predict`."""
        segmenter = open_model(expand_home(path), device, Options(tile, flip, tuple(scales)))
        return cls(segmenter if bands is None else with_bands(segmenter, np.ravel(bands).tolist()))

    def predict(self, image: ImageLike, *, no_data: int | None = None) -> NDArray[np.integer]:
        """H×W class indices for a path, a PIL image, or an H×W×C or H×W array of values as stored.

        Pixels without data get a value that is no class: `no_data`, or else 255, or 65535 in int32.
        """
        read = self._read(image)
        mask = answer(self._segmenter, read).mask
        mask = mask.astype(np.int32) if mask.itemsize > 1 else mask
        if no_data is None:
            return mask
        missing = False if read.no_data is None else read.no_data
        return np.where(missing, np.array([no_data], np.min_scalar_type(no_data)), mask)

    def probabilities(self, image: ImageLike) -> NDArray[np.float32]:
        """K×H×W class probabilities, NaN without data. Those of a large image take much memory."""
        self._segmenter.network.require_probabilities("probabilities()")
        read = self._read(image)
        probabilities = np.empty((len(self.classes), *read.array.shape[1:]), np.float32)

        def keep(region: Region, values: np.ndarray) -> None:
            probabilities[:, *region] = values

        answer(self._segmenter, read, take_probabilities=keep)
        return probabilities

    def objects(
        self,
        image: ImageLike,
        *,
        pixel_size: str | None = None,
        min_area: str | float | None = None,
        split_touching: bool = False,
    ) -> list[dict[str, Any]]:
        """A record for each object, with the columns of `segcli predict --objects`."""
        from segcli.objects.measuring import measure

        rules, read = ObjectRules.parse(pixel_size, min_area, split_touching), self._read(image)
        file = expand_home(image) if isinstance(image, str | PathLike) else None
        finder, spec = rules.finder(file), self._segmenter.spec
        mask, confidence, maps = answer(self._segmenter, read, with_confidence=True)
        objects = find_objects(mask, spec, finder, maps)
        measured = measure(objects, spec, finder.pixel, confidence, read.bands)
        return [{"image": file and str(file), **record} for record in measured.records()]

    def numbers(self, image: ImageLike) -> NDArray[np.integer]:
        """H×W: each object's pixels hold its number, as in `objects` without options, and all others 0."""
        mask, _, maps = answer(self._segmenter, self._read(image))
        return find_objects(mask, self._segmenter.spec, ObjectRules().finder(None), maps).numbers

    def unlike_training(self, image: ImageLike) -> str | None:
        """How the image differs from the training images, such as "darker, smoother", or None."""
        return unlike_training(self._read(image).array, self._segmenter.spec)

    def _read(self, image: ImageLike) -> Input:
        source = expand_home(image) if isinstance(image, str | PathLike) else image
        return read_input(source, self._segmenter.spec)


def with_bands(segmenter: Segmenter, bands: Any) -> Segmenter:
    """The model sees these of each file's bands, given as for `data.bands`."""
    return replace(segmenter, spec=segmenter.spec.with_bands(DataConfig(bands=str(bands)).band_numbers))


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def open_model(path: Path, device: str, options: Options) -> Segmenter:
    """A run folder, a checkpoint or an ONNX export."""
    if is_onnx(path):
        return from_onnx(onnx_file.load(path), device, options)
    from segcli import checkpoint

    return from_checkpoint(checkpoint.load(path), device, options)


def from_checkpoint(loaded: "Checkpoint", device: str, options: Options) -> Segmenter:
    from segcli import devices

    chosen = devices.pick(device)
    if chosen.type == "cpu" and loaded.config.train.precision == "auto":
        loaded.model.prefer_16_bits(bfloat16=False)
    network = Network.from_model(loaded.model.to(chosen), chosen)
    return Segmenter(replace(network, offsets=_offsets(loaded.thresholds, loaded.spec)), loaded.spec, options)


def from_onnx(model: onnx_file.OnnxModel, device: str, options: Options) -> Segmenter:
    if device not in ("auto", "cpu"):
        raise UserError(f"{model.path} runs on the CPU only. For device={device}, use its checkpoint.")
    if model.size is not None:
        if options.tile or options.scales != (1,):
            raise UserError(
                f"{model.path} takes one image size, so it cannot tile or scale. Export it without --size."
            )
        options = Options(0, options.flip)
    network = Network(
        model.logits,
        model.total_stride,
        model.reach,
        "cpu",
        model.width,
        windowed=model.windowed,
        offsets=_offsets(model.thresholds, model.spec),
        object_thresholds=model.object_thresholds,
        takes_numpy=True,
        mask_file=model.path if model.output == onnx_file.MASK else None,
    )
    return Segmenter(network, model.spec, options)


def _offsets(thresholds: Mapping[str, float], spec: DataSpec) -> tuple[float, ...]:
    """`tune` builds a threshold into its class's bias by subtracting the threshold's logit."""
    return tuple(math.log(1 / thresholds.get(name, 0.5) - 1) for name in spec.classes) if thresholds else ()
