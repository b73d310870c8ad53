"""The one door to reading data. `layouts` finds which files belong together, `formats` reads their shapes,
`classes` decides what labels mean, and `io` turns files into pixels."""

# ruff: noqa: F401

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
from segcli.data.io.images import as_picture, decoding_for, model_input, rescale, rescale_mask, scaled_size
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
