"""A finding names its cause: the condition, the region, each faulty input and the rule's source line."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import declare_op, get_finding

import opcheck
from opcheck import floats, journal, static
from opcheck.diagnostics import shrinking
from opcheck.diagnostics.region import find_region
from opcheck.findings import Report, Result
from opcheck.reporting.page import format_html
from opcheck.runner import cost
from opcheck.settings import Settings
from opcheck.verdict import check_op


def get_gradient_finding(forward, rule, inputs, **options):
    return get_finding(declare_op(forward, rule, inputs, **options), checks="gradient")


def is_any_row_zero(x):
    return (x == 0).all(axis=1).any()


@pytest.mark.parametrize(
    ("is_faulty", "expected_condition"),
    [
        (is_any_row_zero, "a row of x is all zero"),
        (lambda x: is_any_row_zero(x.T), "a column of x is all zero"),
        (lambda x: (x == 1).any(), "an element of x is 1"),
        (lambda x: (x > 20).any(), "an element of x is above about 20"),
        (lambda x: True, None),
    ],
)
def test_value_condition_is_the_one_that_triggers_the_fault(is_faulty, expected_condition):
    finding = get_gradient_finding(jnp.sin, lambda g, x: g * (jnp.cos(x) + is_faulty(x)), {"x": floats((3, 4))})
    assert finding.condition == expected_condition


def test_skipped_partial_block_has_size_condition_and_region():
    finding = get_gradient_finding(
        lambda x: 2 * x,
        lambda g, x: np.where(np.arange(len(x)) < len(x) // 16 * 16, 2 * g, 0),
        {"x": floats("n")},
        dims={"n": [16, 20, 24, 32]},
        host=True,
    )
    assert (finding.condition, finding.region) == ("n % 16 != 0", "dx[16:20]")


def test_static_value_is_named_in_condition():
    inputs = {"x": floats(2), "mode": static("sum", "mean")}
    finding = get_gradient_finding(
        lambda x, mode: getattr(np, mode)(x), lambda g, x, mode: (g + 0 * x, None), inputs, host=True
    )
    assert finding.condition == "mode == 'mean'"


def test_shrinking_keeps_multiples_of_block_size_and_plots_wrong_block():
    finding = get_gradient_finding(
        jnp.sin,
        lambda g, x: (g * jnp.cos(x)).at[64:96].multiply(1.05),
        {"x": floats("t 16")},
        dims={"t": range(1, 193)},
        assume=lambda x: len(x) % 32 == 0,
    )
    assert finding.args[0].shape == (96, 16)
    assert (finding.condition, finding.region) == ("t > 64", "dx[64:96, :]")
    assert finding.diagnosis == [
        "Where it is wrong, the rule is 1.05 times the true gradient.",
        "dx[64:96, :] is block 2 along axis 0, in blocks of 32.",
    ]
    page = format_html(Report(0, ops=[Result("op").apply_findings([finding])]))
    assert 'title="64:68, 0:1: 100% wrong"' in page
    assert 'title="60:64, 0:1: 0% wrong"' in page


@pytest.mark.parametrize(
    ("index", "expected_subscript"),
    [
        (np.s_[:, 129:256], "dk[:, 128:256]"),
        (np.s_[1, 7], "dk[1:2, 7:8]"),
        (np.s_[:, 127::128], "dk[:, 127:512:128]"),
        (np.s_[:, [3, 200, 290]], None),
        (np.s_[:], None),
    ],
)
def test_region_subscript_holds_the_wrong_elements(index, expected_subscript):
    is_wrong = np.zeros((2, 512), bool)
    is_wrong[index] = True
    assert find_region("dk", is_wrong).subscript == expected_subscript


def test_rule_that_is_wrong_everywhere_is_not_shrunk_to_a_tie():
    def compute_backward(g, logits):
        values, indices = jax.lax.top_k(logits, 2)
        return jnp.zeros_like(logits).at[indices].add(jax.nn.softmax(values) * g)

    finding = get_gradient_finding(
        lambda logits: jax.nn.softmax(jax.lax.top_k(logits, 2)[0]), compute_backward, {"logits": floats(4)}
    )
    third, second, first = np.sort(finding.args[0])[-3:]
    assert third < second < first
    assert finding.diagnosis == []


@pytest.mark.quick
def test_coinciding_kinks_are_attributed_to_max_equations():
    finding = get_finding(lambda x: jax.nn.relu(x) - jax.nn.relu(-x), inputs={"x": floats(2)}, checks="gradient")
    assert finding.reason == "max"
    assert "no custom rule is involved" in finding.diagnosis[0]
    assert finding.evidence[-1].startswith("max (2 times) at ")
    assert "test_causes.py" in finding.evidence[-1]


@pytest.mark.quick
def test_each_faulty_input_has_evidence_and_blame_names_backward_function():
    def multiply_backward(residuals, g):
        x, y = residuals
        return 2 * g * y, 3 * g * x

    multiply = jax.custom_vjp(lambda x, y: x * y)
    multiply.defvjp(lambda x, y: (x * y, (x, y)), multiply_backward)
    finding = get_finding(multiply, inputs={"x": floats(), "y": floats()}, checks="gradient")
    assert [line.split()[4] for line in finding.evidence if line.startswith("d ")] == ["x", "y"]
    assert "in its rule multiply_backward (" in finding.reason
    assert finding.reason.endswith(f"test_causes.py:{multiply_backward.__code__.co_firstlineno})")


def test_nonlinear_rule_has_plots_that_differ_and_arrays_that_reproduce_it():
    op = declare_op(jnp.sin, lambda g, x: jnp.clip(g, -2, 2) * jnp.cos(x), {"x": floats(2)})
    finding = get_finding(op, checks="gradient")
    assert "not linear in its cotangent" in finding.diagnosis[0]
    assert not np.allclose(finding.plot.rule, finding.plot.measured, rtol=0.1)
    assert not np.allclose(finding.plot.rule_slopes, finding.plot.measured_slopes, rtol=0.1)
    actual, expected = (jax.vjp(function, *finding.args)[1](finding.cotangent) for function in (op, jnp.sin))
    assert not np.allclose(actual, expected, rtol=0.1)
    assert pickle.loads(pickle.dumps(finding)).evidence == finding.evidence


@pytest.mark.quick
def test_exception_in_callback_shows_its_message_and_advises_assume():
    def validate_nonzero(x):
        if (x == 0).any():
            raise RuntimeError("x must not be zero\n\n-----\nHints.\n-----")
        return x

    finding = get_finding(lambda x: jax.pure_callback(validate_nonzero, x, x), inputs={"x": floats(2)}, wrt=[])
    assert "x must not be zero" in finding.message
    assert "in validate_nonzero" in finding.evidence[-1]
    assert finding.condition == "an element of x is 0"
    assert "assume= or via=" in finding.diagnosis[0]


def test_costly_op_gets_a_bounded_number_of_calls_after_its_failure(monkeypatch):
    monkeypatch.setattr(cost, "_time_call", lambda evaluator, arguments: 0.1)
    call_counts = []
    op = declare_op(np.sin, lambda g, x: 2 * g * np.cos(x), host=True)
    result = check_op(
        op,
        Settings(checks=("gradient",)),
        on_finding=lambda result: call_counts.append(journal.current.call_count),
    )
    assert result.findings[0].evidence
    assert journal.current.call_count - call_counts[0] < 200


def test_interrupt_during_shrinking_keeps_the_finding(monkeypatch):
    def interrupt_shrinking(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(shrinking.Shrinker, "shrink_failure", interrupt_shrinking)
    with pytest.raises(KeyboardInterrupt, match="BadGradient: The derivative for x is wrong"):
        opcheck.check(declare_op(np.sin, lambda g, x: g, host=True))
