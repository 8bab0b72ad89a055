"""The details of a counterexample. The diagnostics use them for the costly parts of a report, after shrinking."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

import numpy as np

from opcheck.checks.mismatch import Mismatch
from opcheck.execution.evaluator import Evaluator
from opcheck.execution.named_arrays import NamedArrays
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.oracles.derivative_comparison import DerivativeComparison, InputComparison


@dataclass(frozen=True)
class WrongDerivative:
    comparison: DerivativeComparison
    input_comparison: InputComparison
    probe_index: int


@dataclass(frozen=True)
class NonfiniteResult:
    evaluator: Evaluator
    point: NamedArrays
    result_name: str


@dataclass(frozen=True)
class CompilerMismatch:
    evaluator: TracedEvaluator
    point: NamedArrays
    mismatch: Mismatch

    def is_reproduced_by(self, results: NamedArrays) -> bool:
        """Return whether the differing element of `results`, a batch of one point, is far from its expected value."""
        mismatch = self.mismatch
        value = complex(results[mismatch.name][0, ...][mismatch.index])
        original_error = np.nan_to_num(abs(mismatch.actual - mismatch.expected), nan=np.inf)
        return not abs(value - mismatch.expected) < original_error / 2


@dataclass(frozen=True)
class FailingUse:
    name: str
    cotangents: Sequence[np.ndarray] = ()  # Those of the failing call, which may differ from the batch's.


class MissingSum:
    """A gradient has the shape of a broadcast of its input, so a sum over the broadcast axes might correct it."""


class PrecisionLoss:
    """A result is right in float64, and inaccurate at the op's own dtypes."""


class Bias:
    """A mean over keys is wrong. Each run of that check samples many keys, so the diagnostics vary no values."""


@dataclass(frozen=True)
class BatchedInputs:
    """`vmap` over these arguments differs from a loop."""

    names: Set[str]
