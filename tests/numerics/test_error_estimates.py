"""A stated error must cover the true error, which mpmath gives, on at least 99% of the elements."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

from opcheck.execution.evaluator import Precision
from opcheck.execution.named_arrays import get_types, map_arrays
from opcheck.execution.placement import select_placement
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.numerics.directions import InputRange
from opcheck.numerics.estimate import SAFETY_FACTOR
from opcheck.numerics.noise_model import NoiseModel
from opcheck.numerics.probes import DirectionalProbes, ProbedFunction, ProbeEvaluation

POINT_COUNT = 300
SAMPLE_COUNT = 8
ROUNDING_SAFETY_FACTOR = 4


def compute_variance(xs):
    return mpmath.fsum(x**2 for x in xs) / len(xs) - (mpmath.fsum(xs) / len(xs)) ** 2


# For each name: the function of a vector in JAX and in mpmath, and the center and spread of its inputs.
ROUNDED_FUNCTIONS = {
    "well conditioned": (lambda x: jnp.exp(x).sum(), lambda xs: mpmath.fsum(map(mpmath.exp, xs)), 0, 1),
    "cancellation": (lambda x: (x * x).mean() - x.mean() ** 2, compute_variance, 100, 1),
    "saturation": (lambda x: 1 - jnp.tanh(x[0]) ** 2, lambda xs: mpmath.sech(xs[0]) ** 2, 5, 1),
    "small argument": (lambda x: jnp.log(1 + x[0]), lambda xs: mpmath.log1p(xs[0]), 1e-4, 1e-5),
    "dot product": (lambda x: x @ x[::-1], lambda xs: mpmath.fdot(xs, xs[::-1]), 0, 10),
}


def estimate_rounding(function, x):
    """Return the native values of `function` at each row of `x`, and their estimated errors."""
    arrays = frozendict(x=x)
    placement = select_placement("auto", None)
    evaluator = TracedEvaluator(lambda point: {"out": function(point["x"])}, get_types(arrays), placement, "forward")
    values = evaluator.evaluate_batch(arrays, Precision.NATIVE)["out"]
    copies = map_arrays(lambda array: np.concatenate([array] * SAMPLE_COUNT), arrays)
    samples = evaluator.sample_rounding_errors(copies, np.random.default_rng(0))["out"]
    return values, np.abs(samples).reshape(SAMPLE_COUNT, *values.shape).max(axis=0)


@pytest.mark.quick
@pytest.mark.parametrize("name", ROUNDED_FUNCTIONS)
def test_monte_carlo_error_covers_true_rounding_error(name):
    function, exact_function, center, spread = ROUNDED_FUNCTIONS[name]
    x = np.random.default_rng(0).normal(center, spread, (POINT_COUNT, 8)).astype(np.float32)
    values, errors = estimate_rounding(function, x)
    with mpmath.workdps(40):
        expected = [float(exact_function(list(map(mpmath.mpf, row)))) for row in x.tolist()]
    true_errors = np.abs(values - np.array(expected))
    assert np.mean(true_errors <= ROUNDING_SAFETY_FACTOR * errors) >= 0.99
    assert np.median(errors) < 30 * np.median(true_errors)  # An estimate that is too large would hide faults.


def test_monte_carlo_arithmetic_keeps_exact_results():
    def look_up(x):
        indices = (jnp.floor(x) + 1).astype(int)
        return jnp.stack([x[indices], jnp.abs(-x).max() * jnp.ones(4)])

    _, errors = estimate_rounding(look_up, np.random.default_rng(0).uniform(0, 3, (20, 4)).astype(np.float32))
    assert not errors.any()


def test_monte_carlo_arithmetic_models_narrow_casts_inside_loops():
    def accumulate(x, dtype):
        return jax.lax.scan(lambda total, term: (total + term, None), jnp.zeros((), dtype), x.astype(dtype))[0]

    x = np.random.default_rng(0).uniform(1, 2, (20, 16)).astype(np.float32)
    _, narrow_errors = estimate_rounding(lambda x: accumulate(x, jnp.bfloat16), x)
    _, wide_errors = estimate_rounding(lambda x: accumulate(x, jnp.float32), x)
    assert np.median(narrow_errors) / np.median(wide_errors) == pytest.approx(2**16, rel=0.5)


# For each name: the function in NumPy and in mpmath.
SMOOTH_FUNCTIONS = {
    "exponential": (np.exp, mpmath.exp),
    "oscillation": (lambda x: np.sin(40 * x), lambda x: mpmath.sin(40 * x)),
    "nearby pole": (lambda x: 1 / (1e-3 + x * x), lambda x: 1 / (mpmath.mpf(1e-3) + x * x)),
    "large offset": (lambda x: 1e3 + np.tanh(x), lambda x: 1e3 + mpmath.tanh(x)),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", SMOOTH_FUNCTIONS)
def test_richardson_error_covers_true_derivative_error(name, dtype):
    function, exact_function = SMOOTH_FUNCTIONS[name]
    x = np.random.default_rng(0).normal(size=(POINT_COUNT, 1))
    with mpmath.workdps(40):
        expected = np.array([float(mpmath.diff(exact_function, value)) for value in x[:, 0].tolist()])

    def evaluate_points(inputs, cotangents, directions):
        zeros = np.zeros(len(inputs[0]))  # The estimate must not depend on a rule.
        return ProbeEvaluation([function(inputs[0]).astype(dtype).astype(float)], zeros, zeros)

    ones = np.ones_like(x)
    probes = DirectionalProbes(ProbedFunction(evaluate_points), [x], [ones], {0: ones}, {0: InputRange()}, ones[:, 0])
    eps = float(np.finfo(dtype).eps)
    noise_model = NoiseModel(eps, 4 * eps, 1e-3, [float(np.median(np.abs(function(x))))])
    estimate = noise_model.build_table(probes).select_best_estimate()
    assert np.mean(np.abs(estimate.value - expected) <= SAFETY_FACTOR * estimate.error) >= 0.99
    assert np.median(estimate.error / np.abs(expected)) < 300 * eps**0.5
