"""JAX's most common primitives, in NumPy. Every array has one more axis than its aval: the last one indexes points.

That axis is last so that NumPy's inner loops are long, and so that axis numbers and broadcasting need no change. Its
size is 1 for a constant.
"""

import math
import string
from collections.abc import Callable
from functools import partial

import numpy as np

from opcheck.array_types import is_inexact
from opcheck.ir.graph import Eqn

type ArrayFunction = Callable[..., np.ndarray]


def _vectorize_function(function: Callable[[float], float]) -> ArrayFunction:
    return lambda x: np.fromiter(map(function, x.ravel().tolist()), float, x.size).reshape(x.shape)


def _return_operand(x: np.ndarray) -> np.ndarray:
    return x


def _evaluate_polynomial(x: np.ndarray, *coefficients: np.ndarray) -> np.ndarray:
    result = coefficients[-1] + np.zeros_like(x)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _divide_integers(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Divide as XLA does: round toward zero, and set every bit where `y` is zero."""
    divisor = np.where(y == 0, np.ones_like(y), y)
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, divisor)) // divisor)


_ELEMENTWISE: dict[str, ArrayFunction] = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "copy": _return_operand,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "stop_gradient": _return_operand,
    "sub": np.subtract,
}
# These differ from JAX's for integers.
_FLOATING_ELEMENTWISE: dict[str, ArrayFunction] = {
    "atan": np.arctan,
    "atan2": np.arctan2,
    "cos": np.cos,
    "cosh": np.cosh,
    "div": np.divide,
    "erf": _vectorize_function(math.erf),
    "erfc": _vectorize_function(math.erfc),
    "exp": np.exp,
    "expm1": np.expm1,
    "is_finite": np.isfinite,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "mul": np.multiply,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "polynomial": _evaluate_polynomial,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sign": np.sign,
    "sin": np.sin,
    "sinh": np.sinh,
    "sqrt": np.sqrt,
    "square": np.square,
    "tan": np.tan,
    "tanh": np.tanh,
}
_INTEGER_ELEMENTWISE: dict[str, ArrayFunction] = {
    "div": _divide_integers,
    "mul": np.multiply,
    "rem": lambda x, y: x - y * _divide_integers(x, y),
    "sign": np.sign,
}
_REDUCTIONS: dict[str, np.ufunc] = {"reduce_max": np.maximum, "reduce_min": np.minimum, "reduce_sum": np.add}


def translate_equation(eqn: Eqn) -> ArrayFunction | None:
    """Return the function of an equation that has one result, or None if NumPy is not known to match JAX."""
    name, params = eqn.primitive.name, eqn.params
    is_floating = all(is_inexact(var.aval.dtype) for var in eqn.invars)
    result_type = eqn.outvars[0].aval
    shape = result_type.shape
    match name:
        case _ if name in _ELEMENTWISE:
            return _ELEMENTWISE[name]
        case _ if name in _FLOATING_ELEMENTWISE and is_floating:
            return _FLOATING_ELEMENTWISE[name]
        case _ if name in _INTEGER_ELEMENTWISE and not is_floating and eqn.invars[0].aval.dtype == result_type.dtype:
            return _INTEGER_ELEMENTWISE[name]
        case _ if name in _REDUCTIONS and is_floating:
            return partial(_REDUCTIONS[name].reduce, axis=tuple(params["axes"]))
        case "integer_pow" if is_floating:
            return lambda x: x ** params["y"]
        case "dot_general" if is_floating:
            return partial(np.einsum, _format_contraction(eqn))
        case "convert_element_type" if is_inexact(result_type.dtype) or not is_floating:
            return _return_operand  # The caller casts every result.
        case "bitcast_convert_type" if eqn.invars[0].aval.dtype.itemsize == result_type.dtype.itemsize == 4:
            operand_dtype = eqn.invars[0].aval.dtype
            return lambda x: x.astype(operand_dtype).view(result_type.dtype)
        case "select_n" if eqn.invars[0].aval.dtype == bool and len(eqn.invars) == 3:
            return _select_elements
        case "broadcast_in_dim" if list(params["broadcast_dimensions"]) == sorted(params["broadcast_dimensions"]):
            sizes = dict(zip(params["broadcast_dimensions"], eqn.invars[0].aval.shape))
            return partial(_broadcast_array, [sizes.get(axis, 1) for axis in range(len(shape))], shape)
        case "reshape" | "squeeze" if name == "squeeze" or params["dimensions"] is None:
            return lambda x: x.reshape(*shape, -1)
        case "transpose":
            return lambda x: x.transpose(*params["permutation"], -1)
        case "iota":
            indices = np.indices(shape)[params["dimension"]][..., None]
            return lambda: indices
        case "concatenate":
            return partial(_concatenate_arrays, params["dimension"])
        case "slice":
            strides = params["strides"] or [1] * len(shape)
            index = tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
            return lambda x: x[index]
    return None


def _select_elements(predicate: np.ndarray, if_false: np.ndarray, if_true: np.ndarray) -> np.ndarray:
    return np.where(predicate, if_true, if_false)


def _broadcast_array(expanded_shape: list[int], shape: tuple[int, ...], x: np.ndarray) -> np.ndarray:
    result = np.empty((*shape, x.shape[-1]), x.dtype)  # Faster than `np.broadcast_to` for a small array.
    result[...] = x.reshape(*expanded_shape, -1)
    return result


def _concatenate_arrays(axis: int, *arrays: np.ndarray) -> np.ndarray:
    row_count = max(array.shape[-1] for array in arrays)
    return np.concatenate([np.broadcast_to(array, (*array.shape[:-1], row_count)) for array in arrays], axis)


def _format_contraction(eqn: Eqn) -> str:
    """Return the `einsum` subscripts of a `dot_general`."""
    (left_contracted, right_contracted), (left_batch, right_batch) = eqn.params["dimension_numbers"]
    letters = iter(string.ascii_letters)
    left, right = ([next(letters) for _ in var.aval.shape] for var in eqn.invars)
    for left_axis, right_axis in zip((*left_contracted, *left_batch), (*right_contracted, *right_batch)):
        right[right_axis] = left[left_axis]
    batch = [left[axis] for axis in left_batch]
    free = [letter for letter in left + right if (letter in left) != (letter in right)]
    return f"{''.join(left)}...,{''.join(right)}...->{''.join(batch + free)}..."
