"""Times reading and augmenting against the training step that they feed, on a generated set."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from scripts.generated_data import write_data
from segcli.config import compose
from segcli.training.planning.request import Start
from segcli.training.processes.cluster import Cluster
from segcli.training.trainer import Trainer

STEPS, IMAGES = 15, 367


def rows() -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory(prefix="segcli-loading-") as scratch:
        write_data(Path(scratch), IMAGES, val_images=1)
        for model in ("resnet18", "mini"):
            config = compose(
                [f"model={model}", "model.pretrained=false", "device=cpu"], data_dir=Path(scratch)
            )
            trainer, cells = Trainer(Start(config), Cluster()), [f"`{model}`"]
            batches = trainer.make_batches(trainer.split, None, trainer.config)
            learner = trainer.make_learner(trainer.split, None)
            learner.step([batches[IMAGES]], 1e-3, 0)
            for _ in ("decoding", "cached"):
                loading = stepping = 0.0
                for step in range(STEPS):
                    began = time.perf_counter()
                    batch = batches[step * batches.batch_size]
                    loaded = time.perf_counter()
                    learner.step([batch], 1e-3, step)
                    loading, stepping = loading + loaded - began, stepping + time.perf_counter() - loaded
                cells.append(f"{loading / (loading + stepping):.0%}")
            yield cells
