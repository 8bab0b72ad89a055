"""NumPy must compute what XLA computes, also at zeros, infinities and NaNs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from opcheck.execution.promoted_program import build_promoted_function
from opcheck.ir import numpy_primitives
from opcheck.ir.graph import Graph
from opcheck.ir.numpy_program import build_numpy_program

pytestmark = pytest.mark.quick
UNARY_NAMES = """abs atan cos cosh erf erfc exp expm1 is_finite log log1p logistic neg rsqrt sign sin sinh sqrt square
stop_gradient tan tanh""".split()
BINARY_NAMES = "add atan2 div eq ge gt le lt max min mul ne pow sub".split()


def apply_every_primitive(x, y, count):
    results = [getattr(lax, name)(x) for name in UNARY_NAMES] + [getattr(lax, name)(x, y) for name in BINARY_NAMES]
    is_above, is_positive = x > y, x > 0
    return [
        *results,
        *(is_above & is_positive, is_above | ~is_positive, jnp.where(is_above, x, 2.5), lax.clamp(-1.0, x, y)),
        *(x**3, x**-2, x * count, jnp.maximum(count - 1, 0), x + is_above, jnp.array(x), x + np.float32([1, 2, 3])),
        *(x.sum(), x.sum(0), x.max(1), x.min(), x.T, x.reshape(3, 2), x[:1, ::2], x[0], x[:, None] * y),
        *(x @ y.T, jnp.einsum("ij,ij->i", x, y), jnp.einsum("ij,ik->kij", x, y), x @ np.ones(3, "float32")),
        *(jnp.arange(3) * x, jnp.concatenate([x, jnp.ones((1, 3))]), jnp.ones(2), jax.scipy.special.ndtr(x)),
        lax.bitcast_convert_type(lax.bitcast_convert_type(x, "int32") & -4096, "float32"),
        lax.polynomial(x, [1.0, y, 3.0]) if hasattr(lax, "polynomial") else x,  # It is new in JAX 0.12.
        *(count * 3, lax.sign(count), lax.div(-7, count), lax.rem(-7, count), count // 2, count.astype(bool)),
        *(lax.div(np.uint8(7), count.astype("uint8")), is_above.astype("int32")),
        jax.grad(lambda x: (jnp.tanh(x) * x).sum())(x),
    ]


@pytest.mark.parametrize("is_promoted", [True, False])
def test_every_primitive_matches_xla(is_promoted):
    rng = np.random.default_rng(0)
    x, y = rng.choice(np.float32([0, 1, -1, 2, 0.3, -4.7, np.inf, -np.inf, np.nan]), (2, 64, 2, 3))
    x[::2], y[::2] = rng.normal(size=(2, 32, 2, 3))
    arrays = [x, y, rng.integers(-3, 4, 64).astype("int32")]
    graph = Graph(apply_every_primitive, [array[0] for array in arrays])
    translated = {*numpy_primitives._ELEMENTWISE, *numpy_primitives._FLOATING_ELEMENTWISE}
    assert translated - graph.primitives <= (
        set() if hasattr(lax, "polynomial") else {"one_minus_square", "polynomial"}
    )

    if is_promoted:
        arrays[:2] = x.astype(float), y.astype(float)
    with jax.enable_x64(is_promoted):
        expected = jax.jit(build_promoted_function([graph]) if is_promoted else jax.vmap(graph))(*arrays)
    actual = build_numpy_program([graph], is_promoted).evaluate_batch(*arrays)
    tolerance = 1e-13 if is_promoted else 1e-5
    for index, (actual_array, expected_array) in enumerate(zip(actual, expected, strict=True)):
        np.testing.assert_allclose(actual_array, expected_array, tolerance, tolerance, err_msg=str(index), strict=True)


@pytest.mark.parametrize(
    "function",
    [
        jnp.sort,
        lambda x: x.astype(int),
        lambda x: x * 1j,
        lambda x: lax.rem(x, 0.3),
        lambda x: x[:0],
        lambda x: lax.scan(lambda carry, term: (carry + term, None), 0.0, x)[0],
        lambda x: jnp.where(jnp.arange(3.0) * 0.1 < 0.2, x, 0),
    ],
)
def test_other_graphs_are_left_to_xla(function):
    assert build_numpy_program([Graph(lambda x: [function(x)], [np.zeros(3, "float32")])], is_promoted=True) is None
