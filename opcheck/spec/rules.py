"""Calling an op's declared rules, and validating the structure, shapes and dtypes of their results."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from opcheck.array_types import MalformedOutputError, is_array, is_floating, is_inexact
from opcheck.spec.binding import Binding, get_signature

if TYPE_CHECKING:
    from opcheck.spec.op import Op

RESERVED_NAMES = ("out", "saved")  # A rule that has such a parameter receives the output or the residuals in it.


def call_fwd_rule(op: Op, binding: Binding, values: Sequence[Any]) -> tuple[Any, Any]:
    """Return the output and the residuals of `@op.fwd`."""
    result = binding.call_function(op.rules["fwd"], values)
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise MalformedOutputError("@op.fwd must return a pair: write `return output, saved`.")
    return result[0], result[1]


def call_grad_rule(
    op: Op, binding: Binding, values: Sequence[Any], cotangent: Any, output: Any, saved: Any
) -> list[Any]:
    """Return the gradient from `@op.grad` for each leaf of `values`. None means zero, or not differentiable."""
    input_gradients = compute_input_gradients(op, binding, values, cotangent, output, saved)
    suggestion = _format_return_statement(binding.names[: binding.positional_count], values)
    leaf_gradients = []
    for name, gradient, value in zip(binding.names, input_gradients, values):
        leaf_gradients += _flatten_gradient(name, gradient, value, suggestion, op.host)
    return leaf_gradients


def compute_input_gradients(
    op: Op, binding: Binding, values: Sequence[Any], cotangent: Any, output: Any, saved: Any
) -> list[Any]:
    """Return what `@op.grad` returns for each of `values`, without validating its structure or its leaves."""
    parameters = get_signature(op.rules["grad"]).parameters
    if "saved" in parameters and "fwd" not in op.rules:
        raise MalformedOutputError(
            "The rule asks for `saved`, but nothing is saved. Declare @op.fwd, returning (output, saved)."
        )
    extra_kwargs = {name: value for name, value in zip(RESERVED_NAMES, (output, saved)) if name in parameters}
    result = binding.call_function(op.rules["grad"], values, cotangent, **extra_kwargs)

    positional_names = binding.names[: binding.positional_count]
    suggestion = _format_return_statement(positional_names, values)
    input_gradients = _split_gradients(result, positional_names, values[0], suggestion)
    return input_gradients + [None] * (len(values) - len(input_gradients))  # None for the keyword-only inputs.


def call_jvp_rule(op: Op, binding: Binding, values: Sequence[Any], tangents: Sequence[Any], output: Any) -> list[Any]:
    """Return the tangent from `@op.jvp` for each leaf of `output`, given one (or None) for each leaf of `values`."""
    input_tangents = jax.tree.unflatten(jax.tree.structure(tuple(values)), tangents)
    extra_kwargs = {"out": output} if "out" in get_signature(op.rules["jvp"]).parameters else {}
    result = binding.call_function(op.rules["jvp"], values, input_tangents[: binding.positional_count], **extra_kwargs)

    output_leaves, output_tree = jax.tree.flatten(output)
    try:
        output_tangents = output_tree.flatten_up_to(result)
    except ValueError:
        output_tangents = None
    if output_tangents is None or not all(map(_is_derivative_leaf, output_tangents)):
        raise MalformedOutputError(
            f"@op.jvp must return the output's tangent alone, with the structure {output_tree}, not "
            f"{jax.tree.structure(result)}. Unlike jax.custom_jvp, it does not return the output too."
        )
    return [
        _validate_derivative(tangent, leaf, op.host) if is_floating(leaf) else None
        for tangent, leaf in zip(output_tangents, output_leaves)
    ]


def _has_floating_leaf(value: Any) -> bool:
    return any(map(is_floating, jax.tree.leaves(value)))


def _is_derivative_leaf(value: Any) -> bool:
    return value is None or is_array(value) or np.isscalar(value)


def _format_return_statement(names: Sequence[str], values: Sequence[Any]) -> str:
    """Return the statement that a reverse rule should end with, such as `return d_x, None`."""
    expressions = [f"d_{name}" if _has_floating_leaf(value) else "None" for name, value in zip(names, values)]
    return "return " + ", ".join(expressions)


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _split_gradients(result: Any, names: Sequence[str], first_input: Any, suggestion: str) -> list[Any]:
    """Return one gradient for each of `names`. For a single input, `result` need not be wrapped in a tuple."""
    is_sequence = type(result) in (tuple, list)
    if len(names) == 1:
        if is_sequence and len(result) == 1 and jax.tree.structure(result) != jax.tree.structure(first_input):
            return list(result)
        if not is_sequence or not is_array(first_input):
            return [result]
    if is_sequence and len(result) == len(names):
        return list(result)
    actual_count = _format_count(len(result) if is_sequence else 1, "gradient")
    expected_count = _format_count(len(names), "positional input")
    raise MalformedOutputError(
        f"The rule returns {actual_count} for {expected_count} ({', '.join(names)}). "
        f"Return one for each, in order, with None for any that has no gradient: `{suggestion}`."
    )


def _flatten_gradient(name: str, gradient: Any, value: Any, suggestion: str, is_host: bool) -> list[Any]:
    """Return the validated gradient, or None, for each leaf of the input `value`."""
    leaves_with_paths, tree = jax.tree.flatten_with_path(value)
    if gradient is None or not _has_floating_leaf(value):
        return [None] * len(leaves_with_paths)
    try:
        leaf_gradients = tree.flatten_up_to(gradient)
    except ValueError:
        message = f"The gradient of {name} must have its input's structure, {tree}, not {jax.tree.structure(gradient)}."
        raise MalformedOutputError(message, name) from None

    validated_gradients: list[Any] = []
    for (path, leaf), leaf_gradient in zip(leaves_with_paths, leaf_gradients):
        leaf_name = name + jax.tree_util.keystr(path)
        if not is_floating(leaf):
            validated_gradients.append(None)
        elif _is_derivative_leaf(leaf_gradient):
            validated_gradients.append(_validate_derivative(leaf_gradient, leaf, is_host, leaf_name))
        else:
            type_name = type(leaf_gradient).__name__
            raise MalformedOutputError(
                f"The gradient of {leaf_name} is a {type_name} that holds an array, not an array. "
                f"Take it out of the {type_name}: `{suggestion}`.",
                leaf_name,
            )
    return validated_gradients


def _validate_derivative(derivative: Any, primal: Any, is_host: bool, input_name: str | None = None) -> Any:
    """Return `derivative` as an array, or raise a FormError unless it has the shape and dtype of `primal`.

    It is the gradient of `input_name` if that is given, and otherwise a tangent of the output.
    """
    if derivative is None:
        return None
    label = f"gradient of {input_name}" if input_name else "output's tangent"
    actual_shape, expected_shape = np.shape(derivative), np.shape(primal)
    if actual_shape != expected_shape:
        advice = (
            format_shape_advice(actual_shape, expected_shape) if input_name else "A tangent has its output's shape."
        )
        is_summable = bool(input_name and find_broadcast_axes(actual_shape, expected_shape))
        message = f"The {label} has shape {actual_shape}, but must have shape {expected_shape}. {advice}"
        raise MalformedOutputError(message, input_name, is_summable)

    if not is_array(derivative) or getattr(derivative, "weak_type", False):
        array_module = np if is_host else jnp
        return array_module.asarray(derivative, None if np.iscomplexobj(derivative) else primal.dtype)
    has_extra_imaginary_part = np.iscomplexobj(derivative) and not np.iscomplexobj(primal)
    has_allowed_precision = is_host or derivative.dtype == primal.dtype  # The results of a host op are cast later.
    if has_extra_imaginary_part or not is_inexact(derivative.dtype) or not has_allowed_precision:
        raise MalformedOutputError(format_dtype_advice(label, derivative.dtype, primal.dtype), input_name)
    return derivative


def find_broadcast_axes(actual: tuple[int, ...], expected: tuple[int, ...]) -> tuple[int, ...]:
    """Return the axes that broadcasting the shape `expected` to `actual` adds or expands. Empty if it cannot."""
    added_count = len(actual) - len(expected)
    if added_count < 0:
        return ()
    padded = (1,) * added_count + expected
    if any(size not in (1, actual_size) for size, actual_size in zip(padded, actual)):
        return ()
    return tuple(axis for axis in range(len(actual)) if axis < added_count or actual[axis] != padded[axis])


def format_shape_advice(actual: tuple[int, ...], expected: tuple[int, ...]) -> str:
    """Return advice for a gradient that has the shape `actual` instead of `expected`."""
    if axes := find_broadcast_axes(actual, expected):
        added_count = len(actual) - len(expected)
        axis = axes[0] if len(axes) == 1 else axes
        if added_count == 0:
            reduction = f"sum(axis={axis}, keepdims=True)"
        elif axes[-1] >= added_count:
            reduction = f"sum(axis={axis}).reshape({expected})"
        else:
            reduction = f"sum(axis={axis})"
        return f"The input is broadcast, so a sum is missing: return gradient.{reduction}."
    if actual == expected[::-1]:
        return "It looks transposed."
    return "A gradient has its input's shape. For a zero gradient, return None."


def format_dtype_advice(label: str, actual: Any, expected: Any) -> str:
    """Return the message for the array `label`, which has the dtype `actual` instead of `expected`."""
    needs_real_part = jnp.issubdtype(actual, jnp.complexfloating) and not jnp.issubdtype(expected, jnp.complexfloating)
    conversion = ".real" if needs_real_part else f".astype({str(expected)!r})"
    return f"The {label} is {actual}, but must be {expected}. Add `{conversion}`."
