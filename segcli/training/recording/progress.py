"""How far a run has come. The last checkpoint holds this, and `metrics.jsonl` is written from it."""

from dataclasses import dataclass, field
from typing import Any

from segcli.evaluation.intervals import (
    MIN_PAIRED_IMAGES,
    Score,
    better_beyond_chance,
    describe,
    leading,
    leading_name,
    percent,
)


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
    best_step: int | None = None  # the one that is kept for use
    peak: dict[str, Any] | None = None  # the highest `Score` so far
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
    def highest(self) -> dict[str, Any]:
        return max(self.history, key=lambda line: line.get(leading(line)) or 0, default={})

    @property
    def validations_since_peak(self) -> int:
        highest = self.highest
        return (
            0
            if highest.get(leading(highest)) is None
            else len(self.history) - 1 - self.history.index(highest)
        )

    def record(self, line: dict[str, Any], share: float, score: Score | None = None) -> None:
        """Adds a validation. Its step is kept, unless the highest score so far is better beyond chance.

        Against the kept step, a slow decline would pass as many small differences.
        """
        if score is None or (line[leading(line)] or 0) > (self.highest.get(leading(line)) or 0):
            self.best_step, self.peak = line["step"], score.to_json() if score else None
        elif self.peak is None:  # A run of segcli 0.1 holds no counts to compare.
            if score.images < MIN_PAIRED_IMAGES or self.best_step is None:
                self.best_step = line["step"]
        elif not better_beyond_chance(Score.from_json(self.peak), score):
            self.best_step = line["step"]
        self.history.append(line)
        self.loss_sum, self.loss_steps, self.validated_share = 0.0, 0, share


def headline(scores: dict[str, Any]) -> str:
    """The score in a line of the history or in a checkpoint, with what it rests on."""
    key, name = leading(scores), leading_name(scores, scores.get("strokes", False))
    low, high = scores.get(f"{key}_low"), scores.get(f"{key}_high")
    if "images" not in scores:  # A run of segcli 0.1
        return f"{name} {percent(scores['mean_iou'])}"
    interval = None if low is None or high is None else (low, high)
    return describe(name, scores[key], interval, int(scores["images"]))
