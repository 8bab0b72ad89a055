"""Kernels of Tokamax 0.0.19, unmodified, at small legal sizes.

usage: pip install tokamax; opcheck run benchmarks/tokamax_kernels.py
"""

import jax
import jax.numpy as jnp
from jax._src import tpu_info
from jax.experimental.pallas import tpu as pltpu
from tokamax._src.ops.attention.pallas_mosaic_tpu import PallasMosaicTpuFlashAttention
from tokamax._src.ops.gated_linear_unit.pallas_mosaic_tpu import PallasMosaicTpuGatedLinearUnit
from tokamax._src.ops.normalization import mosaic as normalization
from tokamax._src.ops.ragged_dot.pallas_mosaic_tpu import PallasMosaicTpuRaggedDot

import opcheck
from opcheck import floats, ints

# These kernels choose their blocks from the TPU's generation.
tpu_info.registry["cpu"] = lambda: pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V5E, 1)


def describe_array(*shape):
    return floats(shape, min=-2, max=2)


def bypass_device_check(implementation):
    return implementation().replace(bypass_device_check=True)


@opcheck.op(inputs=dict.fromkeys("qkv", describe_array(1, 128, 1, 64)), order=1)
def tpu_attention(q, k, v):
    return bypass_device_check(PallasMosaicTpuFlashAttention)(q, k, v, is_causal=True)


@opcheck.op(
    inputs={"lhs": describe_array(128, 128), "rhs": describe_array(2, 128, 128), "first_group_size": ints((), max=128)},
    order=1,
)
def tpu_ragged_dot(lhs, rhs, first_group_size):
    group_sizes = jnp.stack([first_group_size, 128 - first_group_size])
    return bypass_device_check(PallasMosaicTpuRaggedDot)(lhs, rhs, group_sizes=group_sizes)


@opcheck.op(inputs={"x": describe_array(128, 128), "weights": describe_array(128, 2, 128)}, order=1)
def tpu_gated_linear_unit(x, weights):
    return bypass_device_check(PallasMosaicTpuGatedLinearUnit)(x / 8, weights, activation=jax.nn.swish)


@opcheck.op(inputs={"x": describe_array(32, 128), "scale": describe_array(128), "offset": describe_array(128)}, order=1)
def gpu_layer_norm(x, scale, offset):
    config = normalization.Config(block_m=16, block_n=None)  # The default depends on the GPU's core count.
    vjp = normalization.PallasMosaicGpuNormalizationVjp(config=config)
    layer_norm = normalization.PallasMosaicGpuNormalization(config=config, vjp=vjp, bypass_device_check=True)
    return layer_norm(x, scale, offset)
