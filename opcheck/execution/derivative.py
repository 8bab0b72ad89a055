"""A function together with the rule for its derivative, evaluated at the highest precision available."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from opcheck.execution.evaluator import Evaluator, Precision
from opcheck.execution.named_arrays import (
    NamedArrays,
    NamedTypes,
    Program,
    count_rows,
    get_gradient_name,
    get_tangent_name,
    promote_types,
    select_names,
)
from opcheck.execution.promoted_program import PERTURBATION_SEED, InterpreterFactory, compile_promoted_program
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.ir.graph import Graph
from opcheck.ir.iteration_limit import IterationLimitInterpreter
from opcheck.ir.promotion import PerturbingInterpreter
from opcheck.journal import UserCodeError
from opcheck.numerics.arrays import (
    Arrays,
    compute_finite_magnitudes,
    compute_max_magnitudes,
    compute_row_dots,
    compute_row_norms,
    promote_to_float64,
)
from opcheck.numerics.directions import Directions, compute_direction_weight
from opcheck.numerics.probes import ProbeEvaluation

_RULE_PREFIX = "rule "  # A rule computes the function's outputs too, so its results need names of their own.


@dataclass(eq=False)
class Derivative:
    """The derivative of the outputs `output_names` with respect to the inputs `input_names`.

    In reverse mode, `rule` also takes a cotangent for each of those outputs, and returns a gradient for each of those
    inputs. In forward mode it takes a tangent for each input, and returns a tangent for each output.
    """

    function: Evaluator
    rule: Evaluator
    input_names: list[str]
    output_names: list[str]
    is_reverse: bool
    function_program: Program | None = None  # Evaluates `function` at the highest precision, with no new compile.

    @property
    def is_promotable(self) -> bool:
        return self.function.capabilities.is_promotable and self.rule.capabilities.is_promotable

    @property
    def seconds_per_point(self) -> float:
        return self.function.seconds_per_point + self.rule.seconds_per_point

    @property
    def graphs(self) -> list[Graph]:
        """The graphs of the function and the rule, which must be traceable."""
        assert isinstance(self.function, TracedEvaluator) and isinstance(self.rule, TracedEvaluator)
        return [self.function.graph, self.rule.graph]

    @cached_property
    def input_indices(self) -> list[int]:
        """The positions of `input_names` among the function's inputs, by which probes refer to them."""
        positions = {name: index for index, name in enumerate(self.function.input_types)}
        return [positions[name] for name in self.input_names]

    @cached_property
    def result_types(self) -> NamedTypes:
        """The types of the results of `program`."""
        return _merge_results(self.function.output_types, self.rule.output_types)

    @cached_property
    def program(self) -> Program:
        """Evaluates the function and the rule. Read its results with `get_outputs` and `get_rule_results`."""
        if self.has_iteration_limit:
            return self.get_limited_program(np.iinfo(np.int64).max)
        if not self.is_promotable:
            return _join_programs(
                partial(self.function.evaluate_batch, precision=Precision.HIGHEST),
                partial(self.rule.evaluate_batch, precision=Precision.HIGHEST),
            )
        # One program computes the equations that both graphs share once, but not those inside a kernel.
        if self.function_program and self.graphs[0].kernels:
            return _join_programs(self.function_program, self.rule.get_program(Precision.HIGHEST))
        return self._compile_promoted()

    def get_perturbed_program(self, seed: int) -> Program:
        """Return `program` with each constant perturbed by its rounding error. The derivative must be promotable."""
        return _bind_seed(self._perturbed_program, seed)

    @cached_property
    def has_iteration_limit(self) -> bool:
        return self.is_promotable and any("while" in graph.primitives for graph in self.graphs)

    def get_limited_program(self, max_iterations: int) -> Program:
        """Return `program`, with NaN results where a loop needs `max_iterations`. It needs `has_iteration_limit`."""
        return _bind_seed(self._limited_program, max_iterations)

    def evaluate_with_native_rule(self, arrays: NamedArrays) -> NamedArrays:
        """Return the results of `program`, but with the rule evaluated at its own dtypes."""
        outputs = self.get_outputs(self.program(arrays))
        return _merge_results(outputs, self.rule.evaluate_batch(arrays, Precision.NATIVE))

    @cached_property
    def program_with_float64_algorithm(self) -> Program | None:
        """`program` with the function traced at float64, if it then has other equations than its promoted graph."""
        function = self.function
        try:
            input_types, placement = promote_types(function.input_types), replace(function.placement, x64=True)
            retraced = TracedEvaluator(function.function, input_types, placement, function.stage)
        except UserCodeError:
            return None
        is_same_algorithm = retraced.graph.arithmetic_primitives == self.graphs[0].arithmetic_primitives
        if is_same_algorithm or not retraced.capabilities.is_promotable:
            return None
        return lambda arrays: self.program(arrays) | retraced.evaluate_batch(arrays, Precision.HIGHEST)

    def get_outputs(self, results: NamedArrays) -> NamedArrays:
        return select_names(results, self.function.output_types)

    def get_rule_results(self, results: NamedArrays) -> NamedArrays:
        return frozendict({name: results[_RULE_PREFIX + name] for name in self.rule.output_types})

    def get_gradient(self, results: NamedArrays, input_index: int) -> np.ndarray:
        return results[_RULE_PREFIX + get_gradient_name(self._all_input_names[input_index])]

    def get_result_names(self, input_name: str) -> list[str]:
        """Return the names of the rule's results that hold the derivative with respect to `input_name`."""
        return [get_gradient_name(input_name)] if self.is_reverse else list(map(get_tangent_name, self.output_names))

    def build_arguments(self, inputs: Arrays, cotangents: Arrays, directions: Directions) -> NamedArrays:
        """Return the arguments of `program` for a batch of probes."""
        if self.is_reverse:
            seeds = cotangents
        else:
            seeds = [directions[i] if i in directions else np.zeros_like(inputs[i]) for i in self.input_indices]
        return frozendict(zip(self.rule.input_types, inputs + seeds, strict=True))

    def read_probes(self, results: NamedArrays, cotangents: Arrays, directions: Directions) -> ProbeEvaluation:
        """Reduce the results of `program` to what a batch of probes observes."""
        get_length = compute_direction_weight if self.is_reverse else compute_row_norms
        pairs = self.pair_derivatives(results, cotangents, directions)
        derivative = self.compute_directional_derivative(results, cotangents, directions)
        bound = sum(np.nan_to_num(compute_max_magnitudes(values) * get_length(vector)) for values, vector in pairs)
        return ProbeEvaluation(
            self.get_probed_outputs(results), derivative, np.maximum(bound, compute_finite_magnitudes(derivative))
        )

    def get_probed_outputs(self, results: NamedArrays) -> Arrays:
        return [promote_to_float64(results[name]) for name in self.output_names]

    def compute_directional_derivative(self, results: NamedArrays, cotangents: Arrays, directions: Directions) -> Any:
        """Return `cotangents · Jacobian · directions` for each row, according to the rule."""
        return sum(
            compute_row_dots(values, vector)
            for values, vector in self.pair_derivatives(results, cotangents, directions)
        )

    def pair_derivatives(
        self, results: NamedArrays, cotangents: Arrays, directions: Directions
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Pair each gradient with its direction, or in forward mode each tangent with its cotangent."""
        if self.is_reverse:
            return [(self.get_gradient(results, index), direction) for index, direction in directions.items()]
        tangents = [results[_RULE_PREFIX + get_tangent_name(name)] for name in self.output_names]
        return list(zip(tangents, cotangents))

    @cached_property
    def _all_input_names(self) -> list[str]:
        return list(self.function.input_types)

    @cached_property
    def _perturbed_program(self) -> Program:
        return self._compile_promoted(partial(PerturbingInterpreter, eps=self.function.eps))

    @cached_property
    def _limited_program(self) -> Program:
        return self._compile_promoted(IterationLimitInterpreter)

    def _compile_promoted(self, build_interpreter: InterpreterFactory | None = None) -> Program:
        rule = self.rule
        return compile_promoted_program(
            self.graphs, rule.input_types, self.result_types, rule.placement, rule.stage, build_interpreter
        )


def _bind_seed(program: Program, seed: int) -> Program:
    return lambda arrays: program(arrays | {PERTURBATION_SEED: np.full(count_rows(arrays), seed)})


def _join_programs(function_program: Program, rule_program: Program) -> Program:
    return lambda arrays: _merge_results(function_program(arrays), rule_program(arrays))


def _merge_results[T](outputs: frozendict[str, T], rule_results: Mapping[str, T]) -> frozendict[str, T]:
    return outputs | {_RULE_PREFIX + name: value for name, value in rule_results.items()}
