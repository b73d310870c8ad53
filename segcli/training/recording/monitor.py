"""What the user sees while a run trains."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

from segcli import console
from segcli.evaluation import Evaluation
from segcli.training.planning.schedule import Schedule
from segcli.training.recording.progress import Progress, headline
from segcli.training.recording.run_folder import RunFolder

SLOW_START = 0.75  # of the time. A teacher, its answers and the features take up to two thirds by design.
RECENT_STEPS = 40
STEPS_BEFORE_ESTIMATE = 8


class Monitor:
    """Silent without a `folder`, which only the leading process has."""

    def __init__(self, folder: RunFolder | None, schedule: Schedule) -> None:
        self.folder, self.schedule = folder, schedule
        self._bar: console.Bar | None = None
        self._losses: deque[float] = deque(maxlen=RECENT_STEPS)
        self._marks: deque[tuple[float, int]] = deque(maxlen=RECENT_STEPS)  # seconds and samples
        self._estimated = schedule.steps is None

    @contextmanager
    def showing(self) -> Iterator[None]:
        if self.folder is None:
            yield
            return
        with console.progress("training", 1.0) as self._bar:
            yield

    def finished_before(self, progress: Progress) -> None:
        if self.folder is not None:
            patience = self.schedule.out_of_patience(progress)
            keys = "train.patience" if patience else "train.max_steps, train.epochs or --time"
            self.folder.say(
                f"This run has finished, after {progress.step} steps and "
                f"{console.duration(progress.seconds)}. To extend it, give a larger total with {keys}."
            )

    def stopping(self) -> None:
        """A step can take long enough for a user to press Ctrl-C again, which would skip the save."""
        if self._bar is not None:
            self._bar.rename("stopping")

    def saw_loss(self, loss: float) -> None:
        self._losses.append(loss)

    def stepped(self, progress: Progress) -> None:
        self._marks.append((progress.seconds, progress.samples))
        if self._bar is None or self.folder is None or len(self._marks) < 2:
            return
        seconds = max(progress.seconds - self._marks[0][0], 1e-9)
        speed = (progress.samples - self._marks[0][1]) / seconds
        left = self.schedule.seconds_left(progress, seconds / (len(self._marks) - 1))
        loss = f"  loss {fmean(self._losses):.3f}" if self._losses else ""
        self._bar.update(
            self.schedule.share(progress), f"step {progress.step}{loss}  {speed:.1f} images/s", left
        )
        if not self._estimated and (len(self._marks) >= STEPS_BEFORE_ESTIMATE or seconds > 10):
            self._estimated = True
            hint = "" if self.schedule.config.time else " --time sets another length."
            self.folder.say(f"About {console.duration(left)} to go.{hint}")

    def validated(self, progress: Progress, evaluation: Evaluation | None) -> None:
        self._marks.clear()
        if self.folder is None:
            return
        line = progress.history[-1]
        text = (
            f"step {line['step']:>6}  {console.duration(line['seconds']):>7}  loss {line['train_loss']:.3f}"
        )
        if evaluation is not None:
            text += f"  val loss {evaluation.loss:.3f}  {headline(line)}"
            text += "  kept" if progress.best_step == progress.step else ""
        self.folder.say(text)
        if self.schedule.out_of_patience(progress):
            self.folder.say(
                f"Stopping early: {progress.validations_since_peak} validations without a better score."
            )
        if self.schedule.finished(progress):
            self._warn_of_slow_start(self.folder, progress)
            if evaluation is not None:
                self._warn_of_collapse(self.folder, evaluation)

    def _warn_of_slow_start(self, folder: RunFolder, progress: Progress) -> None:
        config, spent = self.schedule.config, progress.setup_seconds
        if config.seconds and spent > SLOW_START * config.seconds and progress.step != self.schedule.steps:
            folder.warn(
                f"Start-up took {console.duration(spent)}, which left little of --time {config.time} for "
                "training. To go on, use --resume with a longer --time."
            )

    def _warn_of_collapse(self, folder: RunFolder, evaluation: Evaluation) -> None:
        if (evaluation.predicted > 0).sum() == 1 and (evaluation.pixels > 0).sum() > 1:
            name = evaluation.classes[evaluation.predicted.argmax()]
            folder.warn(
                f"The model predicts '{name}' everywhere. Train for longer (--time), lower train.lr, try "
                "loss.class_weights=median or loss=focal, and see that the masks fit the images with "
                "`segcli check --preview FILE`."
            )
