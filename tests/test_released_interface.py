"""The names and fields of release 0.1.0. Later releases may add to them, and must keep them."""

import dataclasses
import inspect
import json
from pathlib import Path

import pytest
from helpers import PROJECT_ROOT, run_specs, write_spec

import opcheck
from opcheck.cli import main
from opcheck.settings import CHECKS

FINDING_KINDS = """AliasedOutput BadBatching BadGradient BadOptimization BadOutput BadSignature BrokenProperty Crash
    Inconclusive InvalidValue MutatedInput Nondeterministic OpError StochasticOrder Timeout""".split()
OTHER_NAMES = (
    "Finding Node Op Result SpecError audit bools check drawn floats ints keys like op optimize rewrite static"
)
OP_OPTIONS = """inputs examples dims wrt order mode reference surrogate host devices returns assume tolerance rewrites
    points timeout skip xfail name"""
CHECK_NAMES = "signature purity optimization devices values gradient second-order batching properties"
RUN_FLAGS = """-k --device --checks --points --seed --jobs --shard --timeout --memory --strict --no-strict --cache
    --no-cache --json --junit --html"""
RELEASED_REPORT = json.loads((PROJECT_ROOT / "tests/reporting/schema_1.json").read_text())


def assert_has_released_fields(actual, released):
    """Assert that each field of `released` is in `actual`, with the same JSON type."""
    assert type(actual) is type(released)
    if isinstance(released, dict):
        assert released.keys() <= actual.keys()
        for name, value in released.items():
            assert_has_released_fields(actual[name], value)
    elif isinstance(released, list):
        for actual_item, released_item in zip(actual, released):
            assert_has_released_fields(actual_item, released_item)


def test_public_names_are_exported():
    assert {*FINDING_KINDS, *OTHER_NAMES.split()} <= set(opcheck.__all__)
    assert all(callable(getattr(opcheck, name)) for name in opcheck.__all__)


@pytest.mark.parametrize("kind", FINDING_KINDS)
def test_finding_is_an_assertion_error_named_by_its_kind(kind):
    finding = getattr(opcheck, kind)("message")
    assert isinstance(finding, opcheck.Finding)
    assert isinstance(finding, AssertionError)
    assert finding.kind == kind


def test_op_keeps_its_options_and_decorators():
    assert set(OP_OPTIONS.split()) <= inspect.signature(opcheck.Op).parameters.keys()
    assert all(callable(getattr(opcheck.Op, name)) for name in ("grad", "fwd", "jvp", "impl", "property"))


@pytest.mark.parametrize(
    ("function_name", "options"),
    [("floats", "shape min max dtype via also"), ("ints", "shape min max below dtype also"), ("keys", "shape")],
)
def test_input_description_keeps_its_options(function_name, options):
    assert set(options.split()) <= inspect.signature(getattr(opcheck, function_name)).parameters.keys()


def test_check_names_are_kept():
    assert set(CHECK_NAMES.split()) <= set(CHECKS)


@pytest.mark.parametrize("command_name", ["run", "audit"])
def test_command_keeps_its_flags(command_name):
    parameters = main.commands[command_name].params
    flags = {flag for parameter in parameters for flag in parameter.opts + parameter.secondary_opts}
    assert set(RUN_FLAGS.split()) <= flags


def test_python_objects_have_the_fields_of_the_json_report():
    failed_op = RELEASED_REPORT["ops"][1]
    assert failed_op.keys() <= {field.name for field in dataclasses.fields(opcheck.Result)}
    assert all(hasattr(opcheck.BadGradient("message"), name) for name in failed_op["findings"][0])


def test_json_report_keeps_the_fields_of_schema_1():
    write_spec(Path("spec.py"), "correct = doubling(); faulty = doubling(rule=lambda g, x: g)")
    write_spec(Path("broken.py"), "import no_such_module")
    report = run_specs("spec.py", "broken.py").report
    assert (report["schema"], len(report["errors"])) == (1, 1)
    assert [op["status"] for op in report["ops"]] == ["passed", "failed"]
    assert_has_released_fields(report, RELEASED_REPORT)
