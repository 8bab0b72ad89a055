"""Every check, ordered so that a cause is reported before its effects."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from opcheck.checks import (
    batching,
    devices,
    gradient,
    kernel_memory,
    pallas_memory,
    properties,
    purity,
    second_order,
    sharding,
    signature,
    unbiasedness,
    values,
)
from opcheck.checks.exceptions import convert_exception_to_result
from opcheck.checks.optimization import compiler, rewrites, stochastic_order
from opcheck.checks.precision import accuracy
from opcheck.checks.result import CheckResult
from opcheck.checks.uses import call_uses, cotangent_uses, empty_outputs, forward_mode, unfused_values
from opcheck.execution.batch import Depth
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.op_instance import OpInstance
from opcheck.journal import UserCodeError


@dataclass(frozen=True)
class Check:
    name: str  # As `--checks` and `skip=` take it. Several checks may share a name.
    check_batch: Callable[[BatchEvaluation], CheckResult]
    # Requests the programs that `check_batch` will run, so that they compile in the background.
    start_compiles: Callable[[OpInstance, Depth], None] | None = None
    is_trace_only: bool = False  # Whether it also runs on batches of depth `TRACE_ONLY`.
    # Whether it makes many calls for each point, and so gets only the first batch of a large signature.
    is_costly: bool = False

    def run_batch(self, evaluation: BatchEvaluation) -> CheckResult:
        """Call `check_batch`, and report an exception from the user's code as a finding of this check."""
        if self.is_costly and evaluation.has_large_inputs and not evaluation.batch.is_first:
            return CheckResult.skip()
        try:
            result = self.check_batch(evaluation)
        except UserCodeError as raised:
            result = convert_exception_to_result(evaluation, raised)
        if not (counterexample := result.counterexample):
            return result
        finding = replace(counterexample.finding, check=self.name)
        return replace(result, counterexample=replace(counterexample, finding=finding))


CHECKS = [
    Check("signature", signature.check_batch, is_trace_only=True),
    Check("optimization", stochastic_order.check_batch),
    Check("purity", kernel_memory.check_batch),
    Check("purity", pallas_memory.check_batch),
    Check("purity", purity.check_batch, purity.start_compiles),
    Check("optimization", rewrites.check_batch),
    Check("optimization", compiler.check_batch, compiler.start_compiles),
    Check("devices", devices.check_batch, devices.start_compiles),
    Check("devices", sharding.check_batch),
    Check("values", values.check_batch, values.start_compiles),
    Check("values", unfused_values.check_batch),
    Check("values", unbiasedness.check_outputs),
    Check("gradient", gradient.check_batch, gradient.start_compiles),
    Check("values", accuracy.check_outputs),
    Check("gradient", accuracy.check_gradients, accuracy.start_compiles),
    Check("gradient", cotangent_uses.check_batch, is_costly=True),
    Check("gradient", empty_outputs.check_batch),
    Check("gradient", forward_mode.check_batch, is_costly=True),
    Check("gradient", partial(call_uses.check_uses, call_uses.GRADIENT_USES), is_costly=True),
    Check("second-order", second_order.check_batch, second_order.start_compiles, is_costly=True),
    Check("batching", batching.check_batch, is_costly=True),
    Check("batching", partial(call_uses.check_uses, call_uses.BATCHING_USES), is_costly=True),
    Check("properties", properties.check_batch),
]
