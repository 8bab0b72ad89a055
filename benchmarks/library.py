"""Run opcheck on functions of JAX and Optax, and confirm each finding independently.

usage: python benchmarks/library.py

A finding is confirmed if JAX's derivative at a known counterexample differs from mpmath's. Any other finding is a false
positive, and makes the exit status 1.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath
import optax
from jax.scipy import special
from opcheck_process import BENCHMARKS_DIRECTORY, run_opcheck

mpmath.mp.dps = 40
TOLERANCE = 1e-3  # Far above float32 rounding, and far below each known error.


class Counterexample(NamedTuple):
    description: str
    jax_function: Callable
    mpmath_function: Callable
    point: float
    order: int = 1


def compute_focal_loss(label):
    """The loss at logit 0, where the cross-entropy is log 2 and each class has probability 1/2."""
    return mpmath.log(2) * (1 - (label / 2 + (1 - label) / 2)) ** 2


COUNTEREXAMPLES = {
    "jax.numpy.std": Counterexample("d/dx of one element", lambda x: jnp.std(x[None]), lambda x: 0 * x, point=0.0),
    "jax.numpy.linalg.det": Counterexample(
        "d/da[0,0] at diag(0, 1, 1, 1)", lambda x: jnp.linalg.det(jnp.eye(4).at[0, 0].set(x)), lambda x: x, point=0.0
    ),
    "jax.scipy.special.gammainc": Counterexample(
        "d/dx at a = 1, x = 0", lambda x: special.gammainc(1.0, x), lambda x: 1 - mpmath.exp(-x), point=0.0
    ),
    "optax.losses.sigmoid_focal_loss": Counterexample(
        "d/dlabel at logit 0, label 0",
        lambda label: optax.losses.sigmoid_focal_loss(jnp.zeros(()), label),
        compute_focal_loss,
        point=0.0,
    ),
    # JAX 0.12 fixes the next two.
    "jax.numpy.hypot": Counterexample(
        "d²/dx² at x = y = 1", lambda x: jnp.hypot(x, 1.0), lambda x: mpmath.hypot(x, 1), point=1.0, order=2
    ),
    "jax.scipy.special.betaln": Counterexample(
        "d²/da² at a = b = 7",
        lambda a: special.betaln(a, 7.0),
        lambda a: mpmath.log(mpmath.beta(a, 7)),
        point=7.0,
        order=2,
    ),
}


def evaluate_counterexample(counterexample):
    """Return whether JAX's derivative is wrong, and a description of both values."""
    derivative = counterexample.jax_function
    for _ in range(counterexample.order):
        derivative = jax.grad(derivative)
    actual = float(derivative(jnp.float32(counterexample.point)))
    expected = float(mpmath.diff(counterexample.mpmath_function, counterexample.point, counterexample.order))
    is_close = abs(actual - expected) <= TOLERANCE * max(abs(expected), 1)  # False for NaN.
    return not is_close, f"{counterexample.description}: JAX gives {actual:.4g}, expected {expected:.4g}"


def main():
    report = run_opcheck(BENCHMARKS_DIRECTORY / "library_ops.py", seed=0)
    failed_results = [result for result in report["ops"] if result["status"] != "passed"]
    false_positive_count = len(report["errors"])
    for result in failed_results:
        name, finding = result["name"], result["findings"][0]
        is_confirmed, evidence = False, finding["message"]
        if name in COUNTEREXAMPLES:
            is_confirmed, evidence = evaluate_counterexample(COUNTEREXAMPLES[name])
        false_positive_count += not is_confirmed
        print(f"{'confirmed' if is_confirmed else 'FALSE POSITIVE':14} {name} ({finding['kind']}): {evidence}")
    op_count = len(report["ops"])
    pass_count = op_count - len(failed_results)
    print(f"JAX {report['jax']}: {pass_count} of {op_count} functions pass, {false_positive_count} false positives")
    return 1 if false_positive_count else 0


if __name__ == "__main__":
    sys.exit(main())
