"""Generating the arrays of a large point on the current device. 64-bit types must be enabled.

The host generates a pool of values for each input, with the recipes of any other point. The device then samples the
input's elements from that pool, so that only the pool is transferred.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opcheck.generation.signature import Constant, Leaf, Signature
from opcheck.generation.values import generate_cases
from opcheck.numerics.directions import MIN_WEIGHT

_POOL_SIZE = 2**20  # An input of at most this many elements is generated on the host.


def generate_device_arrays(signature: Signature, seed: Sequence[int], case: int) -> list[jax.Array]:
    """Return one array for each leaf. `case` is `ORDINARY_CASE` or the index of a required point."""
    pool_signature = replace(signature, slots=tuple(map(_limit_to_pool, signature.slots)))
    pools = generate_cases(pool_signature, seed, np.array([case])).parameters
    rng = np.random.default_rng([*seed, _POOL_SIZE])
    return [
        _sample_pool(_draw_seed(rng), pool[0], leaf.shape) if leaf.size > _POOL_SIZE else jax.device_put(pool[0, ...])
        for leaf, pool in zip(signature.leaves, pools)
    ]


def draw_device_weights(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Like `draw_signed_weights`. A complex weight has two such components."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return jax.lax.complex(*(draw_device_weights(rng, shape, np.finfo(dtype).dtype) for _ in range(2)))
    return _generate_weights(_draw_seed(rng), shape, dtype)


def _limit_to_pool(slot: Leaf | Constant) -> Leaf | Constant:
    return replace(slot, shape=(_POOL_SIZE,)) if isinstance(slot, Leaf) and slot.size > _POOL_SIZE else slot


def _draw_seed(rng: np.random.Generator) -> np.uint64:
    return rng.integers(2**64, dtype=np.uint64)


@partial(jax.jit, static_argnames="shape")
def _sample_pool(seed: np.uint64, pool: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return pool[_generate_bits(seed, shape) % len(pool)]


@partial(jax.jit, static_argnames=("shape", "dtype"))
def _generate_weights(seed: np.uint64, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    weights = _generate_bits(seed, shape).astype(np.float32) / 2.0**31 - 1
    return (weights + jnp.copysign(MIN_WEIGHT, weights)).astype(dtype)


def _generate_bits(seed: np.uint64, shape: tuple[int, ...]) -> jax.Array:
    """Return 32 random bits for each element, by SplitMix64. It compiles ten times faster than `jax.random.bits`."""
    state = seed + jnp.arange(math.prod(shape), dtype=np.uint64).reshape(shape) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
    return (state >> 32).astype(np.uint32)
