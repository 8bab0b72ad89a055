"""Checking the custom rules inside a solver by themselves, where the whole solve is too noisy to resolve them."""

from opcheck.auditing.blame import record_user_rules
from opcheck.auditing.custom_rule import CustomRule
from opcheck.auditing.intent import recognize_intent
from opcheck.auditing.rule_checker import RuleChecker
from opcheck.auditing.rule_report import describe_rule_failure
from opcheck.auditing.sites import RuleUsage
from opcheck.authorship import is_library_file
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import Finding
from opcheck.ir import compat
from opcheck.ir.graph import Graph
from opcheck.journal import UserCodeError
from opcheck.runner.check_runner import RunOutcome
from opcheck.settings import Settings

_MAX_RESOLUTION = 1e-4  # A finer pass of the whole op leaves no error in a rule that would matter.
_POINT_COUNT = 16


def find_wrong_inner_rule(outcome: RunOutcome, settings: Settings) -> Finding | None:
    plan, placement = outcome.scheduler.plan, outcome.scheduler.placement
    op, resolution = plan.op, outcome.summary.resolution or 0
    if op.host or op.surrogate or op.unbiased_over or resolution <= _MAX_RESOLUTION:
        return None
    source = (plan.generated_sources or plan.example_sources)[0]
    if not source.fits_host:
        return None
    instance = OpInstance(op, source.signature, placement)
    points, arguments = instance.filter_valid_points(source.generate_first_points(_POINT_COUNT))
    declared_rule = CustomRule(op.display_name, *op.source) if op.rules else None
    try:
        if not len(points) or not _has_loop_and_rule(instance):
            return None
        usages = record_user_rules(instance, arguments, is_second_order=False, declared_rule=declared_rule)
    except UserCodeError:  # The op has passed, so this comes from recording.
        return None

    checker = RuleChecker(settings, placement, lambda file: not is_library_file(file), tolerance=op.tolerance)
    checker.check_rules({rule: usage for rule, usage in usages.items() if not _is_solver(usage)})
    for rule, verdict in checker.failures.items():
        if verdict.isolated and not recognize_intent(verdict.isolated):  # A gradient clip is wrong on purpose.
            finding = describe_rule_failure(rule, verdict)
            explanation = f"The whole op is too noisy to show this: its resolution is {resolution:.2g}."
            return finding.replace_fields(diagnosis=[*finding.diagnosis, explanation])
    return None


def _has_loop_and_rule(instance: OpInstance) -> bool:
    forward = instance.forward
    assert isinstance(forward, TracedEvaluator)
    has_rule = any(compat.get_custom_rule_primal(eqn) is not None for eqn in forward.graph.equations)
    return forward.capabilities.has_loops and has_rule


def _is_solver(usage: RuleUsage) -> bool:
    """Whether the rule's own function has a loop, so that it would be as noisy by itself."""
    for variant in usage.variants.values():
        if variant.function and variant.has_samples:
            _, sample = variant.list_samples()[0]
            graph = Graph(variant.function, variant.decode_arrays(sample.arrays))
            return not graph.primitives.isdisjoint({"while", "scan"})
    return False
