"""Correct rules must pass the gradient check, and faulty rules must fail it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fault_injection import CORRECT_OPS, FAULTS, inject_fault
from helpers import FIXED_DIMS, declare_op, get_finding
from resolution import validate_resolution

import opcheck
from opcheck import floats

GRADIENT_OPTIONS = {"checks": "gradient", "points": 192}


@pytest.mark.parametrize("name", CORRECT_OPS)
def test_correct_op_passes_all_checks(name):
    assert opcheck.check(CORRECT_OPS[name]).status == "passed"


@pytest.mark.parametrize("name", CORRECT_OPS)
def test_error_of_three_times_resolution_is_detected(name):
    resolution, is_detected = validate_resolution(CORRECT_OPS[name], points=24)
    assert is_detected, resolution


@pytest.mark.parametrize("fault", FAULTS)
def test_injected_fault_in_solver_is_detected(fault):
    op = inject_fault(CORRECT_OPS["newton"], FAULTS[fault])
    assert get_finding(op, **GRADIENT_OPTIONS).kind == "BadGradient"


@pytest.mark.quick
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-5), ("float64", 1e-9)])
def test_small_relative_error_is_detected(dtype, error):
    op = declare_op(jnp.sin, lambda g, x: g * jnp.cos(x) * (1 + error), {"x": floats(5, dtype=dtype)})
    assert get_finding(op, **GRADIENT_OPTIONS).kind == "BadGradient"


def test_small_relative_error_in_float32_callback_is_detected():
    def call_in_float32(function, *arrays):
        output_type = jax.ShapeDtypeStruct(arrays[0].shape, np.float32)
        output = jax.pure_callback(lambda *args: function(*map(np.float32, args)), output_type, *arrays)
        return output.astype(arrays[0].dtype)

    def declare_sine(error):
        rule = lambda g, x: call_in_float32(lambda g, x: g * np.cos(x) * (1 + error), g, x)
        return declare_op(lambda x: call_in_float32(np.sin, x), rule, dims=FIXED_DIMS)

    assert opcheck.check(declare_sine(0), **GRADIENT_OPTIONS).resolution < 1e-4
    assert get_finding(declare_sine(1e-4), **GRADIENT_OPTIONS).kind == "BadGradient"


def test_one_wrong_element_in_a_million_is_located():
    example = np.random.default_rng(0).normal(size=(1000, 1000)).astype("float32")
    op = opcheck.op(jnp.tanh, examples=[(example,)])
    op.grad(lambda g, x: (g * (1 - jnp.tanh(x) ** 2)).at[617, 42].set(0))
    assert "/ d x[617,42]    rule 0" in get_finding(op, checks="gradient").evidence[0]


def test_small_gradient_of_large_output_is_resolved():
    op = declare_op(lambda x: 1e7 + 1e-3 * x, lambda g, x: g * 1.001e-3, dims=FIXED_DIMS)
    assert get_finding(op, **GRADIENT_OPTIONS).kind == "BadGradient"


def test_error_only_at_tie_is_detected():
    op = declare_op(lambda x: x.max(), lambda g, x: g * (x == x.max()), dims=FIXED_DIMS)
    counterexample = eval(get_finding(op, **GRADIENT_OPTIONS).inputs["x"])
    assert len(set(counterexample)) < 3


def test_error_in_a_narrow_regularized_region_is_detected():
    op = declare_op(jnp.sin, lambda g, x: g * jnp.cos(x) * x * x / (x * x + 1e-20), {"x": floats(2, dtype="float64")})
    assert get_finding(op, **GRADIENT_OPTIONS).kind == "BadGradient"


def test_error_only_at_bound_is_detected():
    op = declare_op(lambda x: x * x, lambda g, x: 2 * g * x * (x < 2), {"x": floats(2, min=1, max=2)})
    assert "2.0" in get_finding(op, **GRADIENT_OPTIONS).inputs["x"]


def test_nonsmooth_point_at_bound_passes():
    assert opcheck.check(jax.nn.relu, inputs={"x": floats(2, min=0)}, **GRADIENT_OPTIONS).status == "passed"


def test_fine_quantization_is_not_treated_as_noise():
    op = declare_op(lambda x: jnp.round(x * 4096) / 4096, lambda g, x: g, dims=FIXED_DIMS)
    assert "surrogate=" in get_finding(op, **GRADIENT_OPTIONS).diagnosis[0]


def test_tolerance_accepts_smaller_error_and_rejects_larger_error():
    def declare_sine(error):
        return declare_op(jnp.sin, lambda g, x: g * jnp.cos(x) * (1 + error), dims={"n": 40}, tolerance=0.01)

    assert opcheck.check(declare_sine(0.009), **GRADIENT_OPTIONS).status == "passed"
    assert get_finding(declare_sine(0.04), **GRADIENT_OPTIONS).kind == "BadGradient"


@pytest.mark.parametrize("function", [jnp.linalg.norm, jnp.cbrt])
def test_nan_at_nonsmooth_point_is_note_unless_strict(function):
    options = {"inputs": {"x": floats(3)}, "checks": "gradient"}
    assert "NaN" in opcheck.check(function, **options).notes[0]
    assert "--strict" in get_finding(function, strict=True, **options).message


def test_gradient_that_cancels_to_zero_passes():
    normalize_vector = lambda x: x / jnp.sqrt((x * x).sum())
    assert opcheck.check(normalize_vector, inputs={"x": floats("n")}, dims={"n": [1, 3]}).status == "passed"


@pytest.mark.parametrize(
    ("op", "message_pattern"),
    [
        (opcheck.op(lambda x: jnp.log(-1 - x * x), inputs={"x": floats(2)}), "NaN or infinite"),
        (opcheck.op(jnp.sin, inputs={"x": floats(2)}, assume=lambda x: False), "assume"),
        (opcheck.op(jnp.abs, examples=[(0.0,)]), "kink"),
        (
            declare_op(lambda x: np.float32(x) + np.float32(2**23), lambda g, x: g, {"x": floats()}, host=True),
            "lost|noisy",
        ),
    ],
)
def test_unverified_gradient_is_inconclusive(op, message_pattern):
    with pytest.raises(opcheck.Inconclusive, match=message_pattern):
        opcheck.check(op)


@pytest.mark.parametrize("tie_weight", [0, 1])
def test_subgradients_at_tie_between_inputs_must_sum_to_one(tie_weight):
    rule = lambda g, a, b: (g * jnp.where(a == b, tie_weight, a > b), g * jnp.where(a == b, tie_weight, b > a))
    op = declare_op(lambda a, b: jnp.maximum(a, b), rule, {"a": floats(2), "b": floats(2)})
    assert "at a tie" in get_finding(op, **GRADIENT_OPTIONS).diagnosis[0]


@pytest.mark.parametrize("transform_cotangent", [lambda g: jnp.clip(g, -10, 10), lambda g: g * (abs(g) > 1e-6)])
def test_rule_nonlinear_in_cotangent_is_detected(transform_cotangent):
    assert (
        get_finding(
            declare_op(lambda x: 2 * x, lambda g, x: 2 * transform_cotangent(g), dims=FIXED_DIMS), **GRADIENT_OPTIONS
        ).kind
        == "BadGradient"
    )


@pytest.mark.quick
def test_rounding_of_values_derived_from_integers_passes():
    def embed_position(x, position):
        return x * jnp.sin(position * jnp.exp(-np.log(1e4) * jnp.arange(8) / 7))

    assert opcheck.check(embed_position, inputs={"x": floats(8), "position": opcheck.ints(max=8192)}, strict=True).ok


@pytest.mark.parametrize(
    "function", [lambda x, y: x % y, lambda x, y: jnp.sin(x) ** 2 + jnp.cos(x) ** 2, lambda x, y: (x - x.mean()).sum()]
)
def test_discontinuities_and_cancellation_pass(function):
    assert opcheck.check(function, inputs={"x": floats("n"), "y": floats("n", min=0.1)}, dims={"n": [4, 33, 129]}).ok


def test_precision_loss_in_long_sum_is_detected():
    def sum_sequentially(values):
        return jax.lax.scan(lambda total, value: (total + value, None), jnp.zeros((), values.dtype), values)[0]

    inputs = {"x": floats("n", min=0, max=2, dtype="bfloat16"), "s": floats(min=0.5, max=2, dtype="bfloat16")}
    rule = lambda g, x, s: (g * s, sum_sequentially(g * x))
    op = declare_op(lambda x, s: x * s, rule, inputs, dims={"n": range(1, 4097)})
    assert get_finding(op, checks="gradient").input == "s"


@pytest.mark.parametrize("is_correct", [True, False])
def test_chaotic_points_are_excluded_and_other_points_are_checked(is_correct):
    factor = 1 if is_correct else 1.01
    one_minus_square = declare_op(lambda h: 1 - h * h, lambda g, h: -2 * g * h * factor, {"h": floats()})

    def iterate_logistic_map(r, x):
        def advance_state(state, _):
            state = 1 - r * (1 - one_minus_square(state))
            return state, state

        return jax.lax.scan(advance_state, x, length=120)[1]

    op = opcheck.op(iterate_logistic_map, inputs={"r": floats(min=0.5, max=1.99), "x": floats(min=-0.9, max=0.9)})
    if is_correct:
        assert opcheck.check(op).set_aside > 0
    else:
        assert get_finding(op).kind == "BadGradient"


def test_inexact_reference_does_not_override_finite_differences():
    inexact_sine = lambda x: jnp.sin(x) + 1e-6 * jnp.sin(1e3 * x)
    op = declare_op(np.sin, lambda g, x: g * np.cos(x), dims=FIXED_DIMS, host=True, reference=inexact_sine)
    assert opcheck.check(op, **GRADIENT_OPTIONS).status == "passed"


def test_reference_detects_error_below_noise_of_op():
    def declare_sine(**options):
        return declare_op(
            lambda x: np.round(np.sin(x), 4),
            lambda g, x: 1.00005 * g * np.cos(x),
            dims=FIXED_DIMS,
            host=True,
            **options,
        )

    assert opcheck.check(declare_sine(), **GRADIENT_OPTIONS).status == "passed"
    assert "reference's" in get_finding(declare_sine(reference=jnp.sin), **GRADIENT_OPTIONS).message


def test_error_of_few_ulps_fails_only_if_systematic():
    def declare_sine(has_error):
        return declare_op(jnp.sin, lambda g, x: g * jnp.cos(x) * (1 + 4e-6 * has_error(x)), {"x": floats()})

    assert opcheck.check(declare_sine(lambda x: x > 2), **GRADIENT_OPTIONS).status == "passed"
    assert get_finding(declare_sine(jnp.isfinite), **GRADIENT_OPTIONS).kind == "BadGradient"


@pytest.mark.quick
def test_cancellation_in_forward_at_zero_output_passes():
    def standardize_vector(x):
        mean = x.sum() * 0.2
        return (x - mean) * jax.lax.rsqrt(jnp.maximum((x * x).sum() * 0.2 - mean**2, 0) + 1e-5)

    assert opcheck.check(standardize_vector, inputs={"x": floats(5)}, checks="optimization,gradient").status == "passed"


@pytest.mark.parametrize("smallest_exponent", [-2, -10])
def test_steep_slope_is_not_measured_as_noise_under_a_tolerance(smallest_exponent):
    x = np.logspace(smallest_exponent, 2, 5, dtype=np.float32)
    op = opcheck.op(lambda x: jax.nn.log1mexp(x), examples=[(x,)], tolerance=1e-3)
    assert opcheck.check(op, checks="gradient").resolution < 0.1
