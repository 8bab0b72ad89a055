"""Six common ops with correct rules, for the speed benchmark. The peers import them too, so this omits opcheck."""

import jax
import jax.numpy as jnp

NORM_EPS = 1e-3
NORMAL_DENSITY_AT_ZERO = 0.3989422804014327  # 1 / sqrt(2 pi)


def make_custom_vjp(forward, backward):
    function = jax.custom_vjp(forward)
    function.defvjp(lambda *inputs: (function(*inputs), inputs), lambda inputs, g: backward(g, *inputs))
    return function


def normalize_rows(x, subtract_mean):
    x = x - x.mean(-1, keepdims=True) if subtract_mean else x
    scale = jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + NORM_EPS)
    return x * scale, scale


def make_norm(subtract_mean):
    def compute_vjp(g, x, gain):
        normalized, scale = normalize_rows(x, subtract_mean)
        cotangent = g * gain
        mean_term = subtract_mean * cotangent.mean(-1, keepdims=True)
        variance_term = normalized * (cotangent * normalized).mean(-1, keepdims=True)
        return (cotangent - (mean_term + variance_term)) * scale, (g * normalized).sum(0)

    return make_custom_vjp(lambda x, gain: normalize_rows(x, subtract_mean)[0] * gain, compute_vjp)


def compute_gelu_vjp(g, x):
    return (g * (jax.scipy.special.ndtr(x) + x * jnp.exp(-x * x / 2) * NORMAL_DENSITY_AT_ZERO),)


def compute_swiglu_vjp(g, gate, up):
    sigmoid = jax.nn.sigmoid(gate)
    return g * up * sigmoid * (1 + gate * (1 - sigmoid)), g * gate * sigmoid


def compute_softmax_vjp(g, x):
    probabilities = jax.nn.softmax(x)
    return (probabilities * (g - (probabilities * g).sum(-1, keepdims=True)),)


def compute_dense_vjp(g, x, w):
    cotangent = g * (1 - jnp.tanh(x @ w) ** 2)
    return cotangent @ w.T, x.T @ cotangent


gelu = make_custom_vjp(lambda x: x * jax.scipy.special.ndtr(x), compute_gelu_vjp)
softmax = make_custom_vjp(lambda x: jax.nn.softmax(x), compute_softmax_vjp)
swiglu = make_custom_vjp(lambda gate, up: jax.nn.silu(gate) * up, compute_swiglu_vjp)
dense = make_custom_vjp(lambda x, w: jnp.tanh(x @ w), compute_dense_vjp)

# Each function with the shapes of its inputs.
OPS = {
    "layer_norm": (make_norm(subtract_mean=True), {"x": "b d", "gain": "d"}),
    "rms_norm": (make_norm(subtract_mean=False), {"x": "b d", "gain": "d"}),
    "gelu": (gelu, {"x": "b d"}),
    "softmax": (softmax, {"x": "b d"}),
    "swiglu": (swiglu, {"gate": "b d", "up": "b d"}),
    "dense": (dense, {"x": "b d", "w": "d k"}),
}
