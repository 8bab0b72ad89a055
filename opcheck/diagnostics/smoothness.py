"""Detecting the points at which an op has a kink or a jump, from its values alone.

The second difference `f(x + h) - 2 f(x) + f(x - h)` is proportional to `h**2` where `f` is smooth, to `h` at a kink,
and constant at a jump. Its ratio at two steps therefore separates these cases, whatever the scale of `f`.
"""

import numpy as np

from opcheck.execution.evaluation import BatchEvaluation
from opcheck.generation.values import is_allowed
from opcheck.numerics.arrays import compute_max_magnitudes, promote_to_float64

_STEP_RATIO = 16
_MAX_SMOOTH_RATIO = _STEP_RATIO**-1.5  # Between that of a smooth function and that of a kink.
_FLOAT64_STEP = 1e-6
_NATIVE_STEP_ULPS = 64  # The step must survive rounding to the op's own dtypes.
_ROUNDING_ULPS = 32  # A smaller second difference is rounding error.


def find_smooth_rows(evaluation: BatchEvaluation) -> np.ndarray:
    """Return a mask of the points at which no kink or jump was detected. It costs five evaluations a point."""
    instance, arguments = evaluation.instance, evaluation.batch.arguments
    eps = np.finfo(float).eps if instance.forward.reaches_float64 else instance.forward.eps
    step = max(_FLOAT64_STEP, _NATIVE_STEP_ULPS * eps)
    offsets = _draw_offsets(evaluation, _STEP_RATIO * step)
    program = instance.guard_program(instance.evaluate_outputs, instance.forward.output_types)
    samples = [
        program(arguments | {name: arguments[name] + factor * offset for name, offset in offsets.items()})
        for factor in (0, 1, -1, 1 / _STEP_RATIO, -1 / _STEP_RATIO)
    ]

    is_smooth = np.ones(len(evaluation.batch), bool)
    for name in instance.differentiable_outputs:
        center, far_right, far_left, near_right, near_left = (promote_to_float64(sample[name]) for sample in samples)
        far_difference = compute_max_magnitudes(far_right - 2 * center + far_left)
        near_difference = compute_max_magnitudes(near_right - 2 * center + near_left)
        rounding_error = _ROUNDING_ULPS * eps * np.maximum(compute_max_magnitudes(center), 1)
        is_smooth &= near_difference <= _MAX_SMOOTH_RATIO * far_difference + rounding_error
    return is_smooth


def _draw_offsets(evaluation: BatchEvaluation, step: float) -> dict[str, np.ndarray]:
    """Return a random offset for each differentiated input. It is zero where either sign would leave the bounds."""
    rng = evaluation.batch.create_rng("smoothness")
    offsets = {}
    for leaf in evaluation.signature.leaves:
        if leaf.name in evaluation.instance.differentiated_inputs and not leaf.via:
            x = promote_to_float64(evaluation.batch.arguments[leaf.name])
            offset = step * leaf.typical_scale * rng.uniform(-1, 1, x.shape)
            offsets[leaf.name] = offset * (is_allowed(x + offset, leaf) & is_allowed(x - offset, leaf))
    return offsets
