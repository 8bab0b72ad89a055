"""A solver passes if it is as accurate as its own tolerance, and fails if a term is missing."""

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
from helpers import declare_op, get_finding

import opcheck
from opcheck import floats
from opcheck.ir.graph import Graph
from opcheck.ir.mechanisms import Mechanism, find_mechanisms
from opcheck.ir.solver_tolerance import find_solver_tolerance

GRADIENT = {"checks": "gradient", "points": 64}


def iterate_map(step, z, tolerance):
    return jax.lax.while_loop(lambda z: jnp.abs(step(z) - z).max() > tolerance, step, z)


def iterate_on_host(step, z, tolerance):
    while np.abs(step(z) - z).max() > tolerance:
        z = step(z)
    return z


def declare_equilibrium(factor=1.0, has_adjoint=True, host=False):
    """Return z = tanh(z / 2 + x), with an adjoint solve that is 100 times looser than the forward's."""
    xp, iterate = (np, iterate_on_host) if host else (jnp, iterate_map)

    def compute_gradient(g, x, out):
        slope = 1 - out**2
        adjoint = iterate(lambda u: g + slope * u / 2, g, 1e-4 * xp.abs(g).max()) if has_adjoint else g
        return factor * slope * adjoint

    solve = lambda x: iterate(lambda z: xp.tanh(z / 2 + x), 0 * x, 1e-6)
    return declare_op(solve, compute_gradient, {"x": floats(2, min=-2, max=2)}, host=host)


@pytest.mark.parametrize("host", [False, True])
def test_loose_adjoint_solve_passes_and_missing_one_fails(host):
    assert opcheck.check(declare_equilibrium(host=host), **GRADIENT).resolution < 0.05
    assert get_finding(declare_equilibrium(has_adjoint=False, host=host), **GRADIENT).kind == "BadGradient"


def test_solver_error_does_not_excuse_a_constant_factor():
    assert get_finding(declare_equilibrium(factor=1.002), **GRADIENT).kind == "BadGradient"


def integrate_decay(y, rate, tolerance=1e-3):
    def take_step(state, _):
        t, y, step = state
        step = jnp.minimum(step, 1 - t)
        correction = step**2 * rate**2 * y / 2
        error = jax.lax.stop_gradient(jnp.abs(correction) / (tolerance + tolerance * jnp.abs(y)))
        t, y = jax.tree.map(
            lambda new, old: jnp.where(error <= 1, new, old), (t + step, y - step * rate * y + correction), (t, y)
        )
        return (t, y, step * jnp.clip(0.9 / jnp.sqrt(error + 1e-10), 0.2, 5)), None

    return jax.lax.scan(take_step, (0 * y, y, 0.05 + 0 * y), length=64)[0][1]


def test_adaptive_step_size_passes_without_an_option():
    inputs = {"y": floats(min=0.5, max=2), "rate": floats(min=0.2, max=2)}
    assert opcheck.check(lambda y, rate: integrate_decay(y, rate), inputs=inputs, **GRADIENT).resolution < 0.2


@pytest.mark.parametrize("factor", [1, 1.01])
def test_rule_inside_a_noisy_solve_is_checked_by_itself(factor):
    @jax.custom_jvp
    def activate(x):
        return jnp.tanh(x)

    activate.defjvps(lambda tangent, out, x: factor * tangent * (1 - out**2))
    inputs = {"y": floats(min=0.5, max=2), "rate": floats(min=0.2, max=2)}
    op = opcheck.op(lambda y, rate: integrate_decay(y, 2 * activate(rate)), inputs=inputs)
    if factor == 1:
        assert opcheck.check(op, **GRADIENT).resolution > 0.01
    else:
        assert get_finding(op, **GRADIENT).reason.startswith("activate")


def integrate_with_fixed_step(y):
    return jax.lax.scan(lambda y, _: (jnp.where(y - 0.01 * y > 0, y - 0.01 * y, 0), None), y, length=8)[0]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda y: iterate_map(lambda z: z - 0.01 * (z - y), y, 1e-5), (1e-5, False)),
        (lambda y: integrate_decay(y, y), (1e-3, True)),
        (lambda y: jax.scipy.sparse.linalg.cg(lambda v: 2 * v, y[None], tol=1e-4)[0], (1e-4, False)),
        (integrate_with_fixed_step, (0, False)),
        (lambda y: jax.lax.fori_loop(0, 3, lambda _, z: jax.nn.leaky_relu(z / 0.01), y), (0, False)),
        (lambda y: jax.lax.fori_loop(0, 3, lambda _, z: z + jnp.where(z / 0.01 > 1, 2 * z, z * z), y), (0, False)),
        (lambda y: y > 1e-3, (0, False)),
    ],
)
def test_tolerance_is_read_from_the_jaxpr(function, expected):
    assert find_solver_tolerance(jax.make_jaxpr(function)(jnp.float32(1))) == pytest.approx(expected)


