"""Objects in the forms that labelling tools and GIS programs open."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely
from scipy import ndimage
from shapely.geometry import mapping
from shapely.ops import orient

from segcli.data import DataSpec, Georeference, background_of, class_names, seals
from segcli.data.formats import coco
from segcli.data.formats import geojson as geojson_format
from segcli.data.formats import labelme as labelme_format
from segcli.objects.measuring import ClassObjects, Runs
from segcli.objects.outlines import column_runs, outline, through_pixels

# What each tool calls a region that is not labelled. segcli ignores all three.
UNKNOWN_IN = {"labelme": "__ignore__", "coco": "ignore", "geojson": "Ignore*"}
LABELME_VERSION = "5.5.0"


@dataclass(frozen=True)
class Annotated:
    """One image's objects."""

    file_name: str
    size: tuple[int, int]
    spec: DataSpec
    classes: Sequence[ClassObjects]
    transparent: np.ndarray | None = None
    """Drawn as unlabelled. A GeoTIFF's no data needs no shape, since the image states it."""

    def objects(self) -> Iterator[tuple[int | None, dict[str, Any], Runs, int]]:
        """Each one's class, its measurements, and its place among the runs. Transparency has no class."""
        for found in self.classes:
            for index, record in enumerate(found.records()):
                yield found.index, record, found.runs, index
        if self.transparent is not None:
            runs = Runs.of(ndimage.label(self.transparent)[0])
            yield from ((None, {}, runs, index) for index in range(len(runs.starts) - 1))


def labelme(image: Annotated) -> dict[str, Any]:
    """LabelMe has no holes, so each is a background shape. Shapes are drawn in order, the largest first."""
    names, background = class_names(image.spec), background_of(image.spec)
    rings: list[tuple[Any, str, int | None, bool]] = []
    for number, (index, _, runs, place) in enumerate(image.objects(), 1):
        parts = shapely.get_parts(outline(runs, place))
        name, group = (
            UNKNOWN_IN["labelme"] if index is None else names[index],
            number if len(parts) > 1 else None,
        )
        for part in parts:
            if background is not None:
                rings += [(hole, names[background], None, False) for hole in part.interiors]
            rings.append((part.exterior, name, group, True))
    rings.sort(key=lambda ring: (-shapely.Polygon(ring[0]).area, ring[3]))
    shapes: list[dict[str, Any]] = [
        {
            "label": name,
            "points": through_pixels(ring),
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
        "imagePath": image.file_name,
        "imageData": None,
        "imageHeight": image.size[0],
        "imageWidth": image.size[1],
        seals.KEY: seals.stamp(labelme_format.digest(shapes), names),
    }


def geojson(image: Annotated, place: Georeference | None) -> dict[str, Any]:
    """QuPath reads `classification`, and a GIS the plain attributes beside it."""
    features = []
    for index, record, runs, number in image.objects():
        shape = outline(runs, number)
        if place is not None:
            shape = shapely.transform(
                shape, lambda points: points @ place.to_map[:2, :2].T + place.to_map[:2, 2]
            )
        classification: dict[str, Any] = {"name": UNKNOWN_IN["geojson"]}
        if index is not None:
            classification = {"name": record["class"], "color": list(image.spec.colors[index])}
        kept = (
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
        properties = {"objectType": "annotation", "classification": classification}
        properties |= {key: record[key] for key in kept if record}
        features.append({"type": "Feature", "geometry": mapping(orient(shape)), "properties": properties})
    document: dict[str, Any] = {"type": "FeatureCollection"}
    if place is not None and place.epsg:
        document["crs"] = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{place.epsg}"}}
    seal = seals.stamp(geojson_format.digest(features), class_names(image.spec))
    return document | {"features": features, seals.KEY: seal}


class CocoText:
    """One COCO file for all images, in pieces, so that only the list of images stays in memory."""

    START = '{"info": {"description": "Predicted by segcli"},\n"annotations": ['

    def __init__(self, spec: DataSpec) -> None:
        background = background_of(spec)
        # Tools take the id 0 for the background.
        self._first_id = int(background != 0)
        self._categories = {index: name for index, name in enumerate(spec.classes) if index != background}
        self._classes = class_names(spec)
        self._unknown, self._count = len(spec.classes), 0
        self._images: list[dict[str, Any]] = []

    def add(self, image: Annotated) -> Iterator[str]:
        (height, width), number = image.size, len(self._images) + 1
        objects = []
        for index, record, runs, place in image.objects():
            if index is None:
                index = self._unknown
                self._categories[index] = UNKNOWN_IN["coco"]
            shape = outline(runs, place)
            parts, (left, top, right, bottom) = shapely.get_parts(shape), shape.bounds
            segmentation: Any = [shapely.get_coordinates(part)[:-1].ravel().tolist() for part in parts]
            if shapely.get_num_interior_rings(parts).any():  # A second ring would fill the hole.
                segmentation = {"size": [height, width], "counts": column_runs(runs, place, height, width)}
            self._count += 1
            annotation = {
                "id": self._count,
                "image_id": number,
                "category_id": index + self._first_id,
                "segmentation": segmentation,
                "area": shape.area,
                "bbox": [left, top, right - left, bottom - top],
                # As in COCO itself, where this is what tells a reader to expect run lengths.
                "iscrowd": int(isinstance(segmentation, dict)),
            }
            if (score := record.get("confidence", 1)) is not None:
                annotation["score"] = round(score, 4)
            yield "," * (self._count > 1) + "\n" + json.dumps(annotation)
            objects.append((self._categories[index], segmentation))
        entry = {"id": number, "file_name": image.file_name, "height": height, "width": width}
        self._images.append(entry | {seals.KEY: {"digest": coco.digest(objects)}})

    def end(self) -> str:
        """All but the closing brace."""
        categories = [
            {"id": index + self._first_id, "name": name} for index, name in self._categories.items()
        ]
        rest = {"categories": categories, "images": self._images, seals.KEY: {"classes": self._classes}}
        return "\n]" + "".join(f',\n"{key}": {json.dumps(value)}' for key, value in rest.items())
