from pathlib import Path

import numpy as np
import pytest
from helpers import declare_op

import opcheck
from opcheck import floats
from opcheck.generation import saved_failures
from opcheck.generation.plan import Plan
from opcheck.settings import Settings
from opcheck.verdict import check_op

FORMAT_1_FILE = Path(__file__).with_name("format_1.npz")


def make_op_with_isolated_fault(rule_inputs):
    """Its rule is wrong only at 0.123, the value in FORMAT_1_FILE, and appends each input to `rule_inputs`."""

    def compute_gradient(g, x):
        rule_inputs.append(x.copy())
        return g * np.where(x == np.float32(0.123), 0, 2)

    return declare_op(lambda x: 2 * x, compute_gradient, host=True, points=8)


def test_a_failing_input_is_saved_and_replayed_first():
    path = Path("state/failures/op.npz")
    faulty_op = declare_op(lambda x: 2 * x, lambda g, x: g, host=True, points=8)
    assert not check_op(faulty_op, Settings(), saved_at=path).ok
    with np.load(path, allow_pickle=False) as file:
        saved_input = file["arr_0"]
    rule_inputs = []
    check_op(make_op_with_isolated_fault(rule_inputs), Settings(), saved_at=path)
    assert rule_inputs[0].tolist() == saved_input.tolist()


def test_a_file_in_format_1_is_replayed():
    path = Path("failure.npz").resolve()
    assert check_op(make_op_with_isolated_fault([]), Settings(), saved_at=path).ok
    path.write_bytes(FORMAT_1_FILE.read_bytes())
    result = check_op(make_op_with_isolated_fault([]), Settings(), saved_at=path)
    assert result.findings[0].inputs == {"x": "[0.123]"}


@pytest.mark.parametrize("corrupt", [lambda data: b"", lambda data: data[:100], lambda data: data[::-1]])
def test_a_corrupt_file_is_ignored(corrupt):
    path = Path("failure.npz")
    path.write_bytes(corrupt(FORMAT_1_FILE.read_bytes()))
    assert check_op(make_op_with_isolated_fault([]), Settings(), saved_at=path).ok


@pytest.mark.parametrize("inputs", [{"x": floats("n", min=1)}, {"x": floats("b n")}, {"y": floats("n")}])
def test_a_stale_file_is_ignored(inputs):
    plan = Plan(opcheck.op(np.sin, inputs=inputs, host=True), 0, 8, FORMAT_1_FILE)
    assert not plan.explicit_sources


def test_an_op_name_cannot_escape_the_directory():
    assert saved_failures.get_failure_path("spec.py", "../../x").parent == Path(".opcheck/failures").resolve()
