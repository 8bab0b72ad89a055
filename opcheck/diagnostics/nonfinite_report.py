"""Explaining a NaN or an infinity where the true value is finite."""

from collections.abc import Sequence

from opcheck import wording
from opcheck.diagnostics.nonfinite_origin import find_nonfinite_origin
from opcheck.execution.evaluator import Evaluator
from opcheck.execution.named_arrays import NamedArrays
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import Finding
from opcheck.ir.graph import format_source_line, is_kernel, is_opaque

_WHERE_TRAP_DIAGNOSIS = (
    "This is the `where` trap: the branch that is not taken gets a zero cotangent, and zero times NaN or infinity is "
    "NaN. Make that branch's input safe too: jnp.where(ok, f(jnp.where(ok, x, 1)), 0)."
)
_KERNEL_DIAGNOSIS = "A kernel returned this value. Output memory that it leaves uninitialized can contain NaN."


def add_nonfinite_origin(
    finding: Finding, evaluator: Evaluator, point: NamedArrays, result_names: Sequence[str]
) -> Finding:
    """Return `finding` with the primitive that made one of `result_names` non-finite at `point`."""
    origin = find_nonfinite_origin(evaluator, point, result_names) if isinstance(evaluator, TracedEvaluator) else None
    if origin is None:
        return finding.replace_fields(stage=evaluator.stage)

    primitive_name = origin.eqn.primitive.name
    operands = ", ".join(map(wording.format_number, origin.operands)) or "..."
    evidence = [
        *finding.evidence,
        "",
        f"first produced by {primitive_name}({operands}) = {wording.format_number(origin.value)}",
        f"at {format_source_line(origin.user_eqn)}",
    ]
    diagnosis = list(finding.diagnosis)
    if origin.is_where_trap:
        diagnosis.append(_WHERE_TRAP_DIAGNOSIS)
    if is_opaque(origin.eqn) or is_kernel(origin.eqn):
        diagnosis.append(_KERNEL_DIAGNOSIS)
    return finding.replace_fields(reason=primitive_name, stage=origin.stage, evidence=evidence, diagnosis=diagnosis)
