"""Reads labelled folders in three steps: `formats` and `pairing` find the pairs, `labels` decides what
their values mean, and `decoding` turns files into pixels."""

from segcli.data.dataset import open_dataset
from segcli.data.decoding import IMAGE_SUFFIXES
from segcli.data.display import overlay, to_display
from segcli.data.images import conform, read_image, rescale
from segcli.data.masks import read_mask
from segcli.data.spec import IGNORE, DataSpec
from segcli.data.split import Dataset, Split

__all__ = [
    "IGNORE",
    "IMAGE_SUFFIXES",
    "DataSpec",
    "Dataset",
    "Split",
    "conform",
    "open_dataset",
    "overlay",
    "read_image",
    "read_mask",
    "rescale",
    "to_display",
]
