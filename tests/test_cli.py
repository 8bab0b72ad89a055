import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import PROJECT_ROOT, SPEC_HEADER, run_cli, run_specs, write_spec

THREE_OPS = "a = doubling(); ops = [doubling(rule=lambda g, x: g)]; table = {'k': doubling()}"


@pytest.mark.quick
def test_an_example_spec_passes():
    process = run_specs(PROJECT_ROOT / "specs", "-k", "layer_norm")  # .ci/run checks all of them, from a wheel.
    assert process.returncode == 0 and set(process.verdicts.values()) == {"passed"}
    norm = process.ops["layer_norm"]
    assert norm["points"] >= 500 and norm["shapes"] >= 8 and norm["resolution"] < 1e-5
    assert {"schema": 1, "seed": 0, "errors": []}.items() <= process.report.items()


def test_a_failure_is_replayed_by_its_command(tmp_path):
    process = run_specs(write_spec(tmp_path / "my spéc.py", THREE_OPS).name, "--seed", 3, "--no-cache")
    assert (process.returncode, process.verdicts) == (1, {"a": "passed", "ops[0]": "BadGradient", "table[k]": "passed"})
    finding = process.ops["ops[0]"]["findings"][0]
    replay = run_specs(*shlex.split(finding["replay"])[2:], "--no-cache")
    assert list(replay.ops) == ["ops[0]"] and replay.ops["ops[0]"]["findings"][0] == finding
    assert "\x1b" not in process.stdout and not Path(".opcheck").exists() and not Path(".cache").exists()


def test_shards_partition_the_ops(tmp_path):
    write_spec(tmp_path / "s/one.py", THREE_OPS)
    write_spec(tmp_path / "s/two.py", "from one import a\nb = doubling()")
    shards = [list(run_specs("s", "--shard", f"{i}/2", "--checks", "signature").ops) for i in (1, 2)]
    assert shards == [["a", "table[k]"], ["ops[0]", "b"]]
    assert list(run_specs("s", "-k", "tab").ops) == ["table[k]"]


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (["nowhere.py"], "no file or directory"),
        (["spec.py", "--checks", "gradients"], "Did you mean 'gradient'"),
        (["spec.py", "--shard", "3/2"], "I/N"),
        (["spec.py", "--points", "0"], "points must be"),
        (["spec.py", "--json", "spec.py/report.json"], "cannot be written"),
        (["spec.py", "--html", "."], "cannot be written"),
        (["spec.py", "--json", "spec.py"], "would overwrite"),
    ],
)
def test_bad_usage_is_refused_before_any_work(tmp_path, args, expected_message):
    write_spec(tmp_path / "spec.py", "open('loaded', 'w')")
    process = run_cli("run", *args)
    assert process.returncode == 2 and expected_message in process.stderr and not Path("loaded").exists()


@pytest.mark.parametrize(("args", "expected_message"), [(["empty.py"], "No ops"), (["spec.py::b"], "no op 'b'")])
def test_no_ops_is_an_error(tmp_path, args, expected_message):
    write_spec(tmp_path / "spec.py", THREE_OPS)
    Path("empty.py").touch()
    process = run_cli("run", *args)
    assert process.returncode == 2 and expected_message in process.stdout


@pytest.mark.parametrize(("args", "expected_status"), [([], 2), (["--allow-empty"], 0), (["--shard", "2/2"], 0)])
def test_run_in_which_every_op_is_skipped(tmp_path, args, expected_status):
    process = run_cli("run", write_spec(tmp_path / "spec.py", "op = doubling(devices=['tpu'])"), *args)
    assert process.returncode == expected_status
    assert ("every op was skipped" in process.stdout) == (expected_status == 2)


def test_xfail_expects_a_failure(tmp_path):
    spec = "known = doubling(rule=lambda g, x: g, xfail='known bug'); fixed = doubling(xfail='fixed bug')"
    process = run_specs(write_spec(tmp_path / "spec.py", spec))
    assert [op["status"] for op in process.ops.values()] == ["xfailed", "failed"]


def test_defaults_come_from_pyproject(tmp_path):
    write_spec(tmp_path / "spec.py", "a = doubling()")
    Path("pyproject.toml").write_text('[tool.opcheck]\nseed = 5\npoints = 9\nchecks = ["gradient"]')
    process = run_specs("spec.py", "--points", 8)
    assert (process.report["seed"], process.ops["a"]["checks"]) == (5, {"gradient": 8})
    Path("pyproject.toml").write_text("[tool.opcheck]\nsede = 5")
    assert "Did you mean 'seed'" in run_cli("run", "spec.py").stderr


def test_spec_encodings_packages_and_jax_options(tmp_path):
    x64 = "{} = doubling(); assert jnp.ones(1).dtype == '{}'\n"
    write_spec(tmp_path / "s/a.py", "jax.config.update('jax_enable_x64', True)\n" + x64.format("x64_config", "float64"))
    Path("s/b.py").write_text(
        "import os; os.environ['JAX_ENABLE_X64'] = '1'\n" + SPEC_HEADER + x64.format("env", "float64")
    )
    Path("s/c.py").write_bytes(
        b"\xef\xbb\xbf" + (SPEC_HEADER + x64.format("windows", "float32")).replace("\n", "\r\n").encode()
    )
    write_spec(tmp_path / "s/été 2/a.py", "same_file_name = doubling()")
    write_spec(tmp_path / "s/package/spec.py", "from .rules import rule\nrelative = doubling(rule=rule)")
    Path("s/package/__init__.py").touch()
    Path("s/package/rules.py").write_text("rule = lambda g, x: 2 * g")
    Path("s/package/train.py").write_text("raise SystemExit('not a spec')")
    process = run_specs("s", "--jobs", 1)
    assert (process.returncode, set(process.ops)) == (0, {"x64_config", "env", "windows", "same_file_name", "relative"})


