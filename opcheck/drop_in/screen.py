"""A test of one derivative at one point against central differences, which compiles little or nothing.

It can only accept a derivative. A mismatch may be due to rounding or to a kink, so the full checks then decide.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opcheck.drop_in.programs import Arrays, EagerProgram, promote_arrays

_MAX_UNIT_STEP_MAGNITUDE = 16  # The step of a larger input grows with it, so that it survives rounding.
_MIN_INPUT_SHARE = 0.1  # An input with less of the joint direction or derivative is also moved alone.
_MAX_TYPICAL_SLOPE = 10  # Larger slopes do not widen the tolerance of the small ones beside them any further.
# Several times the error of a central difference. Half precision gets the first, so the full checks decide there.
_FLOAT32_TOLERANCE = 1.5e-4
_FLOAT64_TOLERANCE = 1e-7
_PROMOTED_TOLERANCE = 5e-7  # The constants of the function are still rounded to float32.
_JAX_TOLERANCES = {"bfloat16": 1e-1, "float16": 1e-2, "float32": 2e-3, "float64": 1e-5}


@dataclass(frozen=True)
class Tolerance:
    relative: float
    absolute: float = 0.0


@dataclass(frozen=True)
class _Difference:
    directions: Arrays
    slopes: Arrays
    max_hidden_slope: float  # The largest slope, for a unit direction, that rounding could have turned into zero.

    def extrapolate(self, coarse: _Difference) -> _Difference:
        """Cancel the error that is quadratic in the step, by Richardson extrapolation. `coarse` has twice the step."""
        directions = [(4 * x - y) / 3 for x, y in zip(self.directions, coarse.directions)]
        slopes = [(4 * x - y) / 3 for x, y in zip(self.slopes, coarse.slopes)]
        return _Difference(directions, slopes, max(self.max_hidden_slope, coarse.max_hidden_slope))


class DerivativeScreen:
    """`function` maps floating arrays to a list of floating arrays. The modes share its differences."""

    def __init__(
        self, function: Callable[..., list[Any]], point: Arrays, extra_step: float, program_type: type[EagerProgram]
    ) -> None:
        self._function = function
        self._point = point
        self._program_type = program_type
        self._program = program_type(function, point)
        self._outputs, self._precise_outputs = self._program.evaluate_native_and_precise(point)
        self._nan_masks = list(map(np.isnan, self._precise_outputs))  # These elements have no derivative.
        self._rng = np.random.default_rng(0)
        self._scales = list(map(_choose_scale, point))
        directions = [np.asarray(scale * self._draw_like(x), x.dtype) for scale, x in zip(self._scales, point)]
        self._directions = promote_arrays(directions)
        self._differences: dict[tuple[float, int | None], _Difference] = {}
        self.dtype = max((x.dtype for x in point), key=_get_eps)
        self.working_dtype = program_type.get_working_dtype(self.dtype)
        self.jax_tolerance = _JAX_TOLERANCES.get(jnp.finfo(self.dtype).dtype.name, _JAX_TOLERANCES["float32"])
        # This step balances the truncation error of a central difference against rounding.
        self._step = _get_eps(self.working_dtype) ** (1 / 3)
        self._extra_step = extra_step / max(self._scales)
        self._first_difference = self._compute_difference(self._step, None)

    @property
    def default_tolerance(self) -> float:
        if jnp.finfo(self.dtype).bits == 64:
            return _FLOAT64_TOLERANCE
        is_precise = self.working_dtype != self.dtype and not self._program.may_be_solver
        return _PROMOTED_TOLERANCE if is_precise else _FLOAT32_TOLERANCE

    @property
    def has_only_nan_outputs(self) -> bool:
        return all(mask.all() for mask in self._nan_masks)

    @property
    def slope_magnitude(self) -> float:
        """The typical size of the derivative along a direction of unit scale."""
        return max(map(_compute_rms, self._first_difference.slopes)) / min(self._scales)

    def accepts_derivative(self, mode: str, tolerance: Tolerance) -> bool:
        if not any(output.size for output in self._outputs):
            return True
        if self.has_only_nan_outputs:
            return False
        return self._accepts_vjp(tolerance) if mode == "rev" else self._accepts_jvp(mode, tolerance)

    def _accepts_jvp(self, mode: str, tolerance: Tolerance) -> bool:
        input_count = len(self._point)

        def call_jvp(*arrays: Any) -> list[Any]:
            return jax.tree.leaves(compute_jvp(mode, self._function, arrays[:input_count], arrays[input_count:]))

        program = self._program_type(call_jvp, self._point * 2)

        def accepts_difference(difference: _Difference, scale: float) -> bool:
            tangents = [np.asarray(direction, x.dtype) for direction, x in zip(difference.directions, self._point)]
            output_tangents = self._evaluate_rule(program, tangents, scale, tolerance)
            scaled_tolerance = Tolerance(tolerance.relative, tolerance.absolute * min(scale, 1))
            return output_tangents is not None and all(
                not np.isnan(slope).any()
                and _is_close(actual, slope, _compute_typical_magnitude(slope, scale), scaled_tolerance)
                for actual, slope in zip(_zero_elements(output_tangents, self._nan_masks), difference.slopes)
            )

        return self._accepts_inputs(accepts_difference, self._scales, tolerance)

    def _accepts_vjp(self, tolerance: Tolerance) -> bool:
        input_count = len(self._point)

        def call_vjp(*arrays: Any) -> list[Any]:
            outputs, pull_back = jax.vjp(self._function, *arrays[:input_count])
            cotangents = [cotangent.astype(y.dtype) for cotangent, y in zip(arrays[input_count:], outputs)]
            return [*outputs, *pull_back(cotangents)]

        # With the signs of the slopes, the terms of the projection do not cancel.
        signs = [np.sign(np.where(abs(slope) > 0, slope, 1)).conj() for slope in self._first_difference.slopes]
        cotangents = [
            np.asarray(sign * self._rng.uniform(0.5, 1.5, y.shape), y.dtype) for sign, y in zip(signs, self._outputs)
        ]
        cotangents = _zero_elements(cotangents, self._nan_masks)
        program = self._program_type(call_vjp, self._point + cotangents)
        gradients = self._evaluate_rule(program, cotangents, 1, tolerance)
        if gradients is None:
            return False
        weights, screen = promote_arrays(cotangents), self
        if any(mask.any() for mask in self._nan_masks):  # Move only the input elements whose gradient is not NaN.
            gradient_nan_masks = list(map(np.isnan, gradients))
            gradients, screen = _zero_elements(gradients, gradient_nan_masks), copy.copy(self)
            screen._directions, screen._differences = _zero_elements(self._directions, gradient_nan_masks), {}

        def accepts_difference(difference: _Difference, scale: float) -> bool:
            actual = sum((gradient * v).real.sum() for gradient, v in zip(gradients, difference.directions))
            terms = np.concatenate([(weight * slope).real.ravel() for weight, slope in zip(weights, difference.slopes)])
            # The rounding errors of the terms are independent, so they add up to a fraction of their norm.
            norm = np.linalg.norm(terms)
            magnitude = norm + (abs(terms.sum()) if tolerance.absolute else norm)
            max_error = tolerance.absolute * min(scale, 1) + tolerance.relative * magnitude
            return bool(abs(actual - terms.sum()) <= max_error < math.inf)

        shares = [float(np.linalg.norm((gradient * v).ravel())) for gradient, v in zip(gradients, self._directions)]
        return screen._accepts_inputs(accepts_difference, shares, tolerance)

    def _evaluate_rule(
        self, program: EagerProgram, seeds: Arrays, seed_scale: float, tolerance: Tolerance
    ) -> Arrays | None:
        """Return the derivatives, or None if the outputs are not those of a plain call or if rounding ruins either."""
        native, precise = program.evaluate_native_and_precise(self._point + seeds)
        output_count = len(self._outputs)
        if any((x.shape, x.dtype) != (y.shape, y.dtype) for x, y in zip(native, self._outputs)):
            return None
        rounding = Tolerance(max(tolerance.relative, self.jax_tolerance), tolerance.absolute)
        is_stable = all(
            _is_close(x, y, _compute_rms(y) + (seed_scale if index >= output_count else 1), rounding)
            for index, (x, y) in enumerate(zip(promote_arrays(native), precise))
        )
        has_same_outputs = all(
            _is_close(x, y, _compute_typical_magnitude(y, 1), tolerance) for x, y in zip(precise, self._precise_outputs)
        )
        return precise[output_count:] if is_stable and has_same_outputs else None

    def _accepts_inputs(
        self, accepts_difference: Callable[[_Difference, float], bool], shares: list[float], tolerance: Tolerance
    ) -> bool:
        """Whether some step confirms the rule for all inputs together, and for each that has a minor share alone."""
        max_hidden_slope = tolerance.absolute + tolerance.relative * _MAX_TYPICAL_SLOPE
        minor_indices = [index for index, share in enumerate(shares) if share < _MIN_INPUT_SHARE * max(shares)]
        return all(
            any(
                difference.max_hidden_slope <= max_hidden_slope and accepts_difference(difference, self._get_scale(i))
                for difference in self._iterate_differences(i)
            )
            for i in (None, *minor_indices)
        )

    def _get_scale(self, input_index: int | None) -> float:
        return max(self._scales) if input_index is None else self._scales[input_index]

    def _iterate_differences(self, input_index: int | None) -> Iterator[_Difference]:
        """Each is computed only if those before it disagree with the rule, by curvature, a kink or noise."""
        compute_difference = partial(self._compute_difference, input_index=input_index)
        yield compute_difference(self._step)
        if (scale := self._get_scale(input_index)) < 1:  # A point near zero need not mean a function of that scale.
            yield compute_difference(2 * self._step / scale).extrapolate(compute_difference(4 * self._step / scale))
        yield compute_difference(2 * self._step).extrapolate(compute_difference(4 * self._step))
        yield compute_difference(self._step / 8)
        yield compute_difference(8 * self._step).extrapolate(compute_difference(16 * self._step))
        yield compute_difference(self._extra_step)

    def _compute_difference(self, step: float, input_index: int | None) -> _Difference:
        """Move the input at `input_index`, or all inputs if that is None."""
        if (step, input_index) in self._differences:
            return self._differences[step, input_index]
        offsets = [step * v * (input_index in (None, index)) for index, v in enumerate(self._directions)]
        dtypes = [self._program.get_working_dtype(x.dtype) for x in self._point]
        above, below = (
            [np.asarray(x + sign * offset, dtype) for x, offset, dtype in zip(self._point, offsets, dtypes)]
            for sign in (1, -1)
        )
        highs, lows = self._program.evaluate_precise(above), self._program.evaluate_precise(below)
        directions = _compute_slopes(promote_arrays(below), promote_arrays(above), step)
        directions = _zero_elements(directions, list(map(np.isnan, self._point)))
        slopes = _zero_elements(_compute_slopes(lows, highs, step), self._nan_masks)

        flat_magnitudes = [
            _get_eps(self._program.get_working_dtype(y.dtype)) * np.abs(high[(high == low) & np.isfinite(high)])
            for high, low, y in zip(highs, lows, self._outputs)
        ]
        max_hidden_change = max((magnitudes.max(initial=0) for magnitudes in flat_magnitudes), default=0)
        is_step_lost = any(
            (np.isfinite(x) & (offset != 0) & (v == 0)).any() for x, offset, v in zip(self._point, offsets, directions)
        )
        max_hidden_slope = math.inf if is_step_lost else max_hidden_change / (step * self._get_scale(input_index))
        difference = _Difference(directions, slopes, max_hidden_slope)
        return self._differences.setdefault((step, input_index), difference)

    def _draw_like(self, array: np.ndarray) -> np.ndarray:
        """Every element is of about the same size, so that none is hidden."""
        phases = self._rng.random(array.shape)
        signs = np.exp(2j * np.pi * phases) if array.dtype.kind == "c" else np.where(phases < 0.5, -1, 1)
        return signs * self._rng.uniform(0.4, 1, array.shape)


def compute_jvp(mode: str, function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    if mode == "fwd":
        return jax.jvp(function, tuple(primals), tuple(tangents))
    outputs, apply_jvp = jax.linearize(function, *primals)
    return outputs, apply_jvp(*tangents)


def _compute_slopes(lows: Arrays, highs: Arrays, step: float) -> Arrays:
    """An infinite element that does not change has the slope zero."""
    return [np.where(high == low, 0, high - low) / (2 * step) for low, high in zip(lows, highs)]


def _zero_elements(arrays: Arrays, masks: Arrays) -> Arrays:
    return [np.where(mask, np.zeros_like(array), array) for array, mask in zip(arrays, masks)]


def _is_close(actual: np.ndarray, expected: np.ndarray, typical_magnitude: float, tolerance: Tolerance) -> bool:
    absolute = tolerance.absolute + tolerance.relative * typical_magnitude
    is_close = np.abs(actual - expected) <= absolute + tolerance.relative * np.abs(expected)
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return bool(np.where(np.isfinite(expected), is_close, is_same).all())


def _choose_scale(array: np.ndarray) -> float:
    magnitude = _compute_rms(*promote_arrays([array])) or 1.0
    return min(magnitude, max(1.0, magnitude / _MAX_UNIT_STEP_MAGNITUDE))


def _compute_rms(array: np.ndarray) -> float:
    finite = array[np.isfinite(array)]
    return math.sqrt(np.vdot(finite, finite).real / max(finite.size, 1))


def _compute_typical_magnitude(array: np.ndarray, scale: float) -> float:
    """JAX's checker also multiplies its absolute tolerance by the size."""
    return min(_compute_rms(array), _MAX_TYPICAL_SLOPE * array.size * scale)


def _get_eps(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype).eps)
