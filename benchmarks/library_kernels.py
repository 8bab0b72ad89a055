"""The kernels with custom rules in JAX's Pallas library, unmodified, at the smallest sizes that span two blocks.

usage: opcheck run benchmarks/library_kernels.py

The Mosaic GPU kernel is simulated on a CPU, which takes many minutes. `-k tpu` omits it.
"""

from types import SimpleNamespace

import jax.numpy as jnp
from jax.experimental.pallas.ops.gpu import attention_mgpu
from jax.experimental.pallas.ops.tpu import flash_attention, megablox, splash_attention

import opcheck
from opcheck import floats, ints

BLOCK_SIZE = 128
SEQUENCE_LENGTH = 2 * BLOCK_SIZE


def describe_array(*shape):
    return floats(shape, min=-2, max=2)


@opcheck.op(inputs=dict.fromkeys("qkv", describe_array(1, 1, SEQUENCE_LENGTH, 128)), order=1)
def tpu_flash_attention(q, k, v):
    return flash_attention.flash_attention(q, k, v, causal=True, sm_scale=0.125)


@opcheck.op(
    inputs=dict.fromkeys("qkv", describe_array(1, 1, BLOCK_SIZE, 128))
    | {"bias": describe_array(1, 1, BLOCK_SIZE, BLOCK_SIZE)},
    order=1,
)
def tpu_flash_attention_with_bias(q, k, v, bias):
    return flash_attention.flash_attention(q, k, v, ab=bias, sm_scale=0.125)


@opcheck.op(inputs=dict.fromkeys("qkv", describe_array(1, SEQUENCE_LENGTH, 128)), order=1)
def tpu_splash_attention(q, k, v):
    mask = splash_attention.MultiHeadMask([splash_attention.CausalMask((SEQUENCE_LENGTH, SEQUENCE_LENGTH))])
    return splash_attention.make_splash_mha_single_device(mask)(q / 8, k, v)


@opcheck.op(
    inputs={
        "lhs": describe_array(SEQUENCE_LENGTH, 128),
        "rhs": describe_array(2, 128, 128),
        "first_group_size": ints((), max=SEQUENCE_LENGTH),
    },
    order=1,
)
def tpu_megablox_gmm(lhs, rhs, first_group_size):
    return megablox.gmm(lhs, rhs, jnp.stack([first_group_size, SEQUENCE_LENGTH - first_group_size]))


# The kernel reads the CUDA runtime's version while it is traced.
attention_mgpu.cuda_versions = attention_mgpu.cuda_versions or SimpleNamespace(cuda_runtime_get_version=lambda: 13000)
BACKWARD_BLOCKS = dict.fromkeys(["block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"], 64)


@opcheck.op(
    inputs=dict.fromkeys("qkv", floats((1, BLOCK_SIZE, 1, 64), min=-1, max=1, dtype="float16")),
    reference=lambda q, k, v: attention_mgpu.attention_reference(q, k, v),
    order=1,
)
def mosaic_gpu_attention(q, k, v):
    config = attention_mgpu.TuningConfig(block_q=64, block_kv=64, max_concurrent_steps=2, **BACKWARD_BLOCKS)
    return attention_mgpu.attention(q, k, v, config)
