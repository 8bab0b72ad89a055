import jax.numpy as jnp
import numpy as np
import pytest
from helpers import declare_op, get_finding

import opcheck
from opcheck import floats
from opcheck.diagnostics import shrinking
from opcheck.diagnostics.wrong_entry import InputEvidence

MATRIX_INPUTS = {"x": floats("n n")}
TWO_VECTOR_INPUTS = {"x": floats("n"), "y": floats("n")}


def declare_faulty_sine(fault, **options):
    return declare_op(lambda x: jnp.sin(x), lambda g, x: fault(g * jnp.cos(x), x), **options)


@pytest.mark.parametrize(
    ("op", "expected_text"),
    [
        (declare_faulty_sine(lambda gradient, x: -gradient), "sign is flipped"),
        (declare_faulty_sine(lambda gradient, x: gradient / 2), "is 1/2 times"),
        (
            declare_faulty_sine(lambda gradient, x: gradient * len(x) / (len(x) - 1), dims={"n": range(2, 9)}),
            "is n/(n-1) ",
        ),
        (declare_faulty_sine(lambda gradient, x: gradient.T, inputs=MATRIX_INPUTS), "transpose"),
        (declare_faulty_sine(lambda gradient, x: jnp.cos(x)), "does not depend on the cotangent"),
        (declare_faulty_sine(lambda gradient, x: 0 * gradient), "all zeros"),
        (
            declare_faulty_sine(
                lambda gradient, x: gradient.conj(), inputs={"x": floats(3, min=-1, max=1, dtype="complex64")}
            ),
            "conjugate",
        ),
        (declare_faulty_sine(lambda gradient, x: gradient + (x > 0.5)), "only where x >= "),
        (declare_faulty_sine(lambda gradient, x: gradient * (x != 0)), "only where x is exactly 0."),
        (declare_faulty_sine(lambda gradient, x: gradient.at[16:].set(0)), "only from index 16 on"),
        (
            declare_faulty_sine(lambda gradient, x: gradient + jnp.sin(3 * x) * (len(x) > 4)),
            "n = 5. The nearest shape that passes has n = 4",
        ),
        (declare_op(lambda x, y: x * y, lambda g, x, y: (g * x, g * y), TWO_VECTOR_INPUTS), "x and y are swapped"),
    ],
)
def test_error_pattern_is_diagnosed(op, expected_text):
    assert expected_text in get_finding(op, checks="gradient").diagnosis[0]


def test_error_without_pattern_has_no_diagnosis():
    op = declare_faulty_sine(lambda gradient, x: gradient * (2 + jnp.sin(3 * x)))
    assert get_finding(op, checks="gradient").diagnosis == []


@pytest.mark.quick
def test_failure_is_shrunk_to_reproducible_example():
    op = declare_op(lambda x, y: x * y, lambda g, x, y: (g * y, g * x * (x < 2)), TWO_VECTOR_INPUTS)
    finding = get_finding(op, checks="gradient")
    assert finding.message == "The gradient for y is wrong; for x it is right."
    assert finding.inputs["y"] == "[0.0]"
    assert float(finding.inputs["x"][1:-1]) % 1 == 0
    example_options = eval(f"dict({finding.example})", {"np": np, "opcheck": opcheck})
    assert get_finding(op, inputs=None, checks="gradient", **example_options).inputs == finding.inputs


def test_error_that_persists_near_tie_is_not_attributed_to_tie(monkeypatch):
    # Simulates noise that prevents narrowing to one element.
    monkeypatch.setattr(InputEvidence, "localize_entry", lambda self: None)
    op = opcheck.op(jnp.sin, examples=[(np.ones(3, "float32"),)])
    op.grad(lambda g, x: 2 * g * jnp.cos(x))
    finding = get_finding(op, checks="gradient")
    assert "along x + t" in str(finding)
    assert "at a tie" not in str(finding)


def test_unused_input_is_not_diagnosed_as_swapped():
    inputs = {"unused": floats(), "t": floats(), "w": floats(4)}
    op = declare_op(lambda unused, t, w: (w * w).sum(), lambda g, unused, t, w: (0 * unused, g * t, 2 * g * w), inputs)
    assert "swapped" not in str(get_finding(op, checks="gradient"))


def test_one_wrong_element_does_not_suggest_tolerance():
    op = opcheck.op(lambda x: jnp.sin(x).sum(), examples=[(np.linspace(0, 1, 10**5, dtype="float32"),)])
    op.grad(lambda g, x: (g * jnp.cos(x)).at[-1].set(0))
    assert "tolerance=" not in str(get_finding(op, checks="gradient"))


def test_values_of_many_arrays_are_shrunk_in_few_steps(monkeypatch):
    batches = []
    generate_points = shrinking.generate_simpler_points
    monkeypatch.setattr(
        shrinking, "generate_simpler_points", lambda point: batches.append(point) or generate_points(point)
    )
    rule = lambda g, xs: ([*(g for _ in xs[:-1]), 0 * g],)
    op = declare_op(lambda xs: sum(xs[:-1]) + xs[-1] ** 2, rule, {"xs": [floats(min=-3, max=3)] * 24})
    [values] = get_finding(op, checks="gradient").args
    assert values == [0] * 23 + [1]
    assert len(batches) <= 6
