"""Fills the training masks before the first step, for as many images as the run can afford."""

import math
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from time import monotonic

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as T

from segcli import console
from segcli.config import Config
from segcli.data import IGNORE, Decoding, MemoryBudget, Sample, Split, decoding_for, valid_pixels
from segcli.errors import UserError
from segcli.features import spreading
from segcli.features.cache import serve_from_cache
from segcli.models.base import SegNet
from segcli.prediction import evaluating
from segcli.training.features import encoding
from segcli.training.learning.learner import wants_16_bits
from segcli.training.processes.cluster import Cluster
from segcli.training.processes.sharing import share_out
from segcli.training.recording.run_folder import TARGETS, TEACHER
from segcli.training.targets.objects import CLASS_BITS, OTHER_NUMBERS, Numbered
from segcli.training.targets.store import Counts, Store, count_pixels
from segcli.training.targets.teacher import Teacher, open_teacher
from segcli.training.targets.unlabelled import Pool
from segcli.wording import counted

# Of the time that is left. Once the steps have had their minutes, more unlabelled images teach more.
TIME_SHARE, MAX_POOL_SHARE = 0.35, 0.6
TRUE_SHARE = 0.5  # of a labelled image's pixels, which keep their own label under a teacher

Fill = Callable[[int], tuple[Tensor, Tensor]]
"""From an image's index: the likeliest labels, which are counted, and those to train on."""