def test_loop_that_diverges_near_the_example_passes():
    solve = lambda a: iterate_map(lambda z: a * jnp.cos(z), 0 * a, 1e-6)
    op = declare_op(solve, lambda g, a, out: g * jnp.cos(out) / (1 + a * jnp.sin(out)), None, examples=[(1.2,)])
    assert opcheck.check(op, checks="gradient").resolution < 0.01


def test_exact_rule_of_an_approximating_forward_passes():
    def approximate_exp(x):
        if x.dtype == jnp.float64:
            return jnp.exp(x)
        return 1 + x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4)))

    def declare_exp(factor):
        return declare_op(approximate_exp, lambda g, x: factor * g * jnp.exp(x), {"x": floats(min=-0.3, max=0.3)})

    assert opcheck.check(declare_exp(1), **GRADIENT).status == "passed"
    assert get_finding(declare_exp(1.01), **GRADIENT).kind == "BadGradient"


@pytest.mark.parametrize("has_kinks", [True, False])
def test_rule_at_a_bound_may_describe_the_other_side_only_if_the_op_has_kinks(has_kinks):
    forward = (lambda x: np.abs(np.sin(np.pi * x))) if has_kinks else (lambda x: np.sin(np.pi * x))

    def compute_gradient(g, x):
        sign = np.sign(np.sin(np.pi * x)) if has_kinks else 1
        return g * np.pi * np.cos(np.pi * x) * sign * (x > 0)

    op = declare_op(forward, compute_gradient, {"x": floats(8, min=0, max=3.5)}, host=True)
    if has_kinks:
        assert opcheck.check(op, **GRADIENT).status == "passed"
    else:
        assert get_finding(op, **GRADIENT).kind == "BadGradient"


def test_long_float32_sum_of_equal_terms_in_a_host_rule_passes():
    def declare_scaling(factor):
        forward = lambda s, x: np.float32(s) * np.float32(x)
        rule = lambda g, s, x: (factor * np.cumsum(np.float32(g) * np.float32(x))[-1], None)
        inputs = {"s": floats(), "x": floats(4096, min=0.1, max=0.7)}
        return declare_op(forward, rule, inputs, host=True, wrt=["s"])

    assert opcheck.check(declare_scaling(1), checks="gradient").status == "passed"
    assert get_finding(declare_scaling(1.0001), checks="gradient").kind == "BadGradient"


def sample_below(key, limit):
    """Return a uniform sample from 0 to `limit`, which is at most 4."""

    def draw_again(state):
        key, subkey = jax.random.split(state[0])
        return key, jax.random.uniform(subkey, maxval=4)

    return jax.lax.while_loop(lambda state: state[1] >= limit, draw_again, (key, jnp.float32(4)))[1]


def test_rejection_sampler_is_checked_in_the_mean_over_keys():
    def declare_sampler(factor):
        rule = lambda g, key, limit, out: (None, factor * g * out / limit)
        return declare_op(sample_below, rule, None, examples=[(jax.random.key(0), 3.0)])

    assert "Only its mean over key" in opcheck.check(declare_sampler(1), checks="gradient").notes[0]
    assert "biased" in get_finding(declare_sampler(2), checks="gradient").message
    fixed_key_sampler = lambda limit: declare_sampler(1)(jax.random.key(0), limit)
    assert "Make its key an input" in get_finding(fixed_key_sampler, 3.0, checks="gradient").message


def test_tolerance_is_read_inside_a_lineax_solve():
    def solve(matrix, b):
        operator = lineax.MatrixLinearOperator(matrix, lineax.positive_semidefinite_tag)
        return lineax.linear_solve(operator, b, lineax.CG(rtol=1e-3, atol=1e-3)).value

    graph = Graph(lambda *inputs: [solve(*inputs)], [jnp.eye(2), jnp.ones(2)])
    assert find_solver_tolerance(graph.jaxpr).value == pytest.approx(1e-3)
    # Equinox derives the eager and batching rules, so those uses need no compile.
    assert not find_mechanisms(graph) & (Mechanism.OPAQUE_PRIMITIVE | Mechanism.FOREIGN_CODE | Mechanism.CALLBACK)
    assert find_mechanisms(graph) & Mechanism.PRIMITIVE


def test_noise_in_a_loop_with_a_fixed_trip_count_is_checked_at_each_key():
    def add_noise(x, key):
        def step(state):
            index, value = state
            return index + 1, value * (1 + 0.1 * jax.random.normal(jax.random.fold_in(key, index)))

        return jax.lax.while_loop(lambda state: state[0] < 3, step, (0, x))[1]

    # This rule has the right mean over keys, but it draws other noise than the forward does.
    rule = lambda g, x, key: (add_noise(g, jax.random.fold_in(key, 9)), None)
    op = declare_op(add_noise, rule, None, examples=[(2.0, jax.random.key(0))])
    assert get_finding(op, checks="gradient").message == "The gradient for x is wrong."
