"""Explaining a wrong gradient that autodiff itself produces, at a point where several kinks coincide."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from opcheck import wording
from opcheck.array_types import is_inexact
from opcheck.authorship import is_framework_file, is_opcheck_file
from opcheck.diagnostics.rule_source import locate_backward_function
from opcheck.execution.dispatch import call_sequentially
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.named_arrays import cast_arrays, select_point
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import Finding
from opcheck.ir import compat
from opcheck.ir.graph import Eqn, find_source_location, format_source_line
from opcheck.ir.interpreter import JaxprInterpreter
from opcheck.journal import track_stage

_COMPARISONS = ("max", "min", "gt", "ge", "lt", "le", "eq", "ne")
_MAX_LISTED_EQUATIONS = 6


def explain_coinciding_kinks(finding: Finding, evaluation: BatchEvaluation, row: int) -> Finding:
    """Name the equations that are at a kink in the point `row`, if the op has no custom rule other than JAX's own."""
    forward = evaluation.instance.forward
    if not isinstance(forward, TracedEvaluator) or evaluation.op.rules or forward.capabilities.has_foreign_code:
        return finding
    if any(map(_has_user_rule, forward.graph.equations)):
        return finding
    if not (counts := Counter(_find_kinks(forward, evaluation, row))):
        return finding
    evidence = [f"{name}{f' ({n} times)' if n > 1 else ''} at {line}" for (name, line), n in counts.items()]
    names = wording.format_name_list(list(dict.fromkeys(name for name, _ in counts)))
    diagnosis = (
        f"This is plain JAX: no custom rule is involved. The kinks of the {names} equations above coincide here and "
        "cancel, so the op has a derivative, but JAX applies a convention at each kink separately. "
        "If such points do not matter, exclude them with assume=."
    )
    return finding.replace_fields(
        reason=names, evidence=[*finding.evidence, "", *evidence[:_MAX_LISTED_EQUATIONS]], diagnosis=[diagnosis]
    )


def _has_user_rule(eqn: Eqn) -> bool:
    if (primal := compat.get_custom_rule_primal(eqn)) is None:
        return False
    source = locate_backward_function(eqn)
    if source is None or source.file.endswith(compat.RULE_WRAPPER_FILES):
        # `defjvps` hides the author of a rule. JAX uses it for activations such as `relu`.
        name, _, location = (primal.debug_info.func_src_info or "").partition(" at ")
        return not (is_framework_file(location) and isinstance(getattr(jax.nn, name, None), jax.custom_jvp))
    return is_opcheck_file(source.file) or not is_framework_file(source.file)


def _find_kinks(forward: TracedEvaluator, evaluation: BatchEvaluation, row: int) -> list[tuple[str, str]]:
    """Return the primitive and the source line of each equation that is at a kink."""
    recorder = _KinkRecorder()
    context = forward.placement.target_context
    function = partial(recorder.evaluate_jaxpr, forward.graph.jaxpr)
    executable = context.start_compile(function, forward.input_types.values(), is_quick=True).executable
    point = cast_arrays(select_point(evaluation.batch.arguments, row), forward.input_types)
    with context.activate_for_callbacks():
        call_sequentially(executable, list(point.values()), "forward")
        with track_stage("forward"):
            jax.effects_barrier()
    return [label for index, label in enumerate(recorder.labels) if index in recorder.kink_indices]


class _KinkRecorder(JaxprInterpreter):
    def __init__(self) -> None:
        self.labels: list[tuple[str, str]] = []  # Of each equation that can have a kink.
        self.kink_indices: set[int] = set()
        self._call_stack: list[Eqn] = []

    def evaluate_equation(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        self._call_stack.append(eqn)
        results = super().evaluate_equation(eqn, args)
        self._call_stack.pop()
        return results

    def evaluate_primitive(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        results = super().evaluate_primitive(eqn, args)
        if (is_at_kink := _detect_kink(eqn, args, results)) is not None:
            jax.debug.callback(partial(self._record_kink, len(self.labels)), is_at_kink.any())
            # An equation inside a function of JAX's, such as `relu`, has the source line of its caller.
            located_eqn = next(filter(find_source_location, reversed(self._call_stack)), eqn)
            self.labels.append((eqn.primitive.name, format_source_line(located_eqn)))
        return results

    def _record_kink(self, index: int, is_at_kink: Any) -> None:
        if is_at_kink:
            self.kink_indices.add(index)


def _detect_kink(eqn: Eqn, args: list[Any], results: Sequence[Any]) -> Any:
    """Return a mask of the elements at a kink, or None if `eqn` has no kinks."""
    name = eqn.primitive.name
    if name not in (*_COMPARISONS, "abs", "clamp", "reduce_max", "reduce_min") or not is_inexact(args[0].dtype):
        return None
    if name in _COMPARISONS:
        return None if eqn.invars[0] is eqn.invars[1] else jnp.equal(*args)  # `x != x` tests for NaN.
    if name == "abs":
        return jnp.equal(args[0], 0)
    if name == "clamp":
        return jnp.equal(args[1], args[0]) | jnp.equal(args[1], args[2])
    axes = eqn.params["axes"]
    return jnp.equal(args[0], jnp.expand_dims(results[0], axes)).sum(axes) > 1
