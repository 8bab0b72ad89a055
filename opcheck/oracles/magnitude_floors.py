"""The magnitude below which a result's error is measured relative to the op's typical result, not its own."""

from collections.abc import Iterable

import numpy as np

from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.named_arrays import NamedArrays, get_gradient_name, get_tangent_name
from opcheck.generation.signature import Leaf
from opcheck.numerics.arrays import compute_joint_max_magnitudes, compute_max_magnitudes
from opcheck.numerics.precision import FLOAT32_EPS

# A gradient counts as zero below these fractions of the slope that would change an output by its own magnitude.
FLOAT64_ZERO_GRADIENT = 1e-12  # A few thousand roundings in float64.
_NATIVE_ZERO_GRADIENT = 5e-7  # A few roundings in float32.
MIN_FLOAT32_MAGNITUDE = 2.0**-126 / FLOAT32_EPS  # One rounding of it is the smallest normal number.
CANCELED_GRADIENT = 1e-14  # A few dozen roundings in float64: its terms cancel exactly, as those of x / |x| do.


def compute_magnitude_floors(evaluation: BatchEvaluation, names: Iterable[str], is_float64: bool) -> NamedArrays:
    """Return the floor at each point, for each output, tangent or gradient in `names`."""
    leaves = {get_gradient_name(leaf.name): leaf for leaf in evaluation.signature.leaves}
    output_magnitudes = evaluation.calibration.output_magnitudes
    magnitudes = {get_tangent_name(name): magnitude for name, magnitude in output_magnitudes.items()}
    magnitudes |= output_magnitudes
    floors = {}
    for name in names:
        if name in magnitudes:
            floors[name] = np.full(len(evaluation.batch), magnitudes[name])
        else:
            floors[name] = _compute_gradient_floor(evaluation, leaves[name], is_float64)
    if not is_float64 and evaluation.instance.forward.eps >= FLOAT32_EPS:
        # A subnormal intermediate has lost digits on a GPU, and is zero on a CPU. A cotangent then scales that error.
        cotangents = evaluation.cotangents.values()
        scale = np.maximum(compute_joint_max_magnitudes(cotangents), 1) if evaluation.instance.vjp else 1
        floors = {name: np.maximum(floor, scale * MIN_FLOAT32_MAGNITUDE) for name, floor in floors.items()}
    return frozendict(floors)


def _compute_gradient_floor(evaluation: BatchEvaluation, leaf: Leaf, is_float64: bool) -> np.ndarray:
    cotangent_magnitude = compute_joint_max_magnitudes(evaluation.cotangents.values())
    typical_slope = evaluation.calibration.gradient_magnitudes[leaf.name]

    # A gradient that is mathematically zero has rounding errors on the scale of the outputs.
    natural_slope = max(evaluation.calibration.output_magnitudes.values()) / leaf.typical_scale
    zero_threshold = FLOAT64_ZERO_GRADIENT if is_float64 else _NATIVE_ZERO_GRADIENT
    is_typically_zero = typical_slope < zero_threshold * natural_slope
    floor = cotangent_magnitude * (natural_slope if is_typically_zero else typical_slope)
    if is_float64:
        return floor

    gradient_magnitude = compute_max_magnitudes(evaluation.precise_results[get_gradient_name(leaf.name)])
    input_magnitude = compute_max_magnitudes(evaluation.arguments[leaf.name])
    local_scale = cotangent_magnitude * compute_joint_max_magnitudes(evaluation.outputs.values()) / input_magnitude
    is_canceled = np.isfinite(local_scale) & (gradient_magnitude < CANCELED_GRADIENT * local_scale)
    return np.where(is_canceled, np.maximum(floor, local_scale), floor)