class Filler:
    """For a split whose first `labelled` images have labels, and whose others are those of the pool."""

    def __init__(
        self,
        config: Config,
        split: Split,
        labelled: int,
        pool: Pool | None,
        model: SegNet,
        cluster: Cluster,
        run: Path,
        resumed: bool,
    ) -> None:
        self.config, self.split, self.labelled, self.model = config, split, labelled, model
        self.cluster, self.run, self.resumed, self.store = cluster, run, resumed, Store(run / TARGETS)
        self.keys = [*map(str, range(labelled)), *(pool.digests if pool else ())]
        self.taught = pool is not None or config.train.teacher is not None
        self.has_strokes = any(sample.is_strokes for sample in split.samples)
        self.applies = self.taught or (self.has_strokes and model.feature_stride is not None)
        # Nothing is kept, since training reads these images with other masks.
        self._uncached = Split(split.spec, split.samples, MemoryBudget(0))

    @cached_property
    def stored(self) -> Counts | None:
        """Without a checkpoint, nothing says that the data is still that of the stored masks."""
        return self.cluster.from_leader(self.store.counts) if self.resumed else None

    @property
    def needs_own_teacher(self) -> bool:
        return self.taught and self.config.train.teacher is None and not self.stored

    def filled(self, seconds_left: float) -> tuple[Split, list[str]]:
        """The split with its filled masks, and what to tell the user."""
        keys, labelled, began = self.keys, self.labelled, monotonic()
        if (counts := self.stored) is None:
            order = np.random.default_rng(0).permutation(len(keys)).tolist()
            counts = (self._teach if self.taught else self._spread)(order, seconds_left)
            self.cluster.from_leader(lambda: self.store.finish(counts))
        elif lost := len(counts.keys() - keys):
            raise UserError(
                f"{self.config.train.unlabelled} has lost {counted(lost, 'image')} since {self.run} began. "
                f"Put them back, or start a new run from these weights with --init {self.run}."
            )
        wanted = [key for index, key in enumerate(keys) if self._wants(index)]
        own = sum(map(self._wants, range(labelled)))
        parts = [
            f"{sum(key in counts for key in part)} of the {counted(len(part), f'{kind} image')}"
            for kind, part in (("labelled", wanted[:own]), ("unlabelled", wanted[own:]))
            if part
        ]
        what = "the teacher's answers for" if self.taught else "strokes spread over"
        lines = [f"{what} {' and '.join(parts)}; {console.duration(monotonic() - began)} spent"]
        if not wanted:
            lines = ["every object is labelled, so the teacher adds nothing without --unlabelled"]
        if len(counts) < len(wanted):
            lines.append("a new run with more time reaches more")
        used = [index for index, key in enumerate(keys) if index < labelled or key in counts]
        return self.store.filled(self.split, keys, counts).subset(used), lines

    def _wants(self, index: int) -> bool:
        """Pixels drawn from a teacher's odds would tear labelled objects apart."""
        is_open = index >= self.labelled or self.split.samples[index].is_strokes
        return is_open or (self.taught and not self.split.spec.instances)

    def _fill_each(self, fill: Fill, indices: Sequence[int], label: str, seconds: float) -> Counts:
        done, spec = Counts(), self.split.spec

        def work(number: int) -> None:
            key, sample = self.keys[indices[number]], self.split.samples[indices[number]]
            likeliest, mask = (labels.numpy() for labels in fill(indices[number]))
            # Among strokes, a mask does not tell what nobody drew from where the image holds no data.
            if sample.is_strokes:
                valid = _valid(sample.scene.whole if sample.scene else sample, decoding_for(spec))
                if valid is not None:
                    gaps = ~valid[sample.window or ...]
                    likeliest[gaps] = mask[gaps] = IGNORE
            self.store.add(key, mask)
            done[key] = count_pixels(likeliest, len(spec.classes))

        share_out(label, work, len(indices), seconds, self.cluster)
        return {key: counts for part in self.cluster.gather(done) for key, counts in part.items()}

    def _teach(self, order: list[int], seconds_left: float) -> Counts:
        with self.cluster.together():
            saved = open_teacher(self.config.train.teacher or str(self.run / TEACHER), self.split.spec)
            if wants_16_bits(self.config.train, device := self.model.normalize.mean.device):
                saved.model.prefer_16_bits()
            serve_from_cache(saved.model.to(device))
            teacher = Teacher.on(device, saved, self.split.spec)
        deadline, answers = monotonic() + TIME_SHARE * seconds_left, self._answers(teacher)
        # Time may run out, and an image without labels gains the most.
        unlabelled = [index for index in order if index >= self.labelled]
        most = TIME_SHARE if encoding.applies(self.model) else MAX_POOL_SHARE  # Features need that time.
        share = encoding.spare_share(seconds_left, TIME_SHARE, most)
        counts = self._fill_each(answers, unlabelled, "unlabelled images", share * seconds_left)
        passes = [(answers, [i for i in order if i < self.labelled and self._wants(i)], "labelled images")]
        if saved.config.augment.scale:
            again = self._answers(teacher.looking_twice(saved.config.augment.hflip))
            passes.append((again, unlabelled, "a second look"))
        for fill, indices, label in passes:
            if not self.cluster.max(monotonic() >= deadline)[0]:
                counts |= self._fill_each(fill, indices, label, deadline - monotonic())
        return counts

    def _answers(self, teacher: Teacher) -> Fill:
        def fill(index: int) -> tuple[Tensor, Tensor]:
            image, own = self._uncached.load(index)
            random = torch.Generator().manual_seed(zlib.crc32(f"{self.config.seed} {index}".encode()))
            first, drawn = teacher.labels(image, random)
            if teacher.with_objects and index < self.labelled:
                own = torch.from_numpy(Numbered(self.split.samples[index]).arrays(self.split.spec)[1]).int()
                drawn = torch.where(drawn >> CLASS_BITS > 0, drawn ^ OTHER_NUMBERS, drawn)
            if index >= self.labelled:
                kept = own == IGNORE
            elif self.split.samples[index].is_strokes:
                kept = own != IGNORE
            else:
                kept = (own == IGNORE) | (torch.rand(own.shape, generator=random) < TRUE_SHARE)
            return torch.where(kept, own, first), torch.where(kept, own, drawn)

        return fill

    def _spread(self, order: list[int], seconds_left: float) -> Counts:
        """Fills the images whose strokes there is time to learn from."""
        model, split, samples = self.model, self._uncached, {}
        if encoding.applies(model):
            serve_from_cache(model)

        def look(number: int) -> None:
            views = [split.load_scaled(order[number])]
            if self.config.augment.hflip:  # Or the probe would learn where in an image the strokes lie.
                views.append((views[0][0].flip(-1), views[0][1].flip(-1)))
            samples[number] = [
                spreading.samples_of(*view, model, len(order) * len(views), number) for view in views
            ]

        with evaluating(model):
            # Spreading takes about as long again.
            count = share_out("strokes", look, len(order), TIME_SHARE * seconds_left / 2, self.cluster)
        samples = {number: each for part in self.cluster.gather(samples) for number, each in part.items()}
        spreader = spreading.Spreader.fit(
            [each for number in range(count) for each in samples[number]], model
        )

        def fill(index: int) -> tuple[Tensor, Tensor]:
            with evaluating(model):
                spread = spreader.spread(*split.load_scaled(index))
            mask = T.resize(spread[None], list(split.sizes[index]), InterpolationMode.NEAREST_EXACT)[0]
            return mask, mask

        drawn = [index for index in order[:count] if split.samples[index].is_strokes]
        return self._fill_each(fill, drawn, "spreading", math.inf)


@lru_cache(1)  # A scene is decoded once for all of its windows.
def _valid(sample: Sample, how: Decoding) -> np.ndarray | None:
    return valid_pixels(sample.picture(how))
