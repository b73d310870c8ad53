"""How far a run has come. The last checkpoint holds this, and `metrics.jsonl` is written from it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    data_fingerprint: str
    step: int = 0
    samples: int = 0  # position in the stream of samples, over all processes
    seconds: float = 0.0
    setup_seconds: float = 0.0  # spent before the first step
    validation_seconds: float | None = None  # of the longest validation, with its saves and report
    save_seconds: float = 0.0  # of the longest save
    loss_sum: float = 0.0  # since the latest validation
    loss_steps: int = 0
    validated_share: float = 0.0  # of the schedule, at the latest validation
    best_step: int | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    images: dict[str, int] = field(default_factory=dict)  # per split
    processes: int = 1
    # With cached features: how many views are trained on, and how many images are validated on.
    views: int = 0
    val_images: int = 0

    @property
    def step_seconds(self) -> float:
        """The mean so far, validations included."""
        return (self.seconds - self.setup_seconds) / self.step

    @property
    def validated_step(self) -> int:
        return self.history[-1]["step"] if self.history else 0

    @property
    def best(self) -> dict[str, Any] | None:
        return next((line for line in self.history if line["step"] == self.best_step), None)

    @property
    def validations_since_best(self) -> int:
        return sum(line["step"] > (self.best_step or 0) for line in self.history)

    def record(self, line: dict[str, Any], share: float) -> None:
        """Add a validation. Without a score to go by, the latest weights count as the best."""
        best_score = (self.best or {}).get("mean_iou")
        if best_score is None or (line.get("mean_iou") or 0) > best_score:
            self.best_step = line["step"]
        self.history.append(line)
        self.loss_sum, self.loss_steps, self.validated_share = 0.0, 0, share
