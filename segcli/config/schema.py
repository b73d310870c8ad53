"""Every setting, with its default and its checks. None stands for a value worked out from the data."""

import math
import re
from dataclasses import dataclass, field

from segcli.config.checks import one_of, positive, require, within
from segcli.config.data import DataConfig
from segcli.config.model import ModelConfig

_DURATION = re.compile(r"(?:(\d*\.?\d+)d)?(?:(\d*\.?\d+)h)?(?:(\d*\.?\d+)m(?:in)?)?(?:(\d*\.?\d+)s)?")
# Each loss, and the settings that it alone uses.
LOSS_KEYS = {"nll": ("size_average", "num_gradients"), "focal": ("alpha", "gamma", "normalization")}
LARGEST_BATCH = 65536


@dataclass
class LossConfig:
    name: str = "nll"
    class_weights: list[float] | str = "sqrt"  # none, sqrt, median, or a number per class
    alpha: float = 1.0  # focal
    gamma: float = 2.0  # focal
    normalization: str = "valid"  # focal
    size_average: bool = True  # nll
    num_gradients: int = -1  # nll

    def __post_init__(self) -> None:
        one_of("loss.name", self.name, LOSS_KEYS)
        if isinstance(self.class_weights, str):
            known = self.class_weights in ("none", "sqrt", "median")
            require(known, "loss.class_weights", self.class_weights, "use none, sqrt, median or [1,2,...]")
        else:
            for weight in self.class_weights:
                within("loss.class_weights", weight, 0)
            require(any(self.class_weights), "loss.class_weights", self.class_weights, "one must be above 0")
        positive("loss.alpha", self.alpha)
        within("loss.gamma", self.gamma, 0)
        one_of("loss.normalization", self.normalization, ("valid", "full", "batch_size", "none"))
        fits = self.num_gradients == -1 or self.num_gradients > 0
        require(fits, "loss.num_gradients", self.num_gradients, "use -1 for all pixels, or 1 or more")
        for other, keys in LOSS_KEYS.items():
            for key in keys:
                value = getattr(self, key)
                fits = other == self.name or value == getattr(LossConfig, key)
                require(fits, f"loss.{key}", value, f"only loss={other} uses it")


@dataclass
class AugmentConfig:
    crop: bool = True  # false trains on whole images
    rare_classes: float = 0.33  # share of crops that are placed on a class chosen by its rarity
    scale: bool = True
    scale_range: list[float] = field(default_factory=lambda: [0.75, 1.4])
    hflip: bool = True
    vflip: bool = False
    rotate: bool = False
    rotate_degrees: float = 15.0
    color: bool = True
    color_strength: float = 0.25

    def __post_init__(self) -> None:
        within("augment.rare_classes", self.rare_classes, 0, 1)
        fits = len(self.scale_range) == 2 and 0.1 <= self.scale_range[0] <= self.scale_range[1] <= 10
        require(fits, "augment.scale_range", self.scale_range, "use [low,high] between 0.1 and 10")
        within("augment.rotate_degrees", self.rotate_degrees, 0, 180)
        within("augment.color_strength", self.color_strength, 0, 1)


@dataclass
class TrainConfig:
    # Training ends at the first of these limits that is set.
    epochs: int | None = None
    max_steps: int | None = None
    time: str | None = None  # such as 90s, 10m or 1h30m
    patience: int | None = None  # validations in a row without a better score

    batch_size: int | None = None  # per device
    crop: int | list[int] | None = None
    accumulate: int = 1  # batches per step

    optimizer: str = "muon"  # with AdamW for what Muon does not suit; or adamw or sgd alone
    lr: float | None = None
    encoder_lr: float = 0.3  # share of the rate for a pretrained encoder
    freeze: list[str] | None = None  # parts of the encoder that do not learn
    momentum: float = 0.9
    weight_decay: float | None = None
    warmup: float = 0.03  # share of the run
    decay: str = "poly"
    deep_supervision: float | None = None  # weight of an extra loss on each coarse decoder stage
    average: float = 0.0  # decay per step of a moving average of the weights; 0 keeps none

    init: str | None = None  # a run or checkpoint to fine-tune
    teacher: str | None = None  # a run or checkpoint whose answers are learnt too
    unlabelled: str | None = None  # a folder of images without labels
    precision: str = "auto"
    freeze_batch_norm: bool = False
    recalibrate: bool = True  # learn with batch norm's running statistics in the run's last part
    fit_biases: bool | None = None  # move the classifier's biases until each class gets its true area
    sync_batch_norm: bool = False
    workers: int | None = None  # loader processes

    val_every: int | None = None  # steps
    save_every: int | None = None  # steps
    save_seconds: float = 180.0
    tensorboard: bool = False

    def __post_init__(self) -> None:
        for key in ("epochs", "max_steps", "patience", "accumulate", "val_every", "save_every"):
            within(f"train.{key}", getattr(self, key), 1)
        within("train.batch_size", self.batch_size, 1, LARGEST_BATCH)
        positive("train.time", self.seconds)
        if self.crop is not None:
            sides = self.crop if isinstance(self.crop, list) else [self.crop] * 2
            fits = len(sides) == 2 and all(1 <= side <= 16384 for side in sides)
            require(fits, "train.crop", self.crop, "use one side, or [height,width], from 1 to 16384")
        one_of("train.optimizer", self.optimizer, ("muon", "adamw", "sgd"))
        positive("train.lr", self.lr)
        within("train.encoder_lr", self.encoder_lr, 0)
        within("train.momentum", self.momentum, 0, 0.999)
        within("train.weight_decay", self.weight_decay, 0)
        within("train.warmup", self.warmup, 0, 1)
        one_of("train.decay", self.decay, ("poly", "cosine", "constant"))
        within("train.deep_supervision", self.deep_supervision, 0)
        within("train.average", self.average, 0, 0.99999)
        one_of("train.precision", self.precision, ("auto", "float32", "bfloat16", "float16"))
        within("train.workers", self.workers, 0, 256)
        positive("train.save_seconds", self.save_seconds)

    def steps(self, steps_per_epoch: float) -> int | None:
        """None for a run that only the clock ends."""
        epochs = self.epochs and math.ceil(self.epochs * steps_per_epoch)
        return min(filter(None, (self.max_steps, epochs)), default=None)

    @property
    def seconds(self) -> float | None:
        if self.time is None:
            return None
        match = _DURATION.fullmatch(self.time.replace(" ", "").lower())
        require(bool(match and match[0]), "train.time", self.time, "give a unit, as in 90s, 10m or 1h30m")
        assert match is not None
        units = (86400, 3600, 60, 1)
        return sum(float(part or 0) * unit for part, unit in zip(match.groups(), units, strict=True))


@dataclass
class Config:
    seed: int = 0
    device: str = "auto"
    backend: str = "auto"
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    data: DataConfig = field(default_factory=DataConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    train: TrainConfig = field(default_factory=TrainConfig)

    def __post_init__(self) -> None:
        within("seed", self.seed, 0, 2**63 - 1)
        known = re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device)
        require(bool(known), "device", self.device, "use auto, cpu, cuda, cuda:N or mps")
        one_of("backend", self.backend, ("auto", "reference"))
        if self.train.deep_supervision and not self.model.stages_align:
            rule = "it needs model.padding=same, and pooling whose stride equals its window"
            require(False, "train.deep_supervision", self.train.deep_supervision, rule)
        if self.train.crop is not None and not self.augment.crop:
            require(False, "train.crop", self.train.crop, "augment.crop=false trains on whole images")
