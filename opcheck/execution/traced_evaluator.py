"""The evaluator for JAX code. It traces the function once, and compiles that jaxpr in several ways."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from opcheck.array_types import is_inexact
from opcheck.execution.call_threads import benefits_from_threads, dispatch_to_threads
from opcheck.execution.compile_tasks import CompileTask
from opcheck.execution.device_context import CompilerOptions
from opcheck.execution.dispatch import call_asynchronously, call_sequentially
from opcheck.execution.evaluator import SECONDS_PER_ELEMENT, Capabilities, Evaluator, NamedFunction, Precision
from opcheck.execution.named_arrays import NamedArrays, NamedTypes, Program, count_rows, promote_types
from opcheck.execution.placement import DevicePlacement
from opcheck.execution.promoted_program import PERTURBATION_SEED, compile_promoted_program
from opcheck.execution.small_program import build_small_program
from opcheck.ir.barriers import BarrierInterpreter
from opcheck.ir.dot_precision import get_product_eps
from opcheck.ir.graph import Graph
from opcheck.ir.monte_carlo import MonteCarloInterpreter
from opcheck.ir.native import (
    NativeInterpreter,
    build_native_function,
    estimate_simulation_seconds,
    has_hardware_kernel,
    reset_simulators_on_error,
)
from opcheck.journal import track_stage
from opcheck.numerics.arrays import Arrays

_MIN_ELEMENTS_TO_OPTIMIZE = 10**6  # For each point. Above this, running costs more than optimizing.


class TracedEvaluator(Evaluator):
    def __init__(self, function: NamedFunction, input_types: NamedTypes, placement: DevicePlacement, stage: str):
        super().__init__(function, input_types, placement, stage)
        self._context = placement.target_context
        with self._context.activate(), track_stage("trace"):
            self.graph = Graph(self.call_flat, list(input_types.values()))
            self._native_function = build_native_function(self.graph)
            has_foreign_code = self.graph.has_foreign_code or has_hardware_kernel(self.graph)
            simulation_seconds = estimate_simulation_seconds(self.graph)
        self.placement = placement.select_reference(self.graph)
        self.output_types = frozendict(zip(self._output_names, self.graph.outputs))
        self.capabilities = Capabilities(
            is_traceable=True,
            is_promotable=self.graph.is_promotable,
            has_foreign_code=has_foreign_code,
            has_loops=self.graph.has_loops,
        )
        self.seconds_per_point = self.graph.estimated_cost * SECONDS_PER_ELEMENT + simulation_seconds
        self.is_cheap = self.graph.estimated_cost <= _MIN_ELEMENTS_TO_OPTIMIZE
        self.eps = max(self.graph.max_eps, get_product_eps(self.graph, placement.target.platform))

    def retrace_function(self) -> TracedEvaluator:
        return TracedEvaluator(self.function, self.input_types, self.placement, self.stage)

    def vectorize_function(self, batched_names: Collection[str], axis_size: int) -> TracedEvaluator:
        """Return the function under `vmap`, with a leading axis of `axis_size` on the inputs in `batched_names`."""
        return TracedEvaluator(*self._apply_vmap(batched_names, axis_size), self.placement, self.stage)

    def trace_vectorized(self, batched_names: Collection[str], axis_size: int) -> None:
        """Raise what `vectorize_function` would raise, without the cost of analyzing its graph."""
        function, input_types = self._apply_vmap(batched_names, axis_size)
        with self._context.activate(), track_stage("trace"):
            jax.eval_shape(lambda *arrays: function(dict(zip(input_types, arrays))), *input_types.values())

    def _apply_vmap(self, batched_names: Collection[str], axis_size: int) -> tuple[NamedFunction, NamedTypes]:
        in_axes = [0 if name in batched_names else None for name in self.input_types]
        batched_types = {
            name: jax.ShapeDtypeStruct((axis_size, *aval.shape), aval.dtype)
            for name, aval in self.input_types.items()
            if name in batched_names
        }

        def call_vectorized(arrays: Mapping[str, Any]) -> dict[str, Any]:
            results = jax.vmap(self.call_flat, in_axes)(*arrays.values())
            return dict(zip(self.output_types, results))

        return call_vectorized, self.input_types | batched_types

    def sample_rounding_errors(self, arrays: NamedArrays, rng: np.random.Generator) -> NamedArrays:
        if not self.capabilities.is_promotable:
            return frozendict()
        seeds = rng.integers(1, 2**63, count_rows(arrays))
        perturbed = self._monte_carlo_program(arrays | {PERTURBATION_SEED: seeds})
        exact = self._monte_carlo_program(arrays | {PERTURBATION_SEED: np.zeros_like(seeds)})
        errors = {name: perturbed[name] - exact[name] for name in exact if is_inexact(exact[name].dtype)}
        return frozendict({name: np.where(np.isfinite(exact[name]), error, 0) for name, error in errors.items()})

    @cached_property
    def _monte_carlo_program(self) -> Program:
        return compile_promoted_program(
            [self.graph], self.input_types, self.output_types, self.placement, self.stage, MonteCarloInterpreter
        )

    @cached_property
    def jit_program(self) -> Program:
        return self.compile_with_options({})

    def compile_with_options(self, options: CompilerOptions) -> Program:
        """Return the program that `jax.jit(function, compiler_options=options)` compiles."""
        if self._native_function is not self.graph:  # Its kernels are interpreted, so their machine code is not tested.
            options = self._context.get_reduced_options(is_quick=False) | options
        task = self._context.start_compile(
            self._native_function, self.input_types.values(), is_quick=False, options=options
        )
        return self._build_compiled_program(task)

    @cached_property
    def unoptimized_program(self) -> Program:
        """The results of eager execution, from a single compile in which XLA cannot optimize across equations."""

        def call_with_barriers(zero: Any, *point: Any) -> list[Any]:
            return BarrierInterpreter(zero).evaluate_jaxpr(self.graph.jaxpr, *point)

        zero = np.uint8(0)
        input_types = [jax.ShapeDtypeStruct((), zero.dtype), *self.input_types.values()]
        task = self._context.start_compile(call_with_barriers, input_types, is_quick=self.is_cheap)
        return self._build_compiled_program(task, zero)

    @cached_property
    def numpy_program(self) -> Program | None:
        return build_small_program([self.graph], self.input_types, self.output_types, is_promoted=False)

    @cached_property
    def eager_program(self) -> Program:
        """Real eager execution, which compiles each primitive separately and runs loops in Python."""

        def call_batch(arrays: Arrays) -> Arrays:
            with jax.disable_jit(), self._context.activate():
                return call_sequentially(
                    partial(NativeInterpreter().evaluate_jaxpr, self.graph.jaxpr), arrays, self.stage
                )

        return self._build_program(call_batch, self.input_types)

    @cached_property
    def _native_program(self) -> Program:
        if not (self.is_cheap or self.capabilities.is_promotable):  # It then serves for finite differences too.
            return self.jit_program
        task = self._context.start_compile(self._native_function, self.input_types.values(), is_quick=self.is_cheap)
        return self._build_compiled_program(task)

    @cached_property
    def _float64_program(self) -> Program:
        if self.capabilities.is_promotable:
            return compile_promoted_program(
                [self.graph], self.input_types, self.output_types, self.placement, self.stage
            )
        placement = replace(self.placement, x64=True)
        retraced = TracedEvaluator(self.function, promote_types(self.input_types), placement, self.stage)
        return retraced.get_program(Precision.NATIVE)

    def _build_compiled_program(self, task: CompileTask, *leading_arguments: Any) -> Program:
        def call_batch(arrays: Arrays) -> Arrays:
            executable = partial(task.executable, *leading_arguments)
            if self.capabilities.has_foreign_code:
                with self._context.activate_for_callbacks(), reset_simulators_on_error(self.graph):
                    return call_sequentially(executable, arrays, self.stage)
            with self._context.activate():
                if self.capabilities.has_loops:  # A loop may not terminate, and the timeout must name its inputs.
                    return call_sequentially(executable, arrays, self.stage)
                thread_context = self._context if benefits_from_threads([self.graph], self._context) else None
                with dispatch_to_threads(executable, thread_context) as dispatch_call:
                    return call_asynchronously(dispatch_call, arrays, self.stage)

        return self._build_program(call_batch, self.input_types)
