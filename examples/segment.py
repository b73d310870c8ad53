"""Segments an image with an exported model, without segcli.

    pip install onnxruntime numpy pillow scipy
    python segment.py model.onnx photo.jpg mask.png

It takes any ONNX export for 8-bit grey or RGB images, with up to 256 classes. A file that was
exported with --size takes only images of that size. If the model tells objects apart, the
PNG holds their numbers.
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def find_objects(foreground: np.ndarray, maps: np.ndarray, contact: float, centre: float) -> np.ndarray:
    """Numbers the objects as segcli does, from the output `objects` and the model's two thresholds."""
    from scipy import ndimage, sparse, special

    # Each pixel steps to the neighbour that it points at. Paths that end side by side share a basin.
    inside, flow = np.pad(foreground, 1), np.pad(maps[:2], [(0, 0), (1, 1), (1, 1)])
    down, right = np.sign(flow).astype(int) * (np.abs(flow) > np.sin(np.pi / 8) * np.hypot(*flow))
    places = np.arange(inside.size).reshape(inside.shape)
    ends = places + down * inside.shape[1] + right
    ends = np.where(inside.flat[ends], ends, places)
    for _ in range(9):
        ends = ends.flat[ends]
    sinks = ndimage.label(np.isin(places, ends[inside]), np.ones((3, 3)))[0]
    numbers = (sinks.flat[ends] * inside)[1:-1, 1:-1]

    # Basins are joined unless there is a contact along their border, the weakest borders first.
    contacts, centres = special.expit(maps[2:])
    places = np.arange(numbers.size).reshape(numbers.shape)
    sides = np.array([np.append(places[1:], places[:, 1:]), np.append(places[:-1], places[:, :-1])])
    for level in np.linspace(0, contact, 5)[1:]:
        pairs, shape = np.sort(numbers.flat[sides], 0), (numbers.max() + 1,) * 2
        border = (pairs[0] > 0) & (pairs[0] != pairs[1])
        excess = contacts.flat[sides[:, border]].mean(0) - level
        weak = sparse.csr_array((excess, pairs[:, border]), shape) < 0
        numbers = sparse.csgraph.connected_components(weak, directed=False)[1][numbers]
    kept = np.isin(np.arange(numbers.max() + 1), numbers[foreground & (centres >= centre)])
    return (kept.cumsum() * kept)[numbers]


if len(sys.argv) != 4:
    sys.exit("usage: python segment.py MODEL.onnx IMAGE MASK.png")
model_file, image_file, mask_file = sys.argv[1:]

session = onnxruntime.InferenceSession(model_file, providers=["CPUExecutionProvider"])
metadata = session.get_modelmeta().custom_metadata_map
classes, colors = json.loads(metadata["classes"]), json.loads(metadata["colors"])
channels = session.get_inputs()[0].shape[1]

photo = ImageOps.exif_transpose(Image.open(image_file))
if channels not in (1, 3) or photo.mode.startswith(("I", "F")) or len(classes) > 256:
    sys.exit("This example reads 8-bit grey or RGB images, and writes up to 256 classes.")

# The input is 1×C×H×W, with the values as stored. The model normalises them itself.
bands = json.loads(metadata["segcli.spec"]).get("bands")  # Those of `data.bands`, counted from 1.
mode = "RGBA" if bands else "L" if channels == 1 else "RGB"
pixels = np.atleast_3d(np.asarray(photo.convert(mode), np.float32))
pixels = pixels[..., np.subtract(bands, 1)] if bands else pixels
output, *maps = session.run(None, {"image": pixels.transpose(2, 0, 1)[None]})
mask = output[0] if session.get_outputs()[0].name == "mask" else output[0].argmax(0)

if maps:
    foreground = mask != json.loads(metadata["background"])
    numbers = find_objects(foreground, maps[0][0], **json.loads(metadata["object_thresholds"]))
    if numbers.max() > 65535:
        sys.exit("A PNG holds up to 65,535 objects.")
    Image.fromarray(numbers.astype(np.uint16)).save(mask_file)
    print(numbers.max(), "objects")
    sys.exit()

picture = Image.fromarray(mask.astype(np.uint8))
picture.putpalette(np.array(colors, np.uint8).tobytes())
picture.save(mask_file)
for index, count in zip(*np.unique(mask, return_counts=True), strict=True):
    print(f"{count / mask.size:6.1%}  {classes[index]}")
