"""With `unbiased_over=`, the outputs and derivatives must be right in the mean over keys, not at each key."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from opcheck import wording
from opcheck.array_text import format_array
from opcheck.checks.details import Bias
from opcheck.checks.result import CheckResult, GradientCoverage
from opcheck.execution.bound_function import describe_shape_mismatch
from opcheck.execution.derivative import Derivative
from opcheck.execution.differentiation import compute_jvp, compute_vjp
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.evaluator import Evaluator, NamedFunction
from opcheck.execution.key_sampling import find_key_name
from opcheck.execution.named_arrays import NamedArrays, cast_arrays, get_gradient_name, get_tangent_name
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import BadGradient, BadOutput
from opcheck.journal import UserCodeError
from opcheck.oracles.mean_comparison import MeanComparator, MeanComparison
from opcheck.settings import SpecError


def check_outputs(evaluation: BatchEvaluation) -> CheckResult:
    instance = evaluation.instance
    if not evaluation.op.unbiased_over or not (reference := instance.declared_reference):
        return CheckResult.skip()
    if message := describe_shape_mismatch(reference, instance, "The reference"):
        return CheckResult.fail(evaluation, None, BadOutput(message, reason="reference"))
    comparator = MeanComparator(evaluation, instance.forward, evaluation.batch.arguments)
    for comparison in comparator.compare_elements(reference.forward, instance.output_names):
        if comparison.is_biased.any():
            row, evidence = _describe_bias(comparison, instance.forward)
            message = f"The mean of the output over {evaluation.op.unbiased_over} differs from the reference."
            return CheckResult.fail(evaluation, row, BadOutput(message, reason="reference", evidence=evidence), Bias())
    return CheckResult()


def check_gradients(evaluation: BatchEvaluation) -> CheckResult:
    """It replaces the gradient check. The op must have a derivative."""
    coverage: dict[str, GradientCoverage] = defaultdict(GradientCoverage)
    evaluated_rows: list[int] = []
    for derivative in evaluation.instance.derivatives:
        seeds = _draw_seeds(evaluation, derivative)
        input_names = {get_gradient_name(name): name for name in derivative.input_names}
        for comparison in _compare_derivative(evaluation, derivative, evaluation.batch.arguments | seeds):
            input_name = input_names.get(comparison.name)
            if comparison.is_biased.any():
                row, evidence = _describe_bias(comparison, derivative.rule)
                evidence += [f"{name} = {format_array(seed[row, ...])}" for name, seed in seeds.items()]
                subject = f"gradient for {input_name}" if input_name else "output's tangent"
                message = f"The {subject} is biased: its mean over {find_key_name(evaluation)} is wrong."
                finding = BadGradient(message, input=input_name, evidence=evidence)
                return CheckResult.fail(evaluation, row, finding, Bias())
            evaluated_rows.extend(comparison.rows)
            coverage[input_name or comparison.name] += GradientCoverage(
                agreed_count=int(comparison.is_comparable.any(axis=1).sum()),
                resolution=comparison.resolution,
                is_zero=not comparison.expected.any(),
                is_input_constant=False,
            )
    return CheckResult(gradient_coverage=dict(coverage), evaluated_rows=np.unique(np.array(evaluated_rows, int)))


def _draw_seeds(evaluation: BatchEvaluation, derivative: Derivative) -> NamedArrays:
    """Cotangents or tangents of one scale, since the points share a bound on the error of one sample."""
    rng = evaluation.batch.create_rng("unit seeds")
    input_types = derivative.rule.input_types
    types = frozendict({name: aval for name, aval in input_types.items() if name not in evaluation.signature.names})
    seeds = {}
    for name, aval in types.items():
        real, imaginary = rng.standard_normal((2, len(evaluation.batch), *aval.shape))
        seeds[name] = real + 1j * imaginary if aval.dtype.kind == "c" else real
        seeds[name][1:2] = 0  # A scale that is computed from the cotangent may divide by zero.
    return cast_arrays(frozendict(seeds), types)


def _compare_derivative(
    evaluation: BatchEvaluation, derivative: Derivative, arguments: NamedArrays
) -> Iterator[MeanComparison]:
    instance = evaluation.instance
    comparator = MeanComparator(evaluation, derivative.rule, arguments)
    trusted = instance.get_cached(
        (__name__, derivative, comparator.has_random_forward),
        lambda: _build_trusted_rule(instance, derivative, comparator.has_random_forward),
    )
    if not derivative.is_reverse:
        if not trusted:
            raise SpecError("With unbiased_over=, this forward-mode rule needs a JAX reference= or surrogate=.")
        yield from comparator.compare_elements(trusted, list(map(get_tangent_name, derivative.output_names)))
        return
    # With `via`, a rule need be right only along the constrained set, and not in each element.
    mapped_names = [] if instance.surrogate else instance.via.mapped_names
    names = [name for name in derivative.input_names if trusted and name not in mapped_names]
    if trusted and names:
        yield from comparator.compare_elements(trusted, list(map(get_gradient_name, names)))
    for name, index in zip(derivative.input_names, derivative.input_indices):
        if name not in names:
            yield from comparator.compare_along_segments(index)


def _build_trusted_rule(instance: OpInstance, derivative: Derivative, has_random_forward: bool) -> Evaluator | None:
    """Return the derivative of the surrogate, the reference or the forward: the first that JAX can take."""
    declared = instance.surrogate or instance.declared_reference
    functions: list[NamedFunction] = [declared.call] if declared and not declared.is_host else []
    # At a fixed key, stochastic rounding has the derivative zero, which is not the derivative of its mean.
    if not has_random_forward and instance.forward.capabilities.is_promotable:
        functions.append(instance.call_without_rules)

    def call_with_op_dtypes(function: NamedFunction, arrays: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: output.astype(instance.forward.output_types[name].dtype) for name, output in function(arrays).items()
        }

    differentiate = compute_vjp if derivative.is_reverse else compute_jvp
    for function in functions:
        rule = partial(
            differentiate, partial(call_with_op_dtypes, function), derivative.input_names, derivative.output_names
        )
        with suppress(UserCodeError):
            return TracedEvaluator(rule, derivative.rule.input_types, instance.placement, "backward")
    return None


def _describe_bias(comparison: MeanComparison, evaluator: Evaluator) -> tuple[int, list[str]]:
    """Return the row of the most significant bias, and its evidence."""
    significance = np.nan_to_num(np.abs(comparison.bias) / comparison.max_bias, nan=np.inf)
    index = np.unravel_index(np.argmax(np.where(comparison.is_biased, significance, 0)), significance.shape)
    point_index, element_index = index
    aval = evaluator.output_types[comparison.name]
    if comparison.is_along_segment:
        label = "change of the output along a segment"
    else:
        flat_index = element_index // 2 if aval.dtype.kind == "c" else element_index
        label = wording.format_element(comparison.name, tuple(map(int, np.unravel_index(flat_index, aval.shape))))
    expected, bias, max_bias = comparison.expected[index], comparison.bias[index], comparison.max_bias[index]
    mean_text = f"mean of {comparison.key_count:,} keys {expected + bias:.6g} ± {max_bias:.2g}"
    return int(comparison.rows[point_index]), [f"{label}    {mean_text}    true {expected:.6g}"]
