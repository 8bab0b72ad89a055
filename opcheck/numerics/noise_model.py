"""Predicting the noise in a function difference from the relative noise in the function's values.

The computed `phi(t) - phi(0)` has two errors. The outputs carry relative noise, which the cotangent weights. And
`x + t * v` is rounded, which changes `t` by about `eps * |x| / |v|`, and `phi` by that times its derivative.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opcheck.numerics.arrays import compute_row_norms, iterate_blocks
from opcheck.numerics.probes import DirectionalProbes
from opcheck.numerics.richardson import RichardsonTable, compute_steps, extrapolate_differences


@dataclass(frozen=True)
class NoiseModel:
    eps: float  # Of the dtype that the function is evaluated in.
    relative_noise: float
    max_relative_noise: float  # A jump above max_relative_noise * output_magnitude is a discontinuity.
    output_magnitudes: list[float]  # The typical magnitude of each output.

    @cached_property
    def steps(self) -> np.ndarray:
        """The steps that are useful at this noise level, longest first."""
        return compute_steps(self.relative_noise)

    def compute_output_magnitude(self, probes: DirectionalProbes) -> np.ndarray:
        return compute_output_magnitude(probes, self.output_magnitudes)

    def compute_noise(self, probes: DirectionalProbes) -> np.ndarray:
        """Return the absolute error of each probe's function differences."""
        output_noise = self.relative_noise * self.compute_output_magnitude(probes)
        step_error = np.minimum(self.eps * probes.relative_input_magnitude, 1)
        return output_noise + probes.origin.derivative_scale * step_error

    def build_table(self, probes: DirectionalProbes) -> RichardsonTable:
        return extrapolate_differences(probes, self.steps, self.compute_noise(probes))


def compute_output_magnitude(probes: DirectionalProbes, typical_magnitudes: Sequence[float]) -> np.ndarray:
    """Return the magnitude of the terms in `phi(0)`.

    The typical magnitude is added because an output that cancels to zero still has the noise of its operands.
    """
    magnitude = np.zeros(len(probes))
    for cotangent, output, typical_magnitude in zip(probes.cotangents, probes.origin.outputs, typical_magnitudes):
        # A zero cotangent excludes an output of -inf.
        block_norms = [compute_row_norms(np.where(g == 0, 0, g * y)) for g, y in iterate_blocks(cotangent, output)]
        magnitude += np.hypot.reduce(block_norms) + typical_magnitude * compute_row_norms(cotangent)
    return magnitude
