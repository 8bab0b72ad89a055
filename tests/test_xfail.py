from pathlib import Path

import pytest
from helpers import VECTOR_INPUTS, run_specs, write_spec

import opcheck
from opcheck import BadGradient, BadOutput, Crash, Finding, Inconclusive, OpError, Result, SpecError, Timeout


@pytest.mark.parametrize(
    ("kind", "raises", "expected_status"),
    [
        (BadGradient, None, "xfailed"),
        (OpError, None, "failed"),
        (Crash, None, "failed"),
        (Timeout, None, "failed"),
        (Inconclusive, None, "inconclusive"),
        (OpError, OpError, "xfailed"),
        (BadGradient, OpError, "failed"),
        (BadOutput, [BadGradient, BadOutput], "xfailed"),
        (Inconclusive, (Inconclusive,), "xfailed"),
        (Crash, Finding, "xfailed"),
    ],
)
def test_xfail_accepts_only_expected_kinds(kind, raises, expected_status):
    op = opcheck.op(lambda x: x, inputs=VECTOR_INPUTS, xfail="known", raises=raises)
    result = Result("op").apply_findings([kind("message")], xfail=op.xfail, raises=op.raises)
    assert result.status == expected_status
    assert ("xfail=" in str(result.findings[0])) == (expected_status != "xfailed")


@pytest.mark.parametrize("raises", [NameError, "BadGradient", [], [BadGradient, None], BadGradient("message")])
def test_raises_takes_finding_classes(raises):
    with pytest.raises(SpecError, match="raises= takes a finding class"):
        opcheck.op(lambda x: x, inputs=VECTOR_INPUTS, xfail="known", raises=raises)


def test_raises_requires_xfail():
    with pytest.raises(SpecError, match="without xfail"):
        opcheck.op(lambda x: x, inputs=VECTOR_INPUTS, raises=BadGradient)


def test_raises_applies_to_exceptions_and_crashes_in_a_worker():
    spec = """
    typo = doubling(rule=lambda g, x: undefined_name, xfail="known")
    expected_error = doubling(rule=lambda g, x: undefined_name, xfail="known", raises=opcheck.OpError)
    crash = doubling(lambda x: os._exit(3), xfail="known")
    expected_crash = doubling(lambda x: os._exit(3), xfail="known", raises=[opcheck.Crash])
    """
    process = run_specs(write_spec(Path("spec.py"), spec), "--jobs", "1")
    assert [op["status"] for op in process.ops.values()] == ["failed", "xfailed", "failed", "xfailed"]
    assert list(process.verdicts.values()) == ["OpError", "OpError", "Crash", "Crash"]
