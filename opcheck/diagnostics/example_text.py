"""The Keep line: an `examples=` option that gives the failing point when it is pasted into the op's declaration."""

import copy
import sys

import jax
import jax.numpy as jnp

from opcheck.diagnostics.expressions import ExpressionFormatter
from opcheck.generation.examples import group_examples_by_signature
from opcheck.generation.signature import Points
from opcheck.spec.inputs import Drawn
from opcheck.spec.op import Op

_MAX_EXAMPLE_ELEMENTS = 256  # A larger example is too long to paste into a spec.
_MAX_EXAMPLE_LENGTH = 10_000  # Characters. A static value may be a large table.


def format_example(op: Op, point: Points) -> str | None:
    """Return an `examples=` option for `point`, or None if it is too long or would not give that point."""
    if point.signature.size > _MAX_EXAMPLE_ELEMENTS or point.signature.mesh is not None:
        return None
    namespace = dict(getattr(sys.modules.get(op.module_name), "__dict__", {}))
    formatter = ExpressionFormatter(namespace)
    edited_op = copy.copy(op)
    if op.reads_annotations:  # An op that has `examples=` does not read them.
        edited_op.inputs = None
    try:
        expression = _format_arguments(formatter, point)
        if len(expression) > _MAX_EXAMPLE_LENGTH:
            return None
        # The round trip detects a constructor that changes its arguments, and an argument that is bound differently.
        [parsed_point] = group_examples_by_signature(edited_op, [eval(expression, namespace)])
        has_same_inputs = parsed_point.signature.binding == point.signature.binding
        is_reproduced = has_same_inputs and _format_arguments(formatter, parsed_point) == expression
    except Exception:  # A value has no expression, or a constructor of the user's raised.
        return None
    return f"examples=[{expression}]" if is_reproduced else None


def _format_arguments(formatter: ExpressionFormatter, point: Points) -> str:
    prefers_jax_arrays = formatter.find_module("jax.numpy") and not formatter.find_module("numpy")
    values = []
    for leaf, batch in zip(point.signature.leaves, point.parameters):
        array = batch[0, ...]
        is_jax_dtype = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype  # Otherwise JAX would narrow it.
        value = jnp.asarray(array) if prefers_jax_arrays and is_jax_dtype else array
        values.append(Drawn(value) if leaf.via else value)
    return formatter.format_value(point.signature.build_arguments(values))
