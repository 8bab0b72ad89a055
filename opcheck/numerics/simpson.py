"""A consistency test of a function and its rule that costs two evaluations.

By the fundamental theorem of calculus, a difference quotient is the mean of the derivative over its interval. Simpson's
rule estimates the same mean from three values of the rule under test:

    (phi(b) - phi(a)) / (b - a) = (phi'(a) + 4 * phi'((a + b) / 2) + phi'(b)) / 6 + O((b - a)**4).

The *residual* is the left side minus the right. For a correct rule it is fourth order in the step, where a plain
central difference is second order. For a wrong rule it converges to the rule's error. The interval is `[-h, h]`, or
`[0, h]` if `-h` is out of bounds, so one of the three nodes is always the origin, which is already evaluated.

The *asymmetry* `|phi(h) - 2 * phi(0) + phi(-h)| / h` is the difference between the forward and backward quotients. It
is proportional to `h` for a smooth function, and constant at a kink.
"""

from typing import NamedTuple

import numpy as np

from opcheck.numerics.probes import DirectionalProbes


class SimpsonTest(NamedTuple):
    residual: np.ndarray
    asymmetry: np.ndarray  # NaN where the interval is one-sided.


def run_simpson_test(probes: DirectionalProbes, step: float | np.ndarray) -> SimpsonTest:
    is_central = probes.max_backward_step >= step
    inner_step = np.where(is_central, -step, step / 2)
    steps = np.column_stack(np.broadcast_arrays(inner_step, step))
    function_differences, rule_derivatives = probes.sample_in_bounds(steps)

    inner_difference, end_difference = function_differences.T
    quotient = np.where(is_central, (end_difference - inner_difference) / 2, end_difference) / step

    inner_derivative, end_derivative = rule_derivatives.T
    start_derivative = np.where(is_central, inner_derivative, probes.origin.directional_derivative)
    midpoint_derivative = np.where(is_central, probes.origin.directional_derivative, inner_derivative)
    mean_derivative = (start_derivative + 4 * midpoint_derivative + end_derivative) / 6

    asymmetry = np.where(is_central, np.abs(function_differences.sum(1)) / step, np.nan)
    return SimpsonTest(quotient - mean_derivative, asymmetry)


def compute_trapezoid_residual(probes: DirectionalProbes, step: float) -> np.ndarray:
    """Return the residual of the trapezoidal rule on `[0, step]`. It costs one evaluation, and is second order."""
    samples = probes.function.sample_steps(probes, np.full((len(probes), 1), step))
    function_difference, end_derivative = samples[:, :, 0]
    return function_difference / step - (probes.origin.directional_derivative + end_derivative) / 2
