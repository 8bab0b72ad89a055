"""An op must give the same outputs and gradients however it is called.

Each use in the tables below yields variants, which are compared with the `jit(vjp)` that the other checks verify.
A variant is compiled only if the op has a mechanism that JAX consults in that use, and its jaxpr is a new one.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from opcheck import wording
from opcheck.checks.comparator import Comparator
from opcheck.checks.details import FailingUse
from opcheck.checks.exceptions import format_user_frames, is_unsupported
from opcheck.checks.result import CheckResult
from opcheck.checks.uses import use_results
from opcheck.execution import call_variants
from opcheck.execution.call_variants import Variant, get_mechanisms, get_other_name
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.evaluator import Evaluator, NamedFunction, Precision
from opcheck.execution.host_evaluator import HostEvaluator
from opcheck.execution.named_arrays import NamedArrays, cast_arrays, get_types, select_names, select_point
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import USE_CHECKED, BadBatching, BadGradient, BadOutput, Finding
from opcheck.ir.fingerprint import Fingerprint, compute_fingerprints
from opcheck.ir.mechanisms import Mechanism
from opcheck.ir.native import has_unsupported_call
from opcheck.journal import UserCodeError
from opcheck.numerics.comparison import Tolerance

_EAGER_ROW_COUNT = 3  # Each eager call compiles its callbacks and loops again.
_MAX_EQUATIONS = 2000  # Above this, each variant takes seconds to trace and compile.


@dataclass(frozen=True)
class Use:
    name: str
    list_variants: Callable[[OpInstance], Iterator[Variant]]
    mechanisms: Mechanism | None = None  # Without one of these, JAX derives the use. None if it never does.
    needs_vjp: bool = True
    is_optional: bool = False  # Whether the op may raise, because a rule that only this use needs is not defined.
    no_variant_reason: str = ""
    finding_kind: type[Finding] | None = None


_BATCHING_RULES = Mechanism.OPAQUE_PRIMITIVE | Mechanism.CUSTOM_VMAP
_SEES_ZEROS = Mechanism.PRIMITIVE | Mechanism.SYMBOLIC_ZEROS

GRADIENT_USES = (
    Use("eager", call_variants.list_eager_calls, Mechanism.OPAQUE_PRIMITIVE | Mechanism.TRACER_TEST, needs_vjp=False),
    Use("two forwards before a backward", call_variants.list_interleaved_calls),
    Use(
        "same array twice",
        call_variants.list_aliased_calls,
        no_variant_reason="no two inputs are declared to take the same values",
    ),
    Use(
        "input not differentiated",
        call_variants.list_frozen_input_calls,
        _SEES_ZEROS,
        no_variant_reason="it has one differentiated input",
    ),
    Use(
        "output unused",
        call_variants.list_unused_output_calls,
        _SEES_ZEROS,
        no_variant_reason="it has one differentiable output",
    ),
    Use("checkpoint", call_variants.list_checkpointed_calls, _SEES_ZEROS | Mechanism.OPTIMIZE_REMAT, is_optional=True),
    Use("linearize", call_variants.list_linearized_calls, Mechanism.PRIMITIVE, is_optional=True),
)
BATCHING_USES = (
    Use(
        "vmap over other axes",
        call_variants.list_batch_axis_calls,
        Mechanism.OPAQUE_PRIMITIVE,  # A `custom_vmap` rule always receives axis 0.
        needs_vjp=False,
        finding_kind=BadBatching,
    ),
    Use(
        "vmap of vmap", call_variants.list_nested_vmap_calls, _BATCHING_RULES, needs_vjp=False, finding_kind=BadBatching
    ),
    Use("grad of vmap", call_variants.list_grad_of_vmap_calls, _BATCHING_RULES, finding_kind=BadBatching),
)


def check_uses(uses: Iterable[Use], evaluation: BatchEvaluation) -> CheckResult:
    if not use_results.should_check_uses(evaluation):
        return CheckResult.skip()
    statuses: dict[str, str] = {}
    for use in uses:
        outcome = _get_skip_reason(use, evaluation.instance) or _check_use(use, evaluation)
        if isinstance(outcome, CheckResult):
            return replace(outcome, uses={**statuses, **outcome.uses})
        statuses[use.name] = outcome
    return use_results.report_uses(statuses)


def _get_skip_reason(use: Use, instance: OpInstance) -> str | None:
    if use.needs_vjp and not instance.vjp:
        return instance.no_derivative_reason or "the op has no reverse mode"
    if use.mechanisms is not None and not use.mechanisms & get_mechanisms(instance):
        return use_results.DERIVED
    evaluator = instance.vjp_or_forward
    if isinstance(evaluator, TracedEvaluator) and (count := len(evaluator.graph.equations)) > _MAX_EQUATIONS:
        return f"its graph has {count:,} equations, and the limit is {_MAX_EQUATIONS:,}"
    return None


def _check_use(use: Use, evaluation: BatchEvaluation) -> CheckResult | str:
    """Return a failure, or else the status of `use` in the report."""
    rows = np.flatnonzero(use_results.select_differentiable_rows(evaluation))
    if not len(rows):
        return "the op or its gradient is finite at no point"
    status = use.no_variant_reason
    for index, variant in enumerate(use.list_variants(evaluation.instance)):
        variant_rows = rows
        if variant.is_eager:
            if not _can_run_eagerly(evaluation.instance):
                return "this device cannot run its kernels eagerly"
            variant_rows = np.sort(evaluation.batch.create_rng(use.name).permutation(rows)[:_EAGER_ROW_COUNT])
        outcome = _check_variant(use, index, variant, evaluation, variant_rows)
        if outcome != USE_CHECKED:
            return outcome
        status = outcome
    return status


def _can_run_eagerly(instance: OpInstance) -> bool:
    """Only a jaxpr can get a substitute for a kernel."""
    graphs = [evaluator.graph for evaluator in instance.forward_and_vjp if isinstance(evaluator, TracedEvaluator)]
    with instance.placement.target_context.activate():
        return not any(map(has_unsupported_call, graphs))


def _check_variant(
    use: Use, index: int, variant: Variant, original: BatchEvaluation, rows: np.ndarray
) -> CheckResult | str:
    instance = original.instance
    evaluation = use_results.build_unit_evaluation(original, rows)
    arguments = _add_other_points(evaluation, use_results.derive_other_point(original))

    def get_evaluator(role: str, function: NamedFunction, input_names: Iterable[str]) -> Evaluator:
        sample = select_names(select_point(arguments, 0), input_names)
        build = partial(_build_evaluator, instance, function, sample, variant.is_eager)
        return instance.get_cached((__name__, use.name, index, role), build)

    baseline = instance.vjp_or_forward
    try:
        if variant.baseline:
            baseline = get_evaluator("baseline", variant.baseline, baseline.input_types)
    except UserCodeError as raised:
        return f"the op is not defined there ({wording.summarize_exception(raised.error)})"
    try:
        evaluator = get_evaluator("variant", variant.function, arguments)
        if instance.get_cached((__name__, evaluator), lambda: _has_same_jaxpr(evaluator, baseline)):
            return USE_CHECKED
        is_float64 = evaluator.capabilities.is_promotable and baseline.capabilities.is_promotable
        precision = Precision.HIGHEST if is_float64 else Precision.NATIVE
        with instance.placement.target_context.activate_for_callbacks():
            actual = evaluator.evaluate_batch(arguments, precision)
    except UserCodeError as raised:
        return _report_exception(use, variant, original, raised.error)

    if variant.baseline:
        expected_program = baseline.get_program(precision)
    else:  # These programs are compiled already.
        expected_program = instance.evaluate_vjp_or_forward if is_float64 else evaluation.get_native_program(baseline)
    mismatch = Comparator(evaluation).find_mismatch(
        actual,
        select_names(expected_program(arguments), actual),
        Tolerance(baseline.eps, is_float64=is_float64),
        expected_program=expected_program,
        get_rounding_model=lambda: baseline,
        float64_results=None if variant.baseline or is_float64 else evaluation.float64_results,
    )
    if not mismatch:
        return USE_CHECKED
    finding = use_results.build_finding(use.name, variant.label, mismatch, use.finding_kind)
    details = use_results.get_nonfinite_details(mismatch, evaluator, arguments)
    failing_use = FailingUse(use.name, mismatch.cotangents)
    return use_results.report_failure(original, int(rows[mismatch.row]), failing_use, finding, details)


def _add_other_points(evaluation: BatchEvaluation, other_point: NamedArrays) -> NamedArrays:
    """Return the arguments, and for each row those of `other_point`, or else of a row that is half the batch away."""
    arguments = cast_arrays(evaluation.arguments, evaluation.instance.vjp_or_forward.input_types)
    shift = len(evaluation.batch) // 2 | 1  # Odd, since shrinking repeats each point an even number of times.
    others = {name: np.roll(array, shift, axis=0) for name, array in arguments.items()}
    for name, array in other_point.items():
        others[name][:] = array
    return arguments | {get_other_name(name): array for name, array in others.items()}


def _build_evaluator(instance: OpInstance, function: NamedFunction, sample: NamedArrays, is_eager: bool) -> Evaluator:
    def call_eagerly(arrays: Mapping[str, Any]) -> dict[str, Any]:
        return function({name: jnp.asarray(array) for name, array in arrays.items()})

    stage = instance.vjp_or_forward.stage
    if not (instance.is_host or is_eager):
        return TracedEvaluator(function, get_types(sample), instance.placement, stage)
    with instance.placement.target_context.activate_for_callbacks():
        return HostEvaluator(function if instance.is_host else call_eagerly, sample, instance.placement, stage)


def _has_same_jaxpr(variant: Evaluator, baseline: Evaluator) -> bool:
    def get_fingerprints(evaluator: TracedEvaluator) -> dict[str, Fingerprint]:
        return dict(zip(evaluator.output_types, compute_fingerprints(evaluator.graph, evaluator.input_types)))

    if not (isinstance(variant, TracedEvaluator) and isinstance(baseline, TracedEvaluator)):
        return False
    return get_fingerprints(variant).items() <= get_fingerprints(baseline).items()


def _report_exception(
    use: Use, variant: Variant, evaluation: BatchEvaluation, error: BaseException
) -> CheckResult | str:
    summary = wording.summarize_exception(error)
    if use.is_optional or is_unsupported(error):
        return f"JAX cannot do that with this op ({summary})"
    kind = use.finding_kind or (BadGradient if evaluation.instance.vjp else BadOutput)
    finding = kind(f"{variant.label}, the op raises {summary}", reason=use.name, evidence=format_user_frames(error))
    return use_results.report_failure(evaluation, None, FailingUse(use.name), finding)
