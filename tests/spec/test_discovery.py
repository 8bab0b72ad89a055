"""Discovery finds specs statically, and never selects a script."""

from pathlib import Path

import pytest
from helpers import PROJECT_ROOT

from opcheck.spec.discovery import SpecFinder

LOOP = "\nfor step in range(9):\n    w = w - jax.grad(loss)(w)\n"
PROJECT = {
    "kernels.py": "import opcheck\nVERSION = 1\nsin = opcheck.op(abs)",
    "factory.py": "from opcheck import op\ndef declare(fn):\n    return op(fn)",
    "package/__init__.py": "from .ops import cos",
    "package/ops.py": "import opcheck as oc\n@oc.op(inputs={})\ndef cos(x): return x",
    "src/library/ops.py": "from opcheck import *\ntan = op(abs)",
    "train.py": "from kernels import sin\nweights = sin(1)\nopen('checkpoint', 'w')",
    "cycle.py": "from candidate import sin",
}


def write_files(files):
    for name, source in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(source.encode())


def is_spec(source, name="candidate.py"):
    write_files(PROJECT | {name: source})
    return SpecFinder(Path.cwd()).find_exclusion_reason(Path(name)) is None


@pytest.mark.parametrize(
    "source",
    [
        "lazy import opcheck\na = opcheck.op(abs)",
        "\ufeffimport os, opcheck\r\na = opcheck.op(abs)\r\n",
        "import opcheck\nfrom installed_library import op",
        "import opcheck\ndef broken(:",
        "lazy from kernels import sin",
        "from kernels import *",
        "from package import cos",
        "from library.ops import tan",
        "import kernels, package.ops\nOPS = frozendict(a=kernels.sin, b=[package.ops.cos])",
        "from factory import declare\nops = [declare(fn) for fn in (abs, round)]",
        "import functools, opcheck\ndeclare = functools.partial(opcheck.op, order=1)\na = declare(abs)",
        "from kernels import sin\n@sin.grad\ndef rule(g, x): return g",
        "import jax, opcheck\nfor fn in (abs, round):\n    opcheck.op(jax.grad(fn))",
        "import jax, opcheck\na = opcheck.op(abs)\nif __name__ == '__main__':\n    while True: jax.grad(a)(1.0)",
    ],
)
def test_spec_is_selected(source):
    assert is_spec(source)


@pytest.mark.parametrize(
    "source",
    [
        "open('checkpoint', 'w')",
        "# import opcheck\nprint('opcheck')",
        "def broken(:",
        "from cycle import sin",
        PROJECT["train.py"],
        "from train import sin",
        "import train\nfrom kernels import sin",
        "import opcheck, model\nopcheck.audit(model.loss, 1.0)\nmodel.fit()",
        "import jax\nfrom kernels import sin as loss" + LOOP,
        "import jax, opcheck\nloss = opcheck.op(abs)" + LOOP,
        "import opcheck\na = opcheck.op(abs)\nwhile True:\n    w -= a(w)",
        "import jax, factory\ndef main():\n    f = jax.jit(jax.grad(factory.declare(abs)))\n    while 1: f(1)\nmain()",
    ],
)
def test_script_is_excluded(source):
    assert not is_spec(source)


@pytest.mark.parametrize("name", ["ops_spec.py", "specs/ops.py"])
def test_spec_name_requires_a_relation_to_opcheck(name):
    assert is_spec("from kernels import sin\nprint(sin)", name)
    assert not is_spec("from kernels import VERSION\nopen('openapi.json', 'w')", name)


def test_relative_imports_are_followed():
    assert is_spec("lazy from ..ops import cos", "package/checks/all.py")


def test_directory_search_lists_exclusions():
    write_files(PROJECT | {"tools/plot.py": "print()", "tools/audit.py": "import opcheck\nopcheck.audit(abs, 1.0)"})
    specs, exclusions = SpecFinder(Path.cwd()).search_directory(Path())
    assert Path("kernels.py") in specs
    assert set(map(str, exclusions)) == {"cycle.py", "train.py", "tools/audit.py"}


def test_private_directories_and_symbolic_links_are_searched_once():
    write_files(dict.fromkeys(["project/_src/ops.py", "outside/ops.py"], PROJECT["kernels.py"]))
    for link, target in {"linked": "../outside", "duplicate": "_src", "cycle": ".", "parent": ".."}.items():
        Path("project", link).symlink_to(target)
    Path("outside/back").symlink_to("../project")
    specs, exclusions = SpecFinder(Path.cwd()).search_directory(Path("project"))
    assert (specs, exclusions) == ([Path("project/_src/ops.py"), Path("project/linked/ops.py")], {})


def test_files_that_pytest_would_not_check_are_listed_as_exclusions():
    source = PROJECT["kernels.py"]
    write_files({"build/lib/ops.py": source, "tests/test_ops.py": source + "\ndef test(): pass", "test_ops.py": source})
    specs, exclusions = SpecFinder(Path.cwd()).search_directory(Path())
    assert (specs, set(map(str, exclusions))) == ([Path("test_ops.py")], {"build/lib/ops.py", "tests/test_ops.py"})


def test_imports_are_resolved_on_the_pythonpath_of_pytest():
    write_files({"pytest.ini": "[pytest]\npythonpath = lib", "lib/linalg.py": PROJECT["kernels.py"]})
    assert is_spec("from linalg import sin")


def test_long_import_chain_is_followed():
    write_files({f"module_{index}.py": f"import module_{index + 1}" for index in range(600)})
    write_files({"module_600.py": PROJECT["kernels.py"]})
    assert is_spec("import module_0")


@pytest.mark.parametrize("directory", ["specs", "examples", "benchmarks/cases"])
def test_repository_specs_are_selected(directory):
    specs, _ = SpecFinder(PROJECT_ROOT).search_directory(PROJECT_ROOT / directory)
    assert set(specs) == set((PROJECT_ROOT / directory).rglob("[!_]*.py")) - {PROJECT_ROOT / "examples/train.py"}
