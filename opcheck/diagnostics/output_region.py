"""The region in which an op's outputs differ from those of its reference."""

import numpy as np

from opcheck.checks.result import Counterexample
from opcheck.diagnostics.region import add_regions, find_region
from opcheck.findings import Finding
from opcheck.numerics.arrays import compute_finite_magnitudes, promote_to_float64
from opcheck.numerics.precision import compute_rounding_tolerance


def add_output_regions(finding: Finding, failure: Counterexample) -> Finding:
    evaluation = failure.evaluation
    if failure.row is None or not (reference_outputs := evaluation.reference_outputs):
        return finding
    tolerance = max(evaluation.op.tolerance, compute_rounding_tolerance(evaluation.instance.forward.eps))
    regions = []
    for name, output in evaluation.outputs.items():
        actual, expected = (promote_to_float64(array[failure.row, ...]) for array in (output, reference_outputs[name]))
        max_error = tolerance * compute_finite_magnitudes(expected).max(initial=0)
        regions.append(find_region(name, np.isfinite(expected) & ~(np.abs(actual - expected) <= max_error)))
    return add_regions(finding, regions)
