"""Plain messages for the ways in which a long run breaks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from segcli.errors import JobError

_OUT_OF_MEMORY = (
    "Memory ran out. Start a run with a smaller train.batch_size (train.accumulate makes up for it) "
    "or train.crop, or free some memory and use --resume."
)
_BY_WORDS = {
    ("can't allocate memory", "out of memory", "not enough memory", "bad_alloc"): _OUT_OF_MEMORY,
    ("dataloader worker", "shared memory"): (
        "A data loader process died, most often for lack of memory or shared memory. "
        "Use --resume with fewer train.workers; 0 loads in the training process."
    ),
    ("gloo", "nccl", "connection closed by peer", "connection reset by peer"): (
        "Lost contact with another training process; its own output gives the cause. Start again with --resume."
    ),
}


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise JobError(_OUT_OF_MEMORY) from error
    except JobError:
        raise
    except RuntimeError as error:
        # torch gives these no types of their own.
        for words, message in _BY_WORDS.items():
            if any(word in str(error).lower() for word in words):
                raise JobError(f"{message} ({str(error).strip().splitlines()[0][:200]})") from error
        raise


def diverged(step: int) -> JobError:
    return JobError(
        f"The loss or the weights stopped being finite by step {step}. Earlier checkpoints are whole. "
        "Start a run with a lower train.lr or with train.precision=float32; --init RUN keeps what was learnt."
    )
