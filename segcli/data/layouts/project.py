"""What the data.yaml of an Ultralytics project states, apart from its classes."""

import posixpath
import re
from dataclasses import dataclass, field

from segcli.data.io.text import head, read_yaml
from segcli.data.layouts.words import SPLIT_WORDS


@dataclass
class Project:
    splits: list[tuple[str, str]] = field(default_factory=list)
    """The end of the path of each folder or list, the longest first, and its split."""
    masks_dir: str | None = None
    pose_file: str | None = None

    def split_of(self, image: str) -> str | None:
        return next((split for folder, split in self.splits if f"/{folder}/" in f"/{image}"), None)


def read_project(files: dict[str, str], places: set[str], used: set[str]) -> Project:
    """Its paths are only compared with the folders and lists found, as they are often of another machine."""
    project, splits = Project(), dict[str, str]()
    for file, location in files.items():
        if not re.search(r"^\s*\"?names\"?\s*:", head(location, 1 << 16), re.MULTILINE):
            continue
        document = read_yaml(location)
        if not isinstance(document, dict):
            continue
        used.add(file)
        for key in ("train", "val", "valid", "test"):
            value = document.get(key)
            for path in value if isinstance(value, list) else [value]:
                if isinstance(path, str):
                    tail = re.sub(r"^(\.*/)+", "", posixpath.normpath(path.replace("\\", "/")))
                    splits.setdefault(_found_tail(tail, places), SPLIT_WORDS[key])
        if isinstance(document.get("masks_dir"), str):
            project.masks_dir = document["masks_dir"]
        if "kpt_shape" in document:
            project.pose_file = file
    project.splits = sorted(splits.items(), key=lambda item: -len(item[0]))
    return project


def _found_tail(path: str, places: set[str]) -> str:
    """The longest end of a path such as C:/sets/x/first/images that the data folder has."""
    parts = path.split("/")
    tails = ("/".join(parts[start:]) for start in range(len(parts)))
    return next(
        (t for t in tails if t != "images" and any(f"/{t}/" in f"/{place}/" for place in places)), path
    )
