"""Converting an op's coverage statistics to the `Result` that reports show."""

import jax
import numpy as np

from opcheck import wording
from opcheck.findings import Result
from opcheck.runner.statistics import CoverageStatistics
from opcheck.runner.undifferentiated import find_unchecked_gradients, list_undifferentiated_inputs
from opcheck.runner.use_summary import summarize_uses
from opcheck.settings import CHECKS, Settings
from opcheck.spec.op import Op


def summarize_statistics(op: Op, settings: Settings, statistics: CoverageStatistics, has_failed: bool) -> Result:
    """A failed op has no resolution and no notes, since its checks stopped early."""
    skip_reasons = _collect_skip_reasons(op, settings, statistics)
    notes = [*statistics.list_notes(), *_list_unused_declarations(op, statistics, skip_reasons)]
    undifferentiated = list_undifferentiated_inputs(op, statistics.samples)
    if "gradient" in settings.checks and "gradient" not in op.skip and not has_failed:
        for unchecked in find_unchecked_gradients(op, statistics.samples):
            notes.append(unchecked.note)
            undifferentiated += unchecked.input_names
    return Result(
        op.display_name,
        points=statistics.point_count,
        set_aside=statistics.out_of_domain_count + statistics.unverified_count,
        resolution=None if has_failed else _get_worst_resolution(statistics),
        accuracy=statistics.accuracy,
        checks=dict(statistics.points_by_check),
        skipped=skip_reasons,
        uses=summarize_uses(op, statistics, skip_reasons),
        kernels=statistics.kernels,
        undifferentiated=list(dict.fromkeys(undifferentiated)),
        notes=[] if has_failed else notes,
    )


def _get_worst_resolution(statistics: CoverageStatistics) -> float | None:
    coverages = statistics.gradient_coverage.values()
    resolutions = [item.resolution for item in coverages if np.isfinite(item.resolution) and not item.is_zero]
    return float(f"{max(resolutions):.2g}") if resolutions else None


def _collect_skip_reasons(op: Op, settings: Settings, statistics: CoverageStatistics) -> dict[str, str]:
    reasons = {}
    for name in CHECKS:
        reason = statistics.skip_reasons.get(name)
        if name not in settings.checks:
            reasons[name] = "not selected"
        elif name in op.skip:
            reasons[name] = "skip= names it"
        elif name not in statistics.points_by_check:
            reasons[name] = reason or "it was not reached"
        elif reason:
            reasons[name] = f"at some shapes, {reason}"
    return reasons


def _list_unused_declarations(op: Op, statistics: CoverageStatistics, skip_reasons: dict[str, str]) -> list[str]:
    notes = []
    unfired = [rewrite for index, rewrite in enumerate(op.rewrites) if index not in statistics.fired_rewrites]
    if unfired and "optimization" in statistics.points_by_check:
        notes.append(
            f"The rewrite {wording.format_name_list(list(map(wording.get_function_name, unfired)))} never fired."
        )
    has_rule = bool(op.rules) or isinstance(op.fn, jax.custom_vjp | jax.custom_jvp)
    if has_rule and op.wrt is None and skip_reasons.get("gradient") == "no input is differentiated":
        notes.append("It has a rule, and no floating input to check it on. Write floats(...), or 1.0 for 1.")
    if "fwd" in op.rules and "grad" not in op.rules and "jvp" not in op.rules:
        notes.append("Its @op.fwd is never used, since it has no @op.grad.")
    return notes
