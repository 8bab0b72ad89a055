"""Layer normalization as a jax.custom_vjp. A function that has its own rule needs only a description of its inputs."""

import jax

import opcheck
from opcheck import floats

EPS = 1e-5


def normalize_rows(x):
    centered = x - x.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt((centered**2).mean(-1, keepdims=True) + EPS)
    return centered * scale, scale


@jax.custom_vjp
def apply_layer_norm(x, gain, bias):
    return normalize_rows(x)[0] * gain + bias


def compute_vjp(residuals, g):
    x, gain = residuals
    normalized, scale = normalize_rows(x)
    cotangent = g * gain
    mean_term = cotangent.mean(-1, keepdims=True)
    variance_term = normalized * (cotangent * normalized).mean(-1, keepdims=True)
    cotangent -= mean_term + variance_term
    return cotangent * scale, (g * normalized).sum(0), g.sum(0)


apply_layer_norm.defvjp(lambda x, gain, bias: (apply_layer_norm(x, gain, bias), (x, gain)), compute_vjp)

layer_norm = opcheck.op(
    apply_layer_norm, inputs={"x": floats("b d"), "gain": floats("d"), "bias": floats("d")}, dims={"d": range(2, 65)}
)
