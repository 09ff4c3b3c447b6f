"""Batches like those of a recommender in production.

`_REUSE` is from embedding_bag/2021/locality_stats.txt of Meta's facebookresearch/dlrm_datasets (MIT
licence), measured at a batch of 65,536. The bags' lengths are our own model.
"""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

# The share of a batch's lookups that go to rows used 1, 2, 3 to 4, 5 to 8, ... times in it.
_REUSE = np.array([69, 44, 68, 101, 121, 104, 73, 58, 52, 50, 49, 48, 48, 43, 31, 23, 19]) / 1000
_MOST_USES = 2 ** np.arange(len(_REUSE))
_LEAST_USES = _MOST_USES // 2 + 1
_EMPTY = 1 / 3


def long_tailed(rng: np.random.Generator, means: Array) -> Array:
    """Lengths with these means. A third are 0, and the rest are Poisson with a log-normal rate."""
    rates = rng.lognormal(-0.5, 1, means.shape) / (1 - _EMPTY)
    return rng.poisson(np.where(rng.random(means.shape) < _EMPTY, 0, means * rates))


def reused(rng: np.random.Generator, rows: int, count: int) -> Array:
    """`count` ids. A table with too few rows for that reuse has each of them used more."""
    distinct = _REUSE * count / ((_LEAST_USES + _MOST_USES) / 2)
    bins = np.repeat(np.arange(len(_REUSE)), (distinct + rng.random(len(_REUSE))).astype(int))
    uses = rng.integers(_LEAST_USES[bins], _MOST_USES[bins], endpoint=True) if len(bins) else [1]
    chosen = rng.choice(rows, len(uses), replace=len(uses) > rows)
    return np.resize(rng.permutation(chosen.repeat(uses)), count)
