"""The aggregate of an op's check results: how much was verified, and what was skipped."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from opcheck.checks.result import CheckResult, CheckStatus, GradientCoverage
from opcheck.execution.batch import Batch, Depth
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.named_arrays import NamedArrays
from opcheck.execution.op_instance import OpInstance
from opcheck.findings import USE_CHECKED, Accuracy
from opcheck.generation.signature import Signature
from opcheck.runner.kernel_usage import describe_kernels


@dataclass
class CoverageStatistics:
    point_count: int = 0
    rejected_count: int = 0  # Points that were drawn, and ruled out by `assume` or `via`.
    out_of_domain_count: int = 0
    unverified_count: int = 0  # Points in the domain at which no gradient could be verified.
    points_by_check: Counter[str] = field(default_factory=Counter)
    skip_reasons: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    uses: dict[str, str] = field(default_factory=dict)
    gradient_coverage: dict[str, GradientCoverage] = field(default_factory=lambda: defaultdict(GradientCoverage))
    kernels: dict[str, str] = field(default_factory=dict)
    accuracy: dict[str, Accuracy] = field(default_factory=dict)
    fired_rewrites: set[int] = field(default_factory=set)
    samples: dict[Signature, NamedArrays] = field(default_factory=dict)  # One point of each signature that was run.

    def add_batch(self, evaluation: BatchEvaluation, results: Sequence[tuple[str, CheckResult]]) -> None:
        """Add the `results` of one batch, each with the name of its check."""
        for check_name, result in results:
            self._add_result(check_name, result)
        batch = evaluation.batch
        if batch.depth is Depth.TRACE_ONLY:
            return
        self.point_count += batch.distinct_count
        self._count_evaluated_points(batch, results)
        self.kernels |= describe_kernels(evaluation.instance)
        self.samples.setdefault(evaluation.signature, evaluation.instance.sample)
        if evaluation.has_computed_domain:  # Otherwise no check has called the op, and counting must not call it.
            self._count_excluded_points(evaluation, [result for _, result in results])

    def add_large_point(
        self, instance: OpInstance, results: Sequence[tuple[str, CheckResult]], in_domain: bool
    ) -> None:
        """Like `add_batch`, for one point that stays on the device. Its sample has the types, and no memory."""
        for check_name, result in results:
            self._add_result(check_name, result)
            self.unverified_count += result.verified_rows is not None and not result.verified_rows.any()
        self.point_count += 1
        self.out_of_domain_count += not in_domain
        self.points_by_check.update(name for name, result in results if result.status is not CheckStatus.SKIPPED)
        self.kernels |= describe_kernels(instance)
        types = instance.forward.input_types.items()
        sample = {name: np.broadcast_to(np.zeros((), aval.dtype), (1, *aval.shape)) for name, aval in types}
        self.samples.setdefault(instance.signature, frozendict(sample))

    def _add_result(self, check_name: str, result: CheckResult) -> None:
        if result.skip_reason:
            self.skip_reasons.setdefault(check_name, result.skip_reason)
        for topic, note in result.notes.items():
            self.notes.setdefault(topic, note)
        for use_name, status in result.uses.items():
            if status == USE_CHECKED or use_name not in self.uses:
                self.uses[use_name] = status
        for label, coverage in result.gradient_coverage.items():
            self.gradient_coverage[label] += coverage
        for name, accuracy in result.accuracy.items():  # Keep the worst of those that have a baseline.
            candidates = [accuracy, self.accuracy.get(name, accuracy)]
            self.accuracy[name] = max(candidates, key=lambda item: (item.baseline_error is not None, item.error))
        self.fired_rewrites |= result.fired_rewrites

    def _count_evaluated_points(self, batch: Batch, results: Sequence[tuple[str, CheckResult]]) -> None:
        is_evaluated: dict[str, np.ndarray] = {}  # Several checks may share a name.
        for name, result in results:
            if result.status is not CheckStatus.SKIPPED:
                rows = slice(None) if result.evaluated_rows is None else result.evaluated_rows % batch.distinct_count
                is_evaluated.setdefault(name, np.zeros(batch.distinct_count, bool))[rows] = True
        self.points_by_check.update({name: int(mask.sum()) for name, mask in is_evaluated.items()})

    def list_notes(self) -> list[str]:
        notes = list(self.notes.values())
        for label, coverage in self.gradient_coverage.items():
            if coverage.is_input_constant:
                notes.append(f"The gradient for {label} was not checked: the derivative of its via= is always zero.")
            elif coverage.is_zero and coverage.has_jumps:
                notes.append(
                    f"The rule's gradient for {label} is zero, and the output changes with that input only in jumps. "
                    "If the gradient should be that of a smooth function, declare that with surrogate=."
                )
        return notes

    def _count_excluded_points(self, evaluation: BatchEvaluation, results: Sequence[CheckResult]) -> None:
        def merge_repeats(row_mask: np.ndarray) -> np.ndarray:
            return row_mask.reshape(-1, evaluation.batch.distinct_count).any(axis=0)

        in_domain = merge_repeats(evaluation.in_domain)
        self.out_of_domain_count += int((~in_domain).sum())
        for result in results:
            if result.verified_rows is not None:
                self.unverified_count += int((in_domain & ~merge_repeats(result.verified_rows)).sum())
