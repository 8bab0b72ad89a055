import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

import opcheck
from opcheck import bools, floats, ints, keys, static
from opcheck.generation.drawing import draw_examples

SETTINGS = settings(database=None, deadline=None, derandomize=True, max_examples=100)


def test_arguments_follow_the_descriptions():
    inputs = {
        "x": floats("b n", min=0.1, max=2, dtype=["float32", "bfloat16", "complex64"], also=[-1]),
        "index": ints("b", below="n"),
        "mask": bools(),
        "key": keys(),
        "mode": static("sum", "mean"),
    }
    op = opcheck.op(lambda *_: 0, inputs=inputs, dims={"n": range(2, 50)}, assume=lambda x, *_: len(x) != 2)
    seen = set()

    @SETTINGS
    @given(op.strategy())
    def check_arguments(arguments):
        x, index, mask, key, mode = arguments
        real = x.real.astype(float)
        assert len(x) != 2 and 2 <= x.shape[1] < 50
        assert (((real >= 0.1) & (real <= 2)) | (real == -1)).all()
        assert index.shape == (len(x),) and 0 <= index.min() <= index.max() < x.shape[1]
        assert mask.dtype == bool
        assert jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        seen.update([mode, x.dtype.name, *real[real == -1]])

    check_arguments()
    assert seen == {"sum", "mean", "float32", "bfloat16", "complex64", -1}


def test_via_is_applied_to_draws_and_drawn_examples():
    inputs = {"p": floats(3, via=jax.nn.softmax)}
    op = opcheck.op(lambda p: p, inputs=inputs, examples=[(opcheck.drawn([1.0, 2.0, 3.0]),)])
    assert [p.sum() for (p,) in draw_examples(op.strategy(), 0, 20)] == pytest.approx([1] * 20, rel=1e-5)


def test_a_counterexample_shrinks():
    op = opcheck.op(lambda *_: 0, inputs={"x": floats("b n"), "mode": static("a", "b", "c")})
    x, mode = find(op.strategy(), lambda args: args[0].shape[1] >= 3 and args[0].any(), settings=SETTINGS)
    assert (x.shape, mode) == ((1, 3), "a")
    assert np.count_nonzero(x) == 1
    assert (x == x.round(1)).all()


@pytest.mark.parametrize(
    "options", [{"inputs": st.tuples(st.sampled_from([1.0, 2.0, 3.0]))}, {"examples": [(1.0,), (2.0,), (3.0,)]}]
)
def test_a_declared_strategy_or_examples_are_filtered_by_assume(options):
    op = opcheck.op(jnp.sin, assume=lambda x: x > 1, **options)
    assert set(draw_examples(op.strategy(), 0, 20)) == {(2.0,), (3.0,)}
