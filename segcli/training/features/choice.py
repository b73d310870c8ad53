"""Chooses the encoder and the patch whose features gain the most on the user's labels, for their cost."""

import math
from dataclasses import replace
from itertools import product
from time import monotonic
from typing import NamedTuple

import numpy as np
import torch

from segcli import checkpoint, console, disk_cache, hub
from segcli.config import Config
from segcli.config.model import DEFAULT_PATCH, FASTER_MODEL, PATCH_LIMITS
from segcli.data import IGNORE, Split
from segcli.errors import UserError
from segcli.features.cache import SERVED_SHARE, serve_from_cache
from segcli.models import vit
from segcli.models.base import SegNet
from segcli.training.features import trial
from segcli.training.features.encoding import first_round_share
from segcli.training.features.views import Views
from segcli.training.learning.learner import wants_16_bits
from segcli.training.planning import recipe
from segcli.training.planning.object_sizes import object_widths

SMALL_ENCODER, LARGER_ENCODER, LARGER_WIDTH = "vit_small_patch14_dinov2", "vit_base_patch14_dinov2", 768
FINEST_PATCH = 8
# The fixed table of costs, for runs without a clock: two cores' operations a second, and trained pixels.
TABLE_SPEED, TABLE_PIXELS_PER_SECOND = 150e9, 600_000
# In operations of the encoder that take as long: the decoder on a pixel, and scoring a candidate.
DECODER_FLOPS, PROBE_FLOPS = 100_000, 200e9
# The score that a slower choice must gain, and more for each doubling of cost and halving of pixels reached.
MIN_GAIN, COST_PENALTY, COVERAGE_PENALTY = 0.005, 0.002, 0.015
MAX_GAIN = 0.06  # of one change. What could not win even so is not tried.
TRIAL_SHARE, TRIAL_SIDE, TRIAL_PIXELS = 0.35, 512, 1_800_000
MIN_TRIAL_VIEWS, MAX_TRIAL_VIEWS = 6, 32
# Objects this wide gain nothing from finer patches. A coarser patch is at most half as wide as they are.
LARGE_OBJECT = 24
# To tell objects apart: the pixels of views that finer patches must reach, and the views of each image that
# the larger encoder must.
ENOUGH_PIXELS, OBJECT_ROUNDS = 25e6, 4


class Candidate(NamedTuple):
    larger: bool
    patch: int


class Choice(NamedTuple):
    config: Config
    lines: list[str]  # what to tell the user
    download_seconds: float = 0.0


