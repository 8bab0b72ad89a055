"""Directional probes, which reduce the check of any derivative to that of a scalar function of one variable.

A probe of a function `f` consists of a point `x`, a cotangent `g` and a direction `v`. It defines

    phi(t) = <g, f(x + t * v)>,    so that    phi'(t) = <g, J(x + t * v) v>.

The function gives the *function difference* `phi(t) - phi(0)`. The rule gives the *directional derivative* `phi'(t)`,
as `<vjp(g), v>` or `<g, jvp(v)>`. If the rule's Jacobian is wrong, the two are inconsistent for almost every dense `g`
and `v`. A second derivative is checked in the same way, with the gradient as `f`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opcheck.numerics.arrays import (
    Arrays,
    allocate_aligned,
    compute_joint_max_magnitudes,
    compute_max_magnitudes,
    compute_row_dots,
    has_large_rows,
    iterate_blocks,
    take_rows,
    to_real_vectors,
)
from opcheck.numerics.directions import (
    Directions,
    InputRange,
    compute_direction_weight,
)

MAX_CHUNK_ELEMENTS = 2**21  # In the points of one call. Larger arrays exceed the CPU cache, and NumPy slows down.

_BACKWARD_STEP_MARGIN = 0.999  # Keeps the rounding of a backward step from crossing a bound.


@dataclass(frozen=True)
class ProbeEvaluation:
    """The results of a function and its rule, with one row for each probe."""

    outputs: Arrays
    directional_derivative: np.ndarray  # According to the rule.
    # The directional derivative that a gradient of this magnitude would give if its terms did not cancel.
    derivative_scale: np.ndarray

    def __getitem__(self, rows: Any) -> ProbeEvaluation:
        return ProbeEvaluation(
            take_rows(self.outputs, rows), self.directional_derivative[rows], self.derivative_scale[rows]
        )


class EvaluatedChunk(NamedTuple):
    """The evaluations at `steps[probe_indices, step_indices]`, with the probe that each belongs to."""

    probe_indices: np.ndarray
    step_indices: np.ndarray
    probes: DirectionalProbes
    evaluation: ProbeEvaluation


@dataclass
class ProbedFunction:
    """A function together with the rule for its derivative."""

    evaluate_points: Callable[[Arrays, Arrays, Directions], ProbeEvaluation]  # Takes inputs, cotangents and directions.
    # Set if `evaluate_points` first maps the inputs and directions to those of the function, which are rounded too.
    map_inputs: Callable[[Arrays, Directions], tuple[Arrays, Directions]] | None = field(default=None, kw_only=True)

    def sample_steps(self, probes: DirectionalProbes, steps: np.ndarray) -> np.ndarray:
        """Return the function differences and the directional derivatives at `steps[probe, step]`, stacked.

        Both are NaN where the step is NaN.
        """
        samples = np.full((2, *steps.shape), np.nan)
        for chunk in probes.evaluate_chunks(steps):
            function_difference = compute_function_difference(
                chunk.evaluation.outputs, chunk.probes.origin.outputs, chunk.probes.cotangents
            )
            samples[:, chunk.probe_indices, chunk.step_indices] = (
                function_difference,
                chunk.evaluation.directional_derivative,
            )
            del chunk  # Before the next one is evaluated.
        return samples


@dataclass(frozen=True)
class DirectionalProbes:
    """A batch of probes of one function. Axis 0 of every array indexes the probes."""

    function: ProbedFunction
    inputs: Arrays
    cotangents: Arrays
    directions: Directions
    ranges: Mapping[int, InputRange]  # By index, for each input that may move.
    # The op's typical gradient for the input that a probe moves, for a cotangent of size 1.
    gradient_magnitude: np.ndarray
    known_origin: ProbeEvaluation | None = None  # Spares the evaluation of `origin`, if the caller already has it.

    def __len__(self) -> int:
        return len(self.inputs[0])

    def __getitem__(self, rows: Any) -> DirectionalProbes:
        cached_origin = vars(self).get("origin", self.known_origin)  # Reading `self.origin` would evaluate every probe.
        return DirectionalProbes(
            self.function,
            take_rows(self.inputs, rows),
            take_rows(self.cotangents, rows),
            dict(zip(self.directions, take_rows(self.directions.values(), rows))),
            self.ranges,
            self.gradient_magnitude[rows],
            None if cached_origin is None else cached_origin[rows],
        )

    def replace_fields(self, **changes: Any) -> DirectionalProbes:
        """Return a copy with `changes`, which evaluates its own `origin`."""
        return replace(self, known_origin=None, **changes)

    def remove_bounds(self) -> DirectionalProbes:
        return replace(self, ranges={index: InputRange(unit=bounds.unit) for index, bounds in self.ranges.items()})

    def tile_probes(self, copy_count: int) -> DirectionalProbes:
        """Return copies of the batch end to end, so that a result reshapes to `[copy, probe]`."""
        return self[np.tile(np.arange(len(self)), copy_count)]

    @cached_property
    def origin(self) -> ProbeEvaluation:
        """The evaluation at `t = 0`."""
        return self.known_origin or self.function.evaluate_points(self.inputs, self.cotangents, self.directions)

    @cached_property
    def max_backward_step(self) -> np.ndarray:
        """The longest backward step that stays in bounds. Forward, every direction allows `MAX_STEP`."""
        step_limits = [np.full(len(self), np.inf)]
        for index, direction in self.directions.items():
            if not self.ranges[index].is_bounded:
                continue
            for x, block in iterate_blocks(to_real_vectors(self.inputs[index]), to_real_vectors(direction)):
                steps_to_bound = compute_steps_to_bound(x, -block, self.ranges[index])
                step_limits.append(_BACKWARD_STEP_MARGIN * steps_to_bound.min(1, initial=np.inf))
        return np.min(step_limits, axis=0)

    @cached_property
    def relative_input_magnitude(self) -> np.ndarray:
        """The magnitude of the input in units of `t`. Rounding the input changes `t` by up to `eps` times this."""
        ratios = _list_magnitude_ratios(self.inputs, self.directions)
        if self.function.map_inputs:
            ratios += _list_magnitude_ratios(*self.function.map_inputs(self.inputs, self.directions))
        return np.fmax.reduce(ratios)

    @cached_property
    def unit_gradient_scale(self) -> np.ndarray:
        """The derivative scale of a gradient of magnitude 1."""
        return compute_joint_max_magnitudes(self.cotangents) * sum(
            map(compute_direction_weight, self.directions.values())
        )

    @property
    def typical_scale(self) -> np.ndarray:
        """The derivative scale of the op's typical gradient."""
        return self.gradient_magnitude * self.unit_gradient_scale

    @property
    def error_scale(self) -> np.ndarray:
        """The denominator of relative errors. The typical scale keeps it meaningful where the gradient vanishes."""
        return np.maximum(self.origin.derivative_scale, self.typical_scale)

    def sample_in_bounds(self, steps: np.ndarray) -> np.ndarray:
        """Return `ProbedFunction.sample_steps` at `steps[probe, step]`, with NaN for a step that is out of bounds."""
        is_in_bounds = steps >= -self.max_backward_step[:, None]
        return self.function.sample_steps(self, np.where(is_in_bounds, steps, np.nan))

    def evaluate_chunks(self, steps: np.ndarray) -> Iterator[EvaluatedChunk]:
        """Evaluate the function at each of `steps[probe, step]` that is not NaN, in chunks that fit the CPU cache."""
        _ = self.origin  # Cached now, so that each chunk inherits its rows and does not evaluate them again.
        all_probe_indices, all_step_indices = np.nonzero(~np.isnan(steps))
        elements_per_probe = sum(array[:1].size for array in self.inputs + self.cotangents)
        max_count = MAX_CHUNK_ELEMENTS // elements_per_probe
        chunk_size = max(max_count + max_count % 2, 1)  # An even count keeps two cores busy.
        for start in range(0, len(all_probe_indices), chunk_size):
            probe_indices = all_probe_indices[start : start + chunk_size]
            step_indices = all_step_indices[start : start + chunk_size]
            probes = self[probe_indices]
            yield EvaluatedChunk(
                probe_indices, step_indices, probes, probes._evaluate_steps(steps[probe_indices, step_indices])
            )

    def _evaluate_steps(self, steps: np.ndarray) -> ProbeEvaluation:
        inputs = step_inputs(self.inputs, self.directions, steps)
        return self.function.evaluate_points(inputs, self.cotangents, self.directions)


