"""Evaluating a StableHLO module that JAX has emitted, with JAX's own primitives. Any other operation raises."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from opcheck.ir import compat

type Function = Callable[..., Any]

_DTYPE_NAMES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float8_e4m3fn float8_e5m2 bfloat16 float16
float32 float64 complex64 complex128""".split()
_SAME_NAMES = """abs acos acosh add asin asinh atan atan2 atanh cbrt ceil clamp complex cosh erf floor imag is_finite
logistic real rsqrt select shift_left shift_right_arithmetic shift_right_logical sign sinh sqrt tan tanh""".split()
# By name without the dialect, since a special function is a CHLO or an MHLO operation.
_ELEMENTWISE: dict[str, Function] = {name: getattr(lax, name) for name in _SAME_NAMES} | {
    "and": lax.bitwise_and,
    "cosine": lax.cos,
    "divide": lax.div,
    "exponential": lax.exp,
    "exponential_minus_one": lax.expm1,
    "log": lax.log,
    "log_plus_one": lax.log1p,
    "maximum": lax.max,
    "minimum": lax.min,
    "multiply": lax.mul,
    "negate": lax.neg,
    "not": lax.bitwise_not,
    "or": lax.bitwise_or,
    "power": lax.pow,
    "remainder": lax.rem,
    "round_nearest_afz": lax.round,
    "round_nearest_even": jnp.rint,
    "sine": lax.sin,
    "subtract": lax.sub,
    "xor": lax.bitwise_xor,
}
_COMPARISONS = {"EQ": lax.eq, "NE": lax.ne, "GE": lax.ge, "GT": lax.gt, "LE": lax.le, "LT": lax.lt}
# By the operation that combines the old value with the new one. A region that only returns the new one overwrites.
_SCATTERS: dict[str, Function] = {
    "add": lax.scatter_add,
    "multiply": lax.scatter_mul,
    "minimum": lax.scatter_min,
    "maximum": lax.scatter_max,
    "return": lax.scatter,
}


class ModuleInterpreter:
    def __init__(self, module: Any) -> None:
        self._functions = ir.SymbolTable(module.operation)
        self._dtypes = {mlir.dtype_to_ir_type(jnp.dtype(name)): jnp.dtype(name) for name in _DTYPE_NAMES}

    def call_function(self, name: str, *args: Any) -> list[Any]:
        return self._evaluate_region({}, self._functions[name].regions[0], *args)

    def _evaluate_region(self, outer_values: dict[Any, Any], region: Any, *args: Any) -> list[Any]:
        (block,) = region.blocks
        values = outer_values | dict(zip(block.arguments, args, strict=True))
        *operations, terminator = block.operations
        for op in operations:
            regions = [partial(self._evaluate_region, values, inner) for inner in op.regions]
            results = self._evaluate_operation(op, [values[operand] for operand in op.operands], regions)
            values.update(zip(op.results, results if isinstance(results, Sequence) else [results], strict=True))
        return [values[operand] for operand in terminator.operands]

    def _evaluate_operation(self, op: Any, args: list[Any], regions: Sequence[Function]) -> Any:
        name = _get_name(op)
        match name:
            case _ if name in _ELEMENTWISE:
                return _ELEMENTWISE[name](*args)
            case "call":
                return self.call_function(op.attributes["callee"].value, *args)
            case "top_k":
                return lax.top_k(args[0], op.results[0].type.shape[-1])
            case "composite":
                return self.call_function(op.attributes["decomposition"].value, *args)
            case "optimization_barrier" | "sharding_constraint":
                return args
            case "while":
                condition, body = regions
                return lax.while_loop(lambda carry: condition(*carry)[0], lambda carry: body(*carry), args)
            case "case":
                return lax.switch(args[0], regions)
            case "reduce":
                return _evaluate_reduce(op, args, regions[0])
            case "sort":
                return _evaluate_sort(op, args)
        (result,) = op.results
        return _evaluate_array_operation(op, args, tuple(result.type.shape), self._dtypes[result.type.element_type])


