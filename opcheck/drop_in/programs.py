"""The two ways in which the screen runs a function: interpreted in 64 bits, or by eager JAX at its own dtypes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opcheck.drop_in.eager_interpreter import EagerInterpreter
from opcheck.ir.graph import Graph
from opcheck.ir.interpreter import get_current_platform
from opcheck.ir.promotion import promote_dtype

type Arrays = list[np.ndarray]

_MAX_INTERPRETED_COST = 10**7  # Elementwise operations. Above this, compiled code is faster.


class EagerProgram:
    """`function` maps floating arrays, of the types of `inputs`, to a list of floating arrays."""

    may_be_solver = False  # Whether it is known to have a `while` loop, which may stop at a tolerance.

    def __init__(self, function: Callable[..., list[Any]], inputs: Arrays) -> None:
        self._function = function

    @staticmethod
    def get_working_dtype(dtype: np.dtype) -> np.dtype:
        return dtype

    def evaluate_precise(self, arrays: Arrays) -> Arrays:
        """Take arrays of the working dtypes, and return 64-bit arrays."""
        return promote_arrays(self._function(*arrays))

    def evaluate_native_and_precise(self, arrays: Arrays) -> tuple[Arrays, Arrays]:
        results = list(map(np.asarray, self._function(*arrays)))
        return results, promote_arrays(results)


class InterpretedProgram(EagerProgram):
    """It computes in 64 bits, so its differences are precise at any dtype. It raises for an unsuitable function."""

    def __init__(self, function: Callable[..., list[Any]], inputs: Arrays) -> None:
        if get_current_platform() != "cpu":
            raise NotImplementedError("The interpreter emulates only a CPU.")
        graph = self._graph = Graph(function, inputs)
        if not graph.is_promotable or graph.kernels or "shard_map" in graph.primitives:
            raise NotImplementedError("The function has foreign code, a kernel or a mesh.")
        if graph.estimated_cost > _MAX_INTERPRETED_COST:
            raise NotImplementedError(f"The function takes over {_MAX_INTERPRETED_COST} operations.")
        self.may_be_solver = "while" in graph.primitives
        self._precise_interpreter = EagerInterpreter(rounds_results=False)
        self._native_interpreter = EagerInterpreter(rounds_results=True)

    @staticmethod
    def get_working_dtype(dtype: np.dtype) -> np.dtype:
        return np.dtype(promote_dtype(dtype))

    def evaluate_precise(self, arrays: Arrays) -> Arrays:
        return self._precise_interpreter.evaluate_program(self._graph.jaxpr, promote_arrays(arrays))

    def evaluate_native_and_precise(self, arrays: Arrays) -> tuple[Arrays, Arrays]:
        results = self._native_interpreter.evaluate_program(self._graph.jaxpr, promote_arrays(arrays))
        native_results = [result.astype(output.dtype) for result, output in zip(results, self._graph.outputs)]
        return native_results, self.evaluate_precise(arrays)


def promote_arrays(arrays: Sequence[np.ndarray]) -> Arrays:
    return [np.asarray(array).astype(promote_dtype(array.dtype)) for array in arrays]
