"""A masked mean, whose gradient reuses a value that the forward saved."""

import jax.numpy as jnp

import opcheck
from opcheck import bools, floats


def compute_mean_and_weights(x, mask):
    weights = mask / jnp.maximum(mask.sum(-1, keepdims=True), 1)
    return (x * weights).sum(-1), weights


@opcheck.op(inputs={"x": floats("b n"), "mask": bools("b n")})
def masked_mean(x, mask):
    return compute_mean_and_weights(x, mask)[0]


masked_mean.fwd(compute_mean_and_weights)


@masked_mean.grad
def _(g, x, mask, *, saved):
    return g[:, None] * saved, None
