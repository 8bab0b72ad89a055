"""An n-bit quantizer on [-1, 1]. The number of bits is an integer input, and has no gradient."""

import jax.numpy as jnp

import opcheck
from opcheck import floats, ints


@opcheck.op(
    inputs={"x": floats("n", min=-2, max=2), "bits": ints(min=2, max=8)},
    surrogate=lambda x, bits: jnp.clip(x, -1, 1),
)
def quantize(x, bits):
    levels = 2.0 ** (bits - 1) - 1
    return jnp.round(jnp.clip(x, -1, 1) * levels) / levels


@quantize.grad
def _(g, x, bits):
    return jnp.where(jnp.abs(x) <= 1, g, 0), None
