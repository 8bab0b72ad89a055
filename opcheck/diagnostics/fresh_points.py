"""Random points that played no part in finding or shrinking a failure, on which a diagnosis is confirmed."""

from dataclasses import replace

import numpy as np

from opcheck.execution.evaluation import BatchEvaluation
from opcheck.generation.signature import Points, Signature
from opcheck.generation.values import ORDINARY_CASE, generate_cases, is_allowed

_EXAMPLE_JITTER = 0.05  # Of an input's typical scale.


def draw_ordinary_points(signature: Signature, rng: np.random.Generator, point_count: int) -> Points:
    """Return points of the default distribution, which have no ties, zeros or other edge cases."""
    seed = [int(rng.integers(2**63))]
    return generate_cases(signature, seed, np.full(point_count, ORDINARY_CASE)).drop_indices()


def build_fresh_evaluation(evaluation: BatchEvaluation, row: int, point_count: int) -> BatchEvaluation | None:
    """Return a batch of at most `point_count` valid points at the signature of `evaluation`, or None if it has none."""
    rng = evaluation.batch.create_rng("fresh points")
    if evaluation.signature.choice is None:  # The domain is known only from examples, so stay near the one in `row`.
        points = _jitter_points(evaluation.batch.points[[row] * point_count], rng)
    else:
        points = draw_ordinary_points(evaluation.signature, rng, point_count)
    points, arguments = evaluation.instance.filter_valid_points(points)
    if not len(points):
        return None
    batch = replace(evaluation.batch, points=points, arguments=arguments, repeat_count=1)
    return BatchEvaluation(evaluation.instance, batch, evaluation, is_random_sample=False)


def _jitter_points(points: Points, rng: np.random.Generator) -> Points:
    parameters = list(points.parameters)
    for index in points.signature.wrt:
        leaf, array = points.signature.leaves[index], parameters[index]
        jittered = (array + _EXAMPLE_JITTER * leaf.typical_scale * rng.uniform(-1, 1, array.shape)).astype(leaf.dtype)
        parameters[index] = np.where(is_allowed(jittered, leaf), jittered, array)
    return Points(points.signature, parameters)
