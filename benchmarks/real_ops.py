"""Correct ops that are expensive to trace and compile, for the speed benchmark: solvers and recurrences."""

import diffrax
import jax
import jax.numpy as jnp
import lineax
import optimistix

import opcheck
from opcheck import floats

GRU_STEP_COUNT = 256
CHUNK_SIZE = 8


@opcheck.op(inputs={"y0": floats(2, min=0.5, max=2), "rates": floats(2, min=0.2, max=2)}, order=1)
def diffrax_ode(y0, rates):
    term = diffrax.ODETerm(lambda t, y, rates: rates * y * jnp.stack([1 - y[1], y[0] - 1]))
    controller = diffrax.PIDController(rtol=1e-5, atol=1e-5)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, y0, rates, stepsize_controller=controller).ys[-1]


@opcheck.op(inputs={"a": floats(3, min=0.5, max=4)}, order=1)
def optimistix_root(a):
    solver = optimistix.Newton(rtol=1e-5, atol=1e-5)
    return optimistix.root_find(lambda x, a: x**3 + x - a, solver, jnp.ones_like(a), a).value


@opcheck.op(inputs={"a": floats("n n", min=-1, max=1), "b": floats("n")}, dims={"n": 4}, order=1)
def lineax_solve(a, b):
    matrix = a @ a.T + jnp.eye(len(b), dtype=a.dtype)
    operator = lineax.MatrixLinearOperator(matrix, lineax.positive_semidefinite_tag)
    return lineax.linear_solve(operator, b, lineax.CG(rtol=1e-5, atol=1e-5)).value


@opcheck.op(inputs={"xs": floats((GRU_STEP_COUNT, 8)), "weights": floats((3, 16, 8), min=-0.3, max=0.3)})
def gru(xs, weights):
    def step(state, x):
        update, reset = jax.nn.sigmoid(jnp.concatenate([x, state]) @ weights[:2])
        candidate = jnp.tanh(jnp.concatenate([x, reset * state]) @ weights[2])
        state = (1 - update) * state + update * candidate
        return state, state

    return jax.lax.scan(step, jnp.zeros_like(xs[0]), xs)[1]


@opcheck.op(
    inputs={**dict.fromkeys("qkv", floats("t d", min=-1, max=1)), "beta": floats("t", min=0, max=0.2)},
    dims={"t": [16, 32], "d": [4, 8]},
)
def chunked_delta_rule(q, k, v, beta):
    def apply_chunk(state, chunk):
        q, k, v, beta = chunk
        interactions = jnp.tril(beta[:, None] * k @ k.T, -1)
        errors = beta[:, None] * (v - k @ state)
        updates = jax.scipy.linalg.solve_triangular(interactions, errors, lower=True, unit_diagonal=True)
        return state + k.T @ updates, q @ state + jnp.tril(q @ k.T) @ updates

    chunks = [array.reshape(-1, CHUNK_SIZE, *array.shape[1:]) for array in (q, k, v, beta)]
    return jax.lax.scan(apply_chunk, jnp.zeros((q.shape[1],) * 2, q.dtype), chunks)[1].reshape(v.shape)
