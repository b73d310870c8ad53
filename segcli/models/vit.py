"""A timm vision transformer as an encoder for images of any size."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STAGES = ("stage1", "stage2", "stage3", "stage4")
# In tokens. Attention costs the square of their number, and DINOv2 was trained on at most 37×37.
WINDOW, WINDOW_MARGIN = 40, 2
FEATURE_DROPOUT, RAW_DROPOUT = 0.3, 0.1  # of standardised features, and of those that come as they are


def cpu_has_bfloat16() -> bool:
    """Without these instructions, torch emulates bfloat16 more slowly than it computes in float32."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"))


class Embedding(nn.Module):
    """From pixels to a map of tokens, and from windows of that map to sequences."""

    def __init__(self, vit: Any, patch: int) -> None:
        super().__init__()
        source = vit.patch_embed.proj
        # Resizing each patch to the size that the filters know is linear, so it folds into them.
        identity = torch.eye(patch)[None, None]
        resize = F.interpolate(identity, (source.kernel_size[0], patch), mode="bicubic", antialias=True)[0, 0]
        self.weight = nn.Parameter(resize.T @ source.weight.detach() @ resize)
        self.bias, self.patch = source.bias, patch
        positions = vit.pos_embed.detach()
        self.class_token = nn.Parameter(vit.cls_token.detach() + positions[:, :1])
        self.positions = nn.Parameter(
            positions[:, 1:].mT.unflatten(2, vit.patch_embed.grid_size).contiguous()
        )

    def forward(self, image: Tensor) -> Tensor:
        """N×rows×columns×D tokens. The convolution drops whatever padding is not needed."""
        padded = F.pad(image, (0, self.patch - 1, 0, self.patch - 1), mode="replicate")
        return F.conv2d(padded, self.weight, self.bias, stride=self.patch).permute(0, 2, 3, 1)

    def sequences(self, windows: Tensor) -> Tensor:
        positions = F.interpolate(self.positions, size=windows.shape[1:3], mode="bicubic")
        tokens = (windows + positions.permute(0, 2, 3, 1)).flatten(1, 2)
        return torch.cat([self.class_token.expand(tokens.shape[0], -1, -1), tokens], 1)


def _window_layout(length: int) -> tuple[Any, Any, Any]:
    """The count, step and side of the fewest equal windows on an axis. Without a branch, any size exports."""
    margins = 2 * WINDOW_MARGIN
    inner: Any = torch.sym_max(length - margins, 1)
    count = (inner + WINDOW - margins - 1) // (WINDOW - margins)
    step = (inner + count - 1) // count
    return _opaque(count), step, _opaque(torch.sym_min(step + margins, length))


def _opaque(size: Any) -> Any:
    """Hides from a tracer how an open size came about, or it would simplify that formula in every layer."""
    if isinstance(size, torch.SymInt):
        size = torch.ones(size, dtype=torch.long).sum().item()
        torch._check(size >= 1)
    return size


