"""Objects in the forms that labelling tools and GIS programs open."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely
from shapely.geometry import mapping
from shapely.ops import orient

from segcli.data import DataSpec, Georeference, background_of, class_names, seals
from segcli.data.formats import coco as coco_format
from segcli.data.formats import geojson as geojson_format
from segcli.data.formats import labelme as labelme_format
from segcli.objects.measuring import FIELDS, Measured, Runs
from segcli.objects.outlines import MIN_HOLE, column_runs, outline, simplified, through_pixels

# What each tool calls a region that is not labelled. segcli ignores all three.
UNKNOWN_IN = {"labelme": "__ignore__", "coco": "ignore", "geojson": "Ignore*"}
UNKNOWN_COLOR = (180, 180, 180)  # QuPath refuses a class without one.
GEOJSON_FIELDS = (
    "class",
    "object",
    "area",
    "unit",
    "length",
    "width",
    "perimeter",
    "confidence",
    "touches_edge",
)
LABELME_VERSION = "5.5.0"


@dataclass(frozen=True)
class Annotated:
    """One image's objects."""

    size: tuple[int, int]
    spec: DataSpec
    measured: Measured
    transparent: np.ndarray | None = None
    """Drawn as unlabelled. A GeoTIFF's no data needs no shape, since the image states it."""

    def objects(self) -> Iterator[tuple[int | None, dict[str, Any], Runs, int]]:
        """Each one's class, its measurements, and its place among the runs. Transparency has no class."""
        found = self.measured
        for place, (index, record) in enumerate(zip(found.classes.tolist(), found.records(), strict=True)):
            yield index, record, found.runs, place
        if self.transparent is not None:
            from scipy import ndimage

            runs = Runs.of(ndimage.label(self.transparent)[0])
            yield from ((None, {}, runs, index) for index in range(len(runs.starts) - 1))


def labelme(image: Annotated, image_path: str, simple: bool = False) -> dict[str, Any]:
    """LabelMe has no holes, so each is a background shape. Shapes are drawn in order, the largest first."""
    names, background = class_names(image.spec), background_of(image.spec)
    rings: list[tuple[Any, str, int | None, bool]] = []
    for number, (index, _, runs, place) in enumerate(image.objects(), 1):
        parts = shapely.get_parts(outline(runs, place))
        if simple:
            parts = parts[shapely.area(parts) >= min(MIN_HOLE, shapely.area(parts).max())]
        name, group = (
            UNKNOWN_IN["labelme"] if index is None else names[index],
            number if len(parts) > 1 else None,
        )
        for part in parts:
            if background is not None:
                holes = (h for h in part.interiors if not simple or shapely.Polygon(h).area >= MIN_HOLE)
                rings += [(hole, names[background], None, False) for hole in holes]
            rings.append((part.exterior, name, group, True))
    rings.sort(key=lambda ring: (-shapely.Polygon(ring[0]).area, ring[3]))
    shapes: list[dict[str, Any]] = [
        {
            "label": name,
            "points": simplified(ring) if simple else through_pixels(ring),
            "group_id": group,
            "shape_type": "polygon",
            "flags": {},
        }
        for ring, name, group, _ in rings
    ]
    return {
        "version": LABELME_VERSION,
        "flags": {seals.CHECKED: False},
        "shapes": shapes,
        "imagePath": image_path,
        "imageData": None,
        "imageHeight": image.size[0],
        "imageWidth": image.size[1],
        seals.KEY: seals.stamp(labelme_format.digest(shapes), names),
    }


def geojson(image: Annotated, place: Georeference | None) -> dict[str, Any]:
    """QuPath reads `classification` and `measurements`, and a GIS the plain attributes beside them."""
    features = []
    for index, record, runs, number in image.objects():
        shape = outline(runs, number)
        if place is not None:
            shape = shapely.transform(
                shape, lambda points: points @ place.to_map[:2, :2].T + place.to_map[:2, 2]
            )
        name = record.get("class", UNKNOWN_IN["geojson"])
        color = UNKNOWN_COLOR if index is None else image.spec.colors[index]
        plain = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in record.items()
            if key in GEOJSON_FIELDS or key not in FIELDS
        }
        numbers = {key: float(value) for key, value in plain.items() if isinstance(value, int | float)}
        classification = {"name": name, "color": list(color)}
        properties = {
            "objectType": "annotation",
            "classification": classification,
            **plain,
            "measurements": numbers,
        }
        features.append({"type": "Feature", "geometry": mapping(orient(shape)), "properties": properties})
    document: dict[str, Any] = {"type": "FeatureCollection"}
    if place is not None and place.crs:
        name = f"urn:ogc:def:crs:EPSG::{place.epsg}" if place.epsg else place.crs
        document["crs"] = {"type": "name", "properties": {"name": name}}
    seal = seals.stamp(geojson_format.digest(features), class_names(image.spec))
    return document | {"features": features, seals.KEY: seal}


def coco(image: Annotated, file_name: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The image's entry and its annotations, without ids. Each category is still given by its name."""
    (height, width), annotations = image.size, []
    for _, record, runs, place in image.objects():
        shape = outline(runs, place)
        parts, (left, top, right, bottom) = shapely.get_parts(shape), shape.bounds
        segmentation: Any = [shapely.get_coordinates(part)[:-1].ravel().tolist() for part in parts]
        if shapely.get_num_interior_rings(parts).any():  # A second ring would fill the hole.
            segmentation = {"size": [height, width], "counts": column_runs(runs, place, height, width)}
        annotation = {
            "category_id": record.get("class", UNKNOWN_IN["coco"]),
            "segmentation": segmentation,
            "area": shape.area,
            "bbox": [left, top, right - left, bottom - top],
            # As in COCO itself, where this is what tells a reader to expect run lengths.
            "iscrowd": int(isinstance(segmentation, dict)),
        }
        if (score := record.get("confidence", 1)) is not None:
            annotation["score"] = round(score, 4)
        annotations.append(annotation)
    digest = coco_format.digest((each["category_id"], each["segmentation"]) for each in annotations)
    return {
        "file_name": file_name,
        "height": height,
        "width": width,
        seals.KEY: {"digest": digest},
    }, annotations
