"""Evaluating a small jaxpr with NumPy, which finishes sooner than XLA can compile it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from opcheck.array_types import is_inexact
from opcheck.ir.graph import CALL_PRIMITIVES, Eqn, Graph
from opcheck.ir.interpreter import CseInterpreter
from opcheck.ir.numpy_primitives import ArrayFunction, translate_equation
from opcheck.ir.promotion import promote_dtype
from opcheck.numerics.arrays import Arrays


class _UnsupportedGraphError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class _Register:
    index: int
    dtype: np.dtype
    depends_on_float: bool  # On a floating input.


class NumpyProgram(CseInterpreter):
    """Interpreting a jaxpr records its equations as a flat list of steps, which `evaluate_batch` then runs."""

    def __init__(self, graphs: Sequence[Graph], is_promoted: bool) -> None:
        """Each graph takes a prefix of the last one's inputs. With `is_promoted`, every float is float64."""
        super().__init__()
        self._is_promoted = is_promoted
        input_types = graphs[-1].jaxpr.in_avals
        self._initial_values: list[Any] = []  # For each register. Only those of constants are known.
        self._steps: list[tuple[ArrayFunction, list[int], _Register]] = []
        inputs = [self._add_register(aval, is_inexact(aval.dtype)) for aval in input_types]
        outputs = [*self.evaluate_jaxpr(graph.jaxpr, *inputs[: len(graph.jaxpr.in_avals)]) for graph in graphs]
        self._output_indices = [self._get_register(output).index for output in outputs]

    def evaluate_batch(self, *arrays: np.ndarray) -> Arrays:
        """Axis 0 of the inputs and of the outputs indexes points."""
        values = [np.ascontiguousarray(np.moveaxis(array, 0, -1)) for array in arrays]
        values += self._initial_values[len(arrays) :]
        with np.errstate(all="ignore"):
            for function, operand_indices, result in self._steps:
                operands = [values[index] for index in operand_indices]
                values[result.index] = function(*operands).astype(result.dtype, copy=False)
        outputs = [np.moveaxis(values[index], -1, 0) for index in self._output_indices]
        return [np.broadcast_to(output, (len(arrays[0]), *output.shape[1:])).copy() for output in outputs]

    def evaluate_equation(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        if eqn.primitive.name not in CALL_PRIMITIVES and (len(eqn.outvars) != 1 or not translate_equation(eqn)):
            raise _UnsupportedGraphError
        return super().evaluate_equation(eqn, args)

    def evaluate_primitive(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        operands = list(map(self._get_register, args))
        result_type = eqn.outvars[0].aval
        result = self._add_register(result_type, any(operand.depends_on_float for operand in operands))
        compares_floats = result_type.dtype == bool and is_inexact(eqn.invars[0].aval.dtype)
        if (
            self._is_promoted and compares_floats and not result.depends_on_float
        ):  # That must happen at their own dtype.
            raise _UnsupportedGraphError
        function = translate_equation(eqn)
        assert function
        self._steps.append((function, [operand.index for operand in operands], result))
        return [result]

    def _get_register(self, value: Any) -> _Register:
        if isinstance(value, _Register):
            return value
        if not isinstance(value, np.ndarray):
            raise _UnsupportedGraphError
        register = self._add_register(jax.core.ShapedArray(value.shape, value.dtype), depends_on_float=False)
        self._initial_values[register.index] = value.astype(register.dtype)[..., None]
        return register

    def _add_register(self, aval: Any, depends_on_float: bool) -> _Register:
        is_plain = type(aval) is jax.core.ShapedArray and isinstance(aval.dtype, np.dtype) and aval.size
        dtype = promote_dtype(aval.dtype) if is_plain and self._is_promoted else aval.dtype
        if not is_plain or not (dtype.kind in "biu" or dtype in (np.float32, np.float64)):
            raise _UnsupportedGraphError
        self._initial_values.append(None)
        return _Register(len(self._initial_values) - 1, dtype, depends_on_float)


def build_numpy_program(graphs: Sequence[Graph], is_promoted: bool) -> NumpyProgram | None:
    """Return None if a graph has an equation or a dtype that NumPy cannot evaluate as JAX does."""
    try:
        return NumpyProgram(graphs, is_promoted)
    except _UnsupportedGraphError:
        return None
