"""Small generated files."""

import json
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from segcli.config.data import DataConfig
from segcli.data import as_picture, decode, decoding_for, model_input, open_dataset
from segcli.errors import UserError

H, W = 24, 32


def photo(seed=0, size=(H, W)):
    return np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)


def stripes(values, size=(H, W), dtype=np.uint8):
    """Upright stripes of values or colours, with a corner of the last so that flips show."""
    places = np.tile(np.arange(size[1]) * len(values) // size[1], (size[0], 1))
    places[:2, :2] = len(values) - 1
    return np.array(values, dtype)[places]


def paletted(indices, colors):
    image = Image.fromarray(indices)
    image.putpalette([part for color in colors for part in color])
    return image


def save(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict | list):
        content = json.dumps(content)
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif isinstance(content, Image.Image):
        content.save(path, **options)
    elif path.suffix in (".tif", ".tiff"):
        tifffile.imwrite(path, content, **options)
    else:
        Image.fromarray(content).save(path, **options)
    return path


def photo_for(name):
    return photo(zlib.crc32(name.encode()))


def write_pairs(root, masks, images=None, suffix=".png", image_suffix=".png"):
    for index, mask in enumerate(masks):
        size = mask.size[::-1] if isinstance(mask, Image.Image) else mask.shape[:2]
        save(root / f"images/{index:03}{image_suffix}", images[index] if images else photo(index, size))
        save(root / f"masks/{index:03}{suffix}", mask)
    return root


def read(root, spec=None, **settings):
    """Opens the folder, and makes sure that what loads is what the scan counted."""
    dataset = open_dataset(DataConfig(root=str(root), **settings), spec)
    whole = dataset.everything
    for index in range(min(len(whole), 8)):
        pixels, mask = whole.samples[index].arrays(dataset.spec)
        counts = np.bincount(mask.ravel() + 1, minlength=len(dataset.spec.classes) + 1)
        assert counts.tolist() == [whole.ignored[index], *whole.class_pixels[index]]
        assert pixels.shape == (*whole.sizes[index], dataset.spec.channels)
    return dataset


def refusal(root, spec=None, **settings):
    with pytest.raises(UserError) as caught:
        open_dataset(DataConfig(root=str(root), **settings), spec)
    return str(caught.value)


def read_image(path, spec):
    return torch.from_numpy(model_input(decode(path, decoding_for(spec)), spec, path)[0])


def conform(image, spec):
    return torch.from_numpy(model_input(as_picture(image, spec), spec, "The image")[0])


def mask_of(dataset, index=0):
    return dataset.everything.load(index)[1].numpy()


def image_of(dataset, index=0):
    return dataset.everything.load(index)[0].permute(1, 2, 0).numpy()


def assert_stripes(dataset, classes, index=0):
    np.testing.assert_array_equal(
        mask_of(dataset, index), stripes(classes, dataset.everything.sizes[index], np.int16)
    )


def block(left=2, top=2, side=10, value=1, dtype=np.uint8):
    mask = np.zeros((H, W), dtype)
    mask[top : top + side, left : left + side] = value
    return mask


def pixels_of(dataset):
    """Each class's pixels over all splits, and the ignored ones under None."""
    counts = dict(zip(dataset.spec.classes, dataset.everything.class_pixels.sum(0).tolist(), strict=True))
    ignored = int(dataset.everything.ignored.sum())
    return counts | ({None: ignored} if ignored else {})


def write_photos(root, count=2, folder="images"):
    for index in range(count):
        save(root / folder / f"p{index}.png", photo(index))
    return root


def said(lines, *words):
    return any(all(word in line for word in words) for line in lines)


def sizes(dataset):
    return {name: len(split) for name, split in dataset.splits.items()}
