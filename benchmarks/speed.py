"""Time opcheck and a peer, each as a whole process on the same cores.

usage: python benchmarks/speed.py [--device cpu|gpu] [--repeats N] [WORKLOAD...]

The peer is a script that calls jax.test_util.check_grads, the first release of opcheck, or opcheck on another spec.
A script continues after a false positive, so that it does all of its work. Memory is the peak of the process tree.
On a GPU, the `default` workload is compared with the same run on the CPU alone.
"""

import argparse
import compileall
import contextlib
import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from opcheck_process import BENCHMARKS_DIRECTORY

SPEC_HEADER = """
import jax.numpy as jnp, numpy as np, opcheck
from common_ops import OPS
def declare_op(name, **sizes):
    function, shapes = OPS[name]
    dims = {axis: size for axis, size in sizes.items() if axis in " ".join(shapes.values())}
    return opcheck.op(function, inputs={key: opcheck.floats(shape) for key, shape in shapes.items()}, dims=dims)
def declare_pytree_op(leaf_count):
    params = opcheck.like({f"w{i}": jnp.ones(4) for i in range(leaf_count)})
    return opcheck.op(lambda params: sum(jnp.sin(w) for w in params.values()), inputs={"params": params})
def declare_large_sine(factor):
    op = opcheck.op(lambda x: jnp.sin(x), inputs={"x": opcheck.floats(2**24)}, order=1)
    op.grad(lambda g, x: (g * jnp.cos(x)).at[12_345_678].multiply(factor))
    return op
"""
LARGE_ARRAY = "np.random.default_rng(0).standard_normal((2048, 2048), np.float32)"
PEER_HEADER = """
import contextlib, jax, numpy as np
from jax.test_util import check_grads
from common_ops import OPS
rng = np.random.default_rng(0)
jitted = {name: jax.jit(function) for name, (function, _) in OPS.items()}
def list_shapes(name, sizes):
    return [[sizes[axis] for axis in shape.split()] for shape in OPS[name][1].values()]
def check_point(name, args, order=1):
    with contextlib.suppress(AssertionError):
        check_grads(jitted[name], args, order, modes=["rev"])
def check_random_points(name, sizes, point_count):
    for _ in range(point_count):
        check_point(name, [rng.standard_normal(shape, np.float32) for shape in list_shapes(name, sizes)])
"""
HYPOTHESIS_SCRIPT = """
from hypothesis import HealthCheck, given, settings, strategies as st
from hypothesis.extra.numpy import arrays
for name in OPS:
    @settings(max_examples=100, deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def test_gradient(data):
        sizes = {axis: data.draw(st.integers(1, 8)) for axis in "bdk"}
        values = st.floats(-3, 3, width=32)
        args = [data.draw(arrays(np.float32, shape, elements=values)) for shape in list_shapes(name, sizes)]
        check_point(name, args, order=2)
    test_gradient()
"""
GRADIENT_OPTIONS = ["--checks", "gradient", "--no-cache"]
OPCHECK_COMMAND = [sys.executable, "-m", "opcheck"]
POLL_SECONDS = 0.1  # The interval between samples of memory use.
RELEASE_COMMIT = "8c7b5f7"
PROJECT_DIRECTORY = BENCHMARKS_DIRECTORY.parent
FINDING_EXIT_STATUS = 1
NO_TESTS_EXIT_STATUS = 5  # From pytest, in the `startup` workload.
REAL_OPS = ("diffrax_ode", "optimistix_root", "lineax_solve", "gru", "chunked_delta_rule")


class Workload(NamedTuple):
    spec: str
    options: list[str]
    peer_script: str | None = None
    peer_spec: str | None = None  # With neither of these, the peer is the release.
    exit_status: int = 0


class Command(NamedTuple):
    arguments: list[str]
    exit_status: int = 0
    source_directory: Path = PROJECT_DIRECTORY  # From which opcheck is imported.


class Measurement(NamedTuple):
    seconds: float
    peak_megabytes: float

    def __str__(self):
        return f"{self.seconds:5.1f} s {self.peak_megabytes:5.0f} MB"


