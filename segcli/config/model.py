"""The `model.*` settings, which are also the options of `segcli.models.build`."""

from collections.abc import Callable
from dataclasses import dataclass

from segcli.config.cards import DEFAULT_MODEL, Card, cards
from segcli.config.checks import one_of, positive, require, within

WIDEST = 4096
DEFAULT_PATCH, PATCH_LIMITS = 16, (4, 32)
FASTER_MODEL = (
    "train with a lower model.predict_seconds or a larger model.patch, "
    "or teach a small one: model=mobile --teacher RUN"
)
_COMMON_DEFAULTS = {"lrn": False, "pretrained": False, "encoder_addition": False, "output_stride": 1}


@dataclass
class ModelConfig:
    name: str = DEFAULT_MODEL
    widths: list[int] | None = None  # channels of each stage, finest first
    encoder: str | None = None  # a timm model name
    pretrained: bool | None = None
    weights: str | None = None  # a local file with the encoder's weights, used in place of the hub's
    encoder_addition: bool | None = None
    lrn: bool | None = None
    padding: str = "same"
    output_stride: int | None = None
    patch: int | None = None  # pixels that one token of a transformer covers each way
    encoder_bands: int | None = None  # how many of the first bands a transformer sees; None: all
    predict_seconds: float = 5.0  # the most that an image may take after an upgrade by the recipe
    pool: str = "max"
    pool_window: int = 2
    pool_stride: int | None = None  # None: the window
    pool_padding: int | str = "auto"

    def __post_init__(self) -> None:
        one_of("model.name", self.name, cards())
        if self.weights is not None and self.pretrained is None:
            self.pretrained = True
        for key, value in (_COMMON_DEFAULTS | self.card.defaults).items():
            if getattr(self, key) is None:
                setattr(self, key, value)
        self._check_pooling()
        self._check_stages()
        if self.patch is not None:
            require("patch" in self.card.offers, "model.patch", self.patch, f"{self.name} has no patches")
            within("model.patch", self.patch, *PATCH_LIMITS)
        positive("model.predict_seconds", self.predict_seconds)
        if (bands := self.encoder_bands) is not None:
            require("patch" in self.card.offers, "model.encoder_bands", bands, f"{self.name} sees every band")
            within("model.encoder_bands", bands, 3)
        if "encoder" not in self.card.defaults:
            others = _only(lambda card: "encoder" in card.defaults)
            cure = f"{self.name} has no pretrained encoder; {others} have one"
            for key in ("encoder", "weights", "pretrained"):
                require(not getattr(self, key), f"model.{key}", getattr(self, key), cure)

    @property
    def card(self) -> Card:
        return cards()[self.name]

    @property
    def title(self) -> str:
        """The name, with the encoder where that is not the one that the name promises."""
        usual = self.encoder == self.card.defaults.get("encoder")
        return self.name if usual else f"{self.name} with the encoder {self.encoder}"

    @property
    def pooling(self) -> tuple[int, int, int]:
        """Window, stride and padding, with the automatic values worked out."""
        window = self.pool_window
        stride = self.pool_stride or window
        automatic = 0 if stride == window else window // 2
        return window, stride, automatic if self.pool_padding == "auto" else int(self.pool_padding)

    @property
    def windows_tile(self) -> bool:
        """Whether the pooling windows cover every cell exactly once."""
        window, stride, padding = self.pooling
        return stride == window and padding == 0

    @property
    def stages_align(self) -> bool:
        """Whether each decoder stage's cells lie on a grid that starts at the image's corner."""
        return self.padding == "same" and self.windows_tile

    def _check_pooling(self) -> None:
        one_of("model.pool", self.pool, ("max", "avg"))
        within("model.pool_window", self.pool_window, 1, 16)
        within("model.pool_stride", self.pool_stride, 1, 16)
        half = self.pool_window // 2
        fits = self.pool_padding == "auto" or (
            type(self.pool_padding) is int and 0 <= self.pool_padding <= half
        )
        require(fits, "model.pool_padding", self.pool_padding, f"use auto or a whole number from 0 to {half}")
        if "any_pooling" not in self.card.offers and self.pooling != (2, 2, 0):
            rule = f"{self.name} follows its encoder, so it pools 2×2 with stride 2 and no padding"
            require(False, "model.pool_window, stride and padding", self.pooling, rule)

    def _check_stages(self) -> None:
        assert self.widths is not None and self.output_stride is not None
        self.widths = list(self.widths)
        counts = all(type(width) is int and width > 0 for width in self.widths)
        require(counts and bool(self.widths), "model.widths", self.widths, "give a channel count per stage")
        require(max(self.widths) <= WIDEST, "model.widths", self.widths, f"use at most {WIDEST} channels")
        if "any_depth" not in self.card.offers:
            stages = len(self.card.defaults["widths"])
            require(
                len(self.widths) == stages, "model.widths", self.widths, f"{self.name} has {stages} stages"
            )
        one_of("model.padding", self.padding, ("same", "valid"))
        one_of("model.output_stride", self.output_stride, (1, 2, 4))
        _, stride, _ = self.pooling
        reachable = self.output_stride in [stride**level for level in range(len(self.widths))]
        rule = f"it must be a power of the pooling stride ({stride}) that leaves at least one decoder stage"
        require(reachable, "model.output_stride", self.output_stride, rule)
        if self.padding == "valid":
            rule = f"{_only(lambda card: 'valid_padding' in card.offers)} offer it"
            require("valid_padding" in self.card.offers, "model.padding", "valid", rule)
            rule = "it needs pooling whose stride equals its window, without padding"
            require(self.windows_tile, "model.padding", "valid", rule)


def _only(qualifies: Callable[[Card], bool]) -> str:
    *others, last = (name for name, card in cards().items() if qualifies(card))
    return f"only {', '.join(others)} and {last}"
