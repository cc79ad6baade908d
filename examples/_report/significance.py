"""The interval and the p of a difference between two methods, from the differences on each test row."""

from collections.abc import Sequence

import numpy as np

_RESAMPLES = 10_000
_AT_ONCE = 25  # resamples in memory together
_ENOUGH_TO_RESAMPLE = 30  # rows that differ; with fewer, the bootstrap's p is too small


def _sign_flip_p(differences: np.ndarray) -> float:
    """The chance of a sum this far from 0, if each row were as likely to favour either side."""
    count = len(differences)
    if 2**count <= _RESAMPLES:
        flipped = np.arange(2**count)[:, None] >> np.arange(count) & 1  # every pattern, as the bits of a number
    else:
        flipped = np.random.default_rng(0).integers(2, size=(_RESAMPLES, count))
        flipped[0] = 0  # The pattern that was observed counts too, so p is never 0.
    signs = 1 - 2 * flipped
    sums = np.abs(signs @ differences)
    rounding = 1e-9 * np.abs(differences).sum()
    return float(np.mean(sums >= sums[0] - rounding))


def paired_bootstrap(differences: Sequence[float]) -> tuple[float, float, float]:
    """Resample the rows' differences: the 95% percentile interval of their mean, and the two-sided p of its being 0.

    Four rows that agree do so in every resample, which proves nothing. Where few rows differ, p is a sign-flip test's.
    """
    rng = np.random.default_rng(0)
    found = np.array(differences)
    blocks = []
    for _ in range(_RESAMPLES // _AT_ONCE):
        resamples = rng.choice(found, (_AT_ONCE, len(found)))
        blocks.append(resamples.mean(axis=1))
    means = np.concatenate(blocks)
    low, high = np.percentile(means, [2.5, 97.5]).tolist()
    differing = found[found != 0]
    if len(differing) < _ENOUGH_TO_RESAMPLE:
        return low, high, _sign_flip_p(differing)
    at_most_zero = int(np.sum(means <= 0))
    at_least_zero = int(np.sum(means >= 0))
    one_sided = (min(at_most_zero, at_least_zero) + 1) / (_RESAMPLES + 1)
    return low, high, min(1.0, 2 * one_sided)
