"""The distributions from which floating inputs are sampled. Axis 0 of `shape` indexes points."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from opcheck.generation.signature import Leaf

type Shape = tuple[int, ...]
type Distribution = Callable[[Generator, Shape, Leaf], np.ndarray]


def get_per_point_shape(shape: Shape) -> Shape:
    """Return the shape that has one element for each point and broadcasts to `shape`."""
    return (shape[0],) + (1,) * (len(shape) - 1)


def _get_center(leaf: Leaf) -> float:
    """Return the value within the bounds that is nearest to zero."""
    return min(max(0.0, leaf.low), leaf.high)


def _compute_min_scale(leaf: Leaf) -> float:
    """Small enough to expose a misplaced epsilon, and large enough that a square does not underflow."""
    return max(1e-6, float(jnp.finfo(leaf.dtype).tiny) ** 0.5 * 4)


def _sample_normal(rng: Generator, shape: Shape, leaf: Leaf, *, scale: float) -> np.ndarray:
    standard_deviation = leaf.typical_scale * max(scale, _compute_min_scale(leaf))
    return _get_center(leaf) + standard_deviation * rng.normal(size=shape)


def sample_uniform(rng: Generator, shape: Shape, leaf: Leaf) -> np.ndarray:
    fraction = rng.random(shape)
    return leaf.low * (1 - fraction) + leaf.high * fraction  # `high - low` could overflow.


def _sample_log_uniform(rng: Generator, shape: Shape, leaf: Leaf, *, scale_per_element: bool) -> np.ndarray:
    center = _get_center(leaf)
    min_scale = leaf.typical_scale * _compute_min_scale(leaf)
    max_scale = max(leaf.high - center, center - leaf.low, leaf.typical_scale)
    scale_shape = shape if scale_per_element else get_per_point_shape(shape)
    scale = np.exp(rng.uniform(np.log(min_scale), np.log(max_scale), scale_shape))
    magnitude = scale * rng.uniform(0.3, 1, shape)
    return center + magnitude * rng.choice([-1, 1], shape)


def _sample_one_sided(rng: Generator, shape: Shape, leaf: Leaf, *, sign: int) -> np.ndarray:
    return _get_center(leaf) + sign * leaf.typical_scale * rng.uniform(0.05, 2, shape)


def _sample_grid(rng: Generator, shape: Shape, leaf: Leaf, *, step: float) -> np.ndarray:
    return np.round(_get_center(leaf)) + step * rng.integers(-3, 4, shape)


def _sample_shifted_normal(rng: Generator, shape: Shape, leaf: Leaf) -> np.ndarray:
    mean = sample_uniform(rng, get_per_point_shape(shape), leaf)
    return mean + leaf.typical_scale * rng.normal(size=shape)


def _sample_near_bounds(rng: Generator, shape: Shape, leaf: Leaf) -> np.ndarray:
    distance = leaf.typical_scale * 10 ** rng.uniform(-4, -1, shape)
    return np.where(rng.random(shape) < 0.5, leaf.low + distance, leaf.high - distance)


# A recipe refers to an entry by index, and index 0 is the default. Reordering changes the points of every seed.
DISTRIBUTIONS: list[Distribution] = [
    *(partial(_sample_normal, scale=scale) for scale in (1, 3, 10, 0.1, 1e-2, 1e-4, 1e-6)),
    sample_uniform,
    partial(_sample_log_uniform, scale_per_element=False),
    partial(_sample_log_uniform, scale_per_element=True),
    partial(_sample_one_sided, sign=1),
    partial(_sample_one_sided, sign=-1),
    partial(_sample_grid, step=1),
    partial(_sample_grid, step=0.5),
    _sample_shifted_normal,
    _sample_near_bounds,
]
