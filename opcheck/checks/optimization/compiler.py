"""The program that `jit` compiles must compute what its jaxpr computes when each equation runs separately."""

from opcheck.checks.comparator import Comparator
from opcheck.checks.details import CompilerMismatch
from opcheck.checks.mismatch import Mismatch
from opcheck.checks.result import CheckResult
from opcheck.execution.batch import Depth
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.named_arrays import NamedArrays, Program, cast_arrays, select_names, select_point
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import BadOptimization
from opcheck.numerics.comparison import Tolerance

_TOPIC = "The results with and without jit"


def start_compiles(instance: OpInstance, depth: Depth) -> None:
    if depth is Depth.THOROUGH and isinstance(evaluator := instance.vjp_or_forward, TracedEvaluator):
        _ = (
            evaluator.jit_program,
            instance.forward.jit_program,
            evaluator.numpy_program or evaluator.unoptimized_program,
        )


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    forward, evaluator = evaluation.instance.forward, evaluation.instance.vjp_or_forward
    if not evaluation.batch.is_thorough:
        return CheckResult.skip()
    if not (isinstance(forward, TracedEvaluator) and isinstance(evaluator, TracedEvaluator)):
        return CheckResult.skip()
    jit_outputs = forward.jit_program(evaluation.arguments)
    if _agrees_with_numpy(evaluation, forward, jit_outputs) and _agrees_with_numpy(
        evaluation, evaluator, evaluation.native_results
    ):
        return CheckResult()
    comparator = Comparator(evaluation)
    expected = evaluation.unoptimized_results

    # The rule computes the outputs too. If they agree, the forward needs no unoptimized program of its own.
    if evaluator is not forward and comparator.find_mismatch(
        jit_outputs,
        select_names(expected, jit_outputs),
        Tolerance(forward.eps, is_rounding_intended=True),
        expected_program=None,
        float64_results=evaluation.float64_results,
    ):
        expected_outputs = forward.unoptimized_program(evaluation.arguments)
        if details := _find_compiler_mismatch(comparator, forward, jit_outputs, expected_outputs):
            return _report_mismatch(evaluation, details)
    if details := _find_compiler_mismatch(comparator, evaluator, evaluation.native_results, expected):
        return _report_mismatch(evaluation, details)
    return CheckResult(notes=comparator.notes)


def _agrees_with_numpy(evaluation: BatchEvaluation, evaluator: TracedEvaluator, jit_results: NamedArrays) -> bool:
    """NumPy also runs each equation separately, and needs no compile. It can only confirm: a finding needs XLA."""
    if not (program := evaluator.numpy_program):
        return False
    comparator = Comparator(evaluation)
    mismatch = _find_mismatch(comparator, evaluator, jit_results, program(evaluation.arguments), program)
    return not mismatch and not comparator.notes


def _find_mismatch(
    comparator: Comparator, evaluator: TracedEvaluator, actual: NamedArrays, expected: NamedArrays, program: Program
) -> Mismatch | None:
    tolerance = Tolerance(evaluator.eps, is_rounding_intended=True)
    float64_results = comparator.evaluation.float64_results
    return comparator.find_mismatch(
        actual, expected, tolerance, expected_program=program, float64_results=float64_results, topic=_TOPIC
    )


def _find_compiler_mismatch(
    comparator: Comparator, evaluator: TracedEvaluator, jit_results: NamedArrays, unoptimized_results: NamedArrays
) -> CompilerMismatch | None:
    evaluation = comparator.evaluation

    def compare_with(expected: NamedArrays, expected_program: Program) -> CompilerMismatch | None:
        mismatch = _find_mismatch(comparator, evaluator, jit_results, expected, expected_program)
        if not mismatch:
            return None
        point = cast_arrays(select_point(evaluation.arguments, mismatch.row), evaluator.input_types)
        return CompilerMismatch(evaluator, point, mismatch)

    details = compare_with(unoptimized_results, evaluator.unoptimized_program)
    if details and details.is_reproduced_by(evaluator.eager_program(details.point)):
        # Eager execution agrees with `jit`, so the fault is in the unoptimized program, which XLA also compiles.
        return compare_with(evaluator.eager_program(evaluation.arguments), evaluator.eager_program)
    return details


def _report_mismatch(evaluation: BatchEvaluation, details: CompilerMismatch) -> CheckResult:
    mismatch = details.mismatch
    message = f"Compiling with jit changes {mismatch.description}."
    finding = BadOptimization(message, reason="XLA", input=mismatch.input_name)
    return CheckResult.fail(evaluation, mismatch.row, finding, details)
