import jax
import jax.numpy as jnp
import pytest
from helpers import FIXED_DIMS, VECTOR_INPUTS, declare_op, get_finding, run_cli, run_specs, write_spec

import opcheck
from opcheck import floats, ints
from opcheck.execution.compile_tasks import CompileTask
from opcheck.ir.dot_precision import get_product_eps
from opcheck.ir.graph import Graph


def test_impl_must_match_forward():
    def declare_cumsum(reverse):
        op = opcheck.op(lambda x: jnp.cumsum(x), inputs=VECTOR_INPUTS, dims=FIXED_DIMS, points=32)
        op.impl(jax.default_backend())(lambda x: jax.lax.associative_scan(jnp.add, x, reverse))
        return op

    assert "devices" in opcheck.check(declare_cumsum(reverse=False)).checks
    assert get_finding(declare_cumsum(reverse=True)).reason == f'impl("{jax.default_backend()}")'


def test_op_for_unavailable_device_is_skipped():
    result = opcheck.check(jnp.sin, inputs=VECTOR_INPUTS, devices=["tpu"])
    assert (result.status, result.reason) == ("skipped", "it runs only on tpu")


def test_outputs_are_compared_across_two_devices(tmp_path):
    spec = """
        jax.config.update("jax_num_cpu_devices", 2)
        get_device_id = lambda: jax.config.jax_default_device.id
        options = {"inputs": {"x": floats(8)}, "points": 32}
        different_order = opcheck.op(lambda x: jnp.cumsum(x[::-1] if get_device_id() else x)[-1], **options)
        different_value = opcheck.op(lambda x: x * (1 + get_device_id() / 100), **options)
    """
    process = run_specs(write_spec(tmp_path / "spec.py", spec), "--device", "cpu")
    assert process.verdicts == {"different_order": "passed", "different_value": "BadOutput"}
    assert "devices" in process.ops["different_order"]["checks"]


def test_subnormal_results_are_no_loss_of_precision():
    def declare_factor(rule_factor):
        rule = lambda g, energy: -rule_factor * g * jnp.exp(-energy)
        return declare_op(lambda energy: jnp.exp(-energy), rule, {"energy": floats(4, min=80, max=104)}, points=32)

    assert opcheck.check(declare_factor(1), checks="values,gradient").status == "passed"
    assert get_finding(declare_factor(1.01), checks="gradient").kind == "BadGradient"


def test_tf32_is_expected_only_at_default_precision_on_gpu():
    trace_dot = lambda precision: Graph(lambda a: [jnp.dot(a, a, precision=precision)], [jnp.ones((2, 2))])
    assert get_product_eps(trace_dot("default"), "gpu") == 2**-10
    assert get_product_eps(trace_dot("highest"), "gpu") == 0
    assert get_product_eps(trace_dot("default"), "cpu") == 0


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a machine without a GPU")
def test_requesting_missing_gpu_is_usage_error(tmp_path):
    process = run_cli("run", write_spec(tmp_path / "spec.py", "op = doubling()"), "--device", "gpu")
    assert process.returncode == 2
    assert "finds no such device" in process.stderr


@pytest.mark.gpu
def test_everyday_op_is_placed_on_both_devices():
    initial_count = CompileTask.accelerator_count
    result = opcheck.check(jnp.tanh, inputs=VECTOR_INPUTS, device="gpu")
    assert CompileTask.accelerator_count - initial_count <= 6
    assert result.signatures[0].endswith("and in float64 on cpu")


@pytest.mark.gpu
def test_op_passes_without_a_cpu_backend(tmp_path):
    spec_path = write_spec(tmp_path / "spec.py", 'op = opcheck.op(jnp.tanh, inputs={"x": floats(3)})')
    assert run_specs(spec_path, "--env", "JAX_PLATFORMS=cuda").verdicts == {"op": "passed"}


@pytest.mark.gpu
def test_tf32_and_scatter_add_pass_on_gpu():
    inputs = {"a": floats((64, 64)), "rows": ints(64, max=3)}
    result = opcheck.check(lambda a, rows: jnp.zeros((4, 64)).at[rows].add(a @ a), inputs=inputs, device="gpu")
    assert result.device.startswith("gpu")
    assert "devices" in result.checks
