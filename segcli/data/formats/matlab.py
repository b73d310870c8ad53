"""MATLAB files that label one image, as those of BSDS, SBD, CoNSeP and Lizard do."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from segcli.data.classes.masks import RawMask
from segcli.data.formats import records
from segcli.data.formats.painting import Drawn
from segcli.data.formats.records import MalformedError, Patch, Size, UnusableError, typed
from segcli.data.io.decoding import Decoding
from segcli.wording import some


def _arrays(value: Any, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Those within structs and cells, each with the name of its field."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _arrays(inner, key)
    elif isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        for inner in value:
            yield from _arrays(inner, name)
    elif isinstance(value, np.ndarray | int | float):
        yield name, np.atleast_1d(value)


def draw(path: str, size: Size, how: Decoding) -> Iterator[Drawn]:
    from scipy.io import loadmat

    try:
        variables = loadmat(path, simplify_cells=True)
    except NotImplementedError:
        raise UnusableError("is in MATLAB's format 7.3. Save it with -v7, or as a PNG mask.") from None
    except Exception as error:  # SciPy has no one exception for damage.
        raise MalformedError(error) from None
    arrays = list(_arrays(variables))
    named = dict(reversed(arrays))
    if "inst_map" in named:
        numbers = records.label_map(named["inst_map"], size)
        classes = _classes(named, numbers)
        yield from [RawMask(numbers, numbered=True)] if classes is None else _objects(numbers, classes)
        return
    planes = [(name, array) for name, array in arrays if array.ndim > 1]
    maps = [array for name, array in planes if name == "Segmentation"]
    maps = maps or [array for _, array in planes if len(planes) == 1 or array.shape == size]
    if not maps or (len(maps) > 1 and "Segmentation" not in named):
        raise UnusableError(
            f"holds {some(named, 8) or 'no array'}. Name the array of labels `Segmentation`, "
            "or `inst_map` if it numbers objects."
        )
    remarks = {"Of several annotators' segmentations, the first is used": 0} if len(maps) > 1 else {}
    yield RawMask(records.label_map(maps[0], size), remarks=remarks)


def _objects(numbers: np.ndarray, classes: dict[int, str]) -> Iterator[Patch]:
    from scipy.ndimage import find_objects

    values = np.union1d(numbers, [0])
    dense = np.searchsorted(values, numbers)
    for index, box in enumerate(find_objects(dense), 1):
        name = classes.get(int(values[index]), "unclassified")
        yield Patch(name, dense[box] == index, box[0].start, box[1].start)


def _classes(named: dict[str, np.ndarray], numbers: np.ndarray) -> dict[int, str] | None:
    if "type_map" in named:
        ids, first = np.unique(numbers, return_index=True)
        kinds = records.label_map(named["type_map"], numbers.shape).ravel()[first]
    elif (listed := named.get("inst_type", named.get("class"))) is not None:
        kinds = listed.ravel()
        ids = named.get("id", np.arange(1, len(kinds) + 1)).ravel()
    else:
        return None
    pairs = zip(ids.tolist(), kinds.tolist(), strict=False)
    return {typed(int, number, "id"): f"class {typed(int, kind, 'class')}" for number, kind in pairs}
