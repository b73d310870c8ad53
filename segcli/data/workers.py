"""Spreads the decoding of many files over the cores."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from typing import Any

from segcli.errors import JobError
from segcli.machine import decoding_threads

_MIN_FORKED = 100


@contextmanager
def in_parallel(work: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Iterator[Any]]:
    """The results in order, from processes where possible: threads spend long waiting for Python's lock."""
    pool: futures.Executor = futures.ThreadPoolExecutor(count := decoding_threads())
    # Another thread, such as one of torch's, may hold a lock at the fork. The watcher of the load holds none.
    threads = [thread for thread in threading.enumerate() if thread.name != "segcli-load"]
    is_alone = len(threads) == 1 and "torch" not in sys.modules
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if can_fork and is_alone and count > 1 and len(items) >= _MIN_FORKED:
        with suppress(OSError):  # Some containers have no semaphores.
            pool = futures.ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _follow_parent)
    try:
        yield pool.map(work, items, chunksize=8)
    except futures.BrokenExecutor:
        raise JobError("A process that decodes images has died. Free some memory, and try again.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Leaves Ctrl-C to the parent, and ends if that is killed."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
