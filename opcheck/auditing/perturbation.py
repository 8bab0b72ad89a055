"""New points near the recorded ones. A rule may rely on the structure of its inputs, so that is preserved."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

_CONSTANT_NOISE = 0.1  # The change to an input that has one value everywhere: relative, or absolute at zero.
_STRUCTURE_TOLERANCE = 2e-2  # Relative. It allows for the rounding of a sum in bfloat16.
_MIN_ORDERED_SIZE = 4  # Fewer elements are often in order by chance.


def generate_perturbed_points(
    points: Sequence[Sequence[np.ndarray]], is_active: Sequence[bool], count: int, seed: int, strength: float
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Yield `count` new points, each with the index of the recorded point that it derives from.

    Active inputs are interpolated between two recorded points. At every other point, an input that has no structure
    then moves by the fraction `strength` towards random values in its observed range.
    """
    rng = np.random.default_rng(seed)
    columns = {i: _stack_values(column) for i, column in enumerate(zip(*points)) if is_active[i] and column[0].size}
    perturbers = {index: _choose_perturber(index, columns, strength) for index in columns}
    for point_index in range(count):
        base_index, other_index, weight = point_index // 2 % len(points), rng.integers(len(points)), rng.random()
        point = list(points[base_index])
        for index, values in columns.items():
            base = values[base_index]
            interpolated = base + weight * (values[other_index] - base)
            perturbed = perturbers[index](base, interpolated, rng, point_index % 2 == 0)
            point[index] = np.where(np.isfinite(perturbed), perturbed, base).astype(point[index].dtype)
        yield base_index, point


def find_projection(arrays: Sequence[np.ndarray]) -> tuple[str, Callable[[Any], Any]] | None:
    """Return the name of the kind of matrix that all `arrays` are, if any, and the linear projection on that kind."""
    values = _stack_values(arrays)
    if not _is_square(values) or is_constant(values):
        return None
    upper = np.triu(np.ones(values.shape[-2:], bool))
    projections: dict[str, Callable[[Any], Any]] = {
        "symmetric": lambda matrix: (matrix + matrix.mT.conj()) / 2,
        "upper triangular": lambda matrix: matrix * upper,
        "lower triangular": lambda matrix: matrix * upper.T,
    }
    tolerance = 1e-5 * np.abs(values).max()
    return next((item for item in projections.items() if np.abs(item[1](values) - values).max() <= tolerance), None)


def is_constant(values: np.ndarray) -> bool:
    return bool((values == values.flat[0]).all())


def _stack_values(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.stack(arrays).astype(complex if arrays[0].dtype.kind == "c" else float)


def _choose_perturber(index: int, columns: dict[int, np.ndarray], strength: float) -> Callable[..., np.ndarray]:
    values = columns[index]
    finite = values[np.isfinite(values)].real
    if not finite.size or _is_discrete(values) or _has_constant_rows(np.abs(values) ** 2):
        return lambda base, interpolated, rng, is_resampled: base
    if is_constant(values):  # A zero-initialized weight hides each term of the gradient that it multiplies.
        return lambda base, interpolated, rng, is_resampled: _add_noise(base, rng, is_signed=is_resampled)
    others = [other for other_index, other in columns.items() if other_index != index]
    if _has_convex_structure(values, others):
        return lambda base, interpolated, rng, is_resampled: interpolated

    def resample_values(base: Any, interpolated: Any, rng: np.random.Generator, is_resampled: bool) -> np.ndarray:
        target = rng.uniform(finite.min(), finite.max(), base.shape)
        return interpolated + is_resampled * strength * (target - interpolated.real)

    return resample_values


def _add_noise(base: np.ndarray, rng: np.random.Generator, is_signed: bool) -> np.ndarray:
    noise = _CONSTANT_NOISE * rng.uniform(-1 if is_signed else 0, 1, base.shape)
    return base * (1 - np.abs(noise)) if base.any() else noise


def _is_discrete(values: np.ndarray) -> bool:
    """Whether `values` look like a mask or one-hot labels."""
    return not is_constant(values) and bool(np.isin(values, (0, 1)).all())


def _is_square(values: np.ndarray) -> bool:
    return values.ndim > 2 and values.shape[-1] == values.shape[-2] > 1


def _has_constant_rows(values: np.ndarray) -> bool:
    """Whether the last axis sums to one, as probabilities and the squares of a unit vector do."""
    if values.ndim < 2 or values.shape[-1] < 2 or not values.any():
        return False
    return bool((np.abs(values.sum(-1) - 1) < _STRUCTURE_TOLERANCE).all())


def _has_convex_structure(values: np.ndarray, others: list[np.ndarray]) -> bool:
    """A square matrix may have to be positive definite or a contraction, and an array to lie below another."""
    if _is_square(values) or _has_constant_rows(values) or _has_constant_rows(np.exp(values)):
        return True
    is_ordered = (
        (values.real <= other.real).all() or (values.real >= other.real).all()
        for other in others
        if other.shape == values.shape and not is_constant(other) and _is_overlapping(values.real, other.real)
    )
    return values.size >= _MIN_ORDERED_SIZE and any(is_ordered)


def _is_overlapping(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(first.min() < second.max() and second.min() < first.max())
