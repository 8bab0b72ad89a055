"""This spec fails on purpose: the forward divides by n - 1, and the rule by n."""

import jax.numpy as jnp

import opcheck
from opcheck import floats


@opcheck.op(inputs={"x": floats("n")}, dims={"n": range(2, 65)})
def variance(x):
    return jnp.var(x, ddof=1)


@variance.grad
def _(g, x):
    return g * 2 * (x - x.mean()) / len(x)
