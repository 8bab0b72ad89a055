"""Reading the output of compute-sanitizer. The reports here follow its published format."""

import pytest

from opcheck.findings import BadGradient, Result
from opcheck.runner import sanitizer

HEADER = "========= COMPUTE-SANITIZER\nopcheck signature: x: float32[64]\nopcheck signature: x: float32[7]\n"
COMPLETION = "opcheck point count: 4\n========= ERROR SUMMARY: 0 errors\n"
INVALID_WRITE = """\
========= Invalid __global__ write of size 4 bytes
=========     at void <unnamed>::Differentiate<(bool)0>(const float *, float *, int)+0x2b0 in kernels.cu:172
=========     by thread (7,0,0) in block (0,0,0)
=========     Access to 0x7f5a0000041c is out of bounds
=========     and is 1 bytes after the nearest allocation at 0x7f5a00000400 of size 28 bytes
=========
"""
RACE = """\
========= Error: Race reported between Write access at float <unnamed>::SumBlock<(bool)0>(float)+0x1a0 in kernels.cu:84
=========     and Read access at float <unnamed>::SumBlock<(bool)0>(float)+0x230 in kernels.cu:88 [512 hazards]
=========
"""


def apply_with_output(monkeypatch, output, mode="auto", finding=None):
    monkeypatch.setattr(sanitizer.shutil, "which", lambda name: output is not None)
    monkeypatch.setattr(sanitizer, "_run_tool", lambda tool, process: output)
    return sanitizer.apply_sanitizer(Result("op"), finding, mode, sanitizer.SanitizedProcess([], b""))


@pytest.mark.parametrize(
    ("report", "expected_message"),
    [
        (INVALID_WRITE, "The kernel Differentiate has an invalid global write of size 4 bytes, at kernels.cu:172."),
        (RACE, "The kernel SumBlock has a data race in shared memory, at kernels.cu:84."),
    ],
)
def test_violation_names_kernel_line_and_signature(monkeypatch, report, expected_message):
    _, finding = apply_with_output(monkeypatch, HEADER + report, finding=BadGradient("An effect of the violation."))
    assert (finding.kind, finding.message) == ("MemoryViolation", expected_message)
    assert finding.inputs == {"inputs": "x: float32[7]"}


def test_race_warning_is_no_finding(monkeypatch):
    result, finding = apply_with_output(monkeypatch, HEADER + RACE.replace("Error", "Warning") + COMPLETION)
    assert (result.checks, finding) == ({"sanitizer": 4}, None)


@pytest.mark.parametrize(
    ("output", "expected_reason"),
    [
        (None, "not on PATH"),
        (HEADER + "RuntimeError: no free memory\n", "no free memory"),
        ("========= Error: Device not supported\n" + COMPLETION, "Device not supported"),
    ],
)
def test_sanitizer_that_did_not_run_is_never_a_pass(monkeypatch, output, expected_reason):
    result, finding = apply_with_output(monkeypatch, output)
    assert expected_reason in result.skipped["sanitizer"]
    assert not result.checks and not finding
    assert apply_with_output(monkeypatch, output, mode="on")[1].kind == "Inconclusive"
