"""A finding's `condition`: what the failing points share and the passing ones lack."""

from collections.abc import Sequence

from opcheck.checks.details import Bias
from opcheck.checks.result import Counterexample
from opcheck.diagnostics.cotangent_linearity import OFFSET_DIAGNOSIS
from opcheck.diagnostics.rerun import CheckRerunner
from opcheck.diagnostics.signature_condition import SignatureSearch
from opcheck.diagnostics.value_condition import find_passing_points, find_value_condition
from opcheck.findings import Finding, OpError
from opcheck.generation.space import Choice, Space


def add_condition(finding: Finding, history: Sequence[Counterexample], rerunner: CheckRerunner) -> Finding:
    """Return `finding` with its condition, if one is confirmed. Only described inputs can be varied."""
    shrunk, space = history[-1], rerunner.plan.space
    signature = shrunk.evaluation.signature
    if not space or signature.choice is None:
        return finding
    rerunner.start_phase()
    choice = dict(signature.choice)
    search = SignatureSearch(rerunner, space, choice)
    conditions = list(search.list_switch_conditions())
    diagnosis = list(finding.diagnosis)

    rerunner.start_phase()
    can_vary_values = shrunk.row is not None and not isinstance(shrunk.details, Bias)
    passing_points = find_passing_points(rerunner, signature) if can_vary_values else []
    if passing_points:  # The fault depends on the values, so a shape only makes it likelier.
        enlarged_choice = _enlarge_unit_sizes(space, choice)
        if enlarged_choice != choice and space.is_within_limit(enlarged_choice):
            enlarged_points = find_passing_points(rerunner, space.build_signature(enlarged_choice))
            # If most random points of that size fail, the cause is a common property of single elements.
            passing_points = max(enlarged_points, passing_points, key=len)
        conditions += filter(None, [find_value_condition(rerunner, history, passing_points)])
    else:
        conditions += search.list_size_conditions()
        has_specific_diagnosis = diagnosis not in ([], [OFFSET_DIAGNOSIS])
        if not (has_specific_diagnosis or isinstance(finding, OpError)):
            diagnosis[:0] = filter(None, [search.describe_nearest_passing_shape()])
    return finding.replace_fields(condition=" and ".join(dict.fromkeys(conditions)) or None, diagnosis=diagnosis)


def _enlarge_unit_sizes(space: Space, choice: Choice) -> Choice:
    """Along an axis of size 1 or 2, a zero element or a tie cannot be told from a zero or constant row."""
    return choice | {name: space.typical[name] for name in space.dims if choice[name] <= 2 < space.typical[name]}
