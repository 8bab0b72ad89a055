"""The formula is checked in float64 whatever the dtype, and the rounding is compared with a baseline's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import declare_op, get_finding

import opcheck
from opcheck import floats

OPTIONS = {"checks": "values,gradient", "points": 32}
HALF_VECTOR = {"x": floats(64, min=-3, max=3, dtype="bfloat16")}


def compute_in_float32(function):
    return lambda *arrays: function(*(array.astype("float32") for array in arrays)).astype("bfloat16")


def declare_half_sine(factor):
    return declare_op(jnp.sin, compute_in_float32(lambda g, x: factor * g * jnp.cos(x)), HALF_VECTOR)


@pytest.mark.quick
def test_formula_of_a_bfloat16_op_is_verified_to_float32_precision():
    result = opcheck.check(declare_half_sine(1), **OPTIONS)
    assert result.resolution <= 1e-6
    accuracy = result.accuracy["grad x"]
    assert 1e-3 < accuracy.error < accuracy.baseline_error < 4e-3  # The rule rounds once, and autodiff twice.
    assert get_finding(declare_half_sine(1.0001), **OPTIONS).kind == "BadGradient"


def test_constants_that_round_differently_in_bfloat16_pass():
    op = declare_op(lambda x: jnp.sin(x) / 7.3, lambda g, x: g * jnp.cos(x) * (1 / 7.3), HALF_VECTOR)
    assert 1e-3 < opcheck.check(op, **OPTIONS).resolution < 0.05


def test_python_scalar_that_only_the_forward_rounds_passes():
    huber = lambda x: jnp.where(abs(x) <= 0.3, x * x / 2, 0.3 * (abs(x) - 0.15))
    op = declare_op(huber, lambda g, x: g * jnp.clip(x, -0.3, 0.3), {"x": floats(3, dtype="bfloat16")})
    assert opcheck.check(op, checks="gradient").status == "passed"


def test_rounding_of_a_constant_does_not_excuse_an_error_at_that_constant():
    op = declare_op(jnp.sin, lambda g, x: g * jnp.cos(x) * (x != 0.3), None, examples=[(np.float32([0.3, 1]),)])
    assert get_finding(op, checks="gradient").kind == "BadGradient"


def sum_rows(values, dtype):
    add_row = lambda total, row: (total + row.astype(dtype), None)
    return jax.lax.scan(add_row, jnp.zeros(values.shape[1:], dtype), values)[0].astype(values.dtype)


def test_narrow_accumulator_in_a_rule_is_a_finding():
    def declare_bias(dtype):
        inputs = {"x": floats((512, 16), dtype="bfloat16"), "b": floats(16, dtype="bfloat16")}
        return declare_op(compute_in_float32(jnp.add), lambda g, x, b: (g, sum_rows(g, dtype)), inputs)

    assert opcheck.check(declare_bias("float32"), **OPTIONS).accuracy["grad b"].error < 3e-3
    finding = get_finding(declare_bias("bfloat16"), **OPTIONS)
    assert (finding.kind, finding.input) == ("BadGradient", "b")
    assert "autodiff of the forward" in finding.evidence[0]


def test_narrow_accumulator_in_a_forward_is_a_finding_only_against_a_reference():
    options = {"inputs": {"x": floats((512, 16), dtype="bfloat16")}, "wrt": [], **OPTIONS}
    assert opcheck.check(lambda x: sum_rows(x, "bfloat16"), **options).accuracy["out"].error > 0.015
    finding = get_finding(lambda x: sum_rows(x, "bfloat16"), reference=lambda x: sum_rows(x, "float32"), **options)
    assert (finding.kind, finding.reason) == ("BadOutput", "reference")


def test_five_percent_error_in_a_bfloat16_black_box_is_found_with_a_reference():
    def call_on_host(function, *arrays):
        output_type = jax.ShapeDtypeStruct(arrays[0].shape, jnp.bfloat16)
        return jax.pure_callback(
            lambda *args: compute_in_float32(function)(*map(np.asarray, args)), output_type, *arrays
        )

    def declare_sine(factor):
        rule = lambda g, x: call_on_host(lambda g, x: factor * g * np.cos(x), g, x)
        return declare_op(lambda x: call_on_host(np.sin, x), rule, HALF_VECTOR, reference=jnp.sin)

    assert opcheck.check(declare_sine(1), **OPTIONS).resolution < 0.05
    assert get_finding(declare_sine(1.05), **OPTIONS).kind == "BadGradient"


def test_elements_that_cancel_to_zero_after_a_cast_give_a_note():
    inputs = {"x": floats(16, min=-10, max=10, dtype="bfloat16")}
    forward = compute_in_float32(lambda x: jax.nn.softplus(x) - x)
    rounded_first = declare_op(forward, lambda g, x: g * (compute_in_float32(jax.nn.sigmoid)(x) - 1), inputs)
    rounded_last = declare_op(forward, compute_in_float32(lambda g, x: g * (jax.nn.sigmoid(x) - 1)), inputs)
    assert "round to zero" in opcheck.check(rounded_first, **OPTIONS).notes[0]
    assert not opcheck.check(rounded_last, **OPTIONS).notes


def test_elements_that_a_long_sum_makes_zero_by_chance_give_no_note():
    inputs = {name: floats((8, 8), min=-3, max=3) for name in ("x", "w")}
    quantize = lambda array: array.astype("float8_e4m3fn").astype("float32")
    rule = lambda g, x, w: (quantize(g) @ quantize(w).T, quantize(x).T @ quantize(g))
    op = declare_op(lambda x, w: quantize(x) @ quantize(w), rule, inputs, surrogate=lambda x, w: x @ w)
    assert not opcheck.check(op, checks="gradient").notes
