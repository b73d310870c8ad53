"""Works out the settings that the user left open, from the model's card and the sizes of the images."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from segcli.config import Config
from segcli.config.model import DEFAULT_PATCH
from segcli.data import DataSpec, Split

PIXELS_PER_BATCH = 300_000
CROP_SHARE = 0.55  # of a typical image's side
LARGEST_CROP = 384
BATCH_LIMITS = (4, 8)
# A GPU doubles that batch while it stays within these: its pixels, and a step's share of all pixels.
GPU_PIXELS_PER_BATCH, LARGEST_SHARE_OF_DATA = 2_500_000, 0.1
MOST_GROWTH, MOST_RATE_GROWTH = 8, 2.0
# How often training sees each pixel, and the fewest and most steps that this may come to.
PASSES = 20
STEP_LIMITS = (600, 50_000)
BUILT_IN_STEPS = 400  # the shapes are for a first try, which should take a minute
SHORT_RUN_SECONDS, SHORT_RUN_STEPS = 1800, 3000
SMALL_IMAGE_SIDE = 256  # Up to this, a transformer starts from finer patches.
# The rate and the weight decay.
OPTIMIZER_DEFAULTS = {"muon": (5e-3, 0.01), "adamw": (5e-3, 0.01), "sgd": (0.05, 1e-4)}
# A decoder on frozen features learns few labels by heart, unless it forgets within about `PASSES`.
MAX_WEIGHT_DECAY = 1.0


def scaled_sizes(split: Split, spec: DataSpec) -> NDArray[np.int64]:
    """Height and width of each image as the model sees it."""
    return np.maximum(np.ceil(np.asarray(split.sizes) * spec.scale), 1).astype(np.int64)


def crop_size(config: Config, sizes: NDArray[np.int64]) -> tuple[int, int]:
    crop = config.train.crop
    if not config.augment.crop:
        height, width = sizes.max(0)
    elif crop is not None:
        height, width = crop if isinstance(crop, list) else (crop, crop)
    else:
        typical = np.median(sizes, axis=0)
        side = 32 * round(CROP_SHARE * math.sqrt(typical.prod()) / 32)
        side = np.clip(side, config.model.card.recipe.smallest_crop, LARGEST_CROP)
        height, width = np.minimum(typical, side)
    return int(height), int(width)


def complete(config: Config, sizes: NDArray[np.int64], processes: int, gpu_crops: int = 0) -> Config:
    """`config` with a crop, a batch size, a rate and a length. A GPU has room for `gpu_crops` at once."""
    train = config.train
    crop = crop_size(config, sizes)
    batch_size = train.batch_size or int(np.clip(round(PIXELS_PER_BATCH / math.prod(crop)), *BATCH_LIMITS))
    crops_per_step = batch_size * train.accumulate * processes
    pixels, pixels_per_step = sizes.prod(1).sum(), math.prod(crop) * crops_per_step
    growth = 1
    if train.batch_size is None:
        limits = [
            MOST_GROWTH,
            min(gpu_crops, GPU_PIXELS_PER_BATCH / math.prod(crop)) / batch_size,
            LARGEST_SHARE_OF_DATA * pixels / pixels_per_step,
        ]
        if train.epochs is not None:
            limits.append(train.epochs * len(sizes) / crops_per_step / STEP_LIMITS[0])
        growth = 2 ** int(math.log2(max(min(limits), 1)))
    # A batch four times as large has half the noise, so it can take half the steps at twice the rate.
    pace = min(math.sqrt(growth), MOST_RATE_GROWTH)
    max_steps = train.max_steps
    if (max_steps, train.epochs, train.time) == (None, None, None):
        max_steps = int(np.clip(PASSES * pixels // pixels_per_step / pace, *STEP_LIMITS))
        max_steps = BUILT_IN_STEPS if config.data.root is None else max_steps
    lr, weight_decay = OPTIMIZER_DEFAULTS[train.optimizer]
    recipe = config.model.card.recipe
    lr, deep_supervision = pace * recipe.lr_factor * lr, recipe.deep_supervision
    model, lr = config.model, train.lr or lr
    on_features = "patch" in model.card.offers and model.pretrained and train.freeze is None
    if on_features and train.init is None and train.optimizer != "sgd":
        forgetting = growth * pixels_per_step / (PASSES * pixels * lr)
        weight_decay = round(float(np.clip(forgetting, weight_decay, MAX_WEIGHT_DECAY)), 2)
    train = replace(
        train,
        crop=list(crop) if config.augment.crop else None,
        batch_size=growth * batch_size,
        max_steps=max_steps,
        lr=lr,
        deep_supervision=deep_supervision if train.deep_supervision is None else train.deep_supervision,
        # Whoever chooses other weights may well want the bias that they give.
        fit_biases=config.loss.class_weights == "sqrt" if train.fit_biases is None else train.fit_biases,
        weight_decay=weight_decay if train.weight_decay is None else train.weight_decay,
    )
    if "patch" in model.card.offers and model.patch is None:
        small = np.median(sizes.prod(1)) <= SMALL_IMAGE_SIDE**2
        model = replace(model, patch=DEFAULT_PATCH // 2 if small else DEFAULT_PATCH)
    return replace(config, model=model, train=train)


def choose_frozen(config: Config, steps: int | None, channels: int, on_cpu: bool) -> Config:
    """On a CPU, more steps can gain more than tuning all of a pretrained encoder does."""
    train, model = config.train, config.model
    if train.freeze is not None:
        return config
    recipe, defaults = model.card.recipe, model.card.defaults
    short = (steps or math.inf) <= SHORT_RUN_STEPS or (train.seconds or math.inf) <= SHORT_RUN_SECONDS
    parts = recipe.frozen_in_short_runs if short else recipe.frozen_in_long_runs
    # A transformer stays frozen on a GPU too: that is the recipe which has been scored.
    applies = model.pretrained and (on_cpu or "patch" in model.card.offers)
    applies = applies and all(getattr(model, key) == defaults[key] for key in recipe.freezing_needs_default)
    tuned = [] if channels in (1, 3) else recipe.tuned_for_other_bands
    return replace(config, train=replace(train, freeze=[p for p in parts if applies and p not in tuned]))
