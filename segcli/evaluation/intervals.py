"""How far a score would move on another sample of images."""

from collections.abc import Callable

import numpy as np

BOOTSTRAP_DRAWS = 2000
DRAWS_AT_ONCE = 100
TAIL = 0.025

Interval = tuple[float, float]


def bootstrap(images: int, score: Callable[[np.ndarray], np.ndarray], tail: float = TAIL) -> Interval:
    """The 95% percentile interval. `score` takes draws × images, with how often each image was drawn."""
    random, chances = np.random.default_rng(0), np.full(images, 1 / images)
    draws = (
        random.multinomial(images, chances, DRAWS_AT_ONCE) for _ in range(BOOTSTRAP_DRAWS // DRAWS_AT_ONCE)
    )
    low, high = np.quantile(np.concatenate([score(times) for times in draws]), [tail, 1 - tail])
    return float(low), float(high)


def widened_tail(images: int) -> float:
    """Plain percentiles are too narrow for few images. Hesterberg's correction (arXiv 1411.5279)."""
    from scipy.special import ndtr, stdtrit

    return float(ndtr(np.sqrt(images / (images - 1)) * stdtrit(images - 1, TAIL)))


def share_interval(hits: np.ndarray, totals: np.ndarray) -> Interval | None:
    """For a share such as recall, from each image's counts.

    It is at least as wide as the exact binomial interval, since a bootstrap is sure of ten out of ten.
    """
    from scipy.special import betaincinv

    hits, totals = hits[totals > 0], totals[totals > 0]
    if not len(totals):
        return None
    right, wrong = int(hits.sum()), int(totals.sum() - hits.sum())
    low, high = bootstrap(len(totals), lambda times: (times @ hits) / (times @ totals))
    return (
        min(low, float(betaincinv(right, wrong + 1, TAIL))) if right else 0.0,
        max(high, float(betaincinv(right + 1, wrong, 1 - TAIL))) if wrong else 1.0,
    )