def step_inputs(inputs: Arrays, directions: Directions, steps: np.ndarray) -> Arrays:
    """Return `x + t * v` for each input, with one of `steps` for each row. Also accepts JAX tracers."""
    return [_step_input(x, directions[index], steps) if index in directions else x for index, x in enumerate(inputs)]


def _step_input(x: np.ndarray, direction: np.ndarray, steps: np.ndarray) -> np.ndarray:
    if not (isinstance(x, np.ndarray) and has_large_rows(x)):
        return x + _expand_to_rank(steps, x.ndim) * direction
    stepped = allocate_aligned(x.shape, np.result_type(x, direction))
    np.multiply(_expand_to_rank(steps, x.ndim), direction, out=stepped)
    stepped += x
    return stepped


def compute_function_difference(outputs: Arrays, origin_outputs: Arrays, output_cotangents: Arrays) -> Any:
    """Return `phi(t) - phi(0)`. Also accepts JAX tracers.

    Subtracting before summing keeps a large constant output from rounding away the change in a small one.
    """
    return sum(
        compute_row_dots(output - origin_output, cotangent)
        for output, origin_output, cotangent in zip(outputs, origin_outputs, output_cotangents)
    )


def _list_magnitude_ratios(inputs: Arrays, directions: Directions) -> list[np.ndarray]:
    """For each input that moves, return its magnitude over that of its direction, or zero where that is zero."""
    ratios = []
    for index, direction in directions.items():
        direction_magnitude = compute_max_magnitudes(direction)
        denominator = np.where(direction_magnitude > 0, direction_magnitude, np.inf)
        ratios.append(compute_max_magnitudes(inputs[index]) / denominator)
    return ratios


def _expand_to_rank(row_values: np.ndarray, rank: int) -> np.ndarray:
    return row_values.reshape(-1, *[1] * (rank - 1))


def compute_steps_to_bound(x: np.ndarray, direction: np.ndarray, input_range: InputRange) -> np.ndarray:
    """Return the step at which each element of `x` reaches a bound, or infinity if it never does.

    Also accepts JAX tracers.
    """
    xp = x.__array_namespace__()
    bound = xp.where(direction > 0, input_range.high, input_range.low)
    is_stationary = (direction == 0) | ~xp.isfinite(x)
    return xp.where(is_stationary, np.inf, (bound - x) / direction)
