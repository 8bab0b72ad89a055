"""The interface through which checks evaluate a function, whether it is JAX code, a kernel or NumPy code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from opcheck.execution.first_call import FirstCall
from opcheck.execution.named_arrays import (
    NamedArrays,
    NamedTypes,
    Program,
    cast_arrays,
    promote_types,
    select_rows,
)
from opcheck.execution.placement import DevicePlacement
from opcheck.journal import UserCodeError
from opcheck.numerics.arrays import Arrays
from opcheck.numerics.comparison import compute_relative_errors

type NamedFunction = Callable[[Mapping[str, Any]], dict[str, Any]]  # Of one point, on arrays or tracers.

SECONDS_PER_ELEMENT = 1e-9
_FLOAT64_TEST_ROWS = 3


class Precision(Enum):
    NATIVE = auto()  # The function's own dtypes.
    HIGHEST = auto()  # Float64 if that computes the same function, and otherwise its own dtypes.


@dataclass(frozen=True)
class Capabilities:
    """What can be done with one function. A JAX forward may have an FFI backward, so each has its own."""

    is_traceable: bool  # It has a jaxpr, so it can be transformed, rewritten and compiled in several ways.
    is_promotable: bool  # Its jaxpr can be evaluated in float64, and is then exactly the same function.
    has_foreign_code: bool  # It runs a kernel, a callback or NumPy code, which may crash or have side effects.
    has_loops: bool = False  # It may be an iterative solver, whose values have noise at its tolerance.

    @property
    def may_be_solver(self) -> bool:
        """Whether it has a loop, or code that cannot be inspected for one."""
        return self.has_loops or not self.is_promotable


class Evaluator(ABC):
    """One function at one signature. Its programs accept floats of any width, and cast them."""

    output_types: NamedTypes
    capabilities: Capabilities
    seconds_per_point: float  # A static estimate, from sizes alone, so that no check depends on the clock.
    eps: float  # The machine epsilon of the narrowest floats that it computes with.

    def __init__(self, function: NamedFunction, input_types: NamedTypes, placement: DevicePlacement, stage: str):
        self.function = function
        self.input_types = input_types
        self.placement = placement
        self.stage = stage  # "forward" or "backward", for the journal.
        self.first_call: FirstCall | None = None  # Recorded for foreign code, for the purity check.
        self._output_names: list[str] = []
        self._accepts_float64: bool | None = None  # Tested at the first evaluation, if it is not promotable.

    def evaluate_batch(self, arrays: NamedArrays, precision: Precision) -> NamedArrays:
        return self.get_program(precision)(arrays)

    def get_program(self, precision: Precision) -> Program:
        """Return the program for `precision`. Its compile may start in the background."""
        if precision is Precision.NATIVE:
            return self._native_program
        return self._float64_program if self.capabilities.is_promotable else self._evaluate_in_widest_dtype

    def sample_rounding_errors(self, arrays: NamedArrays, rng: np.random.Generator) -> NamedArrays:
        """Return a random rounding error at the function's own dtypes, for each floating result and each point.

        The result is empty for a function that has no model of its rounding.
        """
        return frozendict()

    @property
    def jit_program(self) -> Program:
        """The function at its own dtypes, run exactly as the user would run it."""
        return self._native_program

    @property
    def numpy_program(self) -> Program | None:
        """The function at its own dtypes, with each equation evaluated by NumPy, if that saves a compile."""
        return None

    @property
    def reaches_float64(self) -> bool:
        """Whether `Precision.HIGHEST` is known to be float64."""
        return self.capabilities.is_promotable or bool(self._accepts_float64)

    def call_flat(self, *point: Any) -> list[Any]:
        """Call the function on one point, with inputs and outputs in the order of their types."""
        outputs = self.function(dict(zip(self.input_types, point)))
        self._output_names = list(outputs)
        return list(outputs.values())

    @property
    @abstractmethod
    def _native_program(self) -> Program: ...

    @property
    @abstractmethod
    def _float64_program(self) -> Program:
        """Unless the function is promotable, this may raise or compute something else."""

    def _evaluate_in_widest_dtype(self, arrays: NamedArrays) -> NamedArrays:
        if self._accepts_float64 is None:
            self._accepts_float64 = self._test_float64(select_rows(arrays, slice(_FLOAT64_TEST_ROWS)))
        program = self._float64_program if self._accepts_float64 else self._native_program
        return program(arrays)

    def _test_float64(self, arrays: NamedArrays) -> bool:
        """Return whether float64 inputs give the native results. A float32 kernel may misread them or raise."""
        if self.input_types == promote_types(self.input_types):
            return False
        try:
            float64_results = list(self._float64_program(arrays).values())
        except UserCodeError:
            return False
        native_results = list(self._native_program(arrays).values())
        if [result.shape for result in float64_results] != [result.shape for result in native_results]:
            return False
        floors = [0] * len(native_results)
        # In both directions, since `compute_relative_errors` ignores elements whose expected value is not finite.
        relative_errors = np.maximum(
            compute_relative_errors(float64_results, native_results, floors),
            compute_relative_errors(native_results, float64_results, floors),
        )
        return bool(np.median(relative_errors.max(axis=0)) <= self.eps**0.5)  # Half of the digits.

    def _build_program(self, call_batch: Callable[[Arrays], Arrays], input_types: NamedTypes) -> Program:
        """Return `call_batch`, which takes positional arrays of `input_types`, as a program on named arrays."""

        def evaluate_arrays(arrays: NamedArrays) -> NamedArrays:
            inputs = cast_arrays(arrays, input_types)
            outputs = call_batch(list(inputs.values()))
            results = frozendict(zip(self._output_names, outputs))
            if self.capabilities.has_foreign_code and not self.first_call:
                self.first_call = FirstCall(evaluate_arrays, select_rows(inputs, [0]), select_rows(results, [0]))
            return results

        return evaluate_arrays
