"""Segments an image with an exported model, without segcli.

    pip install onnxruntime numpy pillow
    python segment.py model.onnx photo.jpg mask.png

It takes any ONNX export for 8-bit grey or RGB images, with up to 256 classes. A file that was
exported with --size takes only images of that size.
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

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
pixels = np.atleast_3d(np.asarray(photo.convert("L" if channels == 1 else "RGB"), np.float32))
(output,) = session.run(None, {"image": pixels.transpose(2, 0, 1)[None]})
mask = output[0] if session.get_outputs()[0].name == "mask" else output[0].argmax(0)

picture = Image.fromarray(mask.astype(np.uint8))
picture.putpalette(np.array(colors, np.uint8).tobytes())
picture.save(mask_file)
for index, count in zip(*np.unique(mask, return_counts=True), strict=True):
    print(f"{count / mask.size:6.1%}  {classes[index]}")