class Chooser:
    """`model` is built from `config`. A slower choice must reach `min_coverage` of the pixels."""

    def __init__(
        self, model: SegNet, config: Config, split: Split, device: torch.device, min_coverage: float = 0
    ) -> None:
        assert isinstance(model.encoder, vit.VitEncoder)
        self.encoder, self.config, self.split, self.device = model.encoder, config, split, device
        sizes, self.min_coverage = recipe.scaled_sizes(split, split.spec), min_coverage
        self.typical = np.median(sizes, axis=0)
        self.images = sizes.prod(1).sum() / self.typical.prod()

    def choose(self, open_encoder: bool, open_patch: bool, trained_pixels: int = 0) -> Choice:
        """For a run of `train.time`, or one that trains on so many pixels. What is not open stays."""
        config, seconds = self.config, self.config.train.seconds
        self.speed, feature_speed = self._measured_speeds() if seconds else (TABLE_SPEED, TABLE_SPEED)
        by_steps = trained_pixels / TABLE_PIXELS_PER_SECOND * TABLE_SPEED or math.inf
        self.budget = min(feature_speed * (seconds or math.inf), by_steps)
        self.lines, self.download_seconds = list[str](), 0.0
        best = self._best(open_encoder and config.model.encoder == SMALL_ENCODER, open_patch)
        encoder = LARGER_ENCODER if best.larger else config.model.encoder
        self.lines[:0] = [
            f"{encoder} with patches of {best.patch}: about {self._predict_seconds(best):.2g} s to predict "
            f"an image{'' if seconds else ' on two cores'}"
        ]
        if self._flops(best) > self._flops(Candidate(False, DEFAULT_PATCH)):
            self.lines.append(f"For a faster model, {FASTER_MODEL}.")
        return Choice(self._config(best), self.lines, self.download_seconds)

    def _best(self, open_encoder: bool, open_patch: bool) -> Candidate:
        views = Views(self.split, self.config.augment, side=TRIAL_SIDE)
        view_size = np.median(views.sizes, axis=0)
        wanted = int(np.clip(TRIAL_PIXELS / view_size.prod(), trial.MIN_FOLDS, MAX_TRIAL_VIEWS))
        shown = [views.make(number) for number in range(min(wanted, len(views.round)))]
        shown = [(image, mask) for image, mask in shown if (mask != IGNORE).any()]
        usual = Candidate(False, self.config.model.patch or DEFAULT_PATCH)
        patches = [usual.patch]
        if open_patch:
            usual, patches = self._patches(usual, shown)
        options = [
            each
            for each in map(Candidate._make, product(sorted({False, open_encoder}), patches))
            if self._flops(each) <= self._flops(usual) or self._may_pay(each, usual)
        ]

        # As many views as there is time for. Where those are too few, the dearest options go.
        while True:
            small, larger = ([each for each in options if each.larger == kind] for kind in (False, True))
            tried = sorted({usual, small[0], small[-1]})
            cost = sum(self._flops(each, view_size) for each in tried + larger[:1])
            spare = TRIAL_SHARE * self.budget - PROBE_FLOPS * len(tried + larger[:1])
            count = min(int(spare / cost), len(shown))
            dearest = max(options, key=self._flops)
            if count >= min(MIN_TRIAL_VIEWS, len(shown)) or dearest == usual:
                break
            options.remove(dearest)
        if count < trial.MIN_FOLDS or len(options) == 1:
            return usual
        console.note(f"Trying encoders and patches on {count} training views.")
        scores = {each: trial.held_out_score(self._built(each), shown[:count]) for each in tried}

        def value(each: Candidate) -> float:
            """The scores of the patches that were not tried lie between those that were."""
            between = np.interp(each.patch, [key.patch for key in tried], [scores[key] for key in tried])
            gain = scores.get(each, between) - MIN_GAIN * (self._flops(each) > self._flops(usual))
            return float(gain - self._penalty(each))

        # The larger encoder is tried at its likeliest patch, and training then finds those features cached.
        if larger and self._has_weights(likeliest := max(larger, key=value)):
            scores[likeliest] = trial.held_out_score(self._built(likeliest), shown[:count])
            small.append(likeliest)
        said = "; ".join(
            f"{'larger encoder, ' * big}{patch}: {100 * s:.1f}" for (big, patch), s in scores.items()
        )
        self.lines.append(
            f"a quick probe's mean average precision on {count} training views, by patch: {said}"
        )
        return max(small, key=value)

    def _patches(self, usual: Candidate, views: list[trial.View]) -> tuple[Candidate, list[int]]:
        """What is taken without a trial, and the patches that are worth one."""
        if (spec := self.split.spec).instances:  # The probe sees classes, and not what parts their objects.
            small = object_widths(self.split)[0] * spec.scale < LARGE_OBJECT
            enough = min(ENOUGH_PIXELS / self.typical.prod() / self.images, 1)
            finer = (usual._replace(patch=patch) for patch in range(FINEST_PATCH, usual.patch) if small)
            usual = next((each for each in finer if self._affordable(each, enough)), usual)
            return usual, [usual.patch]
        object_size = trial.object_size(views, len(spec.classes))
        finest = FINEST_PATCH if object_size < LARGE_OBJECT else DEFAULT_PATCH
        usual, coarsest = usual._replace(patch=max(usual.patch, finest)), DEFAULT_PATCH
        if self._coverage(usual) < 1:
            coarsest = int(np.clip(object_size / 2, DEFAULT_PATCH, PATCH_LIMITS[1]))
        return usual, list(range(finest, coarsest + 1))

    def _affordable(self, each: Candidate, coverage: float) -> bool:
        quick = self._predict_seconds(each) <= self.config.model.predict_seconds
        return quick and self._coverage(each) >= max(coverage, self.min_coverage)

    def _may_pay(self, slower: Candidate, usual: Candidate) -> bool:
        max_gain = MAX_GAIN * (slower.larger + (slower.patch < usual.patch))
        rounds = OBJECT_ROUNDS * self.split.spec.instances
        return self._affordable(slower, rounds) and self._penalty(slower) - self._penalty(usual) < max_gain

    def _penalty(self, each: Candidate) -> float:
        coverage = min(self._coverage(each), 1)
        return COST_PENALTY * math.log2(self._flops(each)) - COVERAGE_PENALTY * math.log2(coverage)

    def _coverage(self, each: Candidate) -> float:
        """How many views of each image there is time and room for."""
        encoder = self.encoder
        channels = encoder.out_channels * (LARGER_WIDTH / encoder.width if each.larger else 1)
        stored = 2 * channels * self.typical.prod() / vit.grid_stride(each.patch) ** 2
        room = SERVED_SHARE * disk_cache.cap() / stored if self.device.type == "cpu" else math.inf
        reached = first_round_share(self.config.train.seconds) * self.budget / self._flops(each)
        return float(min(reached, room) / self.images)

    def _flops(self, each: Candidate, size: np.ndarray | None = None) -> int:
        width = LARGER_WIDTH if each.larger else self.encoder.width
        return vit.flops(width, self.encoder.depth, each.patch, self.typical if size is None else size)

    def _predict_seconds(self, each: Candidate) -> float:
        return float(self._flops(each) + DECODER_FLOPS * self.typical.prod()) / self.speed

    def _measured_speeds(self) -> tuple[float, float]:
        """Operations a second: as prediction computes the features, and as training does."""
        encoder, speeds = self.encoder.to(self.device), []
        stage, side = encoder.get_submodule(vit.STAGES[-1]), 26
        tokens = torch.ones(1, side**2, encoder.width, device=self.device)
        work = vit.flops(encoder.width, len(list(stage.children())), 1, (side, side))
        for training in (False, True):
            if wants_16_bits(self.config.train, self.device):
                encoder.prefer_16_bits(bfloat16=training)
            times = []
            for _ in range(4):
                began = monotonic()
                with torch.no_grad(), encoder.autocast():
                    encoder.through(stage, tokens).sum().item()
                times.append(monotonic() - began)
            speeds.append(work / max(np.median(times[1:]), 1e-6))
        return speeds[0], speeds[1]

    def _config(self, each: Candidate) -> Config:
        encoder = LARGER_ENCODER if each.larger else self.config.model.encoder
        return replace(self.config, model=replace(self.config.model, encoder=encoder, patch=each.patch))

    def _has_weights(self, each: Candidate) -> bool:
        began = monotonic()
        try:
            hub.fetch(str(hub.repository(str(self._config(each).model.encoder))))
        except UserError:
            self.lines.append(f"{LARGER_ENCODER}, often more accurate, cannot be downloaded and is not tried")
            return False
        finally:
            self.download_seconds = monotonic() - began
        return True

    def _built(self, each: Candidate) -> SegNet:
        config = self._config(each)
        model = checkpoint.build_model(config, self.split.spec, pretrained=True)
        model.eval().requires_grad_(False).to(self.device)
        if wants_16_bits(config.train, self.device):
            model.prefer_16_bits()
        serve_from_cache(model)
        return model
