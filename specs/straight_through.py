"""Rounding with a straight-through estimator. The rule must be the gradient of the surrogate."""

import jax.numpy as jnp

import opcheck
from opcheck import floats


@opcheck.op(inputs={"x": floats("*batch n")}, surrogate=lambda x: x)
def round_straight_through(x):
    return jnp.round(x)


@round_straight_through.grad
def _(g, x):
    return g


@round_straight_through.property
def is_nearest_integer(out, x):
    return abs(out - x) <= 0.5
