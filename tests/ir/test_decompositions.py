"""Each decomposition computes what the call that it replaces computes."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from opcheck.execution.promoted_program import build_promoted_function
from opcheck.ir import compat
from opcheck.ir.dot_precision import get_product_eps
from opcheck.ir.graph import Graph
from opcheck.ir.interpreter import JaxprInterpreter

pytestmark = pytest.mark.quick


def draw_array(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def get_type(array):
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def evaluate_promoted(function, *arrays):
    graph = Graph(lambda *arrays: jax.tree.leaves(function(*arrays)), arrays)
    assert graph.is_promotable and not graph.has_foreign_code
    rows = [array.astype(int if array.dtype.kind == "i" else float)[None] for array in map(np.asarray, arrays)]
    rows = [row.astype(np.int32) if row.dtype.kind == "i" else row for row in rows]
    with jax.enable_x64(True):
        compiled = jax.jit(build_promoted_function([graph]), compiler_options={"xla_backend_optimization_level": 0})
        return [np.asarray(result[0]) for result in compiled(*rows)]


def assert_exact(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12)


def test_tpu_kernel_with_prefetch_scratch_and_partial_block():
    def accumulate(order_ref, x_ref, out_ref, total_ref):
        @pl.when(pl.program_id(1) == 0)
        def initialize():
            total_ref[...] = jnp.zeros_like(total_ref)

        total_ref[...] += pltpu.reciprocal(x_ref[...]) * pl.num_programs(1)

        @pl.when(pl.program_id(1) == 1)
        def store():
            out_ref[...] = total_ref[...] * (pl.program_id(0) + 1)

    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(2, 2),
        in_specs=[pl.BlockSpec((None, 4), lambda i, j, order: (order[j], i))],
        out_specs=pl.BlockSpec((4,), lambda i, j, order: (i,)),
        scratch_shapes=[pltpu.VMEM((4,), jnp.float32)],
    )
    x = draw_array(3, 6)
    [actual] = evaluate_promoted(pl.pallas_call(accumulate, get_type(x[0]), grid_spec=grid_spec), np.int32([2, 0]), x)
    assert_exact(actual, 2 * (1 / x[[2, 0]].astype(float)).sum(0) * [1, 1, 1, 1, 2, 2])


def test_batched_tpu_kernel_with_dma_and_alias():
    def add_first_row(x_ref, _, out_ref):
        def copy_row(row_ref, semaphore):
            pltpu.async_copy(x_ref.at[0], row_ref, semaphore).wait()
            out_ref[1] = row_ref[...] + pl.program_id(0)

        pl.run_scoped(copy_row, pltpu.VMEM((4,), jnp.float32), pltpu.SemaphoreType.DMA)

    x = draw_array(3, 2, 4)
    call = pl.pallas_call(add_first_row, get_type(x[0]), grid=(1,), input_output_aliases={1: 0})
    [actual] = evaluate_promoted(jax.vmap(lambda x: call(x, 2 * x)), x)
    assert_exact(actual, x[:, [0, 0]] * np.array([[2.0], [1.0]]))


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="A tiled ref has no logical shape")
def test_mosaic_gpu_pipeline_with_wgmma():
    transforms = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))

    def multiply(left_ref, right_ref, out_ref):
        row = lax.axis_index("row")

        def accumulate(accumulator):
            in_specs = [
                plgpu.BlockSpec((64, 64), lambda k: (row, k), transforms=transforms),
                plgpu.BlockSpec((64, 64), lambda k: (k, 0), transforms=transforms),
            ]
            step = lambda _, left, right: plgpu.wgmma(accumulator, left, right)
            plgpu.emit_pipeline(step, grid=(2,), in_specs=in_specs, max_concurrent_steps=2)(left_ref, right_ref)
            return accumulator[...]

        out_ref[pl.ds(64 * row, 64)] = pl.run_scoped(accumulate, plgpu.ACC((64, 64), jnp.float32))

    left, right = draw_array(128, 128, dtype=jnp.bfloat16), draw_array(128, 64, dtype=jnp.bfloat16)
    call = plgpu.kernel(multiply, out_type=jax.ShapeDtypeStruct((128, 64), jnp.float32), grid=(2,), grid_names=("row",))
    assert_exact(evaluate_promoted(call, left, right)[0], left.astype(float) @ right.astype(float))


def test_mosaic_gpu_pipeline_with_output():
    def square(x_ref, out_ref):
        def square_block(_, x_block, out_block):
            out_block[...] = x_block[...] ** 2

        specs = [plgpu.BlockSpec((128,), lambda i: (i,))]
        plgpu.emit_pipeline(square_block, grid=(3,), in_specs=specs, out_specs=specs)(x_ref, out_ref)

    x = draw_array(384)
    assert_exact(evaluate_promoted(plgpu.kernel(square, out_type=get_type(x)), x)[0], x.astype(float) ** 2)


def test_refs_become_values():
    scale = jax.new_ref(jnp.float32(3))

    def sum_squares(x):
        total = jax.new_ref(jnp.zeros(()))
        lax.fori_loop(0, len(x), lambda i, _: jax.ref.addupdate(total, ..., x[i] ** 2), None)
        scale[...] += 1
        return total[...] * scale[...]

    x = draw_array(5)
    assert_exact(evaluate_promoted(sum_squares, x)[0], 4 * (x.astype(float) ** 2).sum())
    assert scale[...] == 3


def test_ragged_dot_with_fixed_groups():
    left, right = draw_array(3, 2), draw_array(2, 2, 4)
    [actual] = evaluate_promoted(lambda *factors: lax.ragged_dot(*factors, np.int32([1, 2])), left, right)
    assert_exact(actual, np.einsum("mk,mkn->mn", left.astype(float), right[[0, 1, 1]].astype(float)))


def test_scaled_matmul():
    arrays = [draw_array(1, 2, 64), draw_array(1, 3, 64), np.exp2(draw_array(1, 2, 2).round()), np.ones((1, 3, 2))]
    dtypes = [jnp.float8_e4m3fn] * 2 + [jnp.float8_e8m0fnu] * 2
    arrays = [array.astype(dtype) for array, dtype in zip(arrays, dtypes)]
    left, right, scales, _ = (array.astype(float) for array in arrays)
    assert_exact(evaluate_promoted(jax.nn.scaled_matmul, *arrays)[0], (left * scales.repeat(32, -1)) @ right.mT)


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "local_window_size": (2, 0)}])
def test_cudnn_attention_matches_the_xla_implementation(options):
    def compute_vjp(implementation, cotangent, *inputs):
        attention = partial(jax.nn.dot_product_attention, implementation=implementation, scale=0.25, **options)
        output, pullback = jax.vjp(attention, *inputs)
        return output, pullback(cotangent)

    query, key = draw_array(2, 6, 4, 8, dtype=jnp.bfloat16), draw_array(2, 6, 2, 8, dtype=jnp.bfloat16)
    arrays = query[::-1], query, key, key[:, ::-1], draw_array(1, 4, 6, 6, dtype=jnp.bfloat16)
    with mock.patch.multiple(
        fused_attention_stablehlo, check_cudnn_version=lambda: 91500, check_is_flash_attention=mock.DEFAULT
    ):
        actual = evaluate_promoted(partial(compute_vjp, "cudnn"), *arrays)
    for result, expected in zip(actual, evaluate_promoted(partial(compute_vjp, "xla"), *arrays), strict=True):
        assert_exact(result, expected)


@pytest.mark.parametrize(
    ("precision", "eps"), [("F32_F32_F32", 2**-23), ("BF16_BF16_F32", 2**-7), ("TF32_TF32_F32_X3", 2**-20)]
)
def test_each_dot_algorithm_has_its_own_eps(precision, eps):
    graph = Graph(lambda x: [jnp.dot(x, x, precision=lax.DotAlgorithmPreset[precision])], [draw_array(2, 2)])
    assert get_product_eps(graph, "gpu") == eps


@pytest.mark.parametrize(("platform_version", "expected"), [("PJRT C API\ncuda 13000", 2), ("PJRT C API\nrocm 7", 1)])
def test_cuda_and_rocm_take_their_own_branches(platform_version, expected):
    graph = Graph(lambda x: [lax.platform_dependent(x, rocm=jnp.abs, cuda=lambda x: 2 * x, default=jnp.sin)], [1.0])
    device = SimpleNamespace(platform="gpu", client=SimpleNamespace(platform_version=platform_version))
    with mock.patch.object(compat, "get_default_device", return_value=device):
        assert JaxprInterpreter().evaluate_jaxpr(graph.jaxpr, np.float32(1)) == [expected]