def flops(width: int, depth: int, patch: int, size: Iterable[float]) -> int:
    """The operations that a transformer of that width and depth spends on an image."""
    counts, _, sides = zip(*(_window_layout(-(-int(side) // patch)) for side in size), strict=True)
    tokens = math.prod(sides)
    return depth * math.prod(counts) * tokens * (24 * width**2 + 4 * width * tokens)


def grid_stride(patch: int) -> int:
    """The decoder doubles its maps, so tokens are resampled to a stride that is a power of two."""
    return 16 if patch >= 14 else 8 if patch >= 7 else 4


def windows_along(length: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Each window's positions, and for each position the window that serves it and its place in there."""
    count, step, side = _window_layout(length)
    starts = (torch.arange(count, device=device) * step).clamp(max=length - side)
    positions = torch.arange(length, device=device)
    inside = (positions - WINDOW_MARGIN).clamp(min=0)
    serving = torch.div(inside, step, rounding_mode="trunc").clamp(max=count - 1)
    return starts[:, None] + torch.arange(side, device=device), serving, positions - starts[serving]


class VitEncoder(nn.Module):
    """Maps standardised RGB to the normalised tokens after the last three stages, side by side.

    It takes `groups` of three bands, encodes each as an image of its own, and joins their features.
    """

    norm_weight: Tensor
    norm_bias: Tensor

    def __init__(self, vit: Any, patch: int, groups: int = 1, stride: int | None = None) -> None:
        super().__init__()
        self.patch, self.stride = patch, stride or patch
        self.width, self.depth = vit.embed_dim, groups * len(vit.blocks)
        self.embedding = Embedding(vit, patch)
        cuts = [len(vit.blocks) * stage // len(STAGES) for stage in range(len(STAGES) + 1)]
        for index, name in enumerate(STAGES):
            self.add_module(name, nn.Sequential(*vit.blocks[cuts[index] : cuts[index + 1]]))
        # Buffers, since the decoder's first layer can learn whatever a change in these would give.
        self.register_buffer("norm_weight", vit.norm.weight.detach())
        self.register_buffer("norm_bias", vit.norm.bias.detach())
        self.norm_epsilon, self.out_channels = vit.norm.eps, groups * vit.embed_dim * (len(STAGES) - 1)
        self.cpu_precision = "float32"

    def prefer_16_bits(self, bfloat16: bool = True) -> None:
        if bfloat16 and cpu_has_bfloat16():
            self.cpu_precision = "bfloat16"

    def autocast(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, enabled=self.cpu_precision == "bfloat16")

    def through(self, stage: nn.Module, x: Tensor) -> Tensor:
        return stage(x)

    def forward(self, image: Tensor) -> Tensor:
        if image.shape[1] > 3:
            return torch.cat([self.forward(group) for group in image.split(3, 1)], 1)
        if self.cpu_precision != "bfloat16":
            return self._features(image)
        with self.autocast():
            return self._features(image).float()

    def _features(self, image: Tensor) -> Tensor:
        # The sum over the blocks stays in float32 under mixed precision.
        grid = self.embedding(image).to(self.norm_weight.dtype)
        batch, height, width, _ = grid.shape
        rows, row_window, row = windows_along(height, image.device)
        columns, column_window, column = windows_along(width, image.device)
        x = self.embedding.sequences(grid[:, rows[:, None, :, None], columns[None, :, None, :]].flatten(0, 2))

        window = row_window[:, None] * columns.shape[0] + column_window
        windows = (
            torch.arange(batch, device=x.device)[:, None, None] * (rows.shape[0] * columns.shape[0]) + window
        )
        tokens = windows * x.shape[1] + 1 + row[:, None] * columns.shape[1] + column
        maps = []
        for name in STAGES:
            x = self.through(self.get_submodule(name), x)
            if name != STAGES[0]:
                normalised = F.layer_norm(
                    x, x.shape[-1:], self.norm_weight, self.norm_bias, self.norm_epsilon
                )
                maps.append(normalised.flatten(0, 1)[tokens])
        features = torch.cat(maps, 3)
        if self.stride != self.patch:
            features = self._resampled(self._resampled(features, 1, image.shape[2]), 2, image.shape[3])
        # Traced convolutions assume that a channels-last input has no axis of length one.
        return features.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)

    def _resampled(self, features: Tensor, axis: int, pixels: int) -> Tensor:
        """At the centres of the grid's cells. `interpolate` would stretch the last, partial patch."""
        cells = torch.arange((pixels + self.stride - 1) // self.stride, device=features.device)
        places = ((cells + 0.5) * (self.stride / self.patch) - 0.5).clamp(min=0)
        before = places.long()
        first, second = (
            features.index_select(axis, index.clamp(max=features.shape[axis] - 1))
            for index in (before, before + 1)
        )
        return first.lerp(second, (places - before).to(features.dtype).view(-1, *[1] * (3 - axis)))


class Standardise(nn.Module):
    """Gives each channel of the features one spread, and drops some of them in training.

    A few channels vary twenty times as much as the others, and would drown them where labels are few.
    """

    mean: Tensor
    gain: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(1, channels, 1, 1))
        self.register_buffer("gain", torch.ones(1, channels, 1, 1))
        self.fitted = False

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        """Weights of format 1, in a checkpoint or exported, took the features as they came."""
        state.setdefault(f"{prefix}mean", torch.zeros_like(self.mean))
        state.setdefault(f"{prefix}gain", torch.ones_like(self.gain))
        self.fitted = bool(state[f"{prefix}gain"].ne(1).any())
        super()._load_from_state_dict(state, prefix, *others)

    def fit(self, features: Tensor) -> None:
        spread, self.mean[:] = torch.std_mean(features.float(), (0, 2, 3), correction=0, keepdim=True)
        # A channel that is flat in these images may not be in the next.
        self.gain[:] = 1 / spread.clamp(min=spread.median() / 2).clamp(min=0.1)
        self.fitted = True

    def forward(self, features: Tensor) -> Tensor:
        gain = self.gain
        if self.training:
            dropout = FEATURE_DROPOUT if self.fitted else RAW_DROPOUT
            gain = F.dropout(gain.expand(len(features), -1, 1, 1), dropout)
        return torch.addcmul(-self.mean * gain, features, gain)
