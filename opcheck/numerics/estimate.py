"""The error model: every computed quantity has an error, and two differ if they are further apart than their errors."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np

# An error that is measured from a few samples may be too small by chance, so it is multiplied by this.
SAFETY_FACTOR = 2
# One measured quantity is clearly larger than another at this ratio, since each may be off by SAFETY_FACTOR.
SIGNIFICANT_RATIO = SAFETY_FACTOR**2
# The same near a kink or a singularity, where errors converge slowly: those of x**1.1 at zero give a tenth of this.
NONSMOOTH_RATIO = 32


class Status(IntEnum):
    CONVERGED = 0
    NONSMOOTH = 1  # The quantity has a kink or a jump within its error, so that no single value is the true one.
    NONFINITE = 2


@dataclass(frozen=True)
class Estimate:
    """`error` and `is_nonsmooth` broadcast against `value`."""

    value: np.ndarray
    error: Any = 0.0  # Absolute. It includes any safety factor.
    is_nonsmooth: Any = False

    @property
    def status(self) -> np.ndarray:
        status = np.where(self.is_nonsmooth | ~np.isfinite(self.error), Status.NONSMOOTH, Status.CONVERGED)
        return np.where(np.isfinite(self.value), status.astype(np.int8), np.int8(Status.NONFINITE))

    def add_error(self, error: Any) -> Estimate:
        return replace(self, error=self.error + error)

    def confirms(self, other: Estimate) -> np.ndarray:
        """Whether this estimate has converged, and `other` is within their errors of it."""
        return (self.status == Status.CONVERGED) & self._overlaps(other)

    def refutes(self, other: Estimate) -> np.ndarray:
        """Whether this estimate has converged, and `other` is beyond their errors from it, or is not finite."""
        is_apart = ~self._overlaps(other)
        return is_apart & (self.status == Status.CONVERGED) if is_apart.any() else is_apart

    def _overlaps(self, other: Estimate) -> np.ndarray:
        return np.abs(self.value - other.value) <= self.error + other.error
