"""Every op in a file that tests for tracers is run eagerly, so this test has a file of its own."""

import jax
from helpers import get_finding

import opcheck


def test_branch_on_concrete_input_is_detected():
    op = opcheck.op(lambda x: x * (2 if isinstance(x, jax.core.Tracer) else 3), examples=[(1.0,)])
    finding = get_finding(op, checks="gradient")
    assert (finding.kind, finding.reason) == ("BadOutput", "eager")
