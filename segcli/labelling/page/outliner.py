"""Outlines one object from clicks or a box, with SAM 2.1 (arXiv 2408.00714)."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from skimage.measure import label
from torch import Tensor

from segcli import devices, hub
from segcli.labelling.page.edits import resized
from segcli.labelling.page.pictures import View
from segcli.models.vit import cpu_has_bfloat16

REPOSITORY, SIDE = "facebook/sam2.1-hiera-tiny", 1024
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MIN_PART = 0.1  # of the largest part of an outline


class Outliner:
    def __init__(self, device: str) -> None:
        # It would take the kernels/ of a checkout of segcli for its own optional package of that name.
        sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
        from transformers import Sam2Config, Sam2Model

        self.device, weights = devices.pick(device), load_file(hub.fetch(REPOSITORY))
        # The default configuration is that of the tiny model. The file also holds the parts for video.
        model: Any = Sam2Model(Sam2Config())
        model.load_state_dict({name: weights[name] for name in model.state_dict()})
        self.model = model.eval().requires_grad_(False).to(self.device)

    def encode(self, pixels: np.ndarray) -> list[Tensor]:
        """Of a SIDE×SIDE RGB picture of the view."""
        image = (torch.from_numpy(pixels) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)
        with torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bfloat16()):
            maps = self.model.get_image_embeddings(image.permute(2, 0, 1)[None].to(self.device))
        return [each.float() for each in maps]

    def outline(
        self,
        encoded: list[Tensor],
        view: View,
        points: Sequence[tuple[float, float, int]],
        expected: np.ndarray | None,
    ) -> np.ndarray:
        """Within the view. A point's kind is 0 for outside, 1 for inside, and 2 and 3 for a box's corners.

        One click can mean several things, so where the class is `expected` helps to choose.
        """
        left, top, right, bottom = view.box
        prompts = torch.tensor(points, dtype=torch.float32, device=self.device)[None, None]
        places = (prompts[..., :2] - prompts.new_tensor([left, top])) * SIDE
        found = self.model(
            image_embeddings=encoded,
            input_points=places / prompts.new_tensor([right - left, bottom - top]),
            input_labels=prompts[..., 2].long(),
            multimask_output=len(points) == 1,
        )
        masks, scores = found.pred_masks[0, 0].cpu(), found.iou_scores[0, 0].cpu()
        if expected is not None:
            inside = masks > 0
            agreed = inside & torch.from_numpy(resized(expected, masks.shape[1:]))
            scores = scores + agreed.sum((1, 2)) / inside.sum((1, 2)).clamp(min=1)
        logits = F.interpolate(
            masks[None, None, int(scores.argmax())], (bottom - top, right - left), mode="bilinear"
        )
        parts = label(logits[0, 0].numpy() > 0)
        sizes = np.bincount(parts.ravel())
        sizes[0] = 0
        return (sizes > MIN_PART * sizes.max())[parts]
