"""Plain messages for the ways in which a long run breaks."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from segcli.errors import JobError, first_line

_OUT_OF_MEMORY = (
    "Memory ran out. Halve train.batch_size and double train.accumulate, lower data.cache_mb or "
    "train.workers, or start a run with a smaller train.crop."
)
_LOST_CONTACT = "Lost contact with another training process, whose own output gives the cause. Use --resume."
_BY_WORDS = {
    ("can't allocate memory", "out of memory", "not enough memory", "bad_alloc"): _OUT_OF_MEMORY,
    ("gloo", "nccl", "connection closed by peer", "connection reset by peer"): _LOST_CONTACT,
}


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise JobError(_OUT_OF_MEMORY) from error
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise JobError(_OUT_OF_MEMORY) from error
        raise
    except JobError:
        raise
    except RuntimeError as error:
        # torch gives these no types of their own.
        for words, message in _BY_WORDS.items():
            if any(word in str(error).lower() for word in words):
                raise JobError(f"{message} ({first_line(error)})") from error
        raise


def diverged(step: int) -> JobError:
    return JobError(
        f"The loss or the weights became NaN or infinite by step {step}, and were not saved. "
        "Start a run with a lower train.lr or, under float16, with train.precision=float32. "
        "--init RUN takes over the weights of any earlier checkpoint."
    )
