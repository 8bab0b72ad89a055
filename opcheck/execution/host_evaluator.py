"""The evaluator for NumPy code, which is called directly, on copies of its inputs."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from opcheck.array_types import MalformedOutputError, is_inexact
from opcheck.execution.device_context import DeviceContext
from opcheck.execution.dispatch import call_sequentially
from opcheck.execution.evaluator import SECONDS_PER_ELEMENT, Capabilities, Evaluator, NamedFunction
from opcheck.execution.named_arrays import NamedArrays, NamedTypes, Program, get_types, promote_types
from opcheck.execution.placement import DevicePlacement
from opcheck.ir.graph import get_max_eps
from opcheck.numerics.arrays import Arrays

type Layout = Callable[[np.ndarray], np.ndarray]  # Returns the same values with other strides.

_PASS_COUNT = 32  # Over its inputs. The cost of NumPy code is unknown, and this is typical.


class HostEvaluator(Evaluator):
    capabilities = Capabilities(is_traceable=False, is_promotable=False, has_foreign_code=True)

    def __init__(self, function: NamedFunction, sample: NamedArrays, placement: DevicePlacement, stage: str) -> None:
        """Call `function` on `sample`, a batch of one valid point, to find its output types."""
        super().__init__(function, get_types(sample), placement, stage)
        self.output_types = frozendict()  # So that this first call accepts any shapes.
        self.output_types = get_types(self._native_program(sample))
        self.seconds_per_point = _PASS_COUNT * SECONDS_PER_ELEMENT * sum(array.size for array in sample.values())
        self.eps = get_max_eps([aval.dtype for aval in (*self.input_types.values(), *self.output_types.values())])

    def build_layout_program(self, layout: Layout) -> Program:
        """Return the native program, with `layout` applied to each input that is not a scalar."""
        return self._build_host_program(self.placement.target_context, self.input_types, layout)

    @cached_property
    def _native_program(self) -> Program:
        return self._build_host_program(self.placement.target_context, self.input_types)

    @cached_property
    def _float64_program(self) -> Program:
        context = replace(self.placement.target_context, x64=True)
        return self._build_host_program(context, promote_types(self.input_types))

    def _build_host_program(
        self, context: DeviceContext, input_types: NamedTypes, layout: Layout = np.asarray
    ) -> Program:
        def call_on_copies(*point: np.ndarray) -> Arrays:
            copies = [layout(np.array(array)) if array.ndim else np.array(array) for array in point]
            results = [np.array(result) for result in self.call_flat(*copies)]
            self._validate_types(results)
            return results

        def call_batch(arrays: Arrays) -> Arrays:
            with context.activate():
                return call_sequentially(call_on_copies, arrays, self.stage)

        return self._build_program(call_batch, input_types)

    def _validate_types(self, results: Arrays) -> None:
        for result, aval in zip(results, self.output_types.values()):
            if result.shape != aval.shape:
                raise MalformedOutputError(
                    f"An output has shape {aval.shape} at one point and {result.shape} at another."
                )
            if is_inexact(result.dtype) and not is_inexact(aval.dtype):  # It would never be differentiated.
                raise MalformedOutputError(
                    f"An output has dtype {aval.dtype} at one point and {result.dtype} at another. "
                    "Return a float at every point, such as 0.0 for 0."
                )
