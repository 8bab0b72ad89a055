"""Finding the equation that produced a NaN or an infinity, by evaluating a jaxpr one primitive at a time."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from opcheck.array_types import is_floating
from opcheck.execution.named_arrays import NamedArrays, cast_arrays
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.ir import compat
from opcheck.ir.graph import Eqn, disable_trace_cache, find_source_location, is_kernel
from opcheck.ir.interpreter import JaxprInterpreter
from opcheck.ir.native import run_natively
from opcheck.journal import track_stage

_TIMEOUT = 20.0  # Seconds. Eager evaluation of a long loop could take hours.


@dataclass(frozen=True)
class NonfiniteOrigin:
    eqn: Eqn
    user_eqn: Eqn  # `eqn`, or the innermost equation around it, that has a source line in the user's code.
    value: complex
    operands: list[complex]  # At the index of `value`. Empty unless `eqn` is elementwise.
    is_where_trap: bool = False  # Whether `where` masked the value, and a multiplication by zero reintroduced it.

    @property
    def stage(self) -> str:
        return "backward" if "transpose" in str(self.user_eqn.source_info.name_stack) else "forward"


class _NonfiniteTracker(JaxprInterpreter):
    """Tracks the origin of every non-finite value. The first one is often masked out and harmless."""

    def __init__(self) -> None:
        # Both dicts are keyed by `id(value)`, and keep a reference to the value so that its id is not reused.
        self._origins: dict[int, tuple[Any, NonfiniteOrigin]] = {}
        self._masked_values: dict[int, Any] = {}  # Values that contain a zero which derives from a `where`.
        self._eqn_stack: list[Eqn] = []
        self._latest_origin: NonfiniteOrigin | None = None
        self._deadline = time.monotonic() + _TIMEOUT

    def get_origin(self, value: Any) -> NonfiniteOrigin | None:
        """A loop slices and stacks values, which changes their ids. The latest origin is then the best estimate."""
        entry = self._origins.get(id(value))
        return entry[1] if entry else self._latest_origin

    def evaluate_equation(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        self._eqn_stack.append(eqn)
        results = self.evaluate_primitive(eqn, args) if is_kernel(eqn) else super().evaluate_equation(eqn, args)
        self._eqn_stack.pop()
        return results

    def evaluate_primitive(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        results = run_natively(eqn, args)
        is_masked = eqn.primitive.name == "select_n" or any(id(arg) in self._masked_values for arg in args)
        for result in filter(is_floating, results):
            array = np.asarray(result)
            if is_masked and (array == 0).any():
                self._masked_values[id(result)] = result
            if not _is_all_finite(array):
                self._latest_origin = self._infer_origin(eqn, args, array)
                self._origins[id(result)] = result, self._latest_origin
        return results

    def _infer_origin(self, eqn: Eqn, args: list[Any], result: np.ndarray) -> NonfiniteOrigin:
        """Inherit the origin of a non-finite argument. If there is none, `eqn` is the origin."""
        severity = 2 * np.isnan(result) + np.isinf(result)
        index = np.unravel_index(severity.argmax(), result.shape)
        float_args = list(filter(is_floating, args))
        elementwise_args = [arg for arg in float_args if np.shape(arg) in ((), result.shape)]
        operands = [np.broadcast_to(arg, result.shape)[index].item() for arg in elementwise_args]

        # Prefer an argument that is non-finite at the same index.
        nonfinite_args = [arg for arg, operand in zip(elementwise_args, operands) if not np.isfinite(operand)]
        nonfinite_args += [arg for arg in float_args if not _is_all_finite(arg)]
        inherited = self.get_origin(nonfinite_args[0]) if nonfinite_args else None
        if inherited is None:
            user_eqn = next(filter(find_source_location, reversed(self._eqn_stack)), eqn)
            is_elementwise = len(elementwise_args) == len(args)
            return NonfiniteOrigin(eqn, user_eqn, result[index].item(), operands if is_elementwise else [])

        has_masked_zero = any(
            id(arg) in self._masked_values and operand == 0 for arg, operand in zip(elementwise_args, operands)
        )
        if has_masked_zero and eqn.primitive.name in ("mul", "div"):
            return replace(inherited, is_where_trap=True)
        return inherited


def find_nonfinite_origin(
    evaluator: TracedEvaluator, point: NamedArrays, result_names: Sequence[str]
) -> NonfiniteOrigin | None:
    """Return the origin of the first non-finite result. None if eager evaluation times out or gives finite results."""
    origin = _track_nonfinite_values(evaluator, point, result_names)
    if origin and origin.stage == "backward" and compat.LOSES_RULE_SOURCE_LINES:
        with compat.keep_rule_source_lines(), disable_trace_cache():
            retraced_origin = _track_nonfinite_values(evaluator.retrace_function(), point, result_names)
        if retraced_origin and find_source_location(retraced_origin.user_eqn):
            return retraced_origin
    return origin


def _track_nonfinite_values(
    evaluator: TracedEvaluator, point: NamedArrays, result_names: Sequence[str]
) -> NonfiniteOrigin | None:
    tracker = _NonfiniteTracker()
    arguments = [array[0] for array in cast_arrays(point, evaluator.input_types).values()]
    with evaluator.placement.target_context.activate(), jax.disable_jit(), track_stage(evaluator.stage):
        try:
            results = dict(zip(evaluator.output_types, tracker.evaluate_jaxpr(evaluator.graph.jaxpr, *arguments)))
        except TimeoutError:
            return None
    for name in result_names:
        if not _is_all_finite(results[name]):
            return tracker.get_origin(results[name])
    return None


def _is_all_finite(value: Any) -> bool:
    return bool(np.isfinite(np.asarray(value)).all())
