"""The conditions under which a run that found nothing verified too little to pass."""

from collections.abc import Iterator

from opcheck.checks.result import GradientCoverage
from opcheck.findings import Inconclusive
from opcheck.runner.statistics import CoverageStatistics
from opcheck.spec.op import Op

_MIN_POINTS_IN_DOMAIN = 8  # Or a quarter of the points drawn, if that is fewer.
_MAX_RESOLUTION = 0.5  # Above this, a missing factor of two could go undetected.


def list_inconclusive_reasons(op: Op, statistics: CoverageStatistics) -> Iterator[Inconclusive]:
    drawn_count = statistics.point_count + statistics.rejected_count
    in_domain_count = statistics.point_count - statistics.out_of_domain_count
    if in_domain_count < min(_MIN_POINTS_IN_DOMAIN, drawn_count / 4) or not in_domain_count:
        yield Inconclusive(
            f"At {drawn_count - in_domain_count} of {drawn_count} points the op is NaN or infinite, or assume= "
            "is false. Narrow the inputs with min= and max=, or map them into the op's domain with via=.",
            check="values",
        )
    for label, coverage in statistics.gradient_coverage.items():
        if message := _describe_insufficient_coverage(label, coverage, op.tolerance):
            yield Inconclusive(message, check="gradient")


def _describe_insufficient_coverage(label: str, coverage: GradientCoverage, tolerance: float) -> str | None:
    if not coverage.agreed_count:
        return (
            f"The gradient for {label} could be verified at no point: each is a kink or a discontinuity, or too noisy. "
            "Add points where the op is smooth, or declare the intended gradient with surrogate=."
        )
    if coverage.is_zero and coverage.has_changing_output and not coverage.has_jumps:
        return (
            f"The rule's gradient for {label} is zero, but the output changes with that input, by no more than its "
            "noise. Add the gradient, return more digits, pass a JAX reference=, or leave the input out of wrt=."
        )
    max_resolution = max(_MAX_RESOLUTION, 4 * tolerance)
    if coverage.resolution > max_resolution and not coverage.is_zero:
        return (
            f"The gradient for {label} is lost in rounding or noise: its resolution is {coverage.resolution:.2g}, "
            f"above the limit {max_resolution:.2g}. Increase its range with min= and max=, use a more precise dtype, "
            "or pass a JAX reference=."
        )
    return None
