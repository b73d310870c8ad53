"""GeoJSON in pixels, as QuPath writes it, or in map coordinates, as GIS programs do."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.formats import painting
from segcli.data.formats.attributes import class_attribute, class_of
from segcli.data.io import seals
from segcli.data.io.decoding import Decoding
from segcli.data.io.georeference import Georeference, georeference, world_file
from segcli.data.io.text import read_json
from segcli.data.layouts.class_files import class_in
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.keys import match_to_images
from segcli.data.layouts.tree import Tree, selects
from segcli.data.layouts.words import split_of
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.wording import counted, some

SIGN = re.compile(r'"type"\s*:\s*"Feature(Collection)?"|"features"\s*:\s*\[')
_MARGIN = 64


@dataclass(frozen=True)
class Layer:
    """The features of one file."""

    index: Any
    """A shapely STRtree of their geometries."""
    properties: list[dict[str, Any]]
    crs: str | None
    seal: seals.Seal | None


def _features(document: Any) -> list[dict[str, Any]]:
    features = document if isinstance(document, list) else document.get("features", [document])
    return [feature for feature in features if feature["geometry"]]


@lru_cache(maxsize=8)
def _layer(path: str, modified: int) -> Layer:
    """Cached, since one file may label thousands of tiles."""
    import shapely.geometry

    document = read_json(path)
    features = _features(document)
    try:
        index = shapely.STRtree([shapely.geometry.shape(feature["geometry"]) for feature in features])
    except shapely.errors.ShapelyError as error:
        raise ValueError(error) from None
    crs = (
        document["crs"]["properties"]["name"] if isinstance(document, dict) and document.get("crs") else None
    )
    is_sealed = isinstance(document, dict) and seals.KEY in document
    seal = seals.Seal.read(document[seals.KEY], digest(features)) if is_sealed else None
    return Layer(index, [feature.get("properties") or {} for feature in features], crs, seal)


def digest(features: list[dict[str, Any]]) -> str:
    import shapely.geometry

    return seals.shapes_digest(
        (
            " ".join(class_of(feature.get("properties") or {}, key) for key in ("classification", "class")),
            shapely.get_coordinates(shapely.geometry.shape(feature["geometry"])),
        )
        for feature in features
    )


@lru_cache(maxsize=8)
def _projection(source: str, target: int) -> Any:
    import pyproj

    try:
        return pyproj.Transformer.from_crs(source, target, always_xy=True)
    except pyproj.exceptions.ProjError:
        raise ValueError(f"cannot convert from {source} to the image's EPSG:{target}") from None


def _on_map(layer: Layer, place: Georeference, size: painting.Size) -> dict[int, Any]:
    """The features that touch the image, in its pixels."""
    import shapely

    # Without a `crs`, the standard says degrees, but many files are in their image's own system.
    in_degrees = (np.abs(shapely.bounds(layer.index.geometries[:1])) <= 360).all()
    crs = layer.crs or ("OGC:CRS84" if in_degrees else None)
    projection = _projection(crs, place.epsg) if crs and place.epsg else None
    to_pixels = np.linalg.inv(place.to_map)

    def project(points: np.ndarray, direction: str) -> np.ndarray:
        return np.stack(projection.transform(*points.T, direction=direction), 1) if projection else points

    corners = np.reshape(painting.box_corners(0, 0, size[1], size[0]), (4, 2))
    outline = project(corners @ place.to_map[:2, :2].T + place.to_map[:2, 2], "INVERSE")
    return {
        number: shapely.transform(
            layer.index.geometries[number],
            lambda points: project(points, "FORWARD") @ to_pixels[:2, :2].T + to_pixels[:2, 2],
        )
        for number in sorted(layer.index.query(shapely.box(*outline.min(0), *outline.max(0))))
    }


def draw(
    record: tuple[dict[str, str], str, str | None, bool], size: painting.Size, how: Decoding
) -> Iterator[painting.Patch | seals.Seal]:
    """`record` is each file's class, the image, the class's attribute, and whether the files are its own."""
    import shapely

    classes, image, attribute, own = record
    place = georeference(image)
    for path, file_class in classes.items():
        layer = _layer(path, Path(path).stat().st_mtime_ns)
        if layer.seal is not None and len(classes) == 1:
            yield layer.seal
        placed = _on_map(layer, place, size) if place else {}
        frame = (-_MARGIN, -_MARGIN, size[1] + _MARGIN, size[0] + _MARGIN)
        shapes = {number: shapely.clip_by_rect(shape, *frame) for number, shape in placed.items()}
        if own and not placed and layer.properties:
            bounds = shapely.total_bounds(layer.index.geometries)
            # In degrees, all of an image's objects would lie within one pixel.
            if layer.crs or (bounds[2:] - bounds[:2]).max() < 1 or bounds[:2].max() > 10 * max(size):
                cause = "lies elsewhere on the map" if place else "has no GeoTIFF tags or world file"
                raise UserError(
                    f"{path}: is in map coordinates, but {image} {cause}. "
                    "Use the georeferenced image that it was drawn on."
                )
            shapes = dict(enumerate(layer.index.geometries))
        for number, shape in shapes.items():
            name = file_class or class_of(layer.properties[number], attribute)
            yield from (replace(patch, group=(path, number)) for patch in _patches(name, shape, size, how))


def _patches(name: str, shape: Any, size: painting.Size, how: Decoding) -> Iterator[painting.Patch]:
    import shapely

    if hasattr(shape, "geoms"):
        for part in shape.geoms:
            yield from _patches(name, part, size, how)
    elif shape.geom_type == "Polygon" and not shape.is_empty:
        holes = [shapely.get_coordinates(ring) for ring in shape.interiors]
        yield painting.polygons(name, [shapely.get_coordinates(shape.exterior)], size, how, holes)
    elif shape.geom_type == "LineString" and not shape.is_empty:
        yield painting.line(name, shapely.get_coordinates(shape), size, how)
    elif shape.geom_type == "Point" and not shape.is_empty:
        yield painting.dots(name, shape.geom_type, shapely.get_coordinates(shape), size, how)
    else:
        yield painting.left_out(shape.geom_type)


def _classes(
    tree: Tree, places: dict[str, str], choice: str, notes: Notes
) -> tuple[str | None, dict[str, str]]:
    """The attribute that names the classes, or else each file's class, if its name or folder tells one."""
    keys: dict[str, Any] = {}
    for file in places:
        with painting.malformed(tree.path(file)):
            for feature in _features(read_json(tree.path(file))):
                keys.update(feature.get("properties") or {})
    of_attributes = Notes()
    attribute = class_attribute([keys], choice, min(places), of_attributes)
    # A GIS keeps each class in a layer of its own, such as roads.geojson.
    names = {file: class_in(place.replace("/", " "), "geojson json") for file, place in places.items()}
    if attribute or "" in names.values() or len(set(names.values())) < 2:
        notes.extend(of_attributes)
        return attribute, {}
    notes.guesses.append(
        f"Each file holds one class: {some(sorted(set(names.values())), 8)} (data.class_from). "
        "data.remap=foreground makes them one class."
    )
    return None, names


