"""A Pallas kernel must stay in bounds and have no data race, and no result may depend on uninitialized memory."""

import io
import re
from collections.abc import Hashable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import jax
import numpy as np

from opcheck import wording
from opcheck.array_types import is_inexact
from opcheck.checks.result import CheckResult
from opcheck.execution.device_context import DeviceContext
from opcheck.execution.dispatch import call_sequentially
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.named_arrays import cast_arrays, fill_arrays, select_rows
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import Finding, InvalidValue, MemoryViolation
from opcheck.ir.compat_diagnostics import silence_callback_errors
from opcheck.ir.graph import Eqn, format_source_line
from opcheck.ir.structure import compute_structure_key
from opcheck.journal import UserCodeError
from opcheck.numerics.arrays import Arrays, flatten_rows
lazy from opcheck.ir import access_analysis, compat_pallas, compat_simulators, memory_faults

_MAX_ROWS = 4
_MAX_SIMULATED_STEPS = 1024  # Of one grid. The simulator calls Python for each memory access.
_MAX_EVIDENCE_LINES = 3
_RACE_MARKER = "RACE DETECTED"
# By the text in the simulators' errors: the reason of the finding, and what the kernel does.
_VIOLATIONS = {
    _RACE_MARKER: ("race", "has a data race"),
    "Out-of-bounds": ("out of bounds", "accesses memory out of bounds"),
    "Revisited block": ("revisited block", "returns to an output block, which a TPU does not load again"),
}
_UNINITIALIZED_ADVICE = (
    "Initialize scratch memory and accumulated outputs at the first grid step. "
    "Mask the padding of a partial last block with jnp.where, since 0 * NaN is NaN."
)


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    evaluators = evaluation.instance.get_cached(__name__, partial(_list_evaluators, evaluation.instance))
    # A signature may cost two compiles, so an optional one is checked only if a kernel may overrun its edge.
    has_edge = any(compat_pallas.has_partial_blocks(kernel) for item in evaluators for kernel in item.graph.kernels)
    if not evaluators or (evaluation.batch.is_optional and not evaluation.batch.is_thorough and not has_edge):
        return CheckResult.skip()
    kernels = [*evaluator.graph.kernels for evaluator in evaluators]
    if not evaluation.batch.is_first and not any(map(memory_faults.has_data_dependent_indices, kernels)):
        return CheckResult.skip()
    rows = _select_rows(evaluation)
    skipped = None
    for evaluator in evaluators:
        checker = evaluation.instance.get_cached((__name__, evaluator), partial(_MemoryChecker, evaluator))
        for row in rows:
            # Cotangents are all 1, since drawing them would call the op, which may raise for the same fault.
            arrays = fill_arrays(evaluator.input_types, 1, value=1) | select_rows(evaluation.batch.arguments, [row])
            point = list(cast_arrays(arrays, evaluator.input_types).values())
            try:
                finding = checker.find_violation(point)
            except UserCodeError as raised:  # Another check reports it if the op itself raises.
                reason = wording.summarize_exception(raised.error)
                skipped = CheckResult.skip(f"JAX cannot simulate the memory of its kernels ({reason})")
                finding = None
            if finding := finding or checker.find_uninitialized_result(point):
                return CheckResult.fail(evaluation, row, finding)
    return skipped or CheckResult(evaluated_rows=np.array(rows))


def _list_evaluators(instance: OpInstance) -> list[TracedEvaluator]:
    """Return the evaluators that launch kernels. The forward is omitted if a rule launches the same ones."""
    evaluators: list[TracedEvaluator] = []
    seen_kernels: set[Hashable] = set()
    for evaluator in reversed(instance.build_evaluators()):
        if isinstance(evaluator, TracedEvaluator):
            kernels = set(map(compute_structure_key, evaluator.graph.kernels))
            if not kernels <= seen_kernels:
                evaluators.insert(0, evaluator)
            seen_kernels |= kernels
    return evaluators


def _select_rows(evaluation: BatchEvaluation) -> list[int]:
    """Return the rows at which an integer input, which may be an index, is greatest or least, and then the first."""
    rows = []
    for array in evaluation.batch.arguments.values():
        if not is_inexact(array.dtype) and array.size:
            rows += [flatten_rows(array).max(axis=1).argmax(), flatten_rows(array).min(axis=1).argmin()]
    return list(dict.fromkeys(map(int, [*rows, 0])))[:_MAX_ROWS]


