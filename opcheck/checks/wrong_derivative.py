"""The result for a probe on which a rule differs from its oracle, at first or second order."""

import numpy as np

from opcheck.checks.details import WrongDerivative
from opcheck.checks.result import CheckResult
from opcheck.findings import BadGradient, InvalidValue
from opcheck.oracles.derivative_comparison import DerivativeComparison, InputComparison


def find_wrong_derivative(comparison: DerivativeComparison, input_comparison: InputComparison) -> CheckResult | None:
    wrong_indices = input_comparison.verdicts.mismatch_indices
    if not len(wrong_indices):
        return None
    probe_index = int(wrong_indices[input_comparison.rows[wrong_indices].argmin()])  # Earlier points are simpler.
    finding_type = BadGradient if np.isfinite(input_comparison.verdicts.rule_derivative[probe_index]) else InvalidValue
    input_name = comparison.problem.input_labels[input_comparison.input_index]
    finding = finding_type(f"The derivative for {input_name} is wrong.", input=input_name)
    details = WrongDerivative(comparison, input_comparison, probe_index)
    return CheckResult.fail(comparison.problem.evaluation, int(input_comparison.rows[probe_index]), finding, details)
