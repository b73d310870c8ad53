"""GeoJSON in pixels, as QuPath writes it, or in map coordinates, as GIS programs do."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from segcli.data.formats import records
from segcli.data.formats.attributes import class_of
from segcli.data.formats.painting import Document, Drawn, Options, Shapes, one_image
from segcli.data.formats.records import MalformedError, Size, UnusableError, geometry, record
from segcli.data.io import seals
from segcli.data.io.decoding import Decoding
from segcli.data.io.georeference import Georeference, georeference, world_file
from segcli.data.io.text import read_json

SIGN = re.compile(r'"type"\s*:\s*"Feature(Collection)?"|"features"\s*:\s*\[')
_MARGIN = 64


class Layer(NamedTuple):
    """The features of one file."""

    index: Any
    """A shapely STRtree of their geometries."""
    properties: list[dict[str, Any]]
    crs: str | None
    seal: seals.Seal | None


def _load(path: str) -> tuple[Any, list[dict[str, Any]]]:
    """The file with the features that have a geometry, and their properties."""
    raw = read_json(path)
    if not isinstance(raw, dict) or "features" not in raw:
        raw = {**raw, "features": [raw]} if isinstance(raw, dict) else {"features": raw}
    file = geometry(raw, features=list, crs={}, segcli=None)
    file.features = [each for each in file.features if geometry(each, geometry={}, properties={}).geometry]
    file.crs = record(file.crs.get("properties"), name=str).name if file.crs else None
    return file, [_edited(feature.get("properties") or {}) for feature in file.features]


def _edited(properties: dict[str, Any]) -> dict[str, Any]:
    """segcli writes QuPath's `classification` and a plain `class`. A GIS edits the second."""
    stated = properties.get("classification", "")
    if properties.get("class") and (not isinstance(stated, str) or stated.startswith("{")):
        return properties | {"classification": properties["class"]}
    return properties


def _figure(stated: dict[str, Any]) -> Any:
    import shapely.geometry

    plane = record(geometry(stated, type=str, plane={}).plane, z=0, t=0)  # QuPath's.
    if plane.z or plane.t:
        raise UnusableError("holds the shapes of a stack. Save each slice, and its shapes, as its own file.")
    try:
        return shapely.geometry.shape(stated)
    except (shapely.errors.ShapelyError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise MalformedError(f"a geometry is damaged: {error}") from None


@lru_cache(maxsize=8)
def _layer(path: str, modified: int) -> Layer:
    """Cached, since one file may label thousands of tiles."""
    import shapely

    file, properties = _load(path)
    index = shapely.STRtree([_figure(feature["geometry"]) for feature in file.features])
    seal = None if file.segcli is None else records.seal_of(file.segcli, digest(file.features))
    return Layer(index, properties, file.crs, seal)


def digest(features: list[dict[str, Any]]) -> str:
    import shapely

    return seals.shapes_digest(
        (
            " ".join(class_of(feature.get("properties") or {}, key) for key in ("classification", "class")),
            shapely.get_coordinates(_figure(feature["geometry"])),
        )
        for feature in features
    )


@lru_cache(maxsize=8)
def _projection(source: str, target: str) -> Any:
    import pyproj

    try:
        return pyproj.Transformer.from_crs(source, target, always_xy=True)
    except pyproj.exceptions.ProjError:
        raise MalformedError(f"cannot convert from {source} to the image's system") from None


def _on_map(layer: Layer, place: Georeference, size: Size) -> dict[int, Any]:
    """The features that touch the image, in its pixels."""
    import shapely

    # Without a `crs`, the standard says degrees, but many files are in their image's own system.
    in_degrees = (np.abs(shapely.bounds(layer.index.geometries[:1])) <= 360).all()
    crs = layer.crs or ("OGC:CRS84" if in_degrees else None)
    projection = _projection(crs, place.crs) if crs and place.crs else None
    to_pixels = np.linalg.inv(place.to_map)

    def project(points: np.ndarray, direction: str) -> np.ndarray:
        return np.stack(projection.transform(*points.T, direction=direction), 1) if projection else points

    corners = records.box_corners(0, 0, size[1], size[0])
    outline = project(corners @ place.to_map[:2, :2].T + place.to_map[:2, 2], "INVERSE")
    return {
        number: shapely.transform(
            layer.index.geometries[number],
            lambda points: project(points, "FORWARD") @ to_pixels[:2, :2].T + to_pixels[:2, 2],
        )
        for number in sorted(layer.index.query(shapely.box(*outline.min(0), *outline.max(0))))
    }


def draw(placement: tuple[str, str, bool], size: Size, how: Decoding) -> Iterator[Drawn]:
    import shapely

    path, image, own = placement
    layer, place = _layer(path, Path(path).stat().st_mtime_ns), georeference(image)
    if layer.seal is not None:
        yield layer.seal
    placed = _on_map(layer, place, size) if place else {}
    frame = (-_MARGIN, -_MARGIN, size[1] + _MARGIN, size[0] + _MARGIN)
    figures = {number: shapely.clip_by_rect(figure, *frame) for number, figure in placed.items()}
    if own and not placed and layer.properties:
        bounds = shapely.total_bounds(layer.index.geometries)
        # In degrees, all of an image's objects would lie within one pixel.
        if layer.crs or (bounds[2:] - bounds[:2]).max() < 1 or bounds[:2].max() > 10 * max(size):
            cause = "lies elsewhere on the map" if place else "has no GeoTIFF tags or world file"
            raise UnusableError(
                f"is in map coordinates, but {image} {cause}. "
                "Use the georeferenced image that it was drawn on."
            )
        figures = dict(enumerate(layer.index.geometries))
    for number, figure in figures.items():
        for shape in records.shapes_of(figure):
            yield replace(shape, group=number, attributes=layer.properties[number], may_overhang=bool(placed))


def sidecars(image: str) -> list[str]:
    """The files that may give an image its place on the map."""
    return [file for file in (world_file(image), f"{image}.aux.xml") if file and Path(file).is_file()]


def laid_over(labels: Shapes, image: str, own: bool) -> Shapes:
    """A file's shapes on one image. Unless it is the image's `own`, they may all lie elsewhere on the map."""
    files = (labels.files[0], *sidecars(image))
    return replace(labels, files=files, record=(files[0], image, own), settings=str(own))


def read(path: str, options: Options) -> Document:
    file, attributes = _load(path)
    untouched = file.segcli is not None and records.seal_of(file.segcli, digest(file.features)).untouched
    return one_image(draw, path, options, attributes=attributes, untouched=untouched)
