"""On an accelerator, a kernel's results must not depend on what its output buffers held before it ran.

XLA does not initialize those buffers. A new one usually holds zeros, which hides a missing `cudaMemsetAsync`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from opcheck import wording
from opcheck.array_types import is_inexact
from opcheck.checks.result import CheckResult
from opcheck.execution.dispatch import call_sequentially
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.named_arrays import cast_arrays, get_gradient_name, select_rows
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import MemoryViolation
from opcheck.ir.device_code import get_kernel_name, is_device_kernel
from opcheck.ir.graph import Eqn, format_source_line
from opcheck.ir.interpreter import JaxprInterpreter, bind_equation
from opcheck.journal import UserCodeError
from opcheck.numerics.arrays import Arrays

_MAX_ROWS = 2
_DIAGNOSIS = (
    "Write every element of each output, or zero it before accumulating into it. "
    "Launch on XLA's stream: XLA does not wait for a kernel on another."
)


class OutputFillingInterpreter(JaxprInterpreter):
    """Runs each kernel eagerly, with `fill_value` in its floating output buffers."""

    def __init__(self) -> None:
        self.fill_value = 0.0
        self.calls: list[tuple[Eqn, int]] = []  # Each kernel call, with the number of NaNs in its outputs.
        self._launchers: dict[Eqn, Callable[..., Any]] = {}

    def evaluate_primitive(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        has_only_arrays = all(isinstance(var.aval, jax.core.ShapedArray) for var in (*eqn.invars, *eqn.outvars))
        if not (is_device_kernel(eqn) and has_only_arrays):
            return super().evaluate_primitive(eqn, args)
        if eqn not in self._launchers:
            # XLA assigns each donated buffer to the output of the same type, whatever the state of its allocator.
            self._launchers[eqn] = jax.jit(
                lambda buffers, *operands: bind_equation(eqn, operands), donate_argnums=0, keep_unused=True
            )
        avals = [var.aval for var in eqn.outvars if is_inexact(var.aval.dtype)]
        fills = [np.full(aval.shape, self.fill_value, aval.dtype) for aval in avals]
        with jax.disable_jit(False):
            buffers = [jax.numpy.array(fill) for fill in fills]
            results = self._launchers[eqn](buffers, *args)
        floating_results = [result for result in results if is_inexact(result.dtype)]
        self.calls.append((eqn, sum(int(np.isnan(np.asarray(result)).sum()) for result in floating_results)))
        return results


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    instance = evaluation.instance
    if instance.is_host or not instance.placement.target_context.is_accelerator:
        return CheckResult.skip()
    if instance.get_cached(__name__, lambda: evaluation.batch) is not evaluation.batch and evaluation.is_random_sample:
        return CheckResult.skip()  # The fault depends on shapes, so the first batch of each signature is enough.
    for evaluator in instance.forward_and_vjp:
        assert isinstance(evaluator, TracedEvaluator)
        has_kernel = any(map(is_device_kernel, evaluator.graph.equations))
        try:
            if has_kernel and (failure := _find_unwritten_element(evaluation, evaluator)):
                return failure
        except UserCodeError as raised:  # If it raises under `jit` too, the next check reports that.
            return CheckResult.skip(f"its kernels do not run eagerly ({wording.summarize_exception(raised.error)})")
    return CheckResult.skip()  # The purity check counts the points.


def _find_unwritten_element(evaluation: BatchEvaluation, evaluator: TracedEvaluator) -> CheckResult | None:
    """Only the op's results count, since a kernel may leave padding or scratch space unwritten."""
    interpreter = evaluation.instance.get_cached((__name__, evaluator), OutputFillingInterpreter)
    arguments = cast_arrays(select_rows(evaluation.arguments, slice(_MAX_ROWS)), evaluator.input_types)

    def evaluate_with_fill(fill_value: float) -> tuple[Arrays, list[tuple[Eqn, int]]]:
        interpreter.fill_value, interpreter.calls = fill_value, []
        function = partial(interpreter.evaluate_jaxpr, evaluator.graph.jaxpr)
        with jax.disable_jit(), evaluator.placement.target_context.activate_for_callbacks():
            return call_sequentially(function, list(arguments.values()), evaluator.stage), interpreter.calls

    actual_results, actual_calls = evaluate_with_fill(np.nan)
    if not any(nan_count for _, nan_count in actual_calls):
        return None
    expected_results, expected_calls = evaluate_with_fill(0)
    suspects = [
        eqn for (eqn, count), (_, expected_count) in zip(actual_calls, expected_calls) if count > expected_count
    ]
    input_names = {get_gradient_name(name): name for name in evaluation.signature.names}
    for name, actual, expected in zip(evaluator.output_types, actual_results, expected_results):
        if not (suspects and is_inexact(actual.dtype)):
            continue
        is_affected = np.isnan(actual) & ~np.isnan(expected)
        if not is_affected.any():
            continue
        row, *index = map(int, np.unravel_index(is_affected.argmax(), is_affected.shape))
        kernel_name = get_kernel_name(suspects[0])
        finding = MemoryViolation(
            f"The kernel {kernel_name} leaves an output unwritten, or reads it before writing it.",
            reason=kernel_name,
            input=input_names.get(name),
            stage=evaluator.stage,
            evidence=[
                f"With NaN in its output buffers, {is_affected[row].sum():,} of {is_affected[row].size:,} elements "
                f"of {name} are NaN, from {name}{index or ''}. With zeros there, they are not.",
                f"at {format_source_line(suspects[0])}",
            ],
            diagnosis=[_DIAGNOSIS],
        )
        return CheckResult.fail(evaluation, row, finding)
    return None
