"""Verdicts on Pallas kernels, refs and calls that JAX cannot batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import VECTOR_INPUTS, declare_op, get_finding
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

import opcheck
from opcheck.ir import mechanisms

MEMORY_OPTIONS = {"wrt": [], "checks": ["purity"], "points": 4}


def get_type(array):
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def map_blocks(function, *arrays, index_map=lambda i: (i,), block_size=4, count_blocks=pl.cdiv):
    def map_block(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    return pl.pallas_call(
        map_block,
        get_type(arrays[0]),
        grid=(count_blocks(len(arrays[0]), block_size),),
        in_specs=[pl.BlockSpec((block_size,), index_map)] * len(arrays),
        out_specs=pl.BlockSpec((block_size,), lambda i: (i,)),
    )(*arrays)


def sum_rows(x, semantics=("parallel", "arbitrary"), initializes=True, reduction_axis=1):
    def add_row(x_ref, out_ref):
        @pl.when((pl.program_id(reduction_axis) == 0) & initializes)
        def initialize():
            out_ref[...] = jnp.zeros_like(out_ref)

        out_ref[...] += x_ref[...]

    order = slice(None, None, 1 if reduction_axis == 0 else -1)
    return pl.pallas_call(
        add_row,
        jax.ShapeDtypeStruct((8,), x.dtype),
        grid=(2, 2),
        in_specs=[pl.BlockSpec((None, 4), lambda *indices: indices[order])],
        out_specs=pl.BlockSpec((4,), lambda *indices: indices[order][1:]),
        compiler_params=semantics and pltpu.CompilerParams(dimension_semantics=semantics),
    )(x.reshape(2, 8))


def copy_through_smem(x, waits=True):
    def copy_block(x_ref, out_ref, smem_ref, barrier):
        plgpu.copy_gmem_to_smem(x_ref, smem_ref, barrier)
        if waits:
            plgpu.barrier_wait(barrier)
        out_ref[...] = smem_ref[...]
        if not waits:
            plgpu.barrier_wait(barrier)

    return plgpu.kernel(
        copy_block, out_type=get_type(x), scratch_types=[plgpu.SMEM(x.shape, x.dtype), plgpu.Barrier()]
    )(x)


def gather_row(x, offset=0):
    def copy_row(index_ref, x_ref, out_ref):
        out_ref[...] = x_ref[pl.ds(index_ref[0], 8)]

    index = jnp.where(x[:1] > -np.inf, 8 + offset, 0)
    return pl.pallas_call(copy_row, get_type(x[:8]))(index, x)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("function", "size", "kernel_name", "reason"),
    [
        (lambda x: map_blocks(jnp.sin, x, index_map=lambda i: (i + 1,)), 8, "map_block", "out of bounds"),
        (lambda x: gather_row(x, offset=1), 16, "copy_row", "out of bounds"),
        (lambda x: sum_rows(x, ("parallel", "parallel")), 16, "add_row", "race"),
        (lambda x: sum_rows(x, ("arbitrary", "arbitrary"), reduction_axis=0), 16, "add_row", "revisited block"),
        (lambda x: sum_rows(x, initializes=False), 16, "add_row", "uninitialized memory"),
        (lambda x: map_blocks(lambda block: block / block.sum(), x), 6, "map_block", "uninitialized memory"),
        (lambda x: copy_through_smem(x, waits=False), 128, "copy_block", "race"),
    ],
)
def test_memory_violation_names_the_kernel(function, size, kernel_name, reason):
    finding = get_finding(function, inputs={"x": opcheck.floats(size)}, **MEMORY_OPTIONS)
    assert (finding.kind, finding.reason) == ("MemoryViolation", reason)
    assert f"The kernel {kernel_name} " in finding.message


@pytest.mark.quick
@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda x: map_blocks(jnp.sin, x), 6),
        (gather_row, 16),
        (sum_rows, 16),
        (lambda x: sum_rows(x, None, reduction_axis=0), 16),
        (copy_through_smem, 128),
    ],
)
def test_valid_accesses_pass(function, size):
    result = opcheck.check(function, inputs={"x": opcheck.floats(size)}, **MEMORY_OPTIONS)
    assert result.status == "passed" and "purity" not in result.skipped


def test_small_error_is_found_in_a_kernel_that_the_cpu_cannot_run():
    def declare_sine(scale):
        rule = lambda g, x: map_blocks(lambda g, x: scale * g * jnp.cos(x), g, x)
        return declare_op(lambda x: map_blocks(jnp.sin, x), rule, dims={"n": [6]})

    result = opcheck.check(declare_sine(1), checks=["gradient"])
    assert result.resolution <= 1e-6
    assert result.kernels == {"map_block": "decomposed in float64; decomposed at the op's dtypes"}
    assert get_finding(declare_sine(1.0001), checks=["gradient"]).kind == "BadGradient"


def test_eager_use_is_skipped_for_a_kernel_that_the_cpu_cannot_run(monkeypatch):
    monkeypatch.setattr(mechanisms, "_has_tracer_test", lambda file: True)
    op = declare_op(lambda x: map_blocks(jnp.sin, x), lambda g, x: g * jnp.cos(x), dims={"n": [4]})
    assert "cannot run its kernels" in opcheck.check(op, checks=["gradient"], points=4).uses["eager"]


def test_audit_checks_a_kernel_that_the_cpu_cannot_run():
    def audit_sine(scale):
        sine = jax.custom_vjp(lambda x: map_blocks(jnp.sin, x))
        sine.defvjp(lambda x: (sine(x), x), lambda x, g: (scale * g * jnp.cos(x),))
        return opcheck.audit(lambda x: sine(x).sum(), jnp.arange(4.0))

    assert audit_sine(1).status == "passed"
    with pytest.raises(opcheck.BadGradient):
        audit_sine(2)


def test_fitting_dims_are_suggested():
    def apply_sine(x):
        assert len(x) % 32 == 0
        return map_blocks(jnp.sin, x, block_size=32)

    finding = get_finding(apply_sine, inputs=VECTOR_INPUTS, **MEMORY_OPTIONS)
    assert 'dims={"n": [32, 64]}' in finding.diagnosis[-1]


def test_kernel_with_hardware_random_numbers_is_simulated():
    def draw_bits(x_ref, out_ref):
        pltpu.prng_seed(0)
        out_ref[...] = x_ref[...] + 0 * pltpu.prng_random_bits(x_ref.shape)

    function = lambda x: pl.pallas_call(draw_bits, get_type(x))(x)
    result = opcheck.check(function, inputs={"x": opcheck.floats(4)}, **MEMORY_OPTIONS)
    assert result.kernels == {"draw_bits": "only simulated at the op's dtypes"}


def test_kernel_that_nothing_can_run_is_inconclusive():
    def read_clock(x_ref, out_ref):
        out_ref[...] = plgpu.inline_mgpu(
            return_type=plgpu.ShapeDtypeStruct((128,), jnp.float32, plgpu.Layout.WG_STRIDED((128,), 1))
        )(lambda _: None)()

    function = lambda x: plgpu.kernel(read_clock, out_type=get_type(x))(x)
    assert get_finding(function, inputs={"x": opcheck.floats(128)}, **MEMORY_OPTIONS).kind == "Inconclusive"


def build_logging_sine():
    maximum = jax.new_ref(jnp.zeros(()))

    def apply_sine(x):
        maximum[...] = lax.stop_gradient(x).max()
        return jnp.sin(x)

    return apply_sine


def build_exported_sine():
    exported = jax.export.export(jax.jit(jnp.sin))(jnp.ones(3))
    return lambda x: exported.call(x)


def build_ragged_product():
    return lambda x: lax.ragged_dot(x[:, None], jnp.ones((2, 1, 2)), np.int32([1, 2]))


@pytest.mark.parametrize("build_function", [build_logging_sine, build_exported_sine, build_ragged_product])
def test_call_that_jax_cannot_batch_skips_only_that_check(build_function):
    result = opcheck.check(build_function(), inputs={"x": opcheck.floats(3)}, checks=["gradient", "batching"], points=8)
    assert result.checks["gradient"] and "JAX cannot batch it" in result.skipped["batching"]
