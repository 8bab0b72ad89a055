"""A `jax.export` call is translated back into the function that was exported."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import get_finding
from jax import lax

import opcheck
from opcheck.ir.graph import Graph
from opcheck.ir.interpreter import JaxprInterpreter

pytestmark = pytest.mark.quick
MATRIX = np.random.default_rng(0).uniform(0.1, 0.9, (4, 6)).astype(np.float32)
INDICES = np.int32([3, 0, 3, 9])  # One is repeated, and one is out of bounds.
OPTIONS = {"inputs": {"x": opcheck.floats(3, min=-3, max=3)}, "checks": ["values", "gradient"], "points": 16}


def export_function(function, *types, **options):
    return jax.export.export(jax.jit(function), **options)(*types).call


def apply_elementwise(x):
    names = "abs acos asin asinh atan atanh cbrt ceil cos cosh erf exp expm1 floor log log1p logistic neg round rsqrt"
    names += " sign sin sinh sqrt tan tanh lgamma erfc"
    results = [getattr(lax, name)(x) for name in names.split()]
    return [
        *results,
        jnp.rint(5 * x),
        x % 0.3,
        x**x,
        jnp.arctan2(x, 1 - x),
        jnp.maximum(x, 0.5),
        jnp.clip(x, 0.3, 0.6),
    ]


def apply_loops(x):
    _, states = lax.scan(lambda state, row: (jnp.tanh(state + row),) * 2, x[0], x)
    return lax.cond(x[0, 0] > 0.5, jnp.sin, jnp.cos, states)


FUNCTIONS = {
    "elementwise": apply_elementwise,
    "layout": lambda x: jnp.pad(jnp.concatenate([x.T[::-2], x.reshape(6, 4)]), ((1, 2), (0, 1))),
    "reductions": lambda x: (x.sum(0), x.max(1), x.prod(), jnp.cumsum(x, 1), x[0, x[1].argmax()]),
    "products": lambda x: (x @ x.T, jnp.einsum("bi,bj->bij", x, x)),
    "convolution": lambda x: lax.conv_general_dilated(
        x[None], x.reshape(4, 2, 3), [2], [(1, 2)], feature_group_count=2
    ),
    "indexing": lambda x: (x[INDICES], x.at[INDICES].add(x), x.at[INDICES[:2]].set(x[:2]), x.at[INDICES].max(x)),
    "sorting": lambda x: (jnp.sort(x, 0), lax.top_k(x, 2)[0], lax.sort((x.round(), x, -x), num_keys=2)[2]),
    "total order": lambda x: x * jnp.searchsorted(jnp.arange(4.0), jnp.log(x - 0.5), method="compare_all"),
    "loops": apply_loops,
    "bfloat16": lambda x: (x.astype(jnp.bfloat16) * 3.1) * np.array([True, False] * 3),
    "random": lambda x: x * jax.random.normal(jax.random.key(0), x.shape),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_translation_matches_the_module(name):
    call = export_function(FUNCTIONS[name], MATRIX)

    def compute_results(x):
        outputs, pull_back = jax.vjp(call, x)
        return jax.tree.leaves((outputs, pull_back(outputs)))

    graph = Graph(compute_results, [MATRIX])
    assert graph.is_promotable
    actual = jax.jit(lambda x: JaxprInterpreter().evaluate_jaxpr(graph.jaxpr, x))(MATRIX)
    for left, right in zip(actual, jax.jit(graph)(MATRIX), strict=True):
        np.testing.assert_allclose(np.float32(left), np.float32(right), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "function", [lambda x: jnp.linalg.cholesky(x @ x.T), lambda x: x.at[INDICES].apply(lambda value: 2 * value)]
)
def test_module_with_an_unknown_operation_stays_opaque(function):
    call = export_function(function, MATRIX)
    assert not Graph(lambda x: [call(x)], [MATRIX]).is_promotable


@pytest.mark.parametrize(("shape", "platforms"), [("3", None), ("n", ["cuda", "cpu"]), ("3", ["tpu"])])
def test_small_error_in_an_exported_rule_is_found(shape, platforms):
    def export_sine(scale):
        sine = jax.custom_vjp(lambda x, count: count * jnp.sin(x) + jax.random.uniform(jax.random.key(0), x.shape))
        sine.defvjp(lambda x, count: (sine(x, count), x), lambda x, g: (2 * scale * g * jnp.cos(x), None))
        x_type = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
        call = export_function(sine, x_type, np.int32(2), platforms=platforms)
        return lambda x: call(x, np.int32(2))

    assert opcheck.check(export_sine(1), **OPTIONS).resolution <= 1e-6
    assert get_finding(export_sine(1.0001), **OPTIONS).kind == "BadGradient"
