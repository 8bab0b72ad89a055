"""Checking a signature whose inputs or outputs are too large for the host, one point at a time on the device."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from opcheck.checks import signature as signature_check
from opcheck.checks.exceptions import convert_exception_to_finding
from opcheck.checks.large import gradient, values
from opcheck.checks.precision.baseline import select_gradient_baseline
from opcheck.checks.result import CheckResult
from opcheck.checks.samplers import is_rejection_sampler
from opcheck.checks.uses import call_uses, cotangent_uses, forward_mode
from opcheck.execution.batch import Batch, Depth
from opcheck.execution.bound_function import describe_shape_mismatch
from opcheck.execution.device_point import DevicePoint, build_device_point
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.evaluator import Evaluator, Precision
from opcheck.execution.large_evaluation import LargeEvaluation
from opcheck.execution.large_instance import LargeInstance
from opcheck.execution.op_instance import OpInstance
from opcheck.findings import BadOutput, BadSignature, Finding
from opcheck.generation.device_values import generate_device_arrays
from opcheck.generation.plan import PointSource
from opcheck.generation.required_points import list_required_points
from opcheck.generation.signature import Constant, describe_host_limit
from opcheck.generation.values import ORDINARY_CASE
from opcheck.ir.solver_tolerance import find_solver_tolerance
from opcheck.journal import UserCodeError, track_stage
from opcheck.runner import cost
from opcheck.runner.sampling import REJECTION_REASON, create_empty_points
from opcheck.runner.statistics import CoverageStatistics
from opcheck.settings import SpecError

_TYPICAL_POINT_COUNT = 2  # With both bounds, a signature then has at least four points.
_MAX_ATTEMPTS = 8  # For each point, if `assume` rejects it.
_MAX_REPORTED_INPUTS = 12
_POINT_CHECKS: dict[str, Callable[[LargeEvaluation], CheckResult | Finding]] = {
    "values": values.check_point,
    "gradient": gradient.check_point,
}
_GRADIENT_USES = [forward_mode.USE_NAME, *cotangent_uses.USE_NAMES, *(use.name for use in call_uses.GRADIENT_USES)]


@dataclass(frozen=True)
class _PointRequest:
    label: str  # As a report names the point.
    number: int  # The row of a given point, or the random stream of a generated one.
    case: int = ORDINARY_CASE
    is_required: bool = False  # Whether the op is inconclusive if `assume` rejects it.


class LargeSignatureRunner:
    def __init__(self, instance: OpInstance, source: PointSource, seed: int, limit_bytes: int) -> None:
        """Raise `SpecError` if the signature cannot be checked. This compiles, but allocates no array."""
        self.instance = instance
        self.source = source
        self.unmet_requirements: list[str] = []
        self.rejected_count = 0
        self._seed = (seed, source.signature.digest)
        self._large = LargeInstance(instance, limit_bytes)
        self._calibration: dict[str, float] = {}
        self._check_name = "signature"  # Of the check that is running.
        self._point_label: str | None = None
        if instance.is_host:
            raise self._build_refusal("a host op is not checked")
        with suppress(UserCodeError):  # `run_checks` raises it again, and reports it.
            self._large.validate_memory(0)
            if not self._find_shape_mismatch():
                self._validate_op()
                self._compile_required_programs()

    def run_checks(self, check_names: Sequence[str], statistics: CoverageStatistics) -> Finding | None:
        """Add the coverage to `statistics`, and return the first finding."""
        self.instance.record_signature()
        try:
            finding = self._check_types(check_names)
            with self._large.float64_context.activate():
                finding = finding or self._check_points(check_names, statistics)
        except (UserCodeError, jax.errors.JaxRuntimeError) as raised:
            error = raised.error if isinstance(raised, UserCodeError) else raised
            if "RESOURCE_EXHAUSTED" in str(error):  # Another process may share the device.
                raise SpecError(f"The device ran out of memory at {self.source.signature}. {error}") from None
            if not isinstance(raised, UserCodeError):
                raise
            finding = convert_exception_to_finding(raised)
        return finding and self._describe_point(finding)

    # Before any point.

    def _validate_op(self) -> None:
        instance, op = self.instance, self.instance.op
        if op.unbiased_over or is_rejection_sampler(instance):
            raise self._build_refusal("a mean over random keys is not checked")
        if op.rewrites:
            raise self._build_refusal("an op with rewrites= is not checked")
        if not op.tolerance and any(find_solver_tolerance(graph.jaxpr).value for graph in cost.list_graphs(instance)):
            raise self._build_refusal("the error of a solver is not measured, so it needs tolerance=")

    def _select_true_evaluators(self) -> tuple[Evaluator, Evaluator | None]:
        """Return the evaluators whose float64 forms give the true outputs and the true gradients."""
        instance = self.instance
        forward_source = instance if instance.forward.capabilities.is_promotable else instance.reference
        if not (forward_source and forward_source.forward.capabilities.is_promotable):
            raise self._build_refusal("code that has no float64 form needs a JAX reference=")
        if not instance.derivatives or (not instance.surrogate and all(d.is_promotable for d in instance.derivatives)):
            return forward_source.forward, instance.vjp.rule if instance.vjp else None
        if instance.derivatives != [instance.vjp]:
            raise self._build_refusal("a forward-mode rule needs a float64 form, and no surrogate=")
        baseline = select_gradient_baseline(instance)
        if not (baseline and baseline.is_trusted):
            raise self._build_refusal("a rule that has no float64 form needs a differentiable JAX reference=")
        return forward_source.forward, baseline.evaluator

    def _compile_required_programs(self) -> None:
        """The float64 programs come first, since a GPU's autotuning of the others allocates their arrays."""
        instance, large = self.instance, self._large
        forward, rule = self._select_true_evaluators()
        if rule:
            large.get_program(rule, large.gradient_names, Precision.HIGHEST)
        large.get_program(forward, instance.output_names, Precision.HIGHEST)
        for derivative in instance.derivatives:
            if derivative.is_promotable and not instance.surrogate:
                large.get_probe_program(derivative)

    def _build_refusal(self, reason: str) -> SpecError:
        return SpecError(
            f"{self.source.signature} has {describe_host_limit()}. At that size, {reason}. "
            "Otherwise, declare smaller sizes."
        )

    def _find_shape_mismatch(self) -> Finding | None:
        instance = self.instance
        if instance.reference and (message := describe_shape_mismatch(instance.reference, instance, "The reference")):
            return BadOutput(message, reason="reference")
        if instance.surrogate and (message := describe_shape_mismatch(instance.surrogate, instance, "The surrogate")):
            return BadSignature(message, reason="surrogate")
        return None

    def _check_types(self, check_names: Sequence[str]) -> Finding | None:
        empty = create_empty_points(self.instance)
        evaluation = BatchEvaluation(self.instance, Batch(empty.points, empty.arguments, (), Depth.TRACE_ONLY))
        if "signature" in check_names and (failure := signature_check.check_batch(evaluation).counterexample):
            return failure.finding
        return self._find_shape_mismatch()

    # The points.

    def _check_points(self, check_names: Sequence[str], statistics: CoverageStatistics) -> Finding | None:
        has_run_point = False
        for request in self._list_requests():
            self._point_label = request.label
            if not (point := self._find_valid_point(request)):
                self.rejected_count += 1
                if request.is_required:
                    self.unmet_requirements.append(f"{request.label}, with {self.source.signature}: {REJECTION_REASON}")
                continue
            has_run_point = True
            if finding := self._check_point(point, request, check_names, statistics):
                return finding
            del point  # Before the next one is allocated.
        if not has_run_point:
            labels = [requirement.label for requirement in self.source.requirements if not requirement.is_waivable]
            self.unmet_requirements += [f"{label}: {REJECTION_REASON} at every point tried" for label in labels]
        return None

    def _list_requests(self) -> list[_PointRequest]:
        signature, given = self.source.signature, self.source.given_points
        if given is not None:
            is_example = ORDINARY_CASE not in given.indices  # Otherwise a strategy drew them.
            return [
                _PointRequest(f"examples[{index}]" if is_example else "a drawn point", row, is_required=is_example)
                for row, index in enumerate(given.indices)
            ]
        requests = [_PointRequest("a random point", number) for number in range(_TYPICAL_POINT_COUNT)]
        for case, required in enumerate(list_required_points(signature)):
            extent = "some elements" if required.is_special else "every element"
            label = ", ".join(f"{value:g} in {extent} of {name}" for name, value in required.values.items())
            # `assume` may rule out a bound, but a value of `also=` was asked for.
            requests.append(_PointRequest(f"a point with {label}", len(requests), case, required.is_special))
        return requests

    def _find_valid_point(self, request: _PointRequest) -> DevicePoint | None:
        signature, given = self.source.signature, self.source.given_points
        for attempt in range(_MAX_ATTEMPTS if given is None else 1):
            seed = (*self._seed, request.number, attempt)
            if given is None:
                parameters = generate_device_arrays(signature, seed, request.case)
            else:
                parameters = [jax.device_put(array[request.number, ...]) for array in given.parameters]
            if self._is_valid(parameters):
                cotangent_types = list(self.instance.cotangent_types.values())
                return build_device_point(signature, parameters, cotangent_types, np.random.default_rng(seed))
        return None

    def _is_valid(self, parameters: list[jax.Array]) -> bool:
        signature, assume = self.source.signature, self.instance.op.assume
        arguments = self._large.compute_arguments(parameters)
        if not all(jnp.isfinite(arguments[index]).all() for index in self.instance.via.mapped_leaves):
            return False
        with self.instance.placement.target_context.activate(), track_stage("assume"):
            return not assume or bool(
                np.all(signature.binding.call_function(assume, signature.build_arguments(arguments)))
            )

    def _check_point(
        self, point: DevicePoint, request: _PointRequest, check_names: Sequence[str], statistics: CoverageStatistics
    ) -> Finding | None:
        self._check_name = "values"
        evaluation = LargeEvaluation(
            self._large,
            point,
            *self._select_true_evaluators(),
            is_typical=request.case == ORDINARY_CASE,
            calibration=self._calibration,
            rng=np.random.default_rng([*self._seed, request.number]),
        )
        results, finding = [], None
        for name in check_names:
            self._check_name = name
            result = _POINT_CHECKS[name](evaluation) if name in _POINT_CHECKS else CheckResult()
            if isinstance(result, Finding):
                finding, result = result, CheckResult()
            results.append((name, self._add_omissions(name, result, evaluation)))
            if finding:
                break
        statistics.add_large_point(self.instance, results, evaluation.in_domain)
        return finding

    def _add_omissions(self, check_name: str, result: CheckResult, evaluation: LargeEvaluation) -> CheckResult:
        """Record what the check leaves out at this size."""
        instance, reason = self.instance, f"a point has {describe_host_limit()}"
        if check_name == "gradient":
            return replace(result, uses=dict.fromkeys(_GRADIENT_USES, reason))
        if check_name == "signature":
            has_bounds = any(
                (item.min, item.max, item.below) != (None,) * 3 for item in jax.tree.leaves(instance.op.returns)
            )
            return replace(
                result, skip_reason=f"the bounds in returns= were not compared, since {reason}" if has_bounds else None
            )
        if check_name != "values":
            return CheckResult.skip(reason)
        if instance.reference and not values.get_promotable_reference(instance):
            result = replace(
                result, skip_reason=f"the reference was not compared, since it is not JAX code and {reason}"
            )
        if evaluation.has_nan_output:
            note = (
                f"The forward is NaN at {self._point_label}, with {self.source.signature}, so no check applies there."
            )
            result = replace(result, notes={"NaN output": note})
        return result

    def _describe_point(self, finding: Finding) -> Finding:
        slots = sorted(self.source.signature.slots, key=lambda slot: slot.name != finding.input)[:_MAX_REPORTED_INPUTS]
        inputs = {slot.name: f"{slot.value!r:.80}" if isinstance(slot, Constant) else str(slot) for slot in slots}
        explanation = (
            [f"This is at {self._point_label}, which is too large to shrink or save."] if self._point_label else []
        )
        return finding.replace_fields(
            check=self._check_name, inputs=inputs, diagnosis=[*finding.diagnosis, *explanation]
        )
