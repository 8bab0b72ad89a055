import sys
from pathlib import Path

import pytest

from opcheck import SpecError
from opcheck.spec import loading

KERNELS = """
import opcheck
double = opcheck.op(lambda x: 2 * x, inputs={"x": opcheck.floats(2)})
"""


HELPERS = """
import opcheck
def identity(x): return x
def declare(**options): return opcheck.op(identity, inputs={"x": opcheck.floats(2)}, host=True, **options)
unrelated = declare()
declare(name="discarded")
class Kernels:
    first = declare()
"""


@pytest.fixture
def load_source(monkeypatch):
    """Return a function that loads a spec from its source, and afterwards undo its changes to the import system."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("kernels.py").write_text(KERNELS)
    Path("op_helpers.py").write_text(HELPERS)
    Path("script.py").write_text("open('executed', 'w').close()\nVector = None")

    def write_and_load(source):
        Path("example_spec.py").write_text(source)
        return loading.load_ops(Path("example_spec.py"))

    yield write_and_load
    for name in ("example_spec", "kernels", "op_helpers", "script"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("source", "expected_name"),
    [
        ("lazy from kernels import double", "double"),
        ("lazy from kernels import double as renamed", "renamed"),
        ("__lazy_modules__ = ['kernels']\nfrom kernels import double", "double"),
        ("import kernels\nops = frozendict(a=kernels.double)", "ops[a]"),
        ("import kernels, types\nops = types.MappingProxyType({'a': [kernels.double]})", "ops[a][0]"),
    ],
)
def test_imported_op_is_found(load_source, source, expected_name):
    assert list(load_source(source)) == [expected_name]


@pytest.mark.parametrize(
    ("source", "expected_names"),
    [
        ("", []),
        ("for name in 'ab': op = declare(name=name)", ["b", "a"]),
        ("for _ in range(2): declare()", ["identity", "identity_line_2_2"]),
        ("class Ops:\n a = declare()\n b = staticmethod(declare())", ["Ops.a", "Ops.b"]),
        ("class Suite:\n def __init__(self): self.op = declare(name='a')\nSuite()", ["a"]),
        ("exec('declare(name=\"a\")')", ["a"]),
        ("from op_helpers import Kernels", ["Kernels.first"]),
        ("import op_helpers\nop_helpers.unrelated.grad(lambda g, x: g)", ["identity"]),
        ("import opcheck\na = declare()\nopcheck.check(a, checks='signature', points=1)", ["a"]),
    ],
)
def test_ops_declared_for_the_spec_are_found_without_those_of_the_library(load_source, source, expected_names):
    ops = load_source("from op_helpers import declare\n" + source)
    assert list(ops) == expected_names


def test_duplicate_explicit_names_are_rejected(load_source):
    with pytest.raises(SpecError, match="Two ops are named 'a'"):
        load_source("from op_helpers import declare\nfor _ in range(2): declare(name='a')")


def test_failed_lazy_import_of_an_op_is_located(load_source):
    with pytest.raises(ImportError) as caught:
        load_source("\nlazy from kernels import duoble")
    assert loading.build_load_error(caught.value, Path("example_spec.py")).line == 2


def test_lazy_dependencies_are_not_required(load_source):
    source = "lazy import script\nlazy from no_such_module import kernel\ndef run(x): return kernel(x)"
    assert list(load_source(KERNELS + source)) == ["double"]
    assert not Path("executed").exists()


def test_closed_archive_is_not_an_error(load_source):
    source = "import numpy as np\nnp.savez('data', x=[1])\nwith np.load('data.npz') as data: pass"
    assert list(load_source(KERNELS + source)) == ["double"]


GUARDED_SPEC = """
import typing, opcheck
if typing.TYPE_CHECKING:
    from jaxtyping import Array, Float
    from script import Vector
@opcheck.op
def negate(x: {annotation}): return -x
"""


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
def test_jaxtyping_may_be_imported_under_type_checking(load_source, header):
    ops = load_source(header + GUARDED_SPEC.format(annotation="Float[Array, 'n']"))
    assert ops["negate"].inputs["x"].kind == "floats"


def test_project_module_under_type_checking_is_not_executed(load_source):
    with pytest.raises(SpecError, match="`x: Vector` cannot be read"):
        load_source(GUARDED_SPEC.format(annotation="Vector"))
    assert not Path("executed").exists()