def _evaluate_array_operation(op: Any, args: list[Any], shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Evaluate an operation that has one result, of `shape` and `dtype`."""
    read_integers = partial(_read_integers, op)
    match _get_name(op):
        case "constant":
            return _read_constant(op.attributes["value"], shape, dtype)
        case "iota":
            return lax.broadcasted_iota(dtype, shape, op.attributes["iota_dimension"].value)
        case "convert":
            return lax.convert_element_type(args[0], dtype)
        case "bitcast_convert":
            return lax.bitcast_convert_type(args[0], dtype)
        case "reduce_precision":
            bit_counts = (op.attributes[name].value for name in ("exponent_bits", "mantissa_bits"))
            return lax.reduce_precision(args[0], *bit_counts)
        case "compare":
            return _evaluate_comparison(op, args)
        case "broadcast_in_dim":
            return lax.broadcast_in_dim(args[0], shape, read_integers("broadcast_dimensions"))
        case "reshape":
            return lax.reshape(args[0], shape)
        case "transpose":
            return lax.transpose(args[0], read_integers("permutation"))
        case "reverse":
            return lax.rev(args[0], read_integers("dimensions"))
        case "concatenate":
            return lax.concatenate(args, op.attributes["dimension"].value)
        case "slice":
            return lax.slice(args[0], *map(read_integers, ("start_indices", "limit_indices", "strides")))
        case "dynamic_slice":
            return lax.dynamic_slice(args[0], args[1:], shape, allow_negative_indices=False)
        case "dynamic_update_slice":
            return lax.dynamic_update_slice(args[0], args[1], args[2:], allow_negative_indices=False)
        case "pad":
            widths = map(read_integers, ("edge_padding_low", "edge_padding_high", "interior_padding"))
            return lax.pad(args[0], args[1], list(zip(*widths)))
        case "dot_general":
            numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
            contracted = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
            batched = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
            return lax.dot_general(args[0], args[1], (contracted, batched), preferred_element_type=dtype)
        case "convolution":
            return _evaluate_convolution(op, args, dtype)
        case "reduce_window":
            return _evaluate_reduce_window(op, args)
        case "gather":
            return _evaluate_gather(op, *args)
        case "scatter":
            return _evaluate_scatter(op, *args)
    raise NotImplementedError(f"{op.operation.name} has no translation.")


def _get_name(op: Any) -> str:
    """Return the name of `op` without its dialect, or that of the special function that it wraps."""
    name = op.operation.name
    if name == "stablehlo.custom_call":
        name = op.attributes["call_target_name"].value
    elif name == "stablehlo.composite" and op.attributes["name"].value.removeprefix("chlo.") in (
        *_ELEMENTWISE,
        "top_k",
    ):
        name = op.attributes["name"].value
    dialect, _, local_name = name.partition(".")
    return local_name if dialect in ("stablehlo", "chlo", "mhlo", "func", "sdy") else f"{name} (foreign)"


def _read_integers(op: Any, name: str) -> list[int] | None:
    return list(op.attributes[name]) if name in op.attributes else None


def _read_padding(op: Any, rank: int) -> list[tuple[int, int]]:
    widths = _read_integers(op, "padding") or [0, 0] * rank
    return list(zip(widths[::2], widths[1::2]))


def _read_constant(attribute: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """MLIR's Python bindings cannot read a complex constant, nor a bfloat16 array whose elements differ."""
    if attribute.is_splat:
        return np.full(shape, attribute.get_splat_value().value).astype(dtype)
    return np.array(attribute, dtype).reshape(shape)


def _get_combiner_name(op: Any) -> str:
    """Return the name of the one operation that the region of `op` applies to its arguments, or else "compound"."""
    (block,) = op.regions[0].blocks
    first, *others = block.operations
    expected_operands = list(block.arguments)[0 if others else 1 :]  # A lone `return` yields the new value.
    return _get_name(first) if len(others) <= 1 and list(first.operands) == expected_operands else "compound"


def _evaluate_comparison(op: Any, args: list[Any]) -> Any:
    kind = "compare_type" in op.attributes and stablehlo.ComparisonTypeAttr(op.attributes["compare_type"]).value
    comparisons = compat.TOTAL_ORDER_COMPARISONS if kind == "TOTALORDER" else _COMPARISONS
    return comparisons[stablehlo.ComparisonDirectionAttr(op.attributes["comparison_direction"]).value](*args)


def _evaluate_reduce(op: Any, args: list[Any], combine: Function) -> Any:
    axes = _read_integers(op, "dimensions")
    if len(args) == 2 and (name := _get_combiner_name(op)) in _ELEMENTWISE:  # JAX then emits a sum or a maximum.
        return lax.reduce(args[0], args[1], _ELEMENTWISE[name], axes)
    count = len(args) // 2
    return lax.reduce(args[:count], args[count:], lambda left, right: combine(*left, *right), axes)


def _evaluate_reduce_window(op: Any, args: list[Any]) -> Any:
    operand, initial_value = args
    sizes, strides, base_dilation, window_dilation = (
        _read_integers(op, name) or [1] * operand.ndim
        for name in ("window_dimensions", "window_strides", "base_dilations", "window_dilations")
    )
    combine, padding = _ELEMENTWISE[_get_combiner_name(op)], _read_padding(op, operand.ndim)
    return lax.reduce_window(operand, initial_value, combine, sizes, strides, padding, base_dilation, window_dilation)


def _evaluate_sort(op: Any, args: list[Any]) -> Any:
    """JAX's comparator orders its leading operands lexicographically, and ignores the others."""
    key_count = sum(any(True for _ in argument.uses) for argument in op.regions[0].blocks[0].arguments) // 2
    return lax.sort(args, op.attributes["dimension"].value, is_stable=True, num_keys=key_count)


def _evaluate_convolution(op: Any, args: list[Any], dtype: np.dtype) -> Any:
    numbers = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    rank = len(numbers.input_spatial_dimensions)
    strides, input_dilation, kernel_dilation = (
        _read_integers(op, name) or [1] * rank for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    layouts = lax.ConvDimensionNumbers(
        (numbers.input_batch_dimension, numbers.input_feature_dimension, *numbers.input_spatial_dimensions),
        (
            numbers.kernel_output_feature_dimension,
            numbers.kernel_input_feature_dimension,
            *numbers.kernel_spatial_dimensions,
        ),
        (numbers.output_batch_dimension, numbers.output_feature_dimension, *numbers.output_spatial_dimensions),
    )
    return lax.conv_general_dilated(
        args[0],
        args[1],
        strides,
        _read_padding(op, rank),
        input_dilation,
        kernel_dilation,
        layouts,
        op.attributes["feature_group_count"].value,
        op.attributes["batch_group_count"].value,
        preferred_element_type=dtype,
    )


def _evaluate_gather(op: Any, operand: Any, indices: Any) -> Any:
    numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    groups = (
        numbers.offset_dims,
        numbers.collapsed_slice_dims,
        numbers.start_index_map,
        numbers.operand_batching_dims,
        numbers.start_indices_batching_dims,
    )
    dimensions = lax.GatherDimensionNumbers(*map(tuple, groups))
    return lax.gather(operand, indices, dimensions, _read_integers(op, "slice_sizes"), mode="clip")


def _evaluate_scatter(op: Any, operand: Any, indices: Any, updates: Any) -> Any:
    numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    groups = (
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scattered_dims_to_operand_dims,
        numbers.input_batching_dims,
        numbers.scatter_indices_batching_dims,
    )
    scatter = _SCATTERS[_get_combiner_name(op)]
    return scatter(operand, indices, updates, lax.ScatterDimensionNumbers(*map(tuple, groups)), mode="drop")
