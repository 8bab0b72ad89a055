"""Part of the gradient check: the rule of a rejection sampler, which is right only in distribution.

At a fixed key such a sampler jumps wherever another draw is accepted. An implicit reparameterization, such as that of
`jax.random.gamma`, ignores the slope between those jumps, and has the right mean over keys.
"""

from dataclasses import replace

from opcheck.checks import unbiasedness
from opcheck.checks.result import CheckResult
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.key_sampling import find_key_name
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import Inconclusive
from opcheck.ir.rejection_loops import is_rejection_loop

_EXPLANATION = "The op is a rejection sampler, and its rule is not its derivative at a fixed key."


def is_rejection_sampler(instance: OpInstance) -> bool:
    """Whether the forward draws random numbers until a condition holds."""
    forward = instance.forward
    return isinstance(forward, TracedEvaluator) and any(map(is_rejection_loop, forward.graph.equations))


def check_in_distribution(evaluation: BatchEvaluation) -> CheckResult:
    if not (key_name := find_key_name(evaluation)):
        finding = Inconclusive(f"{_EXPLANATION} Make its key an input, so that the mean over keys can be checked.")
        return CheckResult.fail(evaluation, None, finding)
    note = f"{_EXPLANATION} Only its mean over {key_name} was verified."
    return replace(unbiasedness.check_gradients(evaluation), notes={"sampler": note})
