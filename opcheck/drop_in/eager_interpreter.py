"""Evaluating a jaxpr one equation at a time in 64 bits, with NumPy wherever it has the primitive.

Eager JAX compiles each primitive and each inner `jit` at each shape, which is most of the time of JAX's checker.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opcheck.array_types import is_inexact
from opcheck.execution.device_context import QUICK_CPU_OPTIONS
from opcheck.ir import compat
from opcheck.ir.graph import Eqn, Jaxpr, get_scan_counts
from opcheck.ir.interpreter import JaxprInterpreter
from opcheck.ir.numpy_primitives import ArrayFunction, translate_equation
from opcheck.ir.promotion import PromotingInterpreter, promote_dtype

type _Converter = Callable[[Any], Any]

_MAX_EQUATION_CALLS = 50_000  # For one evaluation. A longer loop is faster when it is compiled.
_MAX_COMPILED_PRIMITIVES = 1024


class EagerInterpreter(JaxprInterpreter):
    """With `rounds_results`, each result is rounded to its own dtype, which emulates a native run."""

    def __init__(self, rounds_results: bool) -> None:
        self._rounds_results = rounds_results
        self._call_count = 0
        # A loop evaluates the same equations many times. Each entry holds its equation, so that its id is not reused.
        self._functions: dict[int, tuple[Callable[..., list[Any]], Eqn]] = {}

    def evaluate_program(self, jaxpr: Jaxpr, arrays: Sequence[np.ndarray]) -> list[Any]:
        self._call_count = 0
        with jax.enable_x64(True):
            return self.evaluate_jaxpr(jaxpr, *arrays)

    def convert_constant(self, value: Any, aval: Any) -> Any:
        return _build_converter(aval.dtype, False)(super().convert_constant(value, aval))

    def evaluate_equation(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        self._call_count += 1
        if self._call_count > _MAX_EQUATION_CALLS:
            raise OverflowError(f"The evaluation takes over {_MAX_EQUATION_CALLS} equations.")
        entry = self._functions.get(id(eqn))
        return entry[0](*args) if entry else super().evaluate_equation(eqn, args)

    def evaluate_primitive(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        converters = [_build_converter(var.aval.dtype, self._rounds_results) for var in eqn.outvars]
        if numpy_function := _find_numpy_function(eqn, args):
            function = partial(_call_numpy_function, numpy_function, *converters)
        else:
            function = partial(_call_executable, _compile_primitive(_EquationKey.from_equation(eqn)), converters)
        self._functions[id(eqn)] = function, eqn
        return function(*args)

    def _evaluate_scan(self, eqn: Eqn, args: list[Any]) -> list[Any]:
        constant_count, carry_count = get_scan_counts(eqn)
        carry_end = constant_count + carry_count
        constants, carry, scanned_inputs = args[:constant_count], args[constant_count:carry_end], args[carry_end:]
        stacked = [np.empty(var.aval.shape, promote_dtype(var.aval.dtype)) for var in eqn.outvars[carry_count:]]
        indices = range(eqn.params["length"])
        for index in reversed(indices) if eqn.params["reverse"] else indices:
            slices = [array[index, ...] for array in scanned_inputs]
            results = self.evaluate_jaxpr(eqn.params["jaxpr"], *constants, *carry, *slices)
            carry = results[:carry_count]
            for array, result in zip(stacked, results[carry_count:]):
                array[index] = result
        return [*carry, *stacked]

    def _evaluate_while(self, eqn: Eqn, args: list[Any]) -> list[Any]:
        """Under `vmap`, the condition has the leading axes of the carry, and a row that has finished stays as it is."""
        condition_constants, body_constants, carry = compat.split_while_operands(eqn, args)
        while (is_running := self.evaluate_jaxpr(eqn.params["cond_jaxpr"], *condition_constants, *carry)[0]).any():
            results = self.evaluate_jaxpr(eqn.params["body_jaxpr"], *body_constants, *carry)
            if not is_running.all():
                results = [np.where(is_running.T, new.T, old.T).T for new, old in zip(results, carry)]
            carry = results
        return list(carry)

    def _evaluate_cond(self, eqn: Eqn, args: list[Any]) -> list[Any]:
        if compat.get_branch_platforms(eqn):
            return super()._evaluate_cond(eqn, args)
        branch_index, *operands = args
        return self.evaluate_jaxpr(eqn.params["branches"][int(branch_index)], *operands)


def _call_numpy_function(function: ArrayFunction, convert: _Converter, *operands: np.ndarray) -> list[Any]:
    return [convert(function(*[operand[..., None] for operand in operands])[..., 0])]  # The last axis indexes points.


def _call_executable(executable: Callable[..., Any], converters: list[_Converter], *operands: Any) -> list[Any]:
    return [convert(result) for convert, result in zip(converters, executable(*operands))]


@cache
def _build_converter(dtype: Any, rounds_value: bool) -> _Converter:
    """Return the function that converts a value of `dtype` to a NumPy array, in 64 bits if it is floating."""
    if not isinstance(dtype, np.dtype):  # That of a random key.
        return lambda value: value
    promoted_dtype = promote_dtype(dtype)
    if not is_inexact(dtype):
        return partial(np.asarray, dtype=dtype)
    min_normal = min(float(jnp.finfo(dtype).tiny), float(np.finfo(np.float32).tiny))

    def convert_value(value: Any) -> np.ndarray:
        value = np.asarray(value if dtype.kind == "c" else value.real, promoted_dtype)
        if not rounds_value:
            return value
        is_normal = np.abs(value) >= min_normal  # On a CPU, XLA flushes a subnormal to zero.
        return np.asarray(np.where(is_normal, value, 0 * value).astype(dtype), promoted_dtype)

    return convert_value


@dataclass(frozen=True)
class _EquationKey:
    identity: Hashable
    eqn: Eqn = field(compare=False)

    @classmethod
    def from_equation(cls, eqn: Eqn) -> _EquationKey:
        return cls((eqn.primitive, tuple(eqn.params.items()), tuple(var.aval for var in eqn.invars)), eqn)


@lru_cache(_MAX_COMPILED_PRIMITIVES)
def _compile_primitive(key: _EquationKey) -> Callable[..., Sequence[Any]]:
    def evaluate_primitive(*args: Any) -> Sequence[Any]:
        return PromotingInterpreter().evaluate_primitive(key.eqn, list(args))

    return jax.jit(evaluate_primitive, compiler_options=QUICK_CPU_OPTIONS)


def _find_numpy_function(eqn: Eqn, args: list[Any]) -> ArrayFunction | None:
    if len(eqn.outvars) != 1 or not all(isinstance(arg, np.ndarray) and arg.size for arg in args):
        return None
    return translate_equation(eqn) or _translate_other_equation(eqn)


def _translate_other_equation(eqn: Eqn) -> ArrayFunction | None:
    """Return the function of a primitive that the full checks leave to XLA: on complex numbers, integers or masks."""
    params = eqn.params
    match eqn.primitive.name:
        case "real" | "imag" | "conj" as name:
            return getattr(np, name)
        case "complex":
            return lambda real, imaginary: np.stack(np.broadcast_arrays(real, imaginary), -1).view(complex)[..., 0]
        case "mul":
            return np.multiply
        case "reduce_and":
            return partial(np.bitwise_and.reduce, axis=tuple(params["axes"]))
        case "reduce_or":
            return partial(np.bitwise_or.reduce, axis=tuple(params["axes"]))
        case "convert_element_type" if not is_inexact(eqn.invars[0].aval.dtype):
            return np.asarray  # The caller casts every result.
        case "reduce_sum":
            return partial(np.add.reduce, axis=tuple(params["axes"]))
        case "floor":
            return np.floor
        case "rev":
            return partial(np.flip, axis=tuple(params["dimensions"]))
    return None
