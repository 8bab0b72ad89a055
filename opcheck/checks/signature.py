"""Outputs and gradients must have the declared structure, shapes, dtypes and bounds. Only bounds need a compile."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opcheck.array_types import format_array_type
from opcheck.checks.result import CheckResult
from opcheck.execution.batch import Depth
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.named_arrays import get_gradient_name
from opcheck.execution.op_instance import OpInstance
from opcheck.findings import BadSignature
from opcheck.generation.signature import Signature
from opcheck.numerics.arrays import to_real_vectors
from opcheck.spec import shapes
from opcheck.spec.inputs import Array
from opcheck.spec.rules import format_dtype_advice

_BOUND_ULPS = 8  # An output may exceed its bound by this much, as a sum of probabilities exceeds 1.
_DTYPE_BY_KIND: dict[str, Any] = {"floats": jnp.inexact, "ints": jnp.integer, "bools": jnp.bool_, "keys": jnp.uint32}


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    if finding := _check_output_types(evaluation.instance) or _check_gradient_dtypes(evaluation.instance):
        return CheckResult.fail(evaluation, None, finding)
    if evaluation.batch.depth is Depth.TRACE_ONLY:
        return CheckResult()
    return _check_output_bounds(evaluation)


def _check_output_types(instance: OpInstance) -> BadSignature | None:
    output_types = instance.forward.output_types
    if instance.op.returns is None:
        return None
    descriptions, tree = jax.tree.flatten(instance.op.returns)
    if tree != instance.output_tree:
        return BadSignature(f"The output has the structure {instance.output_tree}, but returns= declares {tree}.")
    output_sizes = shapes.infer_sizes(zip((description.shape for description in descriptions), instance.output_shapes))
    sizes = {**output_sizes, **instance.signature.sizes}
    for description, (name, aval) in zip(descriptions, output_types.items()):
        declared_dtype = description.dtypes[0]
        has_declared_kind = jnp.issubdtype(aval.dtype, _DTYPE_BY_KIND[description.kind])
        if not has_declared_kind or (declared_dtype.kind == "c") != (aval.dtype.kind == "c"):
            return BadSignature(
                f"{name} is {format_array_type(aval)}, but returns= declares {description.kind}. "
                f"Convert it with `.astype({declared_dtype.name!r})`."
            )
        if description.kind != "keys" and not shapes.is_matching_shape(description.shape, aval.shape, sizes):
            declared_shape = " ".join(map(str, description.shape))
            return BadSignature(f"{name} has shape {aval.shape}, but returns= declares {declared_shape!r}.")
    return None


def _check_gradient_dtypes(instance: OpInstance) -> BadSignature | None:
    instance.build_evaluators()  # A rule that returns the wrong structure or shape raises here.
    if not instance.vjp or instance.is_host:  # A host op's results may have any width.
        return None
    for name in instance.differentiated_inputs:
        actual_dtype = instance.vjp.rule.output_types[get_gradient_name(name)].dtype
        expected_dtype = instance.forward.input_types[name].dtype
        if actual_dtype != expected_dtype:
            return BadSignature(format_dtype_advice(f"gradient of {name}", actual_dtype, expected_dtype), input=name)
    return None


def _check_output_bounds(evaluation: BatchEvaluation) -> CheckResult:
    instance = evaluation.instance
    for name, description in zip(instance.output_names, jax.tree.leaves(evaluation.op.returns)):
        low, high = _get_declared_bounds(description, evaluation.signature)
        if np.isinf([low, high]).all():
            continue
        values = to_real_vectors(evaluation.outputs[name])
        relative_margin = _BOUND_ULPS * instance.forward.eps if description.kind == "floats" else 0
        magnitudes = np.where(np.isfinite(values), np.abs(values), 0)
        margin = relative_margin * np.maximum(magnitudes, evaluation.calibration.output_magnitudes[name])
        is_outside = (values < low - margin) | (values > high + margin)
        is_violation = is_outside & ~np.isin(values, description.also) & evaluation.in_domain[:, None]
        if is_violation.any():
            row, column = np.argwhere(is_violation)[0]
            message = f"{name} holds {values[row, column]:.9g}, but returns= bounds it from {low:g} to {high:g}."
            return CheckResult.fail(evaluation, int(row), BadSignature(message))
    return CheckResult()


def _get_declared_bounds(description: Array, signature: Signature) -> tuple[float, float]:
    low = -np.inf if description.min is None else description.min
    high = np.inf if description.max is None else description.max
    if description.below and description.below in signature.sizes:
        high = min(high, signature.sizes[description.below] - 1)
    return low, high
