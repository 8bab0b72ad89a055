"""Running an op's function at given points, so that a recorder sees the values that reach each rule inside it."""

from collections.abc import Collection, Sequence
from typing import Any

import jax

from opcheck.auditing.activity import mark_active_call_sites
from opcheck.auditing.recorder import RuleRecorder
from opcheck.execution.dispatch import call_sequentially
from opcheck.execution.named_arrays import NamedArrays, cast_arrays
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.ir.compat_marker import marker_primitive
from opcheck.ir.graph import Eqn, Graph, disable_trace_cache
from opcheck.ir.interpreter import bind_equation
from opcheck.ir.native import NativeInterpreter, build_native_function
from opcheck.journal import track_stage


class _RecordingInterpreter(NativeInterpreter):
    """Keeps the recorder's markers, which the base class drops with the other debug primitives."""

    def evaluate_equation(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        return bind_equation(eqn, args) if eqn.primitive is marker_primitive else super().evaluate_equation(eqn, args)


def record_function(
    recorder: RuleRecorder, evaluator: TracedEvaluator, points: NamedArrays, active_names: Collection[str]
) -> Graph:
    """Return the graph that was run. `active_names` are the differentiated inputs."""
    with recorder.intercept_calls():
        with disable_trace_cache():
            marked = evaluator.retrace_function()
        mark_active_call_sites(marked.graph.traced_jaxpr, [name in active_names for name in marked.input_types])
        context = marked.placement.target_context
        with context.activate():  # Which kernels need a substitute depends on the device.
            function = build_native_function(marked.graph, _RecordingInterpreter())
        executable = context.start_compile(function, marked.input_types.values(), is_quick=True).executable
        with context.activate_for_callbacks():
            call_sequentially(executable, list(cast_arrays(points, marked.input_types).values()), "forward")
            with track_stage("forward"):
                jax.effects_barrier()
    return marked.graph
