"""Interpreters that expose a Pallas kernel's memory faults."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import io_callback

from opcheck import wording
from opcheck.ir import compat_pallas, compat_simulators, kernels
from opcheck.ir.decompositions import has_decomposition
from opcheck.ir.graph import Eqn, Graph, is_kernel, iterate_equations, list_subjaxprs
from opcheck.ir.interpreter import JaxprInterpreter
from opcheck.ir.native import NativeInterpreter, run_natively


class Allocation(IntEnum):
    READ_BY_KERNEL = 0  # Scratch memory, the padding of a last block, or an output that the kernel also reads.
    WRITE_ONLY_OUTPUT = 1


_ALLOCATION_BY_FUNCTION = {
    wording.get_function_name(kernels.fill_uninitialized_memory): Allocation.READ_BY_KERNEL,
    wording.get_function_name(kernels.fill_write_only_output): Allocation.WRITE_ONLY_OUTPUT,
}


class PoisoningInterpreter(JaxprInterpreter):
    """Uninitialized memory holds NaN where `is_poisoned[kernel_index, allocation]` is true, and otherwise zero."""

    def __init__(self, graph: Graph, is_poisoned: Any) -> None:
        self.graph = graph
        self.is_poisoned = is_poisoned
        self._kernel_index: int | None = None

    def evaluate_equation(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        if is_kernel(eqn):
            if not has_decomposition(eqn):
                return run_natively(eqn, args)
            self._kernel_index = self.graph.kernels.index(eqn)
        results = super().evaluate_equation(eqn, args)
        if eqn.primitive.name != "jit" or eqn.params["name"] not in _ALLOCATION_BY_FUNCTION:
            return results
        is_poisoned = self.is_poisoned[self._kernel_index, _ALLOCATION_BY_FUNCTION[eqn.params["name"]]]
        return [jnp.where(is_poisoned, memory, jnp.zeros_like(memory)) for memory in results]


class SimulatingInterpreter(NativeInterpreter):
    """Runs each kernel in JAX's simulator, with its detectors enabled, and calls `on_launch` before each run."""

    def __init__(self, on_launch: Callable[[Eqn], None]) -> None:
        self.on_launch = on_launch

    def evaluate_equation(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        if not is_kernel(eqn):
            return super().evaluate_equation(eqn, args)
        io_callback(partial(self.on_launch, eqn), None, ordered=True)
        return compat_simulators.simulate_with_detectors(eqn, args)


def has_data_dependent_indices(kernel: Eqn) -> bool:
    """Whether the addresses that `kernel` accesses may depend on its operands: it derives a scalar from an array."""

    def is_scalar(var: Any) -> bool:
        return isinstance(var.aval, jax.core.ShapedArray) and not var.aval.shape

    return compat_pallas.has_scalar_operands(kernel) or any(
        any(map(is_scalar, eqn.outvars)) and not all(map(is_scalar, eqn.invars)) and not list_subjaxprs(eqn)
        for eqn in iterate_equations(compat_pallas.get_kernel_body(kernel))
    )
