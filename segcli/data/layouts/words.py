"""What the words in folder and file names say about roles and splits."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


MASK_WORDS = _words(
    "mask masks msk label labels lbl lab labeled labelled annotation annotations annot annots anno ann gt "
    "gts truth truths trimap trimaps manual ho seg segs segmentation segmentations segmented target targets "
    "map maps"
)
IMAGE_WORDS = _words(
    "image images img imgs im photo photos picture pictures pic pics input inputs original originals frame "
    "frames raw rgb sat"
)
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "tests", "eval", "evaluation"), "test"),
}
# Only beside a role, as in imagesTr and DUTS-TE-Mask.
_SHORT_SPLIT_WORDS = {"tr": "train", "ts": "test", "te": "test"}
VISUALISATION_WORDS = _words(
    "visualization visualizations visualisation visualisations visualized visualised viz vis overlay "
    "overlays preview previews thumbnail thumbnails thumbs superpixels predictions flows"
)
# Where an image has several masks, the one whose words add up to the least holds its classes.
RANKS = {
    **dict.fromkeys(_words("class semantic index indexed machine 1st"), -1),
    **dict.fromkeys(_words("color colour colored coloured rgb 2nd"), 1),
    **dict.fromkeys(_words("instance instances inst object objects panoptic depth fov"), 2),
    **dict.fromkeys(_words("edge edges boundary boundaries contour contours watershed"), 2),
    "manual": -2,  # In the retina sets, "mask" is only the camera's field of view.
}
# With nothing but ranked words around them, as in KITTI's semantic_rgb, these name a folder of masks.
_KINDS_OF_MASK = _words("semantic instance instances panoptic")
MARKER_WORDS = MASK_WORDS | IMAGE_WORDS | RANKS.keys() | _words("ground ids")
TELLING_WORDS = MARKER_WORDS | SPLIT_WORDS.keys() | VISUALISATION_WORDS
_KNOWN = TELLING_WORDS | _words("crop data set jpeg png")
SEPARATORS = re.compile(r"[\s_.()-]+")
_PIECE = re.compile(r"(?<!\d)(?:1st|2nd)|\d+|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\dA-Za-z_]+")


def folded(name: str) -> str:
    """The same for a name in any letter case, and as macOS or Linux spells its accents."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


@lru_cache(maxsize=4096)
def _unglue(word: str) -> tuple[str, ...]:
    if word not in _KNOWN:
        for cut in range(2, len(word) - 1):
            if word[:cut] in _KNOWN and word[cut:] in _KNOWN:
                return word[:cut], word[cut:]
    return (word,)


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """`trainannot`, `TrainAnnot` and `train_annot` all give train and annot."""
    words: list[str] = []
    for piece in _PIECE.findall(unicodedata.normalize("NFC", name)):
        words += _unglue(piece.casefold()) if len(piece) > 4 else (piece.casefold(),)
    return tuple(words)


def role_of(name: str) -> str | None:
    words = words_of(name)
    if "with" in words[1:]:  # frames-with-annotations
        words = words[: words.index("with", 1)]
    if not _KINDS_OF_MASK.isdisjoint(words) and RANKS.keys() >= set(words):
        return "mask"
    if not MASK_WORDS.isdisjoint(words):
        # "segmentation_images" are images, but "label_images" are masks.
        topic_only = MASK_WORDS.intersection(words) <= {"segmentation", "seg", "map", "lab"}
        return "image" if topic_only and not IMAGE_WORDS.isdisjoint(words) else "mask"
    return None if IMAGE_WORDS.isdisjoint(words) else "image"


def split_words(name: str) -> dict[str, str]:
    """The words of a name that stand for a split."""
    known = {**SPLIT_WORDS, **_SHORT_SPLIT_WORDS} if role_of(name) else SPLIT_WORDS
    return {word: known[word] for word in words_of(name) if word in known}


@lru_cache(maxsize=4096)
def split_of(path: str) -> str | None:
    """The split that a path names. A bare `test` counts for more than `test_tubes`."""
    found: list[tuple[bool, bool, int, str]] = []
    for part in path.split("/"):
        splits = set(split_words(part).values())
        # TrainVal/val_images: a folder of both yields to one that tells them apart.
        both = splits == {"train", "val"} or "trainval" in words_of(part)
        if both or len(splits) == 1:
            found.append((both, len(words_of(part)) > 1, len(found), "train" if both else splits.pop()))
    return min(found)[-1] if found else None


@lru_cache(maxsize=4096)
def is_mask_folder(path: str) -> bool:
    roles = [role for part in path.split("/") if (role := role_of(part))]
    return roles[-1:] == ["mask"]


def rank(words: Iterable[str]) -> int:
    return sum(RANKS.get(word, 0) for word in set(words))
