"""One derivative at one batch of points: everything that an oracle needs to know about it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opcheck.array_types import is_storage_format
from opcheck.execution.derivative import Derivative
from opcheck.execution.derivative_orders import get_derivative
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.named_arrays import NamedArrays, Program, is_finite
from opcheck.execution.probed_function import build_probed_function
from opcheck.generation.values import get_input_range
from opcheck.ir.graph import get_max_eps
from opcheck.ir.promotion import WIDTH_DEPENDENT_PRIMITIVES
from opcheck.numerics.arrays import (
    Arrays,
    compute_joint_max_magnitudes,
    compute_max_magnitudes,
    compute_positive_median,
    from_real_vectors,
    promote_to_float64,
    take_rows,
    to_real_vectors,
)
from opcheck.numerics.cotangents import draw_cotangents
from opcheck.numerics.directions import Directions, InputRange, draw_dense_direction, draw_signed_weights
from opcheck.numerics.precision import FLOAT32_EPS
from opcheck.numerics.probes import DirectionalProbes, ProbedFunction
from opcheck.oracles.magnitude_floors import CANCELED_GRADIENT, compute_magnitude_floors

# The error of a gradient that cancels to zero is relative to this fraction of the slope that doubles an output.
CANCELED_GRADIENT_SCALE = 1e-4
_ITERATION_MARGIN = 16  # A loop does not converge if it needs this many times the iterations of any drawn point.


@dataclass(eq=False)
class DerivativeProblem:
    evaluation: BatchEvaluation
    derivative: Derivative
    parameters: Arrays  # One for each input of `derivative.function`, before any `via`.
    cotangents: Arrays  # One for each of `derivative.output_names`.
    row_mask: np.ndarray  # The points at which to probe.
    order: int = 1
    results: NamedArrays | None = None  # Those of `derivative.program` at these points, if they are known.

    @cached_property
    def input_labels(self) -> list[str]:
        """The inputs as reports name them. At second order they include the cotangents, `g` or `g[0]`."""
        return [name.replace("cotangent out", "g", 1) for name in self.derivative.function.input_types]

    @cached_property
    def input_ranges(self) -> dict[int, InputRange]:
        """The range of each differentiated input, by index. A cotangent is unbounded."""
        leaves = self.evaluation.signature.leaves
        return {
            i: get_input_range(leaves[i]) if i < len(leaves) else InputRange() for i in self.derivative.input_indices
        }

    @cached_property
    def eps(self) -> float:
        """The machine epsilon of the declared dtypes, or of the narrowest dtype in code that cannot be promoted."""
        return _get_declared_eps(self.derivative)

    @cached_property
    def formula_eps(self) -> float:
        """The precision to which the rule's formula must hold. Promotion removes the rounding of half precision."""
        return get_formula_eps(self.derivative)

    @cached_property
    def output_magnitudes(self) -> list[float]:
        """The typical magnitude of each of `derivative.output_names`."""
        floors = compute_magnitude_floors(self.evaluation, self.derivative.output_names, is_float64=True)
        return [compute_positive_median(floor) for floor in floors.values()]

    @cached_property
    def cotangent_magnitudes(self) -> np.ndarray:
        return compute_joint_max_magnitudes(self.cotangents)

    @cached_property
    def gradient_magnitudes(self) -> dict[int, float]:
        """The typical gradient of each input according to the rule, for a cotangent of magnitude 1."""

        def measure_gradients(problem: DerivativeProblem) -> dict[int, float]:
            return {index: compute_positive_median(problem._measure_gradient(index)) for index in self.input_ranges}

        return self.get_calibrated("gradient magnitudes", measure_gradients)

    def get_gradient_scale(self, input_index: int) -> float:
        """Return the magnitude that the error of a measured gradient is relative to, for a cotangent of magnitude 1."""
        gradient_magnitude = self.gradient_magnitudes[input_index]
        natural_slope = self.max_output_magnitude / self.input_ranges[input_index].unit
        is_canceled = gradient_magnitude < CANCELED_GRADIENT * natural_slope
        return CANCELED_GRADIENT_SCALE * natural_slope if is_canceled else gradient_magnitude

    @cached_property
    def max_output_magnitude(self) -> float:
        return max(self.output_magnitudes)

    @property
    def is_calibrating(self) -> bool:
        return self.evaluation.calibration.evaluation is self.evaluation

    def get_calibrated[T](self, name: str, measure: Callable[[DerivativeProblem], T]) -> T:
        """Return `measure` of the same derivative at the batch that calibrates this one."""
        calibration, is_reverse = self.evaluation.calibration, self.derivative.is_reverse

        def measure_first_batch() -> T:
            if self.is_calibrating:
                return measure(self)
            problem = build_problem(calibration.evaluation, self.order, is_reverse)
            return measure(problem if problem.row_mask.any() else self)

        return calibration.get_measurement((name, self.order, is_reverse), measure_first_batch)

    @cached_property
    def nearby_program(self) -> Program:
        """`derivative.program` for points near the drawn ones, at which a loop may not converge."""
        derivative = self.derivative
        if not derivative.has_iteration_limit:
            return derivative.program
        inputs, _ = self.evaluation.instance.via.map_probes(self.parameters, {})
        arguments = derivative.build_arguments(inputs, self.cotangents, {})
        has_results = is_finite(self.results or derivative.program(arguments))
        max_iterations = _ITERATION_MARGIN**2
        while (has_results & ~is_finite(derivative.get_limited_program(max_iterations)(arguments))).any():
            max_iterations *= _ITERATION_MARGIN
        return derivative.get_limited_program(_ITERATION_MARGIN * max_iterations)

    @cached_property
    def _probed_function(self) -> ProbedFunction:
        program = self.nearby_program if self.derivative.has_iteration_limit else None
        return build_probed_function(self.evaluation.instance, self.derivative, program)

    def build_probes(
        self, rows: np.ndarray, directions: Directions, gradient_magnitude: float = 0
    ) -> DirectionalProbes:
        """Return a probe from each point in `rows`."""
        cotangents = take_rows(self.cotangents, rows)
        origin = None
        if directions and self.results:
            results = frozendict(zip(self.results, take_rows(self.results.values(), rows)))
            origin = self.derivative.read_probes(results, cotangents, directions)
        parameters = take_rows(self.parameters, rows)
        magnitudes = np.full(len(rows), float(gradient_magnitude))
        return DirectionalProbes(
            self._probed_function, parameters, cotangents, directions, self.input_ranges, magnitudes, origin
        )

    def _measure_gradient(self, input_index: int) -> np.ndarray:
        """Return the magnitude of the gradient for one input at each point, relative to that of the cotangent."""
        if self.results:
            gradient = self.derivative.get_gradient(self.results, input_index)
            return (compute_max_magnitudes(gradient) / self.cotangent_magnitudes)[self.row_mask]
        # In forward mode and through `via`, only directional derivatives are available.
        rows = np.flatnonzero(self.row_mask)
        rng = self.evaluation.batch.create_rng(f"gradient magnitude {input_index}")
        directions = draw_dense_direction(rng, self.parameters[input_index][rows], self.input_ranges[input_index])
        probes = self.build_probes(rows, {input_index: directions})
        return probes.origin.derivative_scale / probes.unit_gradient_scale


