"""The typical magnitudes of an op at one signature, which set the scale of every comparison."""

import weakref
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from opcheck.array_types import is_inexact
from opcheck.execution.named_arrays import get_gradient_name, map_arrays
from opcheck.numerics.arrays import (
    compute_joint_max_magnitudes,
    compute_max_magnitudes,
    compute_positive_median,
    promote_to_float64,
)
from opcheck.numerics.directions import draw_signed_weights

if TYPE_CHECKING:
    from opcheck.execution.evaluation import BatchEvaluation

_NEGLIGIBLE_MAGNITUDE = 1e-12  # An output this small may be float64 rounding error alone.
_CANCELLATION_STEP = 1e-9  # A true value hardly changes over this relative step, but its rounding error does.


class Calibration:
    """Every value is a function of `evaluation`, the first batch of a signature, and is computed on first use.

    That batch depends only on the op, the signature and the seed. So no tolerance depends on which checks run, on
    which signatures came before, or on the clock.
    """

    def __init__(self, evaluation: BatchEvaluation) -> None:
        self._evaluation = weakref.ref(evaluation)  # A cycle would keep large arrays until a garbage collection.
        self._measurements: dict[Hashable, Any] = {}

    @property
    def evaluation(self) -> BatchEvaluation:
        evaluation = self._evaluation()
        assert evaluation, "Every batch keeps the batch that calibrates it alive."
        return evaluation

    def get_measurement[T](self, key: Hashable, measure: Callable[[], T]) -> T:
        """Return `measure()`, calling it once for each `key`. Its result must depend on `evaluation` alone."""
        if key not in self._measurements:
            self._measurements[key] = measure()
        return self._measurements[key]

    @cached_property
    def output_magnitudes(self) -> frozendict[str, float]:
        outputs = self.evaluation.outputs
        magnitudes = {name: compute_positive_median(compute_max_magnitudes(output)) for name, output in outputs.items()}
        is_promotable = self.evaluation.instance.forward.capabilities.is_promotable
        if is_promotable and min(magnitudes.values()) < _NEGLIGIBLE_MAGNITUDE:
            magnitudes |= dict.fromkeys(self._list_canceling_outputs(), 1.0)
        return frozendict(magnitudes)

    @cached_property
    def gradient_magnitudes(self) -> frozendict[str, float]:
        """For each differentiated input according to the reverse rule, and for a cotangent of magnitude 1."""
        cotangent_magnitudes = compute_joint_max_magnitudes(self.evaluation.cotangents.values())
        magnitudes = {}
        for name in self.evaluation.instance.differentiated_inputs:
            gradient = self.evaluation.precise_results[get_gradient_name(name)]
            magnitudes[name] = compute_positive_median(compute_max_magnitudes(gradient) / cotangent_magnitudes)
        return frozendict(magnitudes)

    def _list_canceling_outputs(self) -> list[str]:
        """List the outputs that are zero except for rounding error, as a residual is, and so have no magnitude."""
        evaluation = self.evaluation
        rng = evaluation.batch.create_rng("cancellation")

        def perturb_array(array: np.ndarray) -> np.ndarray:
            if not is_inexact(array.dtype):
                return array
            return promote_to_float64(array) * (1 + _CANCELLATION_STEP * draw_signed_weights(rng, array.shape))

        perturbed_outputs = evaluation.instance.evaluate_outputs(map_arrays(perturb_array, evaluation.batch.arguments))
        names = []
        for name, output in evaluation.outputs.items():
            magnitude = compute_max_magnitudes(output)
            change = compute_max_magnitudes(promote_to_float64(perturbed_outputs[name]) - promote_to_float64(output))
            if np.count_nonzero(change > magnitude / 8) > np.count_nonzero(magnitude) / 4:
                names.append(name)
        return names
