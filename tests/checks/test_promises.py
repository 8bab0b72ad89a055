"""Every input and output is verified or named, and one wrong element is found."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FIXED_DIMS, declare_op, get_finding

import opcheck
from opcheck import floats

GRADIENT = {"checks": "gradient", "points": 16}


def mask_last(x):
    return jax.nn.log_softmax(x.at[-1].set(-jnp.inf))


def test_negative_infinity_excludes_one_element_and_not_the_point():
    assert opcheck.check(mask_last, inputs={"x": floats(3)}, points=32).resolution < 1e-5
    op = declare_op(mask_last, lambda g, x: g, {"x": floats(3)})
    assert get_finding(op, **GRADIENT).kind == "BadGradient"


def test_pole_is_outside_the_domain():
    assert opcheck.check(jnp.log, inputs={"x": floats(3, min=0)}, points=64, strict=True).set_aside > 0


def test_nan_forward_gives_a_note_unless_the_reference_is_undefined_too():
    options = {"inputs": {"x": floats(2)}, "checks": "values", "points": 16}
    assert "forward is NaN at x = [" in opcheck.check(jnp.sqrt, **options).notes[0]
    assert not opcheck.check(jnp.sqrt, reference=lambda x: x**0.5, **options).notes


def test_declared_reverse_rule_is_checked_in_forward_mode():
    op = declare_op(jnp.sin, lambda g, x: 2 * g * jnp.cos(x), dims=FIXED_DIMS, mode="forward")
    assert get_finding(op, **GRADIENT).kind == "BadGradient"


def double_in_loop(x):
    return jax.lax.while_loop(lambda state: state[0] < 1, lambda state: (state[0] + 1, 2 * state[1]), (0, x))[1]


def double_on_host(x):
    return jax.pure_callback(lambda x: np.asarray(x) + x, x, x)


@pytest.mark.parametrize(
    ("forward", "size", "dtype", "options"),
    [
        (lambda x: 2 * x, 20001, "bfloat16", {}),
        (lambda x: 2 * x, 20001, "float32", {"tolerance": 0.05}),
        (lambda x: 2 * x, 20001, "float32", {"tolerance": 0.05, "surrogate": lambda x: 2 * x}),
        (double_on_host, 20001, "float16", {"tolerance": 0.05, "reference": lambda x: 2 * x}),
        (double_in_loop, 300, "float32", {"tolerance": 0.05}),
    ],
)
def test_one_wrong_element_is_found_at_any_tolerance(forward, size, dtype, options):
    inputs = {"x": floats(size, dtype=dtype)}
    assert not opcheck.check(declare_op(forward, lambda g, x: 2 * g, inputs, **options), **GRADIENT).notes
    op = declare_op(forward, lambda g, x: (2 * g).at[size // 2].set(0), inputs, **options)
    assert f"d x[{size // 2}]" in get_finding(op, **GRADIENT).evidence[0]


def test_black_box_without_reference_states_its_element_resolution():
    op = declare_op(lambda x: 2 * x, lambda g, x: 2 * g, {"x": floats(20001)}, host=True, tolerance=0.05)
    assert "One wrong element" in opcheck.check(op, **GRADIENT).notes[0]


@pytest.mark.parametrize(
    ("forward", "expected_status", "expected_text"),
    [
        (lambda x, w: x.sum() + 0 * w.sum(), "passed", None),
        (lambda x, w: x.sum() + np.floor(w).sum(), "passed", "only in jumps"),
        (lambda x, w: x.sum() + np.round(1e-6 * w.sum(), 6), "inconclusive", "is zero, but the output changes"),
    ],
)
def test_zero_rule_passes_silently_only_if_the_output_is_constant(forward, expected_status, expected_text):
    inputs = {"x": floats(2, min=1, max=2), "w": floats(2, min=-9, max=9)}
    op = declare_op(forward, lambda g, x, w: (g * np.ones_like(x), None), inputs, host=True, wrt=["w"])
    if expected_status == "inconclusive":
        assert expected_text in get_finding(op, **GRADIENT).message
        return
    notes = opcheck.check(op, **GRADIENT).notes
    assert expected_text in notes[0] if expected_text else not notes


def test_constant_via_gives_a_note():
    result = opcheck.check(jnp.multiply, inputs={"x": floats(2, via=jnp.round), "y": floats(2)}, **GRADIENT)
    assert ["x (float32) was not checked" in note for note in result.notes] == [True]


@pytest.mark.parametrize("tail_factor", [1, -1])
def test_wrong_sign_of_a_very_small_gradient_gives_a_note(tail_factor):
    rule = lambda g, x: g * jax.nn.sigmoid(x) * jnp.where(x < -15, tail_factor, 1)
    op = declare_op(jax.nn.softplus, rule, {"x": floats(min=-25, max=25)})
    assert len(opcheck.check(op, checks="gradient").notes) == (tail_factor == -1)


def test_check_counts_only_the_points_that_it_evaluated():
    result = opcheck.check(jnp.sqrt, inputs={"x": floats(2)}, points=128)
    assert result.checks["purity"] <= 32
    assert result.checks["batching"] <= 36
    assert result.checks["gradient"] < result.checks["values"] == result.points


@pytest.mark.parametrize("error", [0, 3e-6])
def test_gradient_verdict_does_not_depend_on_other_checks(error):
    op = declare_op(jnp.tanh, lambda g, x: g * (1 - jnp.tanh(x) ** 2) * (1 + error), dims={"n": [1, 5]}, points=32)
    outcomes = set()
    for checks in ("gradient", "signature,purity,optimization,values,gradient"):
        try:
            outcomes.add(opcheck.check(op, checks=checks).resolution)
        except opcheck.BadGradient as finding:
            outcomes.add(finding.message)
    assert len(outcomes) == 1
    assert isinstance(outcomes.pop(), str) == bool(error)


def test_saturated_activation_is_as_accurate_as_its_autodiff():
    dense = lambda data, v: jnp.tanh(data @ v)
    assert opcheck.check(dense, inputs={"data": floats((4, 4)), "v": floats(4)}, checks="gradient").ok


def test_nan_gradient_of_a_function_that_is_zero_everywhere_is_a_finding():
    assert get_finding(lambda x: jnp.std(x), inputs={"x": floats(1)}, **GRADIENT).kind == "InvalidValue"


def test_index_that_the_rule_rounds_differently_is_no_rounding_error():
    def resize(x):
        return x[jnp.floor(jnp.arange(46.0) * (14 / 46)).astype(int)]

    def sum_cotangents(g, x):
        edges = jnp.ceil(jnp.arange(15.0) * (46 / 14))
        indices = jnp.arange(46)
        return jnp.where((edges[:-1, None] <= indices) & (indices < edges[1:, None]), g, 0).sum(-1)

    finding = get_finding(declare_op(resize, sum_cotangents, {"x": floats(14)}), **GRADIENT)
    assert finding.kind == "BadGradient"


def test_index_that_float64_would_round_differently_is_no_mismatch():
    def scatter_cotangents(g, x):
        edges = jnp.ceil(jnp.arange(22.0) * (14 / 21))
        indices = jnp.arange(14)
        return jnp.where((edges[:-1, None] <= indices) & (indices < edges[1:, None]), g, 0).sum(-1)

    resize = lambda x: x[jnp.floor(jnp.arange(14.0) * (21 / 14)).astype(int)]
    assert opcheck.check(declare_op(resize, scatter_cotangents, {"x": floats(21)}), **GRADIENT).status == "passed"
