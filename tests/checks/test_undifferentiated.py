import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import declare_op

import opcheck
from opcheck import floats, ints, like, static

INTEGERS = np.array([1, 0])
WEIGHTS = np.array([0.5, 2], np.float32)


def check_gradient(op, *args, **options):
    return opcheck.check(op, *args, checks="gradient", points=8, **options)


def build_multiply(compute_x_gradient):
    multiply = jax.custom_vjp(lambda x, w: x * w)
    multiply.defvjp(lambda x, w: (x * w, (x, w)), lambda saved, g: (compute_x_gradient(g, *saved), g * saved[0]))
    return multiply


FAULTY_MULTIPLY = build_multiply(lambda g, x, w: -7 * g)


@pytest.mark.parametrize(
    ("function", "options", "expected_names"),
    [
        (FAULTY_MULTIPLY, {}, ["x"]),
        (jax.jit(lambda x, w: FAULTY_MULTIPLY(x + 1, w)), {}, ["x"]),
        (FAULTY_MULTIPLY, {"wrt": ["w"]}, []),
        (build_multiply(lambda g, x, w: None), {}, []),
        (jax.jit(build_multiply(lambda g, x, w: jnp.zeros_like(x))), {}, []),
        (lambda x, w: jax.nn.softplus(x * w), {}, []),
        (lambda x, w: jax.nn.softplus(w[x]), {}, []),
    ],
)
def test_integer_example_has_note_only_if_a_rule_computes_its_gradient(function, options, expected_names):
    result = check_gradient(function, INTEGERS, WEIGHTS, **options)
    assert result.undifferentiated == expected_names
    assert len(result.notes) == len(expected_names)


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize("x", [INTEGERS, 3])
@pytest.mark.parametrize("returns_gradient", [False, True])
def test_integer_example_of_declared_rule(host, x, returns_gradient):
    def rule(g, x, w):
        x_gradient = g * w if np.ndim(x) else (g * w).sum()
        return x_gradient if returns_gradient else None, g * x

    result = check_gradient(declare_op(lambda x, w: x * w, rule, None, examples=[(x, WEIGHTS)], host=host))
    assert ["gradient for x" in note for note in result.notes] == [True] * returns_gradient


def test_integer_example_of_forward_mode_rule_has_note():
    op = opcheck.op(lambda x, w: x * w, examples=[(INTEGERS, WEIGHTS)])
    op.jvp(lambda tangents, x, w: tangents[1] * x + (0 if tangents[0] is None else tangents[0]))
    assert check_gradient(op).undifferentiated == ["x"]


def test_declared_integers_have_no_note():
    result = check_gradient(FAULTY_MULTIPLY, inputs={"x": ints(2), "w": floats(2)})
    assert (result.undifferentiated, result.notes) == ([], [])


@pytest.mark.parametrize(("bias", "wrt", "note_count"), [(0.0, None, 1), (static(0.0), None, 0), (0.0, ["x"], 0)])
def test_python_float_in_like_has_note_unless_excluded(bias, wrt, note_count):
    inputs = {"p": like({"w": WEIGHTS, "b": bias}), "x": floats(2)}
    op = declare_op(
        lambda p, x: p["w"] * x + p["b"], lambda g, p, x: ({"w": g * x, "b": None}, g * p["w"]), inputs, host=True
    )
    result = check_gradient(op, wrt=wrt)
    assert "p['b']" in result.undifferentiated
    assert ["p['b']" in note for note in result.notes] == [True] * note_count


@pytest.mark.parametrize(
    ("function", "note_count"),
    [(FAULTY_MULTIPLY, 1), (lambda x, w: np.asarray(FAULTY_MULTIPLY(x, w)), 1), (lambda x, w: x * w, 0)],
)
def test_host_op_has_note_if_it_hides_a_custom_rule(function, note_count):
    result = opcheck.check(function, WEIGHTS, WEIGHTS, host=True)
    assert result.undifferentiated == ["x", "w"]
    assert ["host=True" in note for note in result.notes] == [True] * note_count


def test_undifferentiated_inputs_of_every_signature_are_listed():
    inputs = {"x": floats(2), "fixed": floats(min=1, max=1), "mapped": floats(2, via=jnp.tanh), "scale": floats()}
    op = declare_op(
        lambda x, fixed, mapped, *, scale: x * fixed + mapped,
        lambda g, x, fixed, mapped, *, scale: (g * fixed, None, g),
        inputs,
        examples=[(WEIGHTS, 1.0, WEIGHTS / 4, 2.0)],
        host=True,
    )
    result = opcheck.check(op, checks="gradient", points=32)
    assert (result.undifferentiated, result.notes) == (["fixed", "mapped", "scale"], [])
