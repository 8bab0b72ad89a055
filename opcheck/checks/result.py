"""What a check returns. It is data: the runner aggregates it, and the diagnostics explain a counterexample."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from opcheck.checks.details import FailingUse
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.findings import Accuracy, Finding


class CheckStatus(Enum):
    PASSED = auto()
    FAILED = auto()
    SKIPPED = auto()


@dataclass(frozen=True)
class Counterexample:
    """A finding at a point of a batch, which can still be shrunk."""

    evaluation: BatchEvaluation
    row: int | None  # None if the values do not matter.
    finding: Finding
    details: object = None  # What the diagnostics need to complete the finding. They select on its type.
    use: FailingUse | None = None  # Set if a plain call and its VJP do not show the fault.


@dataclass(frozen=True)
class GradientCoverage:
    """How well the gradient of one input was verified."""

    agreed_count: int = 0
    resolution: float = np.inf
    is_noise_assumed: bool = False  # If so, `resolution` may be too small, and any measured one replaces it.
    is_zero: bool = True  # Whether the rule's gradient is zero except for rounding, so that no relative error exists.
    # These two are measured only for a zero rule on code that cannot be promoted.
    has_changing_output: bool = False
    has_jumps: bool = False  # Whether the output changes by more than noise can.
    is_input_constant: bool = True  # Whether `via` maps every direction to zero, so that the rule was not tested.

    def __add__(self, other: GradientCoverage) -> GradientCoverage:
        best = min(self, other, key=lambda item: (np.isinf(item.resolution), item.is_noise_assumed, item.resolution))
        return GradientCoverage(
            self.agreed_count + other.agreed_count,
            best.resolution,
            best.is_noise_assumed,
            self.is_zero and other.is_zero,
            self.has_changing_output or other.has_changing_output,
            self.has_jumps or other.has_jumps,
            self.is_input_constant and other.is_input_constant,
        )


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    """The outcome of one check on one batch. With no arguments, it is a pass."""

    status: CheckStatus = CheckStatus.PASSED
    counterexample: Counterexample | None = None
    skip_reason: str | None = None
    notes: Mapping[str, str] = field(default_factory=dict)  # By topic. A report shows one note for each topic.
    uses: Mapping[str, str] = field(default_factory=dict)  # As in `Result.uses`.
    gradient_coverage: Mapping[str, GradientCoverage] = field(default_factory=dict)
    accuracy: Mapping[str, Accuracy] = field(default_factory=dict)  # By the name of an output or a gradient.
    evaluated_rows: np.ndarray | None = None  # Indices of the points that the check evaluated, if not all.
    verified_rows: np.ndarray | None = None  # A mask of the points at which a gradient could be verified.
    fired_rewrites: Set[int] = frozenset()  # Indices into `op.rewrites`.

    @classmethod
    def skip(cls, reason: str | None = None) -> CheckResult:
        """The report shows `reason`. Without one, the check omits this batch and runs on others."""
        return cls(status=CheckStatus.SKIPPED, skip_reason=reason)

    @classmethod
    def fail(
        cls, evaluation: BatchEvaluation, row: int | None, finding: Finding, details: object = None
    ) -> CheckResult:
        return cls(status=CheckStatus.FAILED, counterexample=Counterexample(evaluation, row, finding, details))