def test_an_edit_invalidates_the_cache(tmp_path):
    write_spec(
        tmp_path / "spec.py", "from rules import FACTOR\nop = doubling(rule=lambda g, x: FACTOR * g, host=False)"
    )
    verdicts = []
    for factor in (2, 3, 2):
        Path("rules.py").write_text(f"FACTOR = {factor}")
        os.utime("rules.py", (0, 0))
        verdicts.append(run_specs("spec.py").verdicts["op"])
    assert verdicts == ["passed", "BadGradient", "passed"]
    (directory,) = Path(".cache/opcheck").iterdir()
    assert directory.stat().st_mode & 0o077 == 0 and any(directory.iterdir())
    for entry in directory.iterdir():
        entry.write_bytes(b"damaged")
    assert run_specs("spec.py").verdicts["op"] == "passed"


def test_another_jax_version_recompiles(tmp_path):
    counts = []
    for version in ("", "", "jax._src.cache_key.jaxlib_version_str = '9.9.9'"):
        write_spec(tmp_path / "spec.py", f"{version}\nop = doubling(host=False)")
        assert run_specs("spec.py").verdicts["op"] == "passed"
        counts.append(len(list(Path(".cache/opcheck").glob("*/*"))))
    assert 0 < counts[0] == counts[1] == counts[2] / 2


def test_concurrent_runs_and_unwritable_caches(tmp_path):
    write_spec(tmp_path / "spec.py", "op = doubling(rule=lambda g, x: g, host=False)")
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda _: run_cli("run", "spec.py", "--json", "r.json").returncode, range(2))) == [1, 1]
    Path("blocked").mkdir()
    Path("blocked/.opcheck").touch()  # A file at a directory's path stops even root from writing.
    process = run_cli(
        "run", "../spec.py", cwd="blocked", env=os.environ | {"XDG_CACHE_HOME": str(tmp_path / "spec.py")}
    )
    assert process.returncode == 1 and "BadGradient" in process.stdout


def test_the_audit_command_lists_each_rule(tmp_path):
    spec = "inner = doubling(host=False)\nmodel = opcheck.op(lambda x: jax.nn.relu(inner(x)), inputs={'x': floats(3)})"
    process = run_cli("audit", f"{write_spec(tmp_path / 'spec.py', spec).name}::model")
    assert (
        process.returncode == 0 and "Rule inner (spec.py:7): right" in process.stdout and "Rule relu" in process.stdout
    )


def test_help_imports_nothing_heavy():
    code = "import sys, opcheck.cli, opcheck.pytest_plugin; print({'jax', 'numpy', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_no_op_goes_unchecked(tmp_path):
    spec = """
        @opcheck.op(inputs={"x": floats(2)}, host=True)
        def square(x):
            return x * x
        @square.grad
        def square(g, x):
            return g * x
        bare = opcheck.op(lambda x: 2 * x, inputs={"x": floats(2)}, host=True)
    """
    write_spec(tmp_path / "s/a.py", spec)
    write_spec(tmp_path / "s/b.py", "from a import bare as ruled\nruled.grad(lambda g, x: g)")
    assert run_specs("s").verdicts == {"bare": "passed", "square": "BadGradient", "ruled": "BadGradient"}


@pytest.mark.parametrize("redirect", ["| true", ">&-"])
def test_report_is_written_when_stdout_is_closed(tmp_path, redirect):
    write_spec(tmp_path / "spec.py", "op = doubling()")
    command = f"GITHUB_ACTIONS=true {shlex.quote(sys.executable)} -m opcheck run spec.py --json r.json {redirect}"
    assert subprocess.run(["bash", "-o", "pipefail", "-c", command]).returncode == 0
    assert '"passed"' in Path("r.json").read_text()


def test_directory_discovery_names_a_script_and_does_not_run_it(tmp_path):
    write_spec(tmp_path / "_private/kernels.py", "op = doubling()")
    Path("exports.py").write_text("from _private.kernels import op")
    Path("train.py").write_text("from _private.kernels import op\nopen('checkpoint', 'w')")
    process = run_specs(".", "--checks", "signature")
    assert process.verdicts == {"op": "passed"}
    assert "Not loaded: train.py" in process.stdout and not Path("checkpoint").exists()
    process = run_specs(".", "train.py", "--checks", "signature")
    assert "Not loaded" not in process.stdout and Path("checkpoint").exists()


def test_results_do_not_depend_on_jobs_or_the_cache(tmp_path):
    spec = """
        def declare_sine(error):
            op = opcheck.op(jnp.sin, inputs={"x": floats("n")}, dims={"n": [2, 3]})
            op.grad(lambda g, x: g * jnp.cos(x) * (1 + error))
            return op
        ops = [declare_sine(error) for error in (0, 3e-7, 1e-6, 1e-3)]  # Two are near the resolution.
    """
    path = write_spec(tmp_path / "spec.py", spec)

    def get_outcomes(*options):
        process = run_specs(path, "--checks", "gradient", "--seed", 1, *options)
        passes = [(op["points"], op["resolution"]) for op in process.ops.values() if op["status"] == "passed"]
        return process.verdicts, passes

    expected = get_outcomes("--jobs", 1, "--no-cache")
    assert set(expected[0].values()) == {"passed", "BadGradient"}
    assert get_outcomes("--jobs", 2) == expected
    assert get_outcomes("--jobs", 2) == expected  # With the compiled programs and saved failures of the previous run.
