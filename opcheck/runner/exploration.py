"""`--explore`: a Hypothesis search for a counterexample, guided by the largest mismatch in a gradient.

A point is nearly free and a call is not, so each Hypothesis example is a region, from which a batch is drawn.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count

import hypothesis
import numpy as np
from hypothesis import strategies as st

from opcheck.execution.batch import Batch, Depth
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.generation.drawing import search_counterexample
from opcheck.generation.plan import Plan
from opcheck.generation.signature import Leaf, Points
from opcheck.generation.values import round_within_bounds
from opcheck.journal import UserCodeError
from opcheck.numerics.arrays import compute_max_magnitudes, promote_to_float64
from opcheck.oracles.derivative_comparison import DerivativeComparison
from opcheck.oracles.problem import build_problem

_POINTS_PER_REGION = 128
_EXAMPLES_PER_SEARCH = 200  # Hypothesis draws half of them at random, and then climbs from the best one.
_CENTER_COUNT = 2**12  # Evenly spaced between an input's bounds.
_MAX_HALVINGS = 16  # Of a region's width.
_FIRST_STREAM = 2**16  # Above the random streams of the fixed points and of shrinking.


class _SearchEnded(BaseException):
    """Hypothesis neither catches nor shrinks it."""


@dataclass(frozen=True)
class _Interval:
    center_index: int
    halving_count: int


def explore_signatures(
    plan: Plan, calibrations: Sequence[BatchEvaluation], seconds: float, has_failure: Callable[[BatchEvaluation], bool]
) -> int:
    """Pass batches to `has_failure` for `seconds`, or until it returns true. Return the number of points.

    `calibrations` holds the first batch of each signature to search, whose programs are already compiled.
    """
    deadline = time.monotonic() + seconds
    point_count = 0

    def evaluate_region(stream: int, region: tuple[int, tuple[_Interval | None, ...]]) -> None:
        nonlocal point_count
        if time.monotonic() > deadline:
            raise _SearchEnded
        signature_index, intervals = region
        if evaluation := _draw_batch(plan, calibrations[signature_index], intervals, stream):
            point_count += len(evaluation.batch)
            if has_failure(evaluation):
                raise _SearchEnded
            hypothesis.target(_measure_largest_mismatch(evaluation))

    intervals = st.builds(_Interval, st.integers(0, _CENTER_COUNT), st.integers(0, _MAX_HALVINGS))
    input_count = max(len(evaluation.signature.leaves) for evaluation in calibrations)
    regions = st.tuples(st.integers(0, len(calibrations) - 1), st.tuples(*[intervals | st.none()] * input_count))
    with suppress(_SearchEnded):
        for stream in count(_FIRST_STREAM):  # Fixed in each search, so that a score changes only with its region.
            search_counterexample(regions, plan.seed + stream, _EXAMPLES_PER_SEARCH, partial(evaluate_region, stream))
    return point_count


def _draw_batch(
    plan: Plan, calibration: BatchEvaluation, intervals: Sequence[_Interval | None], stream: int
) -> BatchEvaluation | None:
    """Draw points as usual, and map each floating input that has an interval into it."""
    instance, signature = calibration.instance, calibration.signature
    instance.record_signature()
    points = plan.create_source(signature, _POINTS_PER_REGION, stream).generate_first_points(_POINTS_PER_REGION)
    parameters = list(map(_map_into_interval, points.parameters, signature.leaves, intervals))
    points, arguments = instance.filter_valid_points(Points(signature, parameters))
    if not len(points):
        return None
    batch = Batch(points, arguments, (plan.seed, signature.digest, stream), Depth.STANDARD, has_new_graph=False)
    return BatchEvaluation(instance, batch, calibration)


def _map_into_interval(array: np.ndarray, leaf: Leaf, interval: _Interval | None) -> np.ndarray:
    if interval is None or not leaf.is_floating or leaf.dtype.kind == "c":
        return array
    values = np.nan_to_num(promote_to_float64(array), posinf=0, neginf=0)
    magnitudes = np.maximum(compute_max_magnitudes(values), leaf.typical_scale).reshape(-1, *[1] * len(leaf.shape))
    width = leaf.high - leaf.low
    center = leaf.low + width * interval.center_index / _CENTER_COUNT
    return round_within_bounds(center + values / magnitudes * width / 2**interval.halving_count, leaf)


def _measure_largest_mismatch(evaluation: BatchEvaluation) -> float:
    """Return the largest difference from finite differences, as a fraction of the difference that is a finding."""
    instance = evaluation.instance
    ratios = [np.zeros(1)]
    with suppress(UserCodeError):  # With the gradient check deselected, a rule that raises is no finding.
        for derivative in instance.derivatives if evaluation.in_domain.any() and not instance.surrogate else ():
            problem = build_problem(evaluation, order=1, is_reverse=derivative.is_reverse)
            for result in DerivativeComparison(problem).compare_inputs():
                verdicts = result.verdicts
                mismatches = np.abs(verdicts.rule_derivative - verdicts.oracle_derivative)
                ratios.append(mismatches / verdicts.min_detectable_error)
    return float(np.nan_to_num(np.concatenate(ratios), posinf=0).max())
