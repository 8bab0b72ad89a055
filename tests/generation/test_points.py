import math

import numpy as np
import pytest
from helpers import VECTOR_INPUTS, declare_op
from hypothesis import strategies as st

import opcheck
from opcheck import floats, ints, static
from opcheck.generation.plan import Plan
from opcheck.generation.values import RECIPE_OPTION_COUNTS, sample_recipes
from opcheck.settings import Settings
from opcheck.verdict import check_op


def generate_first_blocks(op, seed=0):
    return [next(source.generate_blocks()) for source in Plan(op, seed, None).sources]


def test_signatures_cover_edge_shapes_and_every_static_value():
    op = opcheck.op(lambda x, mode: x, inputs={"x": floats("b n"), "mode": static("a", "b", "c")})
    sources = Plan(op, 0, None).sources
    shapes = {source.signature.leaves[0].shape for source in sources}
    assert len(shapes) >= 8
    assert sum(source.point_count for source in sources) >= 500
    assert {(1, 1), (4, 4)} <= shapes
    assert any(b == 1 < n for b, n in shapes)
    assert any(33 in shape for shape in shapes)
    assert {source.signature.slots[1].value for source in sources} == {"a", "b", "c"}


def test_the_seed_determines_the_points():
    op = opcheck.op(lambda x: x, inputs=VECTOR_INPUTS)

    def generate_bytes(seed):
        return [points.parameters[0].tobytes() for points in generate_first_blocks(op, seed)]

    assert generate_bytes(1) == generate_bytes(1) != generate_bytes(2)


def test_values_include_zeros_ties_and_bounds_but_no_subnormals():
    op = opcheck.op(lambda x: x, inputs={"x": floats(4, min=-2, max=3)})
    (x,) = generate_first_blocks(op)[0].parameters
    assert (x == 0).all(axis=1).any()
    assert np.isin([-2, 3], x).all()
    is_noninteger_tie = (x[:, 0] == x[:, 1]) & (x[:, 0] % 1 != 0)
    assert is_noninteger_tie.any()
    assert np.abs(x[x != 0]).min() >= np.finfo(np.float32).tiny
    assert not np.signbit(x[x == 0]).any()


@pytest.mark.parametrize("gradient_factor", [1, 2])
def test_an_op_is_never_called_outside_its_bounds(gradient_factor):
    calls = []

    def record_and_square(x, i):
        calls.append((x.min(), x.max(), i.max() - len(x)))
        return x * x

    inputs = {"x": floats("n", min=0.1, max=0.7), "i": ints(2, below="n")}
    op = declare_op(
        record_and_square, lambda g, x, i: (2 * gradient_factor * g * x, None), inputs, host=True, points=64
    )
    assert check_op(op, Settings()).ok == (gradient_factor == 1)
    minima, maxima, index_excesses = np.array(calls, float).T
    assert minima.min() >= 0.1
    assert maxima.max() <= 0.7
    assert index_excesses.max() < 0


def test_random_points_use_every_recipe():
    recipes = sample_recipes(np.random.default_rng(0), 50_000)
    assert len(np.unique(recipes, axis=0)) == math.prod(RECIPE_OPTION_COUNTS)


@pytest.mark.parametrize(
    ("shape", "dims", "expected_count"),
    [
        ("a b c", {}, 1),
        ("m n", {"m": [2, 4, 8], "n": [3, 5, 7]}, 3),
        ("m n", {"m": range(2, 65), "n": range(2, 33)}, 4),
    ],
)
def test_requirements_share_signatures(shape, dims, expected_count):
    op = opcheck.op(lambda x: x, inputs={"x": floats(shape)}, dims=dims)
    assert len(Plan(op, 0, 1).sources) == expected_count
    assert len(Plan(op, 0, None).sources) <= 12


def test_the_signature_digest_is_equal_in_every_process():
    op = opcheck.op(lambda x, mode, tags: x, inputs={"x": floats(2), "mode": static("a"), "tags": static({"p", "q"})})
    (source,) = Plan(op, 0, 8).sources
    assert source.signature.digest == 8018460733105671956


@pytest.mark.filterwarnings("error::hypothesis.errors.HypothesisWarning")
def test_planning_a_strategy_emits_no_warning():
    op = opcheck.op(lambda x: x, inputs=st.tuples(st.floats(0, 1)))
    assert sum(source.point_count for source in Plan(op, 0, 8).sources) == 8
