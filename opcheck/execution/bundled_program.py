"""Compiling several small functions as one program, so that an op needs few compiles for a GPU."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from opcheck.execution.compile_tasks import CompileTask
from opcheck.ir.device_code import has_placement
from opcheck.ir.graph import Graph
from opcheck.journal import UserCodeError

if TYPE_CHECKING:
    from opcheck.execution.device_context import DeviceContext

_MAX_MEMBER_ELEMENTS = 2**16  # In the inputs and outputs. Each call allocates the outputs of every member.
_MAX_MEMBER_EQUATIONS = 2000  # A larger graph would delay the other members.


def can_bundle(graph: Graph) -> bool:
    """A kernel may crash its compiler, which must be attributed to the right signature."""
    element_count = sum(aval.size for aval in (*graph.jaxpr.in_avals, *graph.outputs))
    is_small = element_count <= _MAX_MEMBER_ELEMENTS and len(graph.equations) <= _MAX_MEMBER_EQUATIONS
    has_kernel = graph.has_foreign_code or bool(graph.kernels)
    return is_small and not (has_kernel or has_placement(graph) or graph.jaxpr.effects)


class ProgramBundle:
    """Accepts members until one of them is needed. The program's first argument selects the member that runs."""

    def __init__(self, context: DeviceContext) -> None:
        self.is_open = True
        self._context = context
        self._graphs: list[Graph] = []
        self._task: CompileTask | None = None

    def add_graph(self, graph: Graph) -> BundledTask:
        self._graphs.append(graph)
        return BundledTask(partial(self._build_executable, len(self._graphs) - 1))

    def start_compile(self) -> CompileTask:
        if self._task is None:
            self.is_open = False
            input_types = [np.int32(0), list(map(_list_input_types, self._graphs))]
            self._task = self._context.start_separate_compile(self._call_member, input_types, is_quick=True)
        return self._task

    @cached_property
    def _zero_inputs(self) -> list[list[Any]]:
        zeros = [[np.zeros(aval.shape, aval.dtype) for aval in graph.jaxpr.in_avals] for graph in self._graphs]
        with self._context.activate():
            return jax.device_put(zeros, self._context.device)

    def _call_member(self, member_index: Any, inputs: list[list[Any]]) -> dict[str, Any]:
        output_types = {key: aval for graph in self._graphs for key, aval in _name_outputs(graph).items()}

        def call_graph(index: int) -> dict[str, Any]:
            graph = self._graphs[index]
            outputs = dict(zip(_name_outputs(graph), graph(*inputs[index])))
            return {key: jnp.zeros(aval.shape, aval.dtype) for key, aval in output_types.items()} | outputs

        return jax.lax.switch(member_index, [partial(call_graph, index) for index in range(len(self._graphs))])

    def _build_executable(self, member_index: int) -> Callable[..., Sequence[Any]]:
        try:
            executable = self.start_compile().executable
        except UserCodeError:  # The error may be another member's.
            graph = self._graphs[member_index]
            return self._context.start_separate_compile(graph, _list_input_types(graph), is_quick=True).executable
        output_keys = list(_name_outputs(self._graphs[member_index]))
        selector = jax.device_put(np.int32(member_index), self._context.device)

        def call_executable(*arrays: Any) -> Sequence[Any]:
            inputs = list(self._zero_inputs)
            inputs[member_index] = list(arrays)
            outputs = executable(selector, inputs)
            return [outputs[key] for key in output_keys]

        return call_executable


def _name_outputs(graph: Graph) -> dict[str, jax.ShapeDtypeStruct]:
    """Members share an output that has the same index and type, since each must fill the outputs of the others."""
    return {f"{index} {aval.dtype}{aval.shape}": aval for index, aval in enumerate(graph.outputs)}


def _list_input_types(graph: Graph) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in graph.jaxpr.in_avals]


class BundledTask(CompileTask):
    """One member of a bundle, whose compile starts when a member's executable is first needed."""

    def __init__(self, build_executable: Callable[[], Callable[..., Any]]) -> None:
        self._build_executable = build_executable

    @cached_property
    def executable(self) -> Callable[..., Any]:
        return self._build_executable()
