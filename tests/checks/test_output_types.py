"""Outputs that are integers, masked, in another container or tangents are compared like any other."""

from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import get_finding

import opcheck
from opcheck import floats

X = jnp.array([0.5, -1.25, 2.0])


def mask_negative(x):
    return jnp.where(x > 0, x, -jnp.inf)


@pytest.mark.parametrize("keeps_mask", [True, False])
def test_forward_of_a_rule_must_keep_a_mask(keeps_mask):
    op = jax.custom_vjp(mask_negative)
    op.defvjp(lambda x: (mask_negative(x) if keeps_mask else x, x), lambda x, g: (g * (x > 0),))
    if keeps_mask:
        assert opcheck.check(op, X, checks="values").status == "passed"
    else:
        assert "plain call -inf" in get_finding(op, X, checks="values").evidence[0]


def test_negative_infinity_violates_a_declared_bound():
    assert get_finding(mask_negative, X, returns=floats(3, min=0), checks="signature").kind == "BadSignature"


def test_large_integers_may_not_differ_by_one():
    finding = get_finding(lambda x: (x > 0) + 1_000_001, X, reference=lambda x: (x > 0) + 1_000_000, checks="values")
    assert finding.kind == "BadOutput"


@pytest.mark.parametrize("seed", range(3))
def test_host_output_that_is_sometimes_an_integer_does_not_hide_a_wrong_rule(seed):
    op = opcheck.op(lambda x: max(x * x * x, 0), inputs={"x": floats()}, host=True)
    op.grad(lambda g, x: 100 * g)
    assert get_finding(op, seed=seed, points=16).kind in ("BadGradient", "BadSignature")


def test_native_tangent_must_be_finite():
    options = {"mode": "forward", "checks": "values"}
    x = jnp.array([-100.0, 1.0])
    assert "tangent is nan" in get_finding(lambda x: 1 / (1 + jnp.exp(-x)), x, **options).message
    assert opcheck.check(jax.nn.sigmoid, x, **options).status == "passed"


def test_surrogate_must_have_the_floating_outputs_of_the_op():
    finding = get_finding(lambda x: (2 * x, x > 0), X, surrogate=lambda x: (2 * x, jnp.tanh(x)), checks="gradient")
    assert finding.message == "out[1] is floating in only one of the op and its surrogate."


def test_reference_is_matched_by_key():
    Pair = namedtuple("Pair", "sin cos")

    def compute_pair(x):
        return Pair(jnp.sin(x), jnp.cos(x))

    checks = ["values", "gradient"]
    assert (
        opcheck.check(compute_pair, X, reference=lambda x: compute_pair(x)._asdict(), checks=checks).status == "passed"
    )
    finding = get_finding(compute_pair, X, reference=lambda x: {"cos": jnp.sin(x), "sin": jnp.cos(x)}, checks=checks)
    assert finding.kind == "BadOutput"


def test_via_may_return_integers():
    inputs = {"x": floats(3), "permutation": floats(3, via=jnp.argsort)}
    assert opcheck.check(lambda x, permutation: x[permutation], inputs=inputs, points=16).resolution < 1e-5


def test_property_sees_the_same_outputs_whichever_other_checks_run():
    x, y = np.linspace(0.1, 3, 64, dtype="float32"), np.linspace(0.7, 5, 64, dtype="float32")
    op = opcheck.op(lambda x, y: x * y + x, examples=[(x, y)])
    outputs = []
    op.property(lambda out, x, y: outputs.append(np.array(out)))
    opcheck.check(op, checks=["properties"])
    opcheck.check(op, checks=["optimization", "properties"])
    np.testing.assert_array_equal(outputs[0], outputs[-1])