WORKLOADS = {
    "default": Workload("ops = {name: declare_op(name) for name in OPS}", ["--no-cache"], HYPOTHESIS_SCRIPT),
    "release": Workload("ops = {name: declare_op(name) for name in OPS}", ["--no-cache"]),
    "same-work": Workload(
        "ops = {name: declare_op(name, b=range(1, 9), d=6, k=4) for name in OPS}",
        [*GRADIENT_OPTIONS, "--points", "512", "--jobs", "1"],
        "for name in OPS:\n    for b in range(1, 9):\n        check_random_points(name, dict(b=b, d=6, k=4), 64)",
    ),
    "many-points": Workload(
        "op = declare_op('layer_norm', b=4, d=8)",
        [*GRADIENT_OPTIONS, "--points", "10000"],
        "check_random_points('layer_norm', dict(b=4, d=8), 10000)",
    ),
    "rerun": Workload("op = declare_op('layer_norm')", [], "check_random_points('layer_norm', dict(b=4, d=8), 1)"),
    "large": Workload(
        f"op = opcheck.op(OPS['gelu'][0], examples=[({LARGE_ARRAY},)])",
        GRADIENT_OPTIONS,
        f"check_point('gelu', [{LARGE_ARRAY}])",
    ),
    **{name: Workload(f"import real_ops\nop = real_ops.{name}", ["--no-cache"]) for name in REAL_OPS},
    "wrong-element": Workload(
        "op = declare_large_sine(2)",
        ["--no-cache"],
        peer_spec="op = declare_large_sine(1)",
        exit_status=FINDING_EXIT_STATUS,
    ),
    "leaves": Workload("op = declare_pytree_op(1000)", ["--no-cache"], peer_spec="op = declare_pytree_op(100)"),
}


def measure_command(command, directory, device):
    import_paths = [command.source_directory, BENCHMARKS_DIRECTORY, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, import_paths)),
        "XDG_CACHE_HOME": str(directory),
        "JAX_PLATFORMS": "cpu" if device == "cpu" else "",
    }
    start_time = time.perf_counter()
    process = psutil.Popen(command.arguments, cwd=directory, env=environment, stdout=subprocess.DEVNULL)
    peak_bytes = 0
    exit_status = None
    while exit_status is None:
        with contextlib.suppress(psutil.Error):  # A process may exit while it is sampled.
            process_tree = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
        with contextlib.suppress(psutil.TimeoutExpired):
            exit_status = process.wait(POLL_SECONDS)
    if exit_status != command.exit_status:
        sys.exit(f"{command.arguments} exited with status {exit_status}")
    return Measurement(time.perf_counter() - start_time, peak_bytes / 1e6)


def compute_medians(measurements):
    return Measurement(*map(statistics.median, zip(*measurements)))


def compare_commands(commands, directory, args):
    """Return a median Measurement for each command. The commands alternate, so that drift affects them equally."""
    repeats = [[measure_command(command, directory, args.device) for command in commands] for _ in range(args.repeats)]
    return [compute_medians(measurements) for measurements in zip(*repeats)]


def measure_startup(directory, args):
    pytest_command = [sys.executable, "-m", "pytest", "-q"]
    commands = [
        Command([*OPCHECK_COMMAND, "--help"]),
        Command(pytest_command, NO_TESTS_EXIT_STATUS),
        Command([*pytest_command, "-p", "no:opcheck"], NO_TESTS_EXIT_STATUS),
    ]
    usage, with_plugin, without_plugin = compare_commands(commands, directory, args)
    return (
        f"--help {usage.seconds:.2f} s; "
        f"pytest {with_plugin.seconds:.3f} s, without the plugin {without_plugin.seconds:.3f} s"
    )


def extract_release(directory):
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT, "opcheck"], cwd=PROJECT_DIRECTORY)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar_file:
        tar_file.extractall(directory)
    compileall.compile_dir(directory, quiet=1)
    return directory


def build_run_command(spec, options, directory, file_name):
    Path(directory, file_name).write_text(SPEC_HEADER + spec)
    return Command([*OPCHECK_COMMAND, "run", file_name, *options])


def build_peer_command(workload, options, directory):
    if workload.peer_script:
        Path(directory, "peer.py").write_text(PEER_HEADER + workload.peer_script)
        return Command([sys.executable, "peer.py"])
    command = build_run_command(workload.peer_spec or workload.spec, options, directory, "peer_spec.py")
    return command if workload.peer_spec else command._replace(source_directory=extract_release(directory / "release"))


def measure_workload(name, directory, args):
    workload = WORKLOADS[name]
    options = ["--device", args.device, *workload.options]
    command = build_run_command(workload.spec, options, directory, "spec.py")._replace(exit_status=workload.exit_status)
    if name == "rerun":
        measure_command(command, directory, args.device)  # Fills the compile cache.
    is_against_cpu = name == "default" and args.device == "gpu"
    if is_against_cpu:
        peer_command = Command([*command.arguments, "--device", "cpu"])
    else:
        peer_command = build_peer_command(workload, options, directory)
    opcheck, peer = compare_commands([command, peer_command], directory, args)
    speedup = peer.seconds / opcheck.seconds
    ratio = f"{speedup:.1f}x faster" if speedup > 1 else f"{1 / speedup:.1f}x its time"
    return f"opcheck {opcheck}   {'CPU alone' if is_against_cpu else 'peer'} {peer}   {ratio}"


def main():
    names = [*WORKLOADS, "startup"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", default=names, help=", ".join(names))
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    compileall.compile_dir(PROJECT_DIRECTORY / "opcheck", quiet=1)  # As installing it does.
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            summary = measure_startup(directory, args) if name == "startup" else measure_workload(name, directory, args)
        print(f"{name:18} {summary}", flush=True)


if __name__ == "__main__":
    main()
