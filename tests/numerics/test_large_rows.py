"""Rows above `_BLOCK_SIZE` are processed without copies, and must give the results that small rows do."""

import tracemalloc

import numpy as np
import pytest

from opcheck.numerics import arrays
from opcheck.numerics.comparison import compute_max_errors
from opcheck.numerics.directions import InputRange, compute_direction_weight, draw_dense_direction
from opcheck.numerics.probes import step_inputs

X, Y = np.random.default_rng(0).uniform(-1, 1, (2, 3, 8 * arrays._BLOCK_SIZE + 5))
X_FLOAT32 = X.astype(np.float32)
REDUCTIONS = [
    lambda: arrays.compute_row_dots(X_FLOAT32, Y),
    lambda: arrays.compute_max_magnitudes(X_FLOAT32),
    lambda: compute_max_errors([X_FLOAT32], [Y]),
    lambda: compute_direction_weight(X),
]
TRANSFORMS = [
    lambda: draw_dense_direction(np.random.default_rng(1), X, InputRange(-1, 1)),
    lambda: step_inputs([X], {0: Y}, np.arange(3.0))[0],
]


@pytest.mark.parametrize("compute_result", [*REDUCTIONS, *TRANSFORMS])
def test_blocks_give_the_result_of_whole_rows(monkeypatch, compute_result):
    actual = compute_result()
    monkeypatch.setattr(arrays, "_BLOCK_SIZE", np.inf)
    np.testing.assert_allclose(actual, compute_result(), rtol=1e-10)


@pytest.mark.parametrize("compute_result", REDUCTIONS)
def test_a_reduction_allocates_no_copy(compute_result):
    tracemalloc.start()
    compute_result()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < X.nbytes / 2


@pytest.mark.parametrize(("rows", "is_view"), [([1, 1], True), ([1, 2], True), ([2, 0], False), ([False] * 3, False)])
def test_consecutive_or_repeated_rows_are_views(rows, is_view):
    (actual,) = arrays.take_rows([X], np.array(rows))
    assert np.array_equal(actual, X[rows])
    assert np.shares_memory(actual, X) == is_view
