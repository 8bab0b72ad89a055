"""The checks on an accelerator, for which a second CPU device stands in. `buffer_callback` stands in for a kernel."""

import os
import sys
from pathlib import Path

import pytest
from helpers import PROJECT_ROOT, run_specs, write_spec

SIMULATION = f"""
jax.config.update("jax_num_cpu_devices", 2)
from opcheck.execution import device_context, placement
device_context.is_accelerator = lambda device: device.id == 1
placement.list_devices = lambda platform: jax.devices()[1:]
is_on_target = lambda: jax.config.jax_default_device.id == 1
import sys
sys.path.append({str(PROJECT_ROOT / "benchmarks")!r})
"""
DEVICE_SPEC = """
from jax._src.interpreters import mlir
from jax._src.lib.mlir.dialects import hlo
from jax.extend.core import Primitive

lower_eigh = mlir._platform_specific_lowerings["cpu"][jax.lax.linalg.eigh_p].rule
def lower_eigh_with_opposite_signs(*args, **params):
    vectors, values = lower_eigh(*args, **params)
    return [hlo.negate(vectors) if is_on_target() else vectors, values]
mlir.register_lowering(jax.lax.linalg.eigh_p, lower_eigh_with_opposite_signs, platform="cpu")
symmetric = {"a": floats((3, 3), min=-1, max=1, via=lambda a: (a + a.T) / 6 + jnp.diag(3.0 * jnp.arange(3)))}
opposite_signs = opcheck.op(lambda a: jnp.linalg.eigh(a)[1], inputs=symmetric)
scale_eigenvectors = lambda a: jnp.linalg.eigh(a)[1] * (1 + is_on_target() / 100)
scaled_eigenvectors = opcheck.op(scale_eigenvectors, inputs=symmetric, wrt=[])

def compute_factor(energy):  # NumPy keeps subnormals, as a GPU does.
    return jax.pure_callback(lambda e: np.exp(-np.asarray(e)), energy, energy) if is_on_target() else jnp.exp(-energy)
subnormal = opcheck.op(compute_factor, inputs={"energy": floats(4, min=85, max=100)}, wrt=[])

negate_p = Primitive("negate")
negate_p.def_abstract_eval(lambda x: x)
def lower_negate(context, x):
    if not is_on_target():
        raise NotImplementedError("no CPU lowering")
    return [hlo.negate(x)]
mlir.register_lowering(negate_p, lower_negate)
target_only = opcheck.op(lambda x: negate_p.bind(x), inputs={"x": floats(3)}, wrt=[])

scale_one_size = lambda x: x * (1.5 if is_on_target() and len(x) == 4 else 1.0)
wrong_at_one_size = opcheck.op(scale_one_size, inputs={"x": floats("n")}, dims={"n": [2, 3, 4, 5, 9]}, wrt=[])
"""
KERNEL_SPEC = """
import itertools
from jax.experimental.buffer_callback import buffer_callback

def declare_kernel(write_result, result_size=4):
    kernel = lambda context, result, g: write_result(np.asarray(result), np.asarray(g))
    op = opcheck.op(lambda x: 2 * x, inputs={"x": floats(4)})
    op.grad(lambda g, x: buffer_callback(kernel, jax.ShapeDtypeStruct((result_size,), g.dtype))(g)[:4])
    return op

call_indices = itertools.count()
correct = declare_kernel(lambda result, g: np.copyto(result, 2 * g))
unwritten_padding = declare_kernel(lambda result, g: np.copyto(result[:4], 2 * g), result_size=8)
never_zeroed = declare_kernel(lambda result, g: np.copyto(result, result + 2 * g))
partly_written = declare_kernel(lambda result, g: np.copyto(result[:3], 2 * g[:3]))
rare_race = declare_kernel(lambda result, g: np.copyto(result, g * (1 if next(call_indices) == 45 else 2)))
"""
# It runs the command that follows its options, and then prints `$SANITIZER_REPORT`.
FAKE_SANITIZER = f"""#!/bin/sh
test "$XLA_PYTHON_CLIENT_ALLOCATOR" = platform || exit 1
while [ "$1" != "{sys.executable}" ]; do shift; done
"$@"
printf '%s\\n' "$SANITIZER_REPORT"
"""


def run_simulated(spec, *args, **options):
    return run_specs(write_spec(Path("spec.py"), SIMULATION + spec), "--device", "cpu", "--jobs", 1, *args, **options)


def test_only_real_differences_between_devices_are_reported():
    process = run_simulated(DEVICE_SPEC, "--checks", "devices,signature", "--points", 8, "--sanitize", "off")
    assert process.verdicts == {
        "opposite_signs": "passed",
        "scaled_eigenvectors": "BadOutput",
        "subnormal": "passed",
        "target_only": "passed",
        "wrong_at_one_size": "BadOutput",
    }
    assert "devices" in process.ops["opposite_signs"]["checks"]
    assert "devices" in process.ops["subnormal"]["checks"]
    assert "no CPU lowering" in process.ops["target_only"]["skipped"]["devices"]


@pytest.mark.quick
def test_unwritten_outputs_and_rare_races_are_found():
    process = run_simulated(KERNEL_SPEC, "--checks", "purity", "--points", 8, "--sanitize", "off")
    assert process.verdicts == {
        "correct": "passed",
        "unwritten_padding": "passed",
        "never_zeroed": "MemoryViolation",
        "partly_written": "MemoryViolation",
        "rare_race": "Nondeterministic",
    }
    assert "1 of 4 elements of grad x are NaN, from grad x[3]" in process.stdout
    assert process.ops["correct"]["skipped"]["sanitizer"] == "--sanitize is off"


def test_sanitizer_runs_the_required_signatures_in_a_new_process(tmp_path):
    (tmp_path / "compute-sanitizer").write_text(FAKE_SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o700)
    report = "========= Invalid __global__ read of size 4 bytes\n=========     at Scale(float *)+0x90 in scale.cu:7"
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SANITIZER_REPORT": report}
    process = run_simulated(KERNEL_SPEC, "-k", "correct", "--checks", "purity", "--points", 4, env=variables)
    assert process.verdicts == {"correct": "MemoryViolation"}
    assert "The kernel Scale has an invalid global read of size 4 bytes, at scale.cu:7." in process.stdout
    assert "float32[4]" in process.stdout


def test_everyday_op_needs_at_most_six_compiles_on_the_target():
    spec = """
from common_ops import OPS
from opcheck.execution.compile_tasks import CompileTask
function, shapes = OPS["layer_norm"]
result = opcheck.check(function, inputs={name: floats(shape) for name, shape in shapes.items()}, points=32)
assert 0 < CompileTask.accelerator_count <= 6, CompileTask.accelerator_count
assert {"optimization", "devices", "second-order", "batching"} <= result.checks.keys()
assert "in float64 on cpu" in result.signatures[0]

from opcheck.ir.graph import Graph
def select_reference(mode, size):
    graph = Graph(lambda x: [jnp.sin(x)], [jax.ShapeDtypeStruct((size,), "float32")])
    return placement.select_placement("auto", None, reference_mode=mode).select_reference(graph).reference.id
assert [select_reference(mode, size) for mode in ("auto", "cpu", "target") for size in (8, 10**6)] == [0, 1, 0, 0, 1, 1]
op = doubling()
"""
    process = run_simulated(spec, "--checks", "signature")
    assert process.returncode == 0, process.stdout
