"""The programs of an op at a large signature. Their arguments and their large results stay on the device."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opcheck.execution.derivative import Derivative
from opcheck.execution.device_context import CompilerOptions, DeviceContext
from opcheck.execution.device_memory import count_bytes, format_bytes, measure_program_bytes
from opcheck.execution.device_point import (
    DIRECTION_COUNT,
    DevicePoint,
    apply_via,
    get_point_type,
    perturb_parameters,
    step_parameters,
)
from opcheck.execution.device_reductions import measure_magnitude
from opcheck.execution.evaluator import Evaluator, Precision
from opcheck.execution.named_arrays import get_gradient_name, promote_types
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.placement import describe_device
from opcheck.execution.promoted_program import InterpreterFactory, build_promoted_function
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.generation.signature import Signature
from opcheck.ir.graph import Graph
from opcheck.ir.native import build_native_function
from opcheck.ir.promotion import PerturbingInterpreter
from opcheck.journal import track_stage
from opcheck.numerics.arrays import promote_to_float64
from opcheck.numerics.directions import STANDARD_DEVIATIONS
from opcheck.numerics.probes import compute_function_difference
from opcheck.settings import SpecError

type DeviceArrays = dict[str, Any]  # The results at one point, with no batch axis.

_NO_PERTURBATION = np.zeros(DIRECTION_COUNT)


class MemoryLimitError(SpecError):
    """A signature needs more memory than its device has."""

    def __init__(self, signature: Signature, required_bytes: int, limit_bytes: int, device_name: str) -> None:
        super().__init__(
            f"Checking {signature} needs at least {format_bytes(required_bytes)} of {device_name} memory, and the "
            f"limit is {format_bytes(limit_bytes)}. Declare smaller sizes, or use a device with more memory."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return SpecError, self.args


class LargeInstance:
    """Compiles each program on first use, and raises `MemoryLimitError` if it does not fit beside the point."""

    def __init__(self, instance: OpInstance, limit_bytes: int) -> None:
        self.instance = instance
        self.signature = instance.signature
        self.float64_context = DeviceContext(instance.placement.target, x64=True, mesh=instance.placement.mesh)
        self._limit_bytes = limit_bytes

    @cached_property
    def gradient_names(self) -> list[str]:
        return list(map(get_gradient_name, self.instance.differentiated_inputs)) if self.instance.vjp else []

    def evaluate_float64(
        self, evaluator: Evaluator, names: Sequence[str], point: DevicePoint, relative_steps: Any = _NO_PERTURBATION
    ) -> DeviceArrays:
        return self.get_program(evaluator, names, Precision.HIGHEST)(point, relative_steps)

    def evaluate_natively(self, evaluator: Evaluator, names: Sequence[str], point: DevicePoint) -> DeviceArrays:
        arrays = [*self.compute_arguments(point.parameters), *point.cotangents]
        results = self.get_program(evaluator, names, Precision.NATIVE)(*arrays[: len(evaluator.input_types)])
        return {name: results[name] for name in names}

    def compute_arguments(self, parameters: list[Any]) -> list[Any]:
        """Return the op's arguments at their own dtypes."""
        arguments = list(parameters)
        for index, leaf in self.instance.via.mapped_leaves.items():
            parameter = promote_to_float64(arguments[index]) if leaf.is_floating else arguments[index]
            arguments[index] = apply_via(leaf, parameter).astype(self.instance.via.argument_types[leaf.name].dtype)
        return arguments

    def get_program(self, evaluator: Evaluator, names: Sequence[str], precision: Precision) -> Callable[..., Any]:
        assert isinstance(evaluator, TracedEvaluator)
        if precision is Precision.NATIVE:
            return self.instance.get_cached((__name__, evaluator), partial(self._compile_native, evaluator))
        return self.instance.get_cached((__name__, evaluator, *names), partial(self._compile_float64, evaluator, names))

    def get_probe_program(self, derivative: Derivative, perturbs_constants: bool = False) -> Callable[..., Any]:
        """Return a program for the function difference, the directional derivative and the derivative's scale.

        It takes the point, the float64 outputs there, the steps and the direction (both indexed `[leaf, direction]`),
        and the seed of the perturbation of constants.
        """
        compile_program = partial(self._compile_probe, derivative, perturbs_constants)
        return self.instance.get_cached((__name__, derivative, perturbs_constants), compile_program)

    def validate_memory(self, program_bytes: int) -> None:
        """Raise `MemoryLimitError` unless `program_bytes` fit beside the arrays that the checks hold."""
        # The inputs come first, since JAX cannot trace arrays of every size.
        self._validate_bytes(count_bytes(self.signature.leaves))
        self._validate_bytes(self._resident_bytes + program_bytes)

    def _validate_bytes(self, required_bytes: int) -> None:
        if required_bytes > self._limit_bytes:
            device_name = describe_device(self.instance.placement.target)
            raise MemoryLimitError(self.signature, required_bytes, self._limit_bytes, device_name)

    @cached_property
    def _point_type(self) -> DevicePoint:
        return get_point_type(self.signature, list(self.instance.cotangent_types.values()))

    @cached_property
    def _resident_bytes(self) -> int:
        """The point, and its float64 results twice: the true ones, and those that are being compared with them."""
        result_types = promote_types(self.instance.vjp_or_forward.output_types)
        return count_bytes(jax.tree.leaves(self._point_type)) + 2 * count_bytes(result_types.values())

    def _compile_native(self, evaluator: TracedEvaluator) -> Callable[..., Any]:
        """This is the user's own `jit`, so it returns every result and has XLA's default options."""

        def evaluate_point(*arrays: Any) -> DeviceArrays:
            return dict(zip(evaluator.output_types, build_native_function(evaluator.graph)(*arrays)))

        context = self.instance.placement.target_context
        return self._compile(evaluate_point, list(evaluator.input_types.values()), context, evaluator.stage, {})

    def _compile_float64(self, evaluator: TracedEvaluator, names: Sequence[str]) -> Callable[..., Any]:
        def evaluate_point(point: DevicePoint, relative_steps: Any) -> DeviceArrays:
            arguments = map(apply_via, self.signature.leaves, perturb_parameters(self.signature, point, relative_steps))
            arrays = _add_batch_axis([*arguments, *map(promote_to_float64, point.cotangents)])
            results = dict(zip(evaluator.output_types, build_promoted_function([evaluator.graph])(*arrays)))
            return {name: results[name][0] for name in names}

        return self._compile(
            evaluate_point, [self._point_type, _NO_PERTURBATION], self.float64_context, evaluator.stage
        )

    def _compile_probe(self, derivative: Derivative, perturbs_constants: bool) -> Callable[..., Any]:
        graphs: Sequence[Graph] = derivative.graphs
        build_interpreter: InterpreterFactory | None = None
        if perturbs_constants:
            build_interpreter = partial(PerturbingInterpreter, eps=derivative.function.eps)

        def sample_step(point: DevicePoint, origin_outputs: list[Any], steps: Any, direction: Any, seed: Any) -> Any:
            def compute_arguments(steps: Any) -> list[Any]:
                return _add_batch_axis(list(map(apply_via, self.signature.leaves, step_parameters(point, steps))))

            inputs, tangents = jax.jvp(compute_arguments, (steps,), (direction,))
            directions = {index: tangents[index] for index in derivative.input_indices}
            cotangents = _add_batch_axis(list(map(promote_to_float64, point.cotangents)))
            arguments = derivative.build_arguments(inputs, cotangents, directions)
            values = build_promoted_function(graphs, build_interpreter)(*arguments.values(), seed[None])
            results = frozendict(zip(derivative.result_types, values))
            outputs = derivative.get_probed_outputs(results)
            pairs = derivative.pair_derivatives(results, cotangents, directions)
            return (
                compute_function_difference(outputs, _add_batch_axis(origin_outputs), cotangents)[0],
                derivative.compute_directional_derivative(results, cotangents, directions)[0],
                sum(_compute_derivative_scale(*pair) for pair in pairs),
            )

        output_types = promote_types(self.instance.cotangent_types)
        steps = np.zeros((len(self.signature.leaves), DIRECTION_COUNT))
        types = [self._point_type, list(output_types.values()), steps, steps, np.uint64(0)]
        return self._compile(sample_step, types, self.float64_context, derivative.rule.stage)

    def _compile(
        self,
        function: Callable[..., Any],
        input_types: list[Any],
        context: DeviceContext,
        stage: str,
        options: CompilerOptions | None = None,
    ) -> Callable[..., Any]:
        executable: Any = context.start_separate_compile(
            function, input_types, is_quick=False, options=options
        ).executable
        self.validate_memory(measure_program_bytes(executable))
        input_shardings, _ = executable.input_shardings

        def call_executable(*arguments: Any) -> Any:
            with context.activate_for_callbacks(), track_stage(stage):
                return jax.block_until_ready(executable(*jax.device_put(arguments, input_shardings)))

        return call_executable


def validate_intermediates(instance: OpInstance, limit_bytes: int) -> None:
    """Raise `MemoryLimitError` if the float64 program of a signature that is run in batches does not fit."""
    evaluator, device = instance.vjp_or_forward, instance.placement.target
    if not (isinstance(evaluator, TracedEvaluator) and evaluator.capabilities.is_promotable):
        return
    # Each element of an intermediate adds to the cost, so a cheaper graph fits, and needs no compile to show that.
    max_bytes = np.dtype(np.float64).itemsize * evaluator.graph.estimated_cost
    if evaluator.placement.reference == device and max_bytes > limit_bytes:
        LargeInstance(instance, limit_bytes).get_program(evaluator, list(evaluator.output_types), Precision.HIGHEST)


def _add_batch_axis(arrays: list[Any]) -> list[Any]:
    return [array[None] for array in arrays]


def _compute_derivative_scale(derivatives: Any, vector: Any) -> Any:
    """As in `compute_direction_weight`, the errors of many elements partly cancel."""
    weight = jnp.minimum(jnp.abs(vector).sum(), STANDARD_DEVIATIONS * measure_magnitude(vector).norm)
    return measure_magnitude(derivatives).maximum * weight
