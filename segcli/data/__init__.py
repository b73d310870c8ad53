"""The one door to reading data. `layouts` finds which files belong together, `formats` reads their shapes,
`classes` decides what labels mean, and `io` turns files into pixels."""

from segcli.data.classes.colors import default_color
from segcli.data.classes.masks import read_mask
from segcli.data.classes.names import background_of, class_names, match_classes
from segcli.data.classes.tables import is_background
from segcli.data.dataset import Dataset, inspect, open_dataset, with_list, write_list
from segcli.data.formats.imagej import add_seal
from segcli.data.io import seals
from segcli.data.io.bands import bands_of, transparent_pixels, valid_pixels
from segcli.data.io.decoding import IMAGE_SUFFIXES, NODATA_TAG, SOFTWARE, Decoding, Picture, decode
from segcli.data.io.facts import image_facts
from segcli.data.io.frames import VIDEO_SUFFIXES, frames
from segcli.data.io.georeference import Georeference, georeference, world_file
from segcli.data.io.images import (
    as_picture,
    decoding_for,
    model_input,
    rescale,
    rescale_mask,
    scaled_size,
)
from segcli.data.io.pixel_size import (
    METRES,
    NUMBER,
    PIXELS,
    PixelSize,
    known_unit,
    parse_pixel_size,
    pixel_size_of,
    stated_in_tiff,
)
from segcli.data.io.seals import CLASSES_HEADER
from segcli.data.layouts.search import NoLabelsError, find_pairs
from segcli.data.layouts.tree import Tree
from segcli.data.layouts.words import split_of
from segcli.data.learnt import among, learnt_from
from segcli.data.loading import MemoryBudget, Split
from segcli.data.lookalikes import near_duplicates
from segcli.data.notes import Notes
from segcli.data.painted import MAX_OBJECTS, Painted, read_header
from segcli.data.samples import Sample
from segcli.data.scan import scan_samples
from segcli.data.spec import IGNORE, DataSpec, LabelRules, Learnt, color_label
from segcli.data.summary import object_count, summary
from segcli.data.tiles import SEARCH_STEP, TiledImage, TiledMask
from segcli.data.unlabelled import unlabelled_samples

__all__ = [
    "CLASSES_HEADER",
    "IGNORE",
    "IMAGE_SUFFIXES",
    "MAX_OBJECTS",
    "METRES",
    "NODATA_TAG",
    "NUMBER",
    "PIXELS",
    "SEARCH_STEP",
    "SOFTWARE",
    "VIDEO_SUFFIXES",
    "DataSpec",
    "Dataset",
    "Decoding",
    "Georeference",
    "LabelRules",
    "Learnt",
    "MemoryBudget",
    "NoLabelsError",
    "Notes",
    "Painted",
    "Picture",
    "PixelSize",
    "Sample",
    "Split",
    "TiledImage",
    "TiledMask",
    "Tree",
    "add_seal",
    "among",
    "as_picture",
    "background_of",
    "bands_of",
    "class_names",
    "color_label",
    "decode",
    "decoding_for",
    "default_color",
    "find_pairs",
    "frames",
    "georeference",
    "image_facts",
    "inspect",
    "is_background",
    "known_unit",
    "learnt_from",
    "match_classes",
    "model_input",
    "near_duplicates",
    "object_count",
    "open_dataset",
    "parse_pixel_size",
    "pixel_size_of",
    "read_header",
    "read_mask",
    "rescale",
    "rescale_mask",
    "scaled_size",
    "scan_samples",
    "seals",
    "split_of",
    "stated_in_tiff",
    "summary",
    "transparent_pixels",
    "unlabelled_samples",
    "valid_pixels",
    "with_list",
    "world_file",
    "write_list",
]