def _get_declared_eps(derivative: Derivative) -> float:
    function = derivative.function
    if not function.capabilities.is_promotable:
        return function.eps
    input_types = [aval for aval in function.input_types.values() if not is_storage_format(aval.dtype)]
    return get_max_eps([aval.dtype for aval in (*input_types, *function.output_types.values())])


def get_formula_eps(derivative: Derivative) -> float:
    if not derivative.is_promotable:
        return _get_declared_eps(derivative)
    # An equation that reads the bits of a float must round it to its own dtype, even in a promoted graph.
    equations = [*graph.equations for graph in derivative.graphs]
    dtypes = [eqn.invars[0].aval.dtype for eqn in equations if eqn.primitive.name in WIDTH_DEPENDENT_PRIMITIVES]
    return min(_get_declared_eps(derivative), max(FLOAT32_EPS, get_max_eps(dtypes)))


def build_problem(evaluation: BatchEvaluation, order: int, is_reverse: bool) -> DerivativeProblem:
    instance = evaluation.instance
    derivative = get_derivative(instance, order, is_reverse)
    if order > 1:
        return _build_higher_order_problem(evaluation, derivative, order)
    results = evaluation.vjp_results if is_reverse and not instance.via.mapped_leaves else None
    cotangents = list(evaluation.cotangents.values())
    return DerivativeProblem(
        evaluation, derivative, evaluation.parameters, cotangents, evaluation.in_domain, 1, results
    )


def _build_higher_order_problem(evaluation: BatchEvaluation, derivative: Derivative, order: int) -> DerivativeProblem:
    rng = evaluation.batch.create_rng("second order")
    gradient_types = [derivative.function.output_types[name] for name in derivative.output_names]
    drawn = draw_cotangents(rng, len(evaluation.batch), gradient_types)
    second_cotangents = [promote_to_float64(array.astype(aval.dtype)) for array, aval in zip(drawn, gradient_types)]

    # The first cotangents are dense and random. With all ones, a function may be smooth where the op is not.
    parameters = list(evaluation.parameters)
    for aval in list(derivative.function.input_types.values())[len(parameters) :]:
        cotangent = promote_to_float64(np.zeros((len(evaluation.batch), *aval.shape), aval.dtype))
        values = from_real_vectors(draw_signed_weights(rng, to_real_vectors(cotangent).shape), cotangent)
        parameters.append(promote_to_float64(values.astype(aval.dtype)))

    results = None
    if derivative.is_reverse and not evaluation.instance.via.mapped_leaves:
        results = derivative.program(derivative.build_arguments(parameters, second_cotangents, {}))
    row_mask = evaluation.in_domain & evaluation.has_finite_gradients
    return DerivativeProblem(evaluation, derivative, parameters, second_cotangents, row_mask, order, results)
