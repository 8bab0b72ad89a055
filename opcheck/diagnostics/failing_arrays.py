"""A finding's `args` and `cotangent`, and the data of its reproducer."""

from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opcheck.checks.details import BatchedInputs, Bias, CompilerMismatch, PrecisionLoss, WrongDerivative
from opcheck.checks.result import Counterexample
from opcheck.diagnostics.reproducer_source import format_call, format_loader
from opcheck.diagnostics.wrong_entry import Entry
from opcheck.execution.named_arrays import get_cotangent_name, get_gradient_name
from opcheck.execution.op_instance import OpInstance
from opcheck.findings import Finding, Reproducer
from opcheck.numerics.arrays import Arrays, to_real_vectors
from opcheck.numerics.precision import compute_rounding_tolerance

_MAX_VMAP_ROWS = 4
_COMPARISONS_BY_KIND = {
    "OpError": "exception",
    "BadSignature": "exception",
    "InvalidValue": "nonfinite",
    "BadBatching": "vmap",
    "Nondeterministic": "repeat",
    "BrokenProperty": "property",
}
_COMPARISONS_BY_REASON = {"reference": "reference", "the rule's forward": "forward"}


def add_failing_arrays(finding: Finding, failure: Counterexample, entry: Entry | None) -> Finding:
    """`entry` is the evidence of a wrong derivative."""
    evaluation, row = failure.evaluation, failure.row or 0
    instance = evaluation.instance
    inputs = [evaluation.batch.arguments[name][row, ...] for name in evaluation.signature.names]
    cotangents = _get_cotangents(failure, entry)
    finding = finding.replace_fields(reproducer=_build_reproducer(failure, inputs, cotangents, entry))
    with suppress(Exception):  # The constructor of a custom pytree may raise, and that may be the finding.
        args = evaluation.signature.build_arguments([_convert_array(array, instance) for array in inputs])
        finding = finding.replace_fields(args=args, cotangent=_build_cotangent(cotangents, instance))
    return finding


def _get_cotangents(failure: Counterexample, entry: Entry | None) -> Arrays:
    """Return one for each differentiable output, at its dtype. The list is empty unless a derivative has failed."""
    if not failure.finding.input or failure.row is None:
        return []
    evaluation = failure.evaluation
    types = evaluation.instance.cotangent_types
    if failure.use:
        arrays = list(failure.use.cotangents)
    elif not (entry and isinstance(failure.details, WrongDerivative)):
        arrays = [evaluation.cotangents[name][failure.row, ...] for name in types]
    elif failure.details.comparison.problem.order == 1:
        arrays = [array[0, ...] for array in entry.probe.cotangents]
    else:  # The cotangents of the first derivative are inputs of the second.
        arrays = [array[0, ...] for array in entry.probe.inputs[len(evaluation.signature.leaves) :]]
    return [array.astype(aval.dtype) for array, aval in zip(arrays, types.values())]


def _convert_array(array: np.ndarray, instance: OpInstance) -> Any:
    is_jax_dtype = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype  # Otherwise JAX would narrow it.
    return jnp.asarray(array) if is_jax_dtype and not instance.is_host else array.copy()


def _build_cotangent(cotangents: Arrays, instance: OpInstance) -> Any:
    """Return the argument of the function that `jax.vjp` returns."""
    if not cotangents:
        return None
    by_name = dict(zip(instance.cotangent_types, cotangents))
    leaves = []
    for name, aval in instance.forward.output_types.items():
        if get_cotangent_name(name) in by_name:
            leaves.append(_convert_array(by_name[get_cotangent_name(name)], instance))
        else:
            leaves.append(np.zeros(aval.shape, aval.dtype if jnp.issubdtype(aval.dtype, jnp.inexact) else jax.float0))
    return instance.output_tree.unflatten(leaves)


