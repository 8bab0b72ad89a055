"""The function whose rounding error an op's own is compared with."""

from dataclasses import dataclass

from opcheck.execution.derivative import Derivative
from opcheck.execution.evaluator import Evaluator
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.ir import compat
from opcheck.journal import UserCodeError


@dataclass(frozen=True)
class Baseline:
    name: str  # As a report shows it.
    evaluator: Evaluator
    is_declared: bool = True

    @property
    def is_trusted(self) -> bool:
        """Whether it gives true values. Autodiff does not: it is wrong through `stop_gradient` or a solver's loop."""
        return self.is_declared and self.evaluator.capabilities.is_promotable


def select_output_baseline(instance: OpInstance) -> Baseline | None:
    reference = instance.reference
    if reference and reference.output_shapes == instance.output_shapes:
        # Its VJP returns the outputs too, and is the baseline of the gradients, so one compile serves both.
        reference_vjp = instance.forward.capabilities.is_promotable and get_reference_vjp(instance)
        return Baseline("the reference", reference_vjp.rule if reference_vjp else reference.forward)
    return Baseline("the forward", instance.vjp_or_forward, is_declared=False)


def select_gradient_baseline(instance: OpInstance) -> Baseline | None:
    if not instance.vjp:
        return None
    if instance.surrogate:
        return Baseline("the surrogate", instance.surrogate.vjp.rule) if instance.surrogate.vjp else None
    if reference_vjp := get_reference_vjp(instance):
        return Baseline("the reference", reference_vjp.rule)
    autodiff_vjp = instance.autodiff_vjp if _has_custom_rule(instance.forward) else instance.vjp
    return Baseline("autodiff of the forward", autodiff_vjp.rule, is_declared=False) if autodiff_vjp else None


def _has_custom_rule(forward: Evaluator) -> bool:
    if not (isinstance(forward, TracedEvaluator) and forward.capabilities.is_promotable):
        return True
    return any(compat.get_custom_rule_primal(eqn) is not None for eqn in forward.graph.equations)


def get_reference_vjp(instance: OpInstance) -> Derivative | None:
    try:
        reference = instance.reference
        if not reference or reference.output_shapes != instance.output_shapes:
            return None
        return reference.vjp if reference.differentiable_outputs == instance.differentiable_outputs else None
    except UserCodeError:  # A reference need not be differentiable.
        return None