class _MemoryChecker:
    """The two programs that test the kernels of one evaluator. Each `point` is a batch of one row."""

    def __init__(self, evaluator: TracedEvaluator) -> None:
        self.evaluator = evaluator
        self.graph = evaluator.graph
        self._has_fixed_accesses = not any(map(memory_faults.has_data_dependent_indices, self.graph.kernels))
        proofs = list(map(access_analysis.prove_accesses, self.graph.kernels))
        self._is_initialized = all(proof.is_initialized for proof in proofs)
        # Only a TPU runs the steps of a `pallas_call` concurrently, or loses a block that the grid returns to.
        is_sequential = "tpu" not in map(compat_pallas.get_kernel_platform, self.graph.kernels)
        # Whether the accesses are known to be valid at every point, from the proofs or from one simulation.
        self._is_verified = is_sequential and all(proof.is_in_bounds for proof in proofs)
        self._simulator_error: UserCodeError | None = None
        self._simulator: Any = None
        self._output = io.StringIO()  # JAX 0.11 prints a race, and does not raise.
        self._running_kernel = self.graph.kernels[0]

        def call_poisoned(is_poisoned: Any, *point: Any) -> list[Any]:
            return memory_faults.PoisoningInterpreter(self.graph, is_poisoned).evaluate_jaxpr(self.graph.jaxpr, *point)

        self._mask_shape = (len(self.graph.kernels), len(memory_faults.Allocation))
        input_types = [jax.ShapeDtypeStruct(self._mask_shape, bool), *evaluator.input_types.values()]
        self._context = evaluator.placement.target_context
        if not self._is_initialized:
            self._poisoned_task = self._context.start_compile(call_poisoned, input_types, is_quick=True)

    def find_violation(self, point: Arrays) -> Finding | None:
        """Run the kernels in JAX's simulators. Raise `UserCodeError` if those do not support them."""
        if self._simulator_error:
            raise self._simulator_error
        if self._is_verified:
            return None
        self._output = io.StringIO()
        try:
            with redirect_stdout(self._output), silence_callback_errors():
                self._simulate_kernels(point)
        except UserCodeError as raised:
            compat_simulators.reset_simulators()
            if finding := self._parse_violation(self._output.getvalue() + str(raised.error)):
                return finding
            self._simulator_error = raised
            raise
        finding = self._parse_violation(self._output.getvalue())
        self._is_verified = self._has_fixed_accesses and not finding
        return finding

    def _simulate_kernels(self, point: Arrays) -> None:
        if (step_count := max(map(compat_pallas.count_grid_steps, self.graph.kernels))) > _MAX_SIMULATED_STEPS:
            message = f"a grid has {step_count} steps, and the limit is {_MAX_SIMULATED_STEPS}"
            raise UserCodeError("compile", ValueError(message))
        context = DeviceContext(jax.devices("cpu")[0], self._context.x64)
        if not self._simulator:
            function = partial(
                memory_faults.SimulatingInterpreter(self._record_launch).evaluate_jaxpr, self.graph.jaxpr
            )
            self._simulator = context.start_compile(function, self.evaluator.input_types.values(), is_quick=True)
        executable = self._simulator.executable

        def call_and_wait(*arrays: Any) -> list[Any]:
            try:
                return jax.block_until_ready(executable(*arrays))
            finally:
                jax.effects_barrier()

        with context.activate_for_callbacks():
            call_sequentially(call_and_wait, point, self.evaluator.stage)

    def _record_launch(self, kernel: Eqn) -> None:
        if _RACE_MARKER not in self._output.getvalue():
            self._running_kernel = kernel

    def _parse_violation(self, text: str) -> Finding | None:
        for marker, (reason, description) in _VIOLATIONS.items():
            # A traceback may quote the source line that builds the message, so the message must start its line.
            if match := re.search(rf"^(?:\w+Error: )?({marker}.*)", text, re.MULTILINE | re.DOTALL):
                lines = [line.strip() for line in match[1].splitlines() if line.strip() and "clock" not in line]
                evidence = lines[: _MAX_EVIDENCE_LINES if marker == _RACE_MARKER else 1]
                return self._build_finding(MemoryViolation, self._running_kernel, f"{description}.", reason, evidence)
        return None

    def find_uninitialized_result(self, point: Arrays) -> Finding | None:
        """Find a result that changes when uninitialized memory holds NaN instead of zero."""
        if self._is_initialized:
            return None
        expected = self._evaluate_poisoned(point, np.zeros(self._mask_shape, bool))

        def find_change(is_poisoned: np.ndarray) -> str | None:
            actual = self._evaluate_poisoned(point, is_poisoned)
            for name, left, right in zip(self.evaluator.output_types, actual, expected):
                if (is_changed := (left[0] != right[0]) & (right[0] == right[0])).any():
                    index = tuple(map(int, np.argwhere(is_changed)[0]))
                    value = left[0][index]
                    return f"{name}{list(index) or ''} is {'NaN' if value != value else 'undefined'}"
            return None

        # The second call excludes an op that is nondeterministic for another reason.
        if not find_change(np.ones(self._mask_shape, bool)) or find_change(np.zeros(self._mask_shape, bool)):
            return None
        is_poisoned = np.zeros(self._mask_shape, bool)
        for kernel_index, allocation in np.ndindex(self._mask_shape):
            is_poisoned[kernel_index, allocation] = True
            if change := find_change(is_poisoned):
                kernel = self.graph.kernels[kernel_index]
                if allocation == memory_faults.Allocation.WRITE_ONLY_OUTPUT:
                    description = f"leaves part of an output unwritten, so {change}."
                    return self._build_finding(InvalidValue, kernel, description, kernel.primitive.name, [])
                description = f"reads uninitialized memory, so {change}."
                finding = self._build_finding(MemoryViolation, kernel, description, "uninitialized memory", [])
                return finding.replace_fields(diagnosis=[_UNINITIALIZED_ADVICE])
        return None

    def _evaluate_poisoned(self, point: Arrays, is_poisoned: np.ndarray) -> Arrays:
        executable = partial(self._poisoned_task.executable, is_poisoned)
        with self._context.activate_for_callbacks():
            return call_sequentially(executable, point, self.evaluator.stage)

    def _build_finding(
        self, kind: type[Finding], kernel: Eqn, description: str, reason: str, evidence: list[str]
    ) -> Finding:
        return kind(
            f"The kernel {compat_pallas.get_kernel_name(kernel)} {description}",
            reason=reason,
            stage=self.evaluator.stage,
            evidence=[*evidence, f"launched at {format_source_line(kernel)}"],
        )
