"""Evaluating a program at inputs that are perturbed by their rounding errors, to estimate the error of its results."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched

import numpy as np

from opcheck.array_types import is_inexact, is_storage_format
from opcheck.execution.budget import compute_evaluation_budget
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.evaluator import Evaluator
from opcheck.execution.named_arrays import NamedArrays, Program, count_rows, map_arrays, select_rows
from opcheck.generation.signature import Leaf
from opcheck.ir.graph import get_max_eps
from opcheck.journal import UserCodeError
from opcheck.numerics.arrays import compute_finite_magnitudes, from_real_vectors, to_real_vectors
from opcheck.numerics.directions import draw_signed_weights
from opcheck.numerics.probes import MAX_CHUNK_ELEMENTS

PERTURBATION_COUNT = 8
_MAX_ELEMENTS = 2**24  # Over all pairs of opposite perturbations. They take a few seconds.
_MIN_PAIR_COUNT = PERTURBATION_COUNT // 2
_MIN_MAGNITUDE = 1e-12  # As a fraction of the input's unit. A zero has no rounding error of its own.


def evaluate_perturbed(
    evaluation: BatchEvaluation,
    program: Program,
    arguments: NamedArrays,
    perturbation_count: int = PERTURBATION_COUNT,
    rounding_model: Evaluator | None = None,
    max_eps: float = np.inf,
) -> Iterator[NamedArrays]:
    """Yield the results for each perturbation of `arguments`, until `program` raises at one.

    Each result also gets a random rounding error of `rounding_model`, which must take the same arguments.
    `max_eps` limits the relative size of a perturbation.
    """
    instance = evaluation.instance
    rng = evaluation.batch.create_rng("perturbations")
    row_count = count_rows(arguments)
    element_count = row_count * max(evaluation.signature.size, 1)
    affordable_pairs = compute_evaluation_budget(8 * row_count * instance.forward.seconds_per_point)
    pair_count = min(perturbation_count // 2, affordable_pairs, max(_MAX_ELEMENTS // element_count, _MIN_PAIR_COUNT))
    pairs_per_call = max(MAX_CHUNK_ELEMENTS // element_count, 1)

    for pair_indices in batched(range(pair_count), pairs_per_call):
        sample_count = 2 * len(pair_indices)
        originals = map_arrays(partial(_repeat_rows, sample_count), arguments)
        perturbed = originals | {
            leaf.name: _perturb_input(rng, leaf, arguments[leaf.name], pair_indices, max_eps)
            for leaf in evaluation.signature.leaves
            if is_inexact(arguments[leaf.name].dtype) and not is_storage_format(leaf.dtype)
        }
        is_invalid = ~instance.is_assumed(perturbed)
        for name, array in perturbed.items():
            array[is_invalid] = originals[name][is_invalid]
        try:
            results = program(perturbed)
            errors = rounding_model.sample_rounding_errors(perturbed, rng) if rounding_model else {}
        except UserCodeError:
            return
        results |= {name: results[name] + error for name, error in errors.items() if name in results}
        for start in range(0, sample_count * row_count, row_count):
            yield select_rows(results, slice(start, start + row_count))


def _repeat_rows(copy_count: int, array: np.ndarray) -> np.ndarray:
    return np.concatenate([array] * copy_count)


def _perturb_input(
    rng: np.random.Generator, leaf: Leaf, array: np.ndarray, pair_indices: Sequence[int], max_eps: float
) -> np.ndarray:
    """Return the concatenated perturbations of `array`: all elements up or random, and then their opposites."""
    values = to_real_vectors(array)
    signs = np.stack([draw_signed_weights(rng, values.shape) if i else np.ones_like(values) for i in pair_indices])
    scale = np.maximum(compute_finite_magnitudes(values), _MIN_MAGNITUDE * leaf.typical_scale)
    perturbed = values + np.concatenate([signs, -signs]) * min(get_max_eps([leaf.dtype]), max_eps) * scale
    flat_shape = (2 * len(pair_indices) * len(values), values.shape[1])
    if not leaf.via:
        # The bounds must hold for the nearest value of the input's dtype, which is what the op receives.
        rounded = to_real_vectors(from_real_vectors(perturbed.reshape(flat_shape), array).astype(leaf.dtype))
        is_in_bounds = (rounded >= leaf.low) & (rounded <= leaf.high)
        perturbed = np.where(is_in_bounds.reshape(perturbed.shape), perturbed, values)
    return from_real_vectors(perturbed.reshape(flat_shape), array)
