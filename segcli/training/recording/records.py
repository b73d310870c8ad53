"""What a run leaves behind: checkpoints, metrics, the report and TensorBoard events.

The last checkpoint is the one record of truth. Everything else follows from it, and is written
after it, so a run that is killed in between catches up when it resumes.
"""

from dataclasses import asdict, replace
from typing import Any

from segcli import checkpoint
from segcli.checkpoint import BEST, LAST, Checkpoint
from segcli.data import Split
from segcli.errors import UserError
from segcli.evaluation import Evaluation, evaluate
from segcli.evaluation.objects import Matching, ObjectScores
from segcli.files import write_failure
from segcli.report import pick_examples, write_report
from segcli.report.misses import render_misses
from segcli.training.learning.learner import Learner
from segcli.training.processes import faults
from segcli.training.recording.progress import Progress
from segcli.training.recording.run_folder import REPORT, RunFolder

SCORES = ("loss", "pixel_accuracy", "mean_accuracy", "mean_iou", "object_f1")
# What a score rests on: how many images, its 95% interval, and whether their labels are strokes.
EVIDENCE = ("images", "mean_iou_low", "mean_iou_high", "strokes", "object_f1_low", "object_f1_high")


def tensorboard_writer_type() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise UserError("train.tensorboard=true needs TensorBoard: run `pip install tensorboard`.") from None
    return SummaryWriter


class Records:
    def __init__(self, folder: RunFolder, template: Checkpoint, learner: Learner, val: Split | None) -> None:
        self.folder, self.template, self.learner, self.val = folder, template, learner, val
        self.best_shown: dict[str, Any] = {}  # the report's tables and pictures

    def save(self, progress: Progress) -> None:
        if not self.learner.is_finite():
            raise faults.diverged(progress.step)
        last = replace(
            self._snapshot(progress), progress=vars(progress), training=self.learner.training_state()
        )
        checkpoint.save(last, self.folder.path / LAST)
        self.folder.saved_step = progress.step

    def publish(self, progress: Progress, evaluation: Evaluation | None = None) -> None:
        """Bring the other files up to the last checkpoint. `evaluation` is of the current weights."""
        is_best = progress.best_step == progress.step
        if is_best:
            checkpoint.save(self._calibrated(progress), self.folder.path / BEST)
        self.folder.write_metrics(progress.history)
        if self.val is not None and progress.history and (is_best or not self.best_shown):
            self._show_best(self.val, progress, evaluation if is_best else None)
        settings = asdict(self.template.config)
        write_report(
            self.folder.path / REPORT,
            spec=self.template.spec,
            settings=settings,
            history=progress.history,
            title=self.folder.path.resolve().name,
            model=self.template.config.model.title,
            **self.best_shown,
        )

    def log_scalars(self, line: dict[str, Any]) -> None:
        if not self.template.config.train.tensorboard:
            return
        folder, step = self.folder.path / "tensorboard", line["step"]
        try:
            # purge_step drops what a killed run logged past its last checkpoint.
            with tensorboard_writer_type()(folder, purge_step=step) as writer:
                for name, value in line.items():
                    if name != "step" and value is not None:
                        writer.add_scalar(
                            f"{'val' if name in SCORES + EVIDENCE else 'train'}/{name}", value, step
                        )
        except OSError as error:
            raise write_failure(folder, error) from error

    def _snapshot(self, progress: Progress) -> Checkpoint:
        line = progress.history[-1] if progress.history and progress.validated_step == progress.step else {}
        scores = {name: line[name] for name in (*SCORES, *EVIDENCE) if name in line}
        if scores and 0 < progress.val_images < progress.images["val"]:
            scores["share_scored"] = progress.val_images / progress.images["val"]
        return replace(
            self.template, weights=self.learner.result.state_dict(), step=progress.step, scores=scores
        )

    def _calibrated(self, progress: Progress) -> Checkpoint:
        """The logits are linear in the classifiers, so the temperature can travel with the weights."""
        snapshot, temperature = self._snapshot(progress), progress.history[-1].get("temperature", 1.0)
        divided = {key: snapshot.weights[key].clone() for key in self.learner.result.class_tensors()}
        for tensor in divided.values():
            tensor[: self.learner.result.num_classes] /= temperature
        return replace(snapshot, weights=snapshot.weights | divided, temperature=temperature)

    def _show_best(self, val: Split, progress: Progress, evaluation: Evaluation | None) -> None:
        model, device, spec = self.learner.result, self.learner.device, self.template.spec
        if progress.best_step != progress.step:
            try:
                model = checkpoint.load(self.folder.path / BEST).model.to(device)
            except UserError as error:
                self.folder.warn(f"{error} Training goes on, and writes it anew at the next best score.")
                return
        objects = ObjectScores(val, Matching()) if spec.instances else None
        if evaluation is None or objects:  # The validation came before the objects' thresholds.
            evaluation = evaluate(
                model,
                val,
                spec,
                self.learner.criterion,
                device=device,
                boundary=False,
                observe=objects and objects.add,
            )
        examples = pick_examples(model, val, spec, evaluation, device=device)
        self.best_shown = {"evaluation": evaluation, "examples": examples, "step": progress.best_step}
        if objects:
            self.best_shown |= {"objects": objects, "misses": render_misses(objects)}
