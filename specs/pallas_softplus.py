"""A bfloat16 softplus as two Pallas kernels. They have no interpret=True, and are checked on a CPU all the same."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

import opcheck
from opcheck import floats

BLOCK_SIZE = 128


def launch_kernel(kernel, *arrays):
    block = pl.BlockSpec((BLOCK_SIZE,), lambda i: (i,))
    output_type = jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype)
    grid = (pl.cdiv(len(arrays[0]), BLOCK_SIZE),)
    return pl.pallas_call(kernel, output_type, grid=grid, in_specs=[block] * len(arrays), out_specs=block)(*arrays)


def compute_softplus(x_ref, y_ref):
    y_ref[...] = jnp.logaddexp(x_ref[...].astype(jnp.float32), 0).astype(y_ref.dtype)


def compute_gradient(g_ref, x_ref, dx_ref):
    dx_ref[...] = (g_ref[...] * jax.nn.sigmoid(x_ref[...].astype(jnp.float32))).astype(dx_ref.dtype)


# One whole block, and two blocks of which the last is partial.
@opcheck.op(inputs={"x": floats("n", dtype="bfloat16", min=-8, max=8)}, dims={"n": [128, 200]}, order=1)
def pallas_softplus(x):
    return launch_kernel(compute_softplus, x)


@pallas_softplus.grad
def compute_vjp(g, x):
    return launch_kernel(compute_gradient, g, x)
