"""Completing the finding of a shrunk failure with its explanation, its inputs and an example to paste."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from opcheck.array_text import format_array
from opcheck.checks.details import CompilerMismatch, NonfiniteResult, WrongDerivative
from opcheck.checks.result import Counterexample
from opcheck.diagnostics.derivative_report import explain_wrong_derivative
from opcheck.diagnostics.example_text import format_example
from opcheck.diagnostics.failing_arrays import add_failing_arrays
from opcheck.diagnostics.nonfinite_report import add_nonfinite_origin
from opcheck.diagnostics.output_region import add_output_regions
from opcheck.diagnostics.pass_bisection import explain_compiler_mismatch
from opcheck.execution.named_arrays import NamedArrays
from opcheck.findings import BadOutput, Finding, OpError
from opcheck.generation.signature import Constant, Leaf, Signature
from opcheck.journal import UserCodeError

_MAX_REPORTED_INPUTS = 12  # A model can have thousands.
_MAX_ABBREVIATED_ELEMENTS = 256
_MAX_CONSTANT_LENGTH = 80  # Characters of a static value's repr, so that it fits on one line.
_MAX_REPORTED_STATIC_VALUES = 8  # Inside pytrees, in addition to the inputs.

_PROGRAMMING_ERRORS = ("AttributeError", "ImportError", "KeyError", "ModuleNotFoundError", "NameError", "TypeError")
_DOMAIN_ADVICE = "If these values are outside the op's domain, exclude them with min=, max=, assume= or via=."


def describe_failure(history: Sequence[Counterexample]) -> Finding:
    """Return the complete finding of the last failure in `history`, which has one for each step of shrinking."""
    shrunk = history[-1]
    shrunk.evaluation.instance.record_signature()
    finding, entry = shrunk.finding, None
    if isinstance(shrunk.details, WrongDerivative):
        all_details = [step.details for step in history if isinstance(step.details, WrongDerivative)]
        finding, entry = explain_wrong_derivative(finding, all_details)
    else:
        with suppress(UserCodeError):  # Explaining calls the op at new points. The finding is valid even if it raises.
            finding = _explain_details(shrunk)
    original_signature = history[0].evaluation.signature
    if original_signature.key != shrunk.evaluation.signature.key:
        finding = finding.replace_fields(shrunk_from=str(original_signature))
    return add_failing_arrays(describe_inputs(finding, shrunk), shrunk, entry)


def describe_inputs(finding: Finding, failure: Counterexample) -> Finding:
    """Return `finding` with the text of the failing point. This does not call the op."""
    signature, batch = failure.evaluation.signature, failure.evaluation.batch
    inputs = finding.inputs or _format_inputs(signature, batch.arguments, failure.row, finding.input)
    return finding.replace_fields(
        inputs=inputs | _format_static_values(signature),
        example=None if failure.row is None else format_example(failure.evaluation.op, batch.points[[failure.row]]),
    )


def _explain_details(failure: Counterexample) -> Finding:
    finding = failure.finding
    match failure.details:
        case NonfiniteResult(evaluator, point, result_name):
            return add_nonfinite_origin(finding, evaluator, point, [result_name])
        case CompilerMismatch() as details:
            return explain_compiler_mismatch(finding, details)
    raised_at_point = isinstance(finding, OpError) and failure.row is not None
    if raised_at_point and not finding.diagnosis and finding.reason not in _PROGRAMMING_ERRORS:
        return finding.replace_fields(diagnosis=[_DOMAIN_ADVICE])
    if isinstance(finding, BadOutput) and finding.reason == "reference":
        return add_output_regions(finding, failure)
    return finding


def _format_inputs(
    signature: Signature, arguments: NamedArrays, point_index: int | None, failing_input: str | None
) -> dict[str, str]:
    """Return each input's value at `point_index`, or its type if that is None. `failing_input` is always included."""
    inputs = {}
    for slot in signature.slots:
        if isinstance(slot, Leaf):
            inputs[slot.name] = (
                str(slot) if point_index is None else _format_value(arguments[slot.name][point_index, ...])
            )
        elif slot.name.isidentifier():
            inputs[slot.name] = repr(slot.value)[:_MAX_CONSTANT_LENGTH]
    reported_names = sorted(inputs, key=lambda name: name != failing_input)[:_MAX_REPORTED_INPUTS]
    return {name: text for name, text in inputs.items() if name in reported_names}


def _format_value(array: np.ndarray) -> str:
    """The corners of a large array take many lines and show little, so it is summarized."""
    if array.size <= _MAX_ABBREVIATED_ELEMENTS or array.ndim < 2 or array.dtype.kind == "c":
        return format_array(array)
    return f"{array.dtype}[{','.join(map(str, array.shape))}] from {float(array.min()):.3g} to {float(array.max()):.3g}"


def _format_static_values(signature: Signature) -> dict[str, str]:
    """Return the static values inside the pytree inputs: static fields, then leaves that are not arrays."""
    values = []
    with suppress(Exception):  # The constructor of a custom pytree may raise, and that may be the finding.
        inputs = signature.build_arguments([np.zeros(leaf.shape, leaf.dtype) for leaf in signature.leaves])
        values = [*_find_static_fields(name, value) for name, value in zip(signature.binding.names, inputs)]
    values += [
        (slot.name, slot.value)
        for slot in signature.slots
        if isinstance(slot, Constant) and not slot.name.isidentifier()
    ]
    return {name: repr(value)[:_MAX_CONSTANT_LENGTH] for name, value in values[:_MAX_REPORTED_STATIC_VALUES]}


def _find_static_fields(name: str, node: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each static field in the pytree `node`."""
    children, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if treedef.node_data() is None:
        return
    _, auxiliary_data = treedef.node_data()
    child_names = [getattr(path[0], "name", None) for path, _ in children]
    if dataclasses.is_dataclass(node) and all(child_names):
        for field in dataclasses.fields(node):
            if field.name not in child_names:
                yield f"{name}.{field.name}", getattr(node, field.name)
    elif auxiliary_data is not None and not isinstance(node, Mapping | tuple):  # Their data is only their keys.
        yield f"{name} (static data)", auxiliary_data
    for path, child in children:
        yield from _find_static_fields(name + jax.tree_util.keystr(path), child)
