"""A spec's settings, import path and JAX configuration come from the project that contains it."""

import shlex
import textwrap
from pathlib import Path

import jax
import pytest

from opcheck.settings import CHECKS, SpecError
from opcheck.workers.environment import Environment, filter_inheritable_options, read_jax_config
from opcheck.workers.messages import Job, OpInfo
from opcheck.workers.replay import format_replay_command
from opcheck.workers.selection import Selection
from opcheck.workers.spec_config import load_spec_config


def write_files(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(content))


def load_config(file="spec.py", working_directory=".", **options):
    return load_spec_config(file, Path(working_directory).absolute(), options, Environment())


def test_settings_come_from_the_table_nearest_to_the_spec():
    write_files(
        {
            "pyproject.toml": "[tool.opcheck]\nseed = 1",
            "own/pyproject.toml": "[tool.opcheck]\nseed = 2",
            "inherited/pyproject.toml": "[project]",
        }
    )
    assert load_config("own/specs/spec.py").settings.seed == 2
    assert load_config("inherited/spec.py").settings.seed == 1
    assert load_config("../inherited/spec.py", "own").settings.seed == 1
    assert load_config("own/spec.py", seed=3).settings.seed == 3


def test_spec_outside_any_project_has_the_settings_of_the_working_directory():
    write_files({"project/pyproject.toml": "[tool.opcheck]\nseed = 2"})
    assert load_config("../spec.py", "project").settings.seed == 2


@pytest.mark.parametrize("table", ["tool.opchek", "tool.OpCheck", "tool.op-check", "tools.opcheck", "opcheck"])
def test_misspelled_table_is_an_error(table):
    write_files({"pyproject.toml": f"[{table}]\nstrict = true"})
    with pytest.raises(SpecError, match=rf"\[{table}\]. Did you mean \[tool.opcheck\]"):
        load_config()


def test_tables_of_other_tools_are_ignored():
    write_files({"pyproject.toml": "[tool.mypy]\nstrict = true\n[tool.pycheck]\nlevel = 1"})
    assert not load_config().settings.strict


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pyproject.toml", "[tool.pytest.ini_options]\npythonpath = 'lib'"),
        ("pyproject.toml", "[tool.pytest]\npythonpath = ['lib']"),
        ("pytest.toml", "[pytest]\npythonpath = ['lib']"),
        ("tox.ini", "[pytest]\npythonpath = lib"),
        ("setup.cfg", "[tool:pytest]\npythonpath =\n  lib"),
    ],
)
def test_pythonpath_comes_from_the_configuration_of_pytest(name, content):
    write_files({name: content})
    assert load_config("specs/spec.py").environment.pythonpath == (str(Path("lib").resolve()),)


def test_conftest_is_read_without_being_executed():
    source = """
        import os, jax, pytest
        from jax import config
        raise SystemExit
        os.environ["XLA_FLAGS"] = "--flag"
        os.environ["DATABASE"] = "test"
        config.update("jax_platforms", "cpu")
        config.update("jax_debug_nans", True)
        if os.environ.get("CI"):
            config.update("jax_default_prng_impl", "rbg")
        def pytest_configure():
            jax.config.update("jax_numpy_dtype_promotion", "strict")
        @pytest.fixture(autouse=True)
        def configure_jax():
            jax.config.update("jax_enable_x64", True)
            with jax.numpy_rank_promotion("raise"):
                yield
            jax.config.update("jax_enable_x64", False)
        @pytest.fixture
        def lower_precision():
            jax.config.update("jax_default_matmul_precision", "bfloat16")
    """
    write_files({"tests/conftest.py": source})
    config = load_config("specs/spec.py", device="gpu")
    assert config.environment.variables == {"XLA_FLAGS": "--flag"}
    assert config.environment.jax_config == {
        "jax_numpy_dtype_promotion": "strict",
        "jax_enable_x64": True,
        "jax_numpy_rank_promotion": "raise",
    }
    assert [item.name for item in config.conftest_assignments if not item.is_static] == ["jax_default_prng_impl"]
    assert load_config("specs/spec.py").environment.jax_config["jax_platforms"] == "cpu"


def test_jax_accepts_every_option_as_it_is_read():
    values = filter_inheritable_options(read_jax_config(), "cpu")
    enum_names = [name for name, value in values.items() if type(value) is not type(jax.config.values[name])]
    assert "jax_numpy_dtype_promotion" in enum_names
    for name in enum_names:
        jax.config.update(name, values[name])
    assert values.items() <= read_jax_config().items()


@pytest.mark.parametrize("file", ["spec.py", "-spec.py", "a::b/it's [1].py", "tab\t\\n.py"])
@pytest.mark.parametrize("name", ["ops[0]", "a::b", ":a", "line\n\0\x1b\t'\\n", "\\n", " µ $HOME ", "a\u202eb"])
def test_replay_command_selects_its_op(file, name):
    write_files({file: ""})
    command = format_replay_command(Job(file, load_config(file), None), name, {})
    selector = shlex.split(command)[2]
    assert command.isprintable() and not selector.startswith("-")
    selection = Selection.from_arguments([selector])
    ops = [OpInfo(op_name, 1, op_name, None, None, None) for op_name in (name, "a", "\n")]
    assert selection.select_ops(file, ops) == (ops[:1], [])


def test_replay_command_overrides_the_settings_of_the_project():
    write_files({"pyproject.toml": "[tool.opcheck]\nstrict = true\ndevice = 'cpu'\nchecks = ['values']"})
    job = Job("spec.py", load_config(strict=False, device="auto", checks=CHECKS), None)
    expected_options = f"--seed 0 --checks {','.join(CHECKS)} --device auto --no-strict"
    assert format_replay_command(job, "op", {}) == f"opcheck run spec.py::op {expected_options}"
