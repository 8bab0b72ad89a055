"""How many bytes an op keeps between its forward and backward passes. This traces, and compiles nothing."""

import itertools
import operator
from typing import Any

import jax

from opcheck.execution.evaluator import NamedFunction
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.placement import DevicePlacement
from opcheck.ir.compat_liveness import find_used_inputs
from opcheck.journal import UserCodeError, track_stage
from opcheck.runner.statistics import CoverageStatistics
from opcheck.spec.op import Op


def measure_residual_bytes(
    op: Op, statistics: CoverageStatistics, placement: DevicePlacement
) -> dict[str, int | None] | None:
    """Return what the op's rules save at the largest signature, and what autodiff would. None is "no reverse mode"."""
    if op.host or not statistics.gradient_coverage:
        return None
    instance = OpInstance(op, max(statistics.samples, key=lambda signature: signature.size), placement)
    try:
        is_differentiable = instance.forward.capabilities.is_promotable
    except UserCodeError:  # A check has reported it.
        return None
    return {
        "rule": _count_saved_bytes(instance, instance.call),
        "autodiff": _count_saved_bytes(instance, instance.call_without_rules) if is_differentiable else None,
    }


def _count_saved_bytes(instance: OpInstance, function: NamedFunction) -> int | None:
    def list_residuals(arrays: dict[str, Any]) -> list[Any]:
        def call_function(primals: dict[str, Any]) -> list[Any]:
            outputs = function(arrays | primals)
            return [outputs[name] for name in instance.differentiable_outputs]

        outputs, pull_back = jax.vjp(call_function, {name: arrays[name] for name in instance.differentiated_inputs})
        # A declared rule is offered every input and the output, but `jit` keeps only those that it reads.
        backward = jax.make_jaxpr(operator.call)(pull_back, outputs)
        residuals = itertools.compress(jax.tree.leaves(pull_back), find_used_inputs(backward))
        return list({id(residual): residual for residual in residuals}.values())  # An array is stored once.

    try:
        with instance.placement.target_context.activate(), track_stage("trace"):
            residuals = jax.eval_shape(list_residuals, dict(instance.forward.input_types))
    except UserCodeError:  # A `while_loop` has no reverse mode.
        return None
    return sum(residual.size * residual.dtype.itemsize for residual in residuals)