def _build_reproducer(
    failure: Counterexample, inputs: Arrays, cotangents: Arrays, entry: Entry | None
) -> Reproducer | None:
    evaluation, finding = failure.evaluation, failure.finding
    instance, names = evaluation.instance, evaluation.signature.names
    if not (comparison := _select_comparison(failure)):
        return None
    loader = format_loader(instance.op, needs_spec=comparison in ("reference", "property"))
    if not loader or not (call := format_call(evaluation.signature, loader.modules)):
        return None

    arrays = {"inputs": inputs, "cotangents": cotangents}
    constants: dict[str, Any] = {
        "ENABLE_X64": bool(instance.placement.x64),
        "IS_HOST": instance.is_host,
        "WRT": [names.index(name) for name in instance.differentiated_inputs],
    }
    if comparison == "exception":
        constants["EXCEPTION_NAME"] = finding.reason
    elif comparison == "nonfinite":
        gradient_indices = {name: index for index, name in enumerate(instance.differentiated_inputs)}
        constants["GRADIENT_INDEX"] = gradient_indices.get(finding.input or "")
    else:
        constants["TOLERANCE"] = max(instance.op.tolerance, float(compute_rounding_tolerance(instance.forward.eps)))

    if entry and comparison == "derivative":
        _add_derivative_data(failure, entry, arrays, constants)
    elif comparison == "precision":
        gradient_names = map(get_gradient_name, instance.differentiated_inputs)
        arrays["float64_gradients"] = [evaluation.precise_results[name][failure.row, ...] for name in gradient_names]
    elif comparison == "vmap":
        _add_vmap_data(failure, arrays, constants)
    return Reproducer(comparison, loader.code, call, arrays, constants, loader.needs_stand_in)


def _select_comparison(failure: Counterexample) -> str | None:
    finding = failure.finding
    if failure.use or isinstance(failure.details, Bias):  # One plain call shows neither another use nor a mean.
        return None
    if isinstance(failure.details, WrongDerivative):
        problem = failure.details.comparison.problem
        return "derivative" if problem.order <= (2 if problem.derivative.is_reverse else 1) else None
    if isinstance(failure.details, CompilerMismatch):
        return "jit"
    if finding.kind == "BadGradient" and isinstance(failure.details, PrecisionLoss):
        return "precision"
    return _COMPARISONS_BY_KIND.get(finding.kind) or _COMPARISONS_BY_REASON.get(finding.reason or "")


def _add_vmap_data(failure: Counterexample, arrays: dict[str, Arrays], constants: dict[str, Any]) -> None:
    """An input that is not batched has its value at the failing point throughout the loop."""
    arguments, names, row = failure.evaluation.batch.arguments, failure.evaluation.signature.names, failure.row or 0
    batched_names = failure.details.names if isinstance(failure.details, BatchedInputs) else names
    rows = [row, *np.linspace(0, len(failure.evaluation.batch) - 1, _MAX_VMAP_ROWS - 1, dtype=int)]
    constants["AXES"] = [0 if name in batched_names else None for name in names]
    arrays["batch"] = [arguments[name][rows if name in batched_names else row, ...] for name in names]
    arrays["loop"] = [arguments[name][rows if name in batched_names else [row] * len(rows)] for name in names]


def _add_derivative_data(
    failure: Counterexample, entry: Entry, arrays: dict[str, Arrays], constants: dict[str, Any]
) -> None:
    assert isinstance(failure.details, WrongDerivative)
    problem, probe = failure.details.comparison.problem, entry.probe
    _, directions = problem.evaluation.instance.via.map_probes(probe.inputs, probe.directions)
    # A one-hot direction is scaled to 1, so that the script prints the same numbers as the report.
    first = to_real_vectors(next(iter(directions.values())))
    scale = float(first.sum()) if np.count_nonzero(first) == 1 else 1.0
    arrays["directions"] = [np.asarray(direction[0] / scale + 0) for direction in directions.values()]
    arrays["weights"] = [cotangent[0, ...] for cotangent in probe.cotangents] if problem.order == 2 else []
    max_error = (entry.error or 0) + constants.pop("TOLERANCE") * max(abs(entry.expected), probe.typical_scale[0])
    constants |= {
        "PERTURBED": list(directions),
        "IS_REVERSE": problem.derivative.is_reverse,
        "EXPECTED": entry.expected / scale,
        "EXPECTED_SOURCE": "finite differences" if entry.source == "measured" else f"the {entry.source} gradient",
        "MAX_ERROR": float(np.fmin(max_error, entry.discrepancy / 2)) / abs(scale),
    }
