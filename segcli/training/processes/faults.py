"""Plain messages for the ways in which a long run breaks."""

from collections.abc import Iterator
from contextlib import contextmanager

from segcli.errors import JobError, first_line
from segcli.memory import ran_out

_OUT_OF_MEMORY = (
    "Memory ran out. Halve train.batch_size and double train.accumulate, lower data.cache_mb or "
    "train.workers, or start a run with a smaller train.crop."
)
_LOST_CONTACT = "Lost contact with another training process, whose own output gives the cause. Use --resume."
# torch gives that no type of its own.
_LOST_CONTACT_WORDS = ("gloo", "nccl", "connection closed by peer", "connection reset by peer")


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except JobError:
        raise
    except (MemoryError, OSError, RuntimeError) as error:
        if ran_out(error):
            raise JobError(_OUT_OF_MEMORY) from error
        if isinstance(error, RuntimeError) and any(
            word in str(error).lower() for word in _LOST_CONTACT_WORDS
        ):
            raise JobError(f"{_LOST_CONTACT} ({first_line(error)})") from error
        raise


def diverged(step: int) -> JobError:
    return JobError(
        f"The loss or the weights became NaN or infinite by step {step}, and were not saved. "
        "Start a run with a lower train.lr or, under float16, with train.precision=float32. "
        "--init RUN takes over the weights of any earlier checkpoint."
    )
