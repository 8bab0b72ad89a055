"""Random cotangents, which reduce a function's outputs to a scalar."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opcheck.numerics.arrays import Arrays, from_real_vectors
from opcheck.numerics.directions import draw_signed_weights

# A rule must be linear in its cotangent. Several scales expose one that clips it or applies a threshold.
_COMMON_SCALES = (1, 1, 1, 1, 4)
_DEFAULT_EXTREME_SCALES = (5, 0.125)


def draw_cotangents(
    rng: np.random.Generator,
    row_count: int,
    output_types: Sequence[Any],
    extreme_scales: tuple[float, float] = _DEFAULT_EXTREME_SCALES,
) -> Arrays:
    """Draw a batch of cotangents for each of `output_types`, which have a `shape`, a `size` and a `dtype`.

    Each row has one style for all outputs: dense at one of several scales, all ones (as from a sum), or one-hot (as
    from a row of the Jacobian).
    """
    dense_scales = [*_COMMON_SCALES, *extreme_scales]
    all_ones_style = len(dense_scales)
    one_hot_style = all_ones_style + 1
    scale_by_style = np.array([*dense_scales, 1, 1])
    styles = rng.integers(len(scale_by_style), size=row_count)
    if row_count == 1:  # A single row must test every output element, so it is dense.
        styles[:] = 0
    is_one_hot = styles == one_hot_style

    batches = []
    for output_type in output_types:
        vector_size = 2 * output_type.size if output_type.dtype.kind == "c" else output_type.size
        vectors = draw_signed_weights(rng, (row_count, vector_size))
        vectors *= scale_by_style[styles, None]
        vectors[styles == all_ones_style] = 1
        hot_indices = rng.integers(vector_size, size=(is_one_hot.sum(), 1))
        vectors[is_one_hot] *= np.arange(vector_size) == hot_indices
        template = np.empty((0, *output_type.shape), output_type.dtype)
        batches.append(from_real_vectors(vectors, template))
    return batches
