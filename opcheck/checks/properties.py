"""The properties that an op declares must hold at every point."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from opcheck import wording
from opcheck.array_text import format_array
from opcheck.checks.exceptions import format_user_frames
from opcheck.checks.result import CheckResult
from opcheck.execution.dispatch import call_each_point
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.named_arrays import select_rows
from opcheck.execution.op_instance import OpInstance
from opcheck.findings import BrokenProperty

_MAX_OUTPUTS_SHOWN = 4
_MAX_MESSAGE_LINES = 8


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    instance = evaluation.instance
    if not evaluation.op.properties:
        return CheckResult.skip("none is declared")
    rows = np.flatnonzero(evaluation.in_domain)
    if not len(rows):
        return CheckResult.skip()
    arguments = select_rows(evaluation.batch.arguments, rows)
    arrays = arguments | evaluation.get_native_program(instance.forward)(arguments)

    def check_point(*point: np.ndarray) -> BrokenProperty | None:
        return _find_broken_property(instance, dict(zip(arrays, point)))

    with instance.placement.target_context.activate():
        for row, finding in zip(rows, call_each_point(check_point, list(arrays.values()), "property")):
            if finding:
                return CheckResult.fail(evaluation, int(row), finding)
    return CheckResult(evaluated_rows=rows)


def _find_broken_property(instance: OpInstance, point: dict[str, np.ndarray]) -> BrokenProperty | None:
    """`point` holds the inputs and the outputs."""
    arrays = {name: np.array(array) if instance.is_host else jnp.asarray(array) for name, array in point.items()}
    inputs = instance.unflatten_inputs(arrays)
    output = instance.output_tree.unflatten([arrays[name] for name in instance.output_names])
    for predicate in instance.op.properties:
        failure_lines = _call_predicate(instance, predicate, inputs, output)
        if failure_lines is not None:
            name = wording.get_function_name(predicate)
            output_lines = [f"{key} = {format_array(point[key])}" for key in instance.output_names[:_MAX_OUTPUTS_SHOWN]]
            return BrokenProperty(
                f"The property {name} does not hold.", reason=name, evidence=output_lines + failure_lines
            )
    return None


def _call_predicate(instance: OpInstance, predicate: Callable[..., Any], inputs: Any, output: Any) -> list[str] | None:
    """Return None if the property holds, and otherwise the lines of its failed assertion, if it has one."""
    try:
        value = instance.signature.binding.call_function(predicate, inputs, output)
        return None if value is None or _is_true(value) else []
    except BaseException as error:
        is_pytest_failure = type(error).__name__ == "Failed"  # `pytest.fail` raises a BaseException.
        if not isinstance(error, AssertionError) and not is_pytest_failure:
            raise
        return [*format_user_frames(error), *str(error).strip().splitlines()[:_MAX_MESSAGE_LINES]]


def _is_true(value: Any) -> bool:
    if isinstance(value, tuple | list | Iterator):
        return all(map(_is_true, value))
    if np.asarray(value).dtype.kind in "OUS":
        raise TypeError(f"A property must return booleans or assert, but this one returns {value!r:.60}.")
    return bool(np.all(value))
