"""All that takes a network: predictions, outlines and the choice of the next image.

Requests compute what they need. One background thread prepares the rest, and pauses while any request works.
"""

import random
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from segcli import console
from segcli.config import Config
from segcli.data import Picture, class_names, image_facts
from segcli.errors import JobError, UserError, first_line
from segcli.labelling.page.edits import Proposal, renumbered, resized
from segcli.labelling.page.pictures import Display, View
from segcli.labelling.page.store import Store

if TYPE_CHECKING:
    from segcli.features.probe import Tile
    from segcli.labelling.choosing import Doubts
    from segcli.labelling.page.learner import Learner
    from segcli.labelling.page.outliner import Outliner
    from segcli.prediction import Segmenter

MAX_PIXELS = 1_200_000  # A larger image is shrunk for the probe.
MAX_TEACHERS = 100  # the images that were labelled last
MAX_CANDIDATES = 32
PAUSE_SECONDS = 0.3  # after a request, since another often follows
NO_OUTLINES = "Outlining needs an extra. In segcli's folder, run pip install '.[outline]' and start again."


class Candidate(NamedTuple):
    tiles: "list[Tile]"  # thinned
    doubts: "Doubts | None"  # those of --model


class Assistant:
    def __init__(self, store: Store, config: Config, model: Path | None) -> None:
        self.store, self.source, self.config, self.model = store, store.source, config, model
        if model is not None and not model.exists():
            raise UserError(f"{model} does not exist. Give --model a run folder, checkpoint or ONNX export.")
        self.learner: Learner | None = None
        self.segmenter: Segmenter | None = None
        self.revision = 0
        """Rises whenever predictions would change."""
        self.problem = ""
        self.outline_problem = "" if find_spec("transformers") else NO_OUTLINES
        self.activities: dict[int, str] = {}
        """What each thread is doing."""
        self._order = random.Random(0).sample(self.source.names, len(self.source.names))
        self._visited: set[str] = set()
        self._thumbnails: dict[str, str] = {}
        self._shown: tuple[str, Proposal | None] = "", None
        self._open, self._fitted, self._last_request = "", -1, 0.0
        self._learning, self._encoding = threading.Lock(), threading.Lock()
        self._thread = threading.Thread(target=self._work_ahead, daemon=True)
        self._start = threading.Event()
        self._answer, self._encoded = lru_cache(3)(self._ask_model), lru_cache(4)(self._encode)
        self.use_bands(Display().bands)
        self._thread.start()

    def use_bands(self, bands: tuple[int, int, int]) -> None:
        """The probe learns from the bands that the user sees."""
        with self._learning:
            self.display, self._tiles = Display(bands), lru_cache(4)(self._read_tiles)
            self._proposal = lru_cache(2)(self._propose)
            self._seen: dict[str, int] = {}
            if self.learner is not None:
                self.learner.samples.clear()
            self._candidates: dict[str, Candidate] = {}
            self.revision += 1

    def predict(self, name: str) -> Proposal | None:
        """None while there is nothing to go by. The first call loads the networks."""
        self._visited.add(name)
        self._open = name
        self._start.set()
        with self.doing("Predicting"):
            if self.learner is not None:
                self._tiles(name)
                self._see(name)
            self._shown = name, (found := self._proposal(name, self.revision, self.store.versions[name]))
            return found

    def _propose(self, name: str, *_versions: int) -> Proposal | None:
        answer = self._answer(name) if self.segmenter else None
        if self.learner is None:
            return answer
        labels = self._small_labels(name)
        if answer is not None and not labels.any():
            return answer
        with self._learning:
            if self._fitted != (revision := self.revision):
                self.learner.fit(len(self.store.classes), name)
                self._fitted = revision
            classes = self.learner.predict(self._tiles(name), labels)
        if classes is None:
            return answer
        return _corrected(answer, classes, labels) if answer else Proposal(classes, np.zeros_like(classes))

    def _see(self, name: str) -> None:
        """Shows the learner the image's labels, if they have changed."""
        assert self.learner is not None
        if self._seen.get(name, None if name in self.store.complete else 0) == self.store.versions[name]:
            return
        version, tiles, labels = self.store.versions[name], self._tiles(name), self._small_labels(name)
        if self.segmenter and labels.any():
            # A little of the model's answer stands for all that needed no correction.
            sparse = np.zeros_like(labels)
            sparse[::16, ::16] = resized(self._answer(name).classes, labels.shape)[::16, ::16]
            labels = np.where(labels > 0, labels, sparse)
        with self._learning:
            self.learner.see(name, tiles, labels)
            for old in self.learner.samples.keys() - {name, *self._teachers()}:
                del self.learner.samples[old]
                self._seen.pop(old, None)
            self._seen[name] = version
            self.revision += 1

    def _teachers(self) -> list[str]:
        return list(self.store.complete)[-MAX_TEACHERS:]

    def _small_labels(self, name: str) -> np.ndarray:
        classes = self.store.labels(name).classes
        size = self.source.photo(name).fitted(MAX_PIXELS).size
        if size == classes.shape:
            return classes
        small = resized(classes, size)
        if np.count_nonzero(small) < small.size // 10:  # Thin strokes would fall between the pixels.
            rows, columns = np.nonzero(classes)
            places = rows * size[0] // len(classes), columns * size[1] // classes.shape[1]
            small[places] = classes[rows, columns]
        return small

    def _read_tiles(self, name: str, in_passing: bool = False) -> "list[Tile]":
        assert self.learner is not None
        photo = self.source.read(name) if in_passing else self.source.photo(name)
        pixels = photo.draw(photo.fitted(MAX_PIXELS), self.display)
        self._thumbnails[name] = image_facts(Picture(pixels)).thumbnail
        return self.learner.tiles(pixels)

    def _ask_model(self, name: str) -> Proposal:
        from segcli.objects import ObjectRules, find_objects
        from segcli.prediction.answers import answer
        from segcli.prediction.inputs import read_input

        assert self.segmenter is not None
        spec, path = self.segmenter.spec, self.source.path(name)
        mask, _, maps = answer(self.segmenter, read_input(path, spec))
        found = find_objects(mask, spec, ObjectRules().finder(path, measuring=False), maps)
        values = np.array([*self._model_classes, 0], np.uint8)  # No data stays unlabelled.
        # Mere connected parts would teach the next model that touching objects are one.
        return Proposal(values.take(found.mask, mode="clip"), renumbered(found.numbers * spec.instances))

    def encode(self, name: str, view: View, display: Display) -> Any:
        with self.doing("Preparing to outline"), self._encoding:
            return self._encoded(name, view.box, display)

    def _encode(self, name: str, box: tuple[int, int, int, int], display: Display) -> Any:
        from segcli.labelling.page.outliner import SIDE

        return self._outliner.encode(self.source.photo(name).draw(View(box, (SIDE, SIDE)), display))

    @cached_property
    def _outliner(self) -> "Outliner":
        if self.outline_problem:
            raise UserError(self.outline_problem)
        from segcli.labelling.page.outliner import REPOSITORY, Outliner

        try:
            return Outliner(self.config.device)
        except UserError as error:
            raise UserError(f"Outlining needs {REPOSITORY} from huggingface.co. Connect once.") from error

    def outline(
        self, name: str, view: View, display: Display, points: Sequence[tuple[float, float, int]], value: int
    ) -> np.ndarray:
        encoded, expected = self.encode(name, view, display), None
        if len(points) == 1 and self._shown[0] == name and (shown := self._shown[1]):
            expected = view.of(shown.classes, self.source.photo(name).size) == value
        with self.doing("Outlining"):
            return self._outliner.outline(encoded, view, points, expected)

    def next_image(self, after: str) -> str | None:
        """The untouched image that would teach most. Failing that, the next one that is not done."""
        self._visited.add(after)
        with self.doing("Choosing"):
            if chosen := self._choose():
                return chosen
        place = self.source.names.index(after)
        others = (*self.source.names[place + 1 :], *self.source.names[:place])
        waiting = [name for name in others if name not in self.source.unreadable]
        waiting = [name for name in waiting if not self.store.complete.get(name)]
        return next((name for name in waiting if self._is_untouched(name)), next(iter(waiting), None))

    def _is_untouched(self, name: str) -> bool:
        return not (name in self._visited or name in self.store.complete or name in self.source.unreadable)

    def _choose(self) -> str | None:
        candidates = {name: each for name, each in list(self._candidates.items()) if self._is_untouched(name)}
        if not candidates or self.learner is None:
            return None
        from segcli.labelling.choosing import Chooser

        names = list(candidates)
        with self._learning:
            doubts = [each.doubts or self.learner.doubts(each.tiles) for each in candidates.values()]
        if None in doubts:
            return names[0]
        labelled = [self._thumbnails[name] for name in self._teachers() if name in self._thumbnails]
        thumbnails = [self._thumbnails[name] for name in names]
        chooser = Chooser(list(filter(None, doubts)), thumbnails, labelled, self.store.classes)
        return next((names[choice.image] for choice in chooser), None)

    @contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        self.activities[threading.get_ident()] = activity
        try:
            yield
        finally:
            self.activities.pop(threading.get_ident(), None)
            if threading.current_thread() is not self._thread:
                self._last_request = time.monotonic()

    def _give_way(self, *_: object) -> None:
        while threading.current_thread() is self._thread and (
            self.activities.keys() - {self._thread.ident}
            or time.monotonic() < self._last_request + PAUSE_SECONDS
        ):
            time.sleep(0.02)

    def _work_ahead(self) -> None:
        self._start.wait()
        try:
            with self.doing("Loading the model"):
                self._load()
            prepared = None
            while True:
                self._give_way()
                with suppress(UserError):  # The image is marked as unreadable by now.
                    if self._prepare_one() or prepared == (state := (self._fitted, len(self._visited))):
                        time.sleep(0.05)
                        continue
                    prepared = state
                    if (name := self._choose()) is not None:
                        self._tiles(name)
                        if self.segmenter:
                            self._answer(name)
        except Exception as error:
            self.problem = f"Painting and saving work, but predictions may not. {first_line(error)}"
            console.warn(f"Painting and saving work, but predictions may not. {error}")
            if not isinstance(error, UserError | JobError):
                raise

    def _load(self) -> None:
        if self.model is not None:
            from segcli.labelling.suggest import open_segmenter

            segmenter = open_segmenter(self.model, self.config.device)[0]
            self._model_classes = [self.store.value_of(name) for name in class_names(segmenter.spec)]
            self.segmenter = segmenter
            self.revision += 1
        from segcli.labelling.page.learner import Learner

        learner = Learner(self.config, self.source.photo(self._open).fitted(MAX_PIXELS).size)
        for module in learner.model.modules():
            module.register_forward_pre_hook(self._give_way)
        self.learner = learner
        self.revision += 1

    def _prepare_one(self) -> bool:
        """Learns from an image that was labelled earlier, or else adds a candidate for Next."""
        from segcli.labelling.page.learner import DOUBT_STRIDE
        from segcli.labelling.suggest import doubts_of
        from segcli.prediction.inputs import read_input

        teachers = [name for name in self._teachers() if name not in self.source.unreadable]
        if unseen := [name for name in teachers if name not in self._seen and name != self._open]:
            with self.doing(f"Learning from your labels: {len(teachers) - len(unseen)} of {len(teachers)}"):
                self._seen[unseen[-1]] = -1  # so that one which fails is not tried for ever
                self._see(unseen[-1])
            return True
        candidates = self._candidates
        for name in [name for name in candidates if not self._is_untouched(name)]:
            del candidates[name]
        waiting = (name for name in self._order if name not in candidates and self._is_untouched(name))
        if len(candidates) == MAX_CANDIDATES or (fresh := next(waiting, None)) is None:
            return False
        self._visited.add(fresh)  # likewise
        tiles = [tile.thinned(DOUBT_STRIDE) for tile in self._read_tiles(fresh, in_passing=True)]
        doubts = None
        if self.segmenter and not self.segmenter.network.mask_file:
            doubts = doubts_of(self.segmenter, read_input(self.source.path(fresh), self.segmenter.spec))
        candidates[fresh] = Candidate(tiles, doubts)
        self._visited.discard(fresh)
        return True


def _corrected(answer: Proposal, probed: np.ndarray, labels: np.ndarray) -> Proposal:
    """The model's answer, except where the probe disagrees in a region that a stroke touches."""
    from skimage.measure import label

    regions = label(probed * (probed != resized(answer.classes, probed.shape)))
    changes = probed * np.isin(regions, np.unique(regions[labels > 0]))
    changes = resized(changes, answer.classes.shape)
    return Proposal(np.where(changes > 0, changes, answer.classes), answer.objects * (changes == 0))
