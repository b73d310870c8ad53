"""Computes the features before the first step, for as many images as the run can afford."""

import math
from dataclasses import replace
from pathlib import Path
from time import monotonic

import numpy as np

from segcli import console, disk_cache
from segcli.data import Split
from segcli.features.cache import FeatureCache
from segcli.models.base import SegNet
from segcli.models.vit import WINDOW, VitEncoder
from segcli.prediction import Network, Segmenter, evaluating
from segcli.training.features.batches import FeatureBatches
from segcli.training.features.spool import Spool, SpooledView
from segcli.training.features.views import Views
from segcli.training.learning import recalibration
from segcli.training.planning import recipe
from segcli.training.preparation import Setup, plan_schedule
from segcli.training.processes.sharing import share_out

# What the training views and the validation images may take, of the time that is left and of the cache.
TIME_SHARES, CACHE_SHARES = (0.28, 0.08), (0.6, 0.3)
# Without a clock: the views' pixels, as a share of all that are trained on. That takes about the same time.
PIXEL_SHARE = 0.1
MOST_ROUNDS = 32


def applies(model: SegNet) -> bool:
    """On a GPU, running the encoder is quicker than reading its features."""
    frozen = all(parameter.is_cpu and not parameter.requires_grad for parameter in model.encoder.parameters())
    return frozen and model.feature_stride is not None


def with_cached_features(setup: Setup, elapsed: float) -> tuple[Setup, list[str]]:
    """The run on cached features, and what to tell the user. A resumed run keeps the views that it had."""
    config, model, progress = setup.template.config, setup.learner.result, setup.progress
    assert isinstance(model.encoder, VitEncoder) and model.feature_stride is not None
    cluster, crop, began = setup.learner.cluster, setup.batches.augmenter.crop, monotonic()
    model.feature_cache = cache = FeatureCache(model.encoder, model.feature_stride)
    window = WINDOW * cache.stride
    views = Views(setup.batches.split, config.augment, (max(window, crop[0]), max(window, crop[1])))
    left = math.inf if progress.views else (config.train.seconds or math.inf) - elapsed
    stored: dict[int, tuple[Path, SpooledView]] = {}
    with cluster.together(), cache.writing():
        spool = Spool(cache.folder, views.split.spec)

    def store(number: int) -> None:
        image, mask = views.make(number)
        file = cache.store(model.encoder_input(image[None])[0])
        with cache.writing():
            stored[number] = file, spool.add(views.split.names[views.image_of(number)], image, mask)

    wanted = progress.views or _most_views(setup, views, cache)
    resumed, seconds = bool(progress.views), TIME_SHARES[0] * left
    count = progress.views = share_out("features", store, wanted, seconds, cluster, all_need_all=True)
    computed = round(cluster.sum(cache.computed)[0])
    files, spooled = zip(*(stored[number] for number in range(count)), strict=True)
    pool = spool.split(list(spooled))
    unchanged = pool.subset(range(min(count, len(views.round))))

    images, pixels = views.coverage(count)
    partly = "" if pixels > 0.995 else f", about {pixels:.0%} of the training pixels"
    lines = [f"{count} views of {images} of the {len(views.split)} training images{partly}"]
    if partly and resumed:
        lines.append("a resumed run keeps its views; a new one with --init and more time reaches more")
    val = setup.val
    if val is not None:
        val = _affordable_validation(setup, val, cache, TIME_SHARES[1] * left)
        if setup.val is not None and len(val) < len(setup.val):
            lines.append(f"validation on {len(val)} of its {len(setup.val)} images; `eval` scores them all")
    lines.append(
        f"found in the cache: {max(count - computed, 0)}; "
        f"{console.duration(monotonic() - began)} spent; kept in {cache.folder}"
    )
    return replace(
        setup,
        batches=FeatureBatches(pool, files, config, crop, model, cache),
        undistorted=FeatureBatches(unchanged, files, recalibration.undistorted(config), crop, model, cache),
        val=val,
        schedule=plan_schedule(config, setup.batches, val, cluster.size, setup.learner.device),
    ), lines


def _most_views(setup: Setup, views: Views, cache: FeatureCache) -> int:
    sizes = views.sizes.repeat(views.per_round, axis=0)
    spec = views.split.spec
    spooled = (
        sizes.prod(1).mean() * (spec.channels * (1 if spec.eight_bit else 4) + 2) * setup.learner.cluster.size
    )
    room = (
        CACHE_SHARES[0] * disk_cache.cap() / max(np.mean([cache.size_of(*size) for size in sizes]), spooled)
    )
    most = min(MOST_ROUNDS * len(sizes), room)
    if steps := setup.schedule.steps:
        train, processes = setup.template.config.train, setup.learner.cluster.size
        crops = steps * setup.batches.batch_size * train.accumulate * processes
        trained = crops * math.prod(setup.batches.augmenter.crop) / sizes.prod(1).mean()
        most = min(most, max(PIXEL_SHARE * trained, min(len(sizes), trained)))
    return math.ceil(most)


def _affordable_validation(setup: Setup, val: Split, cache: FeatureCache, seconds: float) -> Split:
    """A random part of the split, or all of it, with its features cached by predicting it once."""
    model, progress = setup.learner.result, setup.progress
    order = np.random.default_rng(0).permutation(len(val))
    needed = np.cumsum([cache.size_of(*size) for size in recipe.scaled_sizes(val, val.spec)[order]])
    wanted = progress.val_images or max(int((needed <= CACHE_SHARES[1] * disk_cache.cap()).sum()), 1)
    segmenter = Segmenter(Network.from_model(model, setup.learner.device), val.spec)
    with evaluating(model):
        progress.val_images = share_out(
            "validation features",
            lambda number: segmenter.mask(val.load(int(order[number]))[0]),
            wanted,
            seconds,
            setup.learner.cluster,
        )
    return val.subset(sorted(order[: progress.val_images].tolist()))
