"""The interface of a source of true directional derivatives, and the results of checking a rule against one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from opcheck.numerics.probes import DirectionalProbes


class ProbeStatus(IntEnum):
    UNDETERMINED = 0  # The function has a kink, a jump or too much noise.
    AGREES = 1
    NAN_AT_KINK = 2  # The rule is NaN where the function was not shown to be differentiable.
    UNEXAMINED = 3  # The probe failed screening, but another probe had already shown a mismatch.
    DIFFERS = 4
    DIFFERS_AT_POINT = 5  # The rule is wrong at the point itself, and correct in its neighborhood.


@dataclass
class ProbeResults:
    """One element for each probe. A number is NaN if the oracle did not need to compute it."""

    rule_derivative: np.ndarray
    status: np.ndarray
    oracle_derivative: np.ndarray
    error_bound: np.ndarray  # Of the oracle's derivative.
    step: np.ndarray  # At which the oracle's derivative was estimated.
    min_detectable_error: np.ndarray  # Absolute, and meaningful only where the rule agrees.

    @classmethod
    def from_rule_derivative(cls, rule_derivative: np.ndarray) -> ProbeResults:
        """Return results in which every probe is undetermined."""
        probe_count = len(rule_derivative)
        return cls(rule_derivative, np.full(probe_count, ProbeStatus.UNDETERMINED), *np.full((4, probe_count), np.nan))

    def __getitem__(self, rows: slice) -> ProbeResults:
        return ProbeResults(*(array[rows] for array in vars(self).values()))

    @property
    def is_final(self) -> bool:
        """Whether examining the remaining probes could not change the conclusion about the rule."""
        return len(self.mismatch_indices) > 0 or not (self.status == ProbeStatus.UNEXAMINED).any()

    @property
    def mismatch_indices(self) -> np.ndarray:
        return np.flatnonzero((self.status == ProbeStatus.DIFFERS) | (self.status == ProbeStatus.DIFFERS_AT_POINT))


@dataclass(kw_only=True)
class Oracle(ABC):
    """A source of true directional derivatives."""

    rng: np.random.Generator
    relative_tolerance: float  # The relative error that a correct rule may have.
    evaluations_per_probe = 1  # Of `estimate_derivative`.

    @abstractmethod
    def check_probes(self, probes: DirectionalProbes) -> ProbeResults:
        """Compare the rule with the true derivative. May stop at the first probe that differs."""

    @abstractmethod
    def estimate_derivative(self, probes: DirectionalProbes) -> tuple[np.ndarray, np.ndarray]:
        """Return the true derivative, which is NaN where none exists, and its error bound."""

    def estimate_many_derivatives(self, probes: DirectionalProbes) -> tuple[np.ndarray, np.ndarray]:
        """Like `estimate_derivative`, but cheaper and less precise for the probes on which the rule is right."""
        return self.estimate_derivative(probes)

    @abstractmethod
    def estimate_discrepancy(self, probes: DirectionalProbes, step: float | np.ndarray) -> np.ndarray:
        """Return a cheap estimate of the true derivative minus the rule's."""

    def compute_tolerance(self, probes: DirectionalProbes) -> np.ndarray:
        """Return the absolute error that a correct rule may have on each probe."""
        return self.relative_tolerance * probes.error_scale
