"""The COCO file of a folder of results, into which a later run merges its images."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

from segcli.data import DataSpec, background_of, class_names, seals
from segcli.prediction.manifest import text_hash

_EMPTY = '{"info": {"description": "Predicted by segcli"}, "categories": [], "images": [], "annotations": []}'
Part = tuple[dict[str, Any], list[dict[str, Any]]]
"""An image's entry, and its annotations."""


class CocoFile:
    """The file as it is on disk, with whatever the user has added to it."""

    def __init__(self, path: Path) -> None:
        """Raises ValueError, KeyError or TypeError if it is no COCO file."""
        self._document: dict[str, Any] = json.loads(path.read_bytes() if path.exists() else _EMPTY)
        self._ids = {each["name"]: int(each["id"]) for each in self._document["categories"]}
        by_image = defaultdict(list)
        for annotation in self._document["annotations"]:
            by_image[annotation["image_id"]].append(annotation | {"id": int(annotation["id"])})
        images = self._document["images"]
        self.parts: dict[str, Part] = {
            each["file_name"]: (each, by_image.pop(each["id"], [])) for each in images
        }
        if by_image or len(self.parts) < len(images) or not all(type(each["id"]) is int for each in images):
            raise ValueError("its images cannot be told apart")

    def hashes(self) -> dict[str, str]:
        return {name: self._hash(part) for name, part in self.parts.items()}

    def write(
        self, file: IO[str], spec: DataSpec, new: Iterable[tuple[str, Part]]
    ) -> Iterator[tuple[str, str]]:
        """The images here, then the new ones, whose categories are names. Gives each one's name and hash."""
        background = background_of(spec)
        for index, name in enumerate(spec.classes):
            if index != background:
                self._category(name, index + (background != 0))  # Tools take the id 0 for the background.
        images = [image for image, _ in self.parts.values()]
        annotations = [annotation for _, own in self.parts.values() for annotation in own]
        image_ids, ids = (
            count(max((e["id"] for e in kind), default=0) + 1) for kind in (images, annotations)
        )
        for name, (image, own) in new:
            images.append(image := {"id": next(image_ids)} | image)
            for each in own:
                category = self._category(each["category_id"], len(spec.classes) + 1)
                each.update(id=next(ids), image_id=image["id"], category_id=category)
            annotations += own
            yield name, self._hash((image, own))
        document = {key: value for key, value in self._document.items() if key not in ("sha256", seals.KEY)}
        document |= {"images": images, "annotations": annotations, seals.KEY: {"classes": class_names(spec)}}
        file.write(json.dumps(document))

    def _category(self, name: str, wanted_id: int) -> int:
        if name not in self._ids:
            taken = self._ids.values()
            self._ids[name] = max(taken) + 1 if wanted_id in taken else wanted_id
            self._document["categories"].append({"id": self._ids[name], "name": name})
        return self._ids[name]

    def _hash(self, part: Part) -> str:
        names: dict[Any, str] = {number: name for name, number in self._ids.items()}
        return text_hash(
            json.dumps([part, [names.get(each.get("category_id")) for each in part[1]]], sort_keys=True)
        )
