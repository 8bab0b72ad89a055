"""Model-written ops with correct rules, on each of which naive finite differences are unreliable."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from scipy import integrate, optimize

import opcheck
from opcheck import bools, floats, ints, keys, like, static

VECTOR_INPUTS = {"x": floats("n")}


def declare_op(forward, rule, inputs=VECTOR_INPUTS, **options):
    op = opcheck.op(forward, inputs=inputs, **options)
    op.grad(rule)
    return op


huber = declare_op(
    lambda x, delta: jnp.where(abs(x) <= delta, x * x / 2, delta * (abs(x) - delta / 2)).sum(),
    lambda g, x, delta: (g * jnp.clip(x, -delta, delta), g * jnp.where(abs(x) > delta, abs(x) - delta, 0).sum()),
    {"x": floats("n"), "delta": floats(min=0.1, max=3)},
)
soft_threshold = declare_op(lambda x: jnp.sign(x) * jnp.maximum(abs(x) - 1, 0), lambda g, x: g * (abs(x) > 1))
sort = declare_op(lambda x: jnp.sort(x), lambda g, x: jnp.zeros_like(x).at[jnp.argsort(x)].set(g))
median = declare_op(
    lambda x: jnp.sort(x)[len(x) // 2],
    lambda g, x: jnp.zeros_like(x).at[jnp.argsort(x)[len(x) // 2]].set(g),
    {"x": floats("n", min=0, max=1)},
)
sawtooth = declare_op(lambda x: x - jnp.floor(x), lambda g, x: g)
high_frequency_sine = declare_op(
    lambda x: jnp.sin(1000 * x), lambda g, x: 1000 * g * jnp.cos(1000 * x), {"x": floats("n", min=-1, max=1)}
)
tiny_scale = declare_op(lambda x: 1e-12 * jnp.tanh(x), lambda g, x: 1e-12 * g * (1 - jnp.tanh(x) ** 2))
huge_scale = declare_op(lambda x: jnp.log(x), lambda g, x: g / x, {"x": floats("n", min=1e9, max=1e12)})
root_at_bound = declare_op(lambda x: x**1.5, lambda g, x: 1.5 * g * jnp.sqrt(x), {"x": floats("n", min=0, max=4)})
entropy = declare_op(
    lambda p: -(p * jnp.log(p)).sum(),
    lambda g, p: g * (jnp.log(p).mean() - jnp.log(p)),  # Correct only for tangents within the simplex.
    {"p": floats("n", min=-5, max=5, via=jax.nn.softmax)},
)
log_determinant = declare_op(
    lambda a: 2 * jnp.log(jnp.diag(jnp.linalg.cholesky(a))).sum(),
    lambda g, a: g * jnp.linalg.inv(a),
    {"a": floats("n n", min=-2, max=2, via=lambda a: a @ a.T + jnp.eye(len(a)))},
    dims={"n": range(1, 6)},
)


def compute_solve_vjp(g, a, b, *, out):
    adjoint = jnp.linalg.solve(a.T, g)
    return -jnp.outer(adjoint, out), adjoint


linear_solve = declare_op(
    lambda a, b: jnp.linalg.solve(a, b),
    compute_solve_vjp,
    {"a": floats("n n", min=-3, max=3), "b": floats("n")},
    dims={"n": range(1, 6)},
    assume=lambda a, b: np.linalg.cond(a) < 1e3,
)
dropout = declare_op(
    lambda x, key, rate: x * jax.random.bernoulli(key, 1 - rate, x.shape) / (1 - rate),
    lambda g, x, key, rate: (g * jax.random.bernoulli(key, 1 - rate, x.shape) / (1 - rate), None, None),
    {"x": floats("n"), "key": keys(), "rate": static(0.1, 0.5)},
)
segment_sum = declare_op(
    lambda x, ids: jax.ops.segment_sum(x, ids, 4),
    lambda g, x, ids: (g[ids], None),
    {**VECTOR_INPUTS, "ids": ints("n", max=3)},
)
masked_logsumexp = declare_op(
    lambda x: jax.nn.logsumexp(x), lambda g, x: g * jax.nn.softmax(x), {"x": floats("n", also=[-np.inf])}
)
squared_modulus = declare_op(
    lambda z: (z * z.conj()).real, lambda g, z: 2 * g * z.conj(), {"z": floats("n", dtype="complex64")}
)
double_precision = declare_op(
    lambda x: jnp.arctan(x) * x,
    lambda g, x: g * (jnp.arctan(x) + x / (1 + x * x)),
    {"x": floats("n", dtype="float64")},
)
half_precision = declare_op(
    lambda x, mask: jnp.where(mask, jnp.tanh(x), 0),
    lambda g, x, mask: (jnp.where(mask, g * (1 - jnp.tanh(x) ** 2), 0), None),
    {"x": floats("n", dtype=["float16", "bfloat16"]), "mask": bools("n")},
)
polar = declare_op(
    lambda x, y: {"r": jnp.hypot(x, y), "angle": jnp.arctan2(y, x), "side": y > 0},
    lambda g, x, y, *, out: (
        (g["r"] * x - g["angle"] * y / out["r"]) / out["r"],
        (g["r"] * y + g["angle"] * x / out["r"]) / out["r"],
    ),
    {"x": floats("n", min=0.01), "y": floats("n")},
)


def compute_dense_vjp(g, params, x, *, out):
    cotangent = g * (1 - out**2)
    return {"w": x.T @ cotangent, "b": cotangent.sum(0)}, cotangent @ params["w"].T


dense_layer = declare_op(
    lambda params, x: jnp.tanh(x @ params["w"] + params["b"]),
    compute_dense_vjp,
    {"params": like({"w": jnp.ones((3, 2)), "b": jnp.ones(2)}, min=-3, max=3), "x": floats("b 3", min=-3, max=3)},
)


def compute_discounted_sum(x, reverse=False):
    def add_term(total, value):
        total = 0.9 * total + value
        return total, total

    return lax.scan(add_term, jnp.zeros((), x.dtype), x, reverse=reverse)[1]


discounted_sum = declare_op(lambda x: compute_discounted_sum(x), lambda g, x: compute_discounted_sum(g, reverse=True))


def solve_kepler(mean_anomaly, eccentricity):
    def compute_residual(angle):
        return angle - eccentricity * jnp.sin(angle) - mean_anomaly

    def apply_newton_step(angle):
        return angle - compute_residual(angle) / (1 - eccentricity * jnp.cos(angle))

    return lax.while_loop(lambda angle: abs(compute_residual(angle)) > 1e-5, apply_newton_step, mean_anomaly)


def compute_kepler_vjp(g, mean_anomaly, eccentricity, *, out):
    adjoint = g / (1 - eccentricity * jnp.cos(out))
    return adjoint, adjoint * jnp.sin(out)


newton = declare_op(
    solve_kepler, compute_kepler_vjp, {"mean_anomaly": floats(min=-3, max=3), "eccentricity": floats(min=0, max=0.7)}
)


def solve_cubic(y):
    def bisect_interval(_, interval):
        low, high = interval
        midpoint = (low + high) / 2
        is_below_root = midpoint**3 + midpoint < y
        return jnp.where(is_below_root, midpoint, low), jnp.where(is_below_root, high, midpoint)

    return lax.fori_loop(0, 22, bisect_interval, (jnp.full_like(y, -5), jnp.full_like(y, 5)))[0]


bisection = declare_op(solve_cubic, lambda g, y, *, out: g / (3 * out**2 + 1), {"y": floats("n")})


def call_kernel(function, *arrays):
    def kernel(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1])).astype(jnp.float32)

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(arrays[0].shape, jnp.float32), interpret=True)(*arrays)


pallas_elu = declare_op(
    lambda x: call_kernel(lambda x: jnp.where(x > 0, x, jnp.expm1(x)), x),
    lambda g, x: call_kernel(lambda g, x: g * jnp.exp(jnp.minimum(x, 0)), g, x),
    dims={"n": [4, 16]},
)
host_float32_max = declare_op(
    lambda x: np.float32(x).max(), lambda g, x: g * (np.arange(len(x)) == np.float32(x).argmax()), host=True
)
host_brent = declare_op(
    lambda y: optimize.brentq(lambda t: t + np.sinh(t) - float(y), -10, 10, xtol=1e-6),
    lambda g, y, *, out: g / (1 + np.cosh(out)),
    {"y": floats()},
    host=True,
)
host_quadrature = declare_op(
    lambda a: integrate.quad(lambda t: np.exp(-float(a) * t * t), 0, 1)[0],
    lambda g, a: -g * integrate.quad(lambda t: t * t * np.exp(-float(a) * t * t), 0, 1)[0],
    {"a": floats(min=0, max=20)},
    host=True,
)
host_five_digits = declare_op(
    lambda x: np.array([float(f"{value:.5g}") for value in np.exp(np.sin(x))]),
    lambda g, x: g * np.exp(np.sin(x)) * np.cos(x),
    dims={"n": range(1, 5)},
    host=True,
)
