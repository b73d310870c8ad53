"""Prediction from Python."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from segcli import checkpoint, devices, onnx_file
from segcli.errors import UserError
from segcli.files import expand_home
from segcli.objects import ObjectRules
from segcli.prediction.answers import answer
from segcli.prediction.inputs import Input, read_input
from segcli.prediction.network import Network
from segcli.prediction.segmenter import Options, Segmenter
from segcli.prediction.unfamiliar import unlike_training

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
    ) -> Self:
        """Open a run folder, a checkpoint or an ONNX export, with the options of `segcli predict`."""
        return cls(open_model(expand_home(path), device, Options(tile, flip, tuple(scales))))

    def predict(self, image: ImageLike, *, no_data: int | None = None) -> NDArray[np.integer]:
        """H×W class indices for a path, a PIL image, or an H×W×C or H×W array of values as stored.

        With `no_data`, pixels that are transparent or hold no data get that value in place of a class.
        """
        read = self._read(image)
        mask = self._segmenter.mask(read.pixels).numpy()
        if no_data is None:
            return mask
        missing = False if read.no_data is None else read.no_data
        return np.where(missing, np.array([no_data], np.min_scalar_type(no_data)), mask)

    def probabilities(self, image: ImageLike) -> NDArray[np.float32]:
        """K×H×W class probabilities. Unlike a mask, these take much memory for a large image."""
        self._segmenter.network.require_probabilities("probabilities()")
        pixels = self._read(image).pixels
        probabilities = torch.empty(len(self.classes), *pixels.shape[1:])
        for (rows, columns), logits in self._segmenter.blocks(pixels):
            probabilities[:, rows, columns] = logits.softmax(0)
        return probabilities.numpy()

    def objects(
        self,
        image: ImageLike,
        *,
        pixel_size: str | None = None,
        min_area: str | float | None = None,
        split_touching: bool = False,
    ) -> list[dict[str, Any]]:
        """A record for each object, with the columns of `segcli predict --objects`."""
        from segcli.objects.measuring import survey

        rules, read = ObjectRules.parse(pixel_size, min_area, split_touching), self._read(image)
        file = expand_home(image) if isinstance(image, str | PathLike) else None
        finder = rules.finder(file)
        mask, confidence = answer(self._segmenter, read, with_confidence=True)
        found = survey(mask, confidence, self._segmenter.spec, finder)
        return [{"image": file and str(file), **record} for each in found for record in each.records()]

    def unlike_training(self, image: ImageLike) -> str | None:
        """How the image differs from the training images, such as "darker, smoother", or None."""
        return unlike_training(self._read(image).pixels, self._segmenter.spec)

    def _read(self, image: ImageLike) -> Input:
        source = expand_home(image) if isinstance(image, str | PathLike) else image
        return read_input(source, self._segmenter.spec)


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def open_model(path: Path, device: str, options: Options) -> Segmenter:
    """A run folder, a checkpoint or an ONNX export, ready to predict."""
    if is_onnx(path):
        return from_onnx(onnx_file.load(path), device, options)
    return from_checkpoint(checkpoint.load(path), device, options)


def from_checkpoint(loaded: checkpoint.Checkpoint, device: str, options: Options) -> Segmenter:
    chosen = devices.pick(device)
    return Segmenter(Network.from_model(loaded.model.to(chosen), chosen), loaded.spec, options)


def from_onnx(model: onnx_file.OnnxModel, device: str, options: Options) -> Segmenter:
    if device not in ("auto", "cpu"):
        raise UserError(f"{model.path} runs on the CPU only. For device={device}, use its checkpoint.")
    if model.size is not None:
        if options.tile or options.scales != (1,):
            raise UserError(
                f"{model.path} takes one image size, so it cannot tile or scale. Export it without --size."
            )
        options = Options(0, options.flip)
    geometry = model.geometry
    network = Network(model, geometry.total_stride, geometry.reach, torch.device("cpu"), model.width)
    network = replace(network, mask_file=model.path if model.output == onnx_file.MASK else None)
    return Segmenter(network, model.spec, options)