def find(tree: Tree, config: DataConfig) -> Finding:
    finding = Finding()
    files = tree.files_like(SIGN, ".geojson", ".json")
    if not files:
        return finding
    sources: dict[str, list[str]] = defaultdict(list)
    places = {}
    for match in match_to_images(tree, files):
        label, (picture, *others) = match.mask, match.images
        if others:
            raise UserError(
                f"{tree.path(label.file)} fits {picture.file} and {others[0].file}. Choose with data.images."
            )
        sources[picture.file].append(label.file)
        places[label.file] = class_in(label.folder.path.rpartition("/")[2], picture.file.replace("/", " "))
    finding.orphans = sorted(set(files) - places.keys()) if places else []
    images = [file for file in tree.images if selects(tree.chosen_images, file)]
    own = bool(sources) or len(images) == 1
    by_name = bool(sources)
    if not by_name:
        places = {file: tree.files[file][1] for file in files}
        for image in images:
            with painting.malformed(tree.path(image)):
                if own or georeference(tree.path(image)):
                    sources[image] = files
        finding.notes.guesses.append(
            f"The shapes in {some(files)} are laid over {counted(len(sources), 'image')} (data.masks)."
        )
    attribute, names = _classes(tree, places, config.class_from, finding.notes)
    for image, group in sources.items():
        if by_name and len(group) > 1 and not names:
            raise UserError(
                f"{tree.path(image)} is labelled twice, in {group[0]} and in {group[1]}. "
                "Remove one, or leave it out with data.exclude."
            )
        classes = {tree.path(file): names.get(file, "") for file in group}
        depends = (*classes, *filter(None, [world_file(tree.path(image))]))
        record = classes, tree.path(image), attribute, own
        labels = painting.Shapes(depends, draw, record, settings=ascii((attribute, own, *classes.values())))
        split = split_of(tree.files[image][0]) or split_of(tree.files[group[0]][0])
        finding.pairs.append(Sample(image, labels, split))
    return finding
