import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import VECTOR_INPUTS, declare_op, get_finding

import opcheck
from opcheck import floats, ints

pytestmark = pytest.mark.quick
MIXED_INPUTS = {**VECTOR_INPUTS, "bits": ints()}


def declare_custom_add(backward):
    function = jax.custom_vjp(lambda x, y: x + y)
    function.defvjp(lambda x, y: (x + y, None), backward)
    return opcheck.op(function, inputs={**VECTOR_INPUTS, "y": floats()})


@pytest.mark.parametrize(
    ("op", "expected_kind", "expected_text"),
    [
        (
            declare_op(lambda x, bits: x, lambda g, x, bits: [[g], 0], MIXED_INPUTS),
            "BadSignature",
            "`return d_x, None`",
        ),
        (declare_op(lambda x, bits: x, lambda g, x, bits: (g,), MIXED_INPUTS), "BadSignature", "1 gradient for 2"),
        (declare_op(lambda x: x * jnp.ones(3), lambda g, x: g, {"x": floats()}), "BadSignature", "With that sum"),
        (declare_op(lambda x: x, lambda g, x: g.astype("float16")), "BadSignature", "astype('float32')"),
        (declare_custom_add(lambda _, g: (g, g)), "BadSignature", "a sum is missing"),
        (declare_custom_add(lambda _, g: (g + 0j, g.sum())), "BadSignature", "complex64"),
        (
            opcheck.op(lambda x: np.arange(2), inputs=VECTOR_INPUTS, returns=floats(2), host=True),
            "BadSignature",
            "declares floats",
        ),
        (opcheck.op(lambda x: x[1:], inputs=VECTOR_INPUTS, returns=floats("n")), "BadSignature", "has shape"),
        (opcheck.op(jnp.tanh, inputs=VECTOR_INPUTS, returns=floats("n", min=0)), "BadSignature", "bounds it"),
        (opcheck.op(lambda x: None, inputs=VECTOR_INPUTS), "BadSignature", "`return` missing"),
        (opcheck.op(lambda x: np.sin(x), inputs=VECTOR_INPUTS), "OpError", "host=True"),
        (declare_op(lambda x: x, lambda x: x), "OpError", "(g, *inputs)"),
        (
            opcheck.op(lambda x: jax.lax.while_loop(lambda x: x < 9, jnp.exp, x), examples=[(1.0,)]),
            "OpError",
            "@op.grad",
        ),
    ],
)
def test_declaration_error_is_explained_without_traceback(op, expected_kind, expected_text):
    finding = get_finding(op)
    assert finding.kind == expected_kind
    assert expected_text in " ".join(str(finding).split())
    assert "Traceback" not in str(finding)


def test_gradient_check_is_skipped_without_differentiable_inputs():
    result = opcheck.check(lambda i: i + 1, inputs={"i": ints(2)})
    assert (result.status, result.resolution) == ("passed", None)
    assert result.skipped["gradient"] == "no input is differentiated"


def test_inputs_outside_wrt_are_listed():
    op = declare_op(lambda x, y: x * y, lambda g, x, y: (g * y, None), {"x": floats(), "y": floats()}, wrt=["x"])
    assert opcheck.check(op).undifferentiated == ["y"]


def test_forward_mode_is_checked_on_request():
    def iterate_sine(x):
        body = lambda state: (state[0] + 1, jnp.sin(state[1]))
        return jax.lax.while_loop(lambda state: state[0] < 3, body, (0, x))[1]

    assert opcheck.check(iterate_sine, 0.5, mode="forward").resolution < 1e-5


@pytest.mark.parametrize("host", [False, True])
def test_empty_inputs_are_checked(host):
    op = declare_op(lambda x: 2 * x, lambda g, x: 2 * g, dims={"n": [0, 2]}, host=host)
    assert opcheck.check(op).shapes == 2


@pytest.mark.parametrize("option", ["reference", "surrogate"])
def test_exception_is_attributed_to_function_that_raised_it(option):
    assert get_finding(lambda x: x * x, 1.0, **{option: lambda: 0}).message.startswith(f"The {option}")


def test_rule_with_only_integer_inputs_adds_note():
    op = declare_op(lambda x: x * x, lambda g, x: g, {"x": ints(2)})
    assert "floats(" in opcheck.check(op).notes[0]
