"""A confidence bound for the mean of independent samples, which does not assume that they are normally distributed.

A t-test would raise false alarms: where stochastic rounding seldom rounds up, all samples may be equal, and their
variance zero. The empirical Bernstein inequality (Maurer and Pontil, 2009, theorem 4) covers that case. For n samples
with sample variance V in an interval of length R, and with probability at least 1 - p,

    |sample mean - true mean| <= sqrt(2 V L / n) + 7 R L / (3 (n - 1)),    where L = log(4 / p).

With p = 1e-18, the union bound over up to 1e12 compared means gives a false-alarm probability of at most 1e-6 a run.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

_LOG_TERM = math.log(4 / 1e-18)
_UNSEEN_ERROR_FACTOR = 2  # The one assumption: no sample exceeds the largest that was seen by more than this factor.


@dataclass(frozen=True)
class SampleMoments:
    count: int
    total: np.ndarray
    square_total: np.ndarray
    max_magnitude: np.ndarray

    @classmethod
    def from_samples(cls, samples: np.ndarray) -> SampleMoments:
        """Axis 0 of the real array `samples` indexes the samples."""
        return cls(len(samples), samples.sum(0), np.square(samples).sum(0), np.abs(samples).max(0))

    def __add__(self, other: SampleMoments) -> SampleMoments:
        return SampleMoments(
            self.count + other.count,
            self.total + other.total,
            self.square_total + other.square_total,
            np.maximum(self.max_magnitude, other.max_magnitude),
        )

    @property
    def mean(self) -> np.ndarray:
        return self.total / self.count

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self.square_total - self.total * self.mean, 0) / (self.count - 1)


def compute_confidence_radii(points: Sequence[SampleMoments], max_magnitude: float) -> np.ndarray:
    """Return the bound for each point and element. `max_magnitude` is that of the largest sample seen at any."""
    interval_length = 2 * _UNSEEN_ERROR_FACTOR * max_magnitude
    return np.stack(
        [
            np.sqrt(2 * point.variance * _LOG_TERM / point.count)
            + 7 * interval_length * _LOG_TERM / (3 * (point.count - 1))
            for point in points
        ]
    )


def compute_finite_maximum(arrays: Iterable[np.ndarray]) -> float:
    return max(float(np.max(np.abs(array), where=np.isfinite(array), initial=0)) for array in arrays)
