import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FIXED_DIMS, VECTOR_INPUTS, declare_op, get_finding

import opcheck
from opcheck import floats

pytestmark = pytest.mark.quick
OPTIMIZATION_OPTIONS = {"checks": "optimization"}


@pytest.mark.parametrize(
    ("function", "point"),
    [
        (lambda a, b: jnp.sqrt(a * a - b * b), (0.1, 0.1)),
        (lambda x: (x + 12582912.0) - 12582912.0, (1.3,)),
        (lambda a, b, c: a / b / c, (1e30, 1e25, 1e25)),
    ],
)
def test_xla_pass_is_blamed_only_if_jit_differs_and_suggested_options_fix_it(function, point):
    point = [jnp.full(2, value, "float32") for value in point]
    options = {"wrt": [], "inputs": None, **OPTIMIZATION_OPTIONS}
    if np.array_equal(jax.jit(function)(*point), function(*point)):
        assert opcheck.check(function, *point, **options).status == "passed"
        return
    try:
        notes = opcheck.check(function, *point, **options).notes
    except opcheck.BadOptimization as finding:
        options_source = finding.diagnosis[0].split("compiler_options=")[1].removesuffix(").")
        suggested_options = eval(options_source)
        assert finding.reason in ("fusion", "algsimp")
        assert np.array_equal(jax.jit(function, compiler_options=suggested_options)(*point), function(*point))
        assert any("test_optimization.py" in line for line in finding.evidence)
    else:
        pytest.fail(f"no finding: {notes}")


@pytest.mark.parametrize("function", [jnp.linalg.inv, jax.scipy.linalg.expm, lambda a: a @ a / 3 + a * a])
def test_rounding_differences_under_jit_pass(function):
    inputs = {"a": floats((3, 3), min=-1, max=1, via=lambda a: a @ a.T + jnp.eye(3))}
    assert (
        opcheck.check(lambda a: function(a), inputs=inputs, points=32, strict=True, **OPTIMIZATION_OPTIONS).status
        == "passed"
    )


@opcheck.rewrite("sin")
def expand_sine(node):
    return jnp.cos(node.inputs[0]) * jnp.tan(node.inputs[0])


@opcheck.rewrite("sin")
def drop_sine(node):
    return node.inputs[0]


@opcheck.rewrite("sin")
def detach_sine(node):
    return jax.lax.stop_gradient(jnp.sin(node.inputs[0]))


@opcheck.rewrite("sin")
def round_to_bfloat16(node):
    return jnp.sin(node.inputs[0].astype("bfloat16")).astype("float32")


@opcheck.rewrite("sin")
def raise_key_error(node):
    raise KeyError("no such kernel")


SINE_BY_CONTEXT = {
    "jit": jax.jit(jnp.sin),
    "scan": lambda x: jax.lax.scan(lambda carry, x: (carry, jnp.sin(x)), 0, x)[1],
    "cond": lambda x: jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, x),
    "remat": jax.checkpoint(jnp.sin),
    "rule": declare_op(jnp.sin, lambda g, x: g * jnp.cos(x)),
    "backward": declare_op(jnp.cos, lambda g, x: -g * jnp.sin(x)),
}
REWRITE_OPTIONS = {"inputs": {"x": floats(3, min=-1, max=1)}, "points": 32, **OPTIMIZATION_OPTIONS}


@pytest.mark.parametrize("context", SINE_BY_CONTEXT)
def test_first_faulty_rewrite_is_blamed_in_any_context(context):
    function = lambda x: SINE_BY_CONTEXT[context](x)
    assert (
        opcheck.check(function, rewrites=[expand_sine, jax.checkpoint], strict=True, **REWRITE_OPTIONS).status
        == "passed"
    )
    finding = get_finding(function, rewrites=[jax.jit, drop_sine, expand_sine], **REWRITE_OPTIONS)
    assert (finding.kind, finding.reason) == ("BadOptimization", "drop_sine")
    assert "old node  sin(a)" in finding.evidence
    assert "new node  a" in finding.evidence


def test_optimize_rewrites_while_loop_body():
    def iterate_sine(x):
        body = lambda state: (state[0] + 1, jnp.sin(state[1]))
        return jax.lax.while_loop(lambda state: state[0] < 2, body, (0, x))[1]

    assert opcheck.optimize(iterate_sine, [drop_sine])(jnp.float32(3)) == 3


@pytest.mark.parametrize(
    ("rewrite", "expected_text"),
    [(detach_sine, "gradient for x"), (round_to_bfloat16, "changes the output"), (raise_key_error, "no such kernel")],
)
def test_faulty_rewrite_is_reported_with_its_cause(rewrite, expected_text):
    finding = get_finding(lambda x: jnp.sin(x), rewrites=[rewrite], **REWRITE_OPTIONS)
    assert (finding.kind, finding.reason) == ("BadOptimization", rewrite.__name__)
    assert expected_text in finding.message


def test_faulty_transform_is_blamed_by_name():
    def double_output(function):
        return lambda x: 2 * function(x)

    assert get_finding(lambda x: x * x, rewrites=[double_output], **REWRITE_OPTIONS).reason == "double_output"


def test_unapplied_rewrite_adds_note():
    result = opcheck.check(lambda x: x * x, rewrites=[drop_sine], **REWRITE_OPTIONS)
    assert result.notes == ["The rewrite drop_sine never fired."]


def test_stateful_trace_inside_jit_is_detected():
    counter = itertools.count()
    inner = jax.jit(lambda x: x + next(counter) % 2)
    assert get_finding(lambda x: inner(x), inputs=VECTOR_INPUTS, dims=FIXED_DIMS).kind == "StochasticOrder"


def test_nondeterministic_rewrite_is_blamed_by_name():
    counter = itertools.count()

    @opcheck.rewrite("sin")
    def rewrite_alternately(node):
        return -jnp.sin(-node.inputs[0]) if next(counter) % 2 else None

    finding = get_finding(lambda x: jnp.sin(x), rewrites=[rewrite_alternately], **REWRITE_OPTIONS)
    assert (finding.kind, finding.reason) == ("StochasticOrder", "rewrite_alternately")


def test_chaotic_amplification_of_rounding_is_not_blamed_on_xla():
    def advance_state(state, _):
        x, y, z = state
        return state + 0.01 * jnp.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]), None

    integrate_lorenz = lambda state: jax.lax.scan(advance_state, state, length=4000)[0]
    assert opcheck.check(integrate_lorenz, inputs={"state": floats(3, min=-10, max=10)}, checks="optimization").ok
