"""Running a jaxpr at its own dtypes, with a substitute for each kernel that the current device cannot run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import partial
from typing import Any

import jax
from jax.extend import core

from opcheck.ir import compat
from opcheck.ir.decompositions import decompose_equation, has_decomposition
from opcheck.ir.graph import Eqn, Graph, is_kernel, iterate_equations
from opcheck.ir.interpreter import JaxprInterpreter, bind_equation, get_lowering_platform
lazy from opcheck.ir import compat_pallas, compat_simulators

_SECONDS_PER_SIMULATED_ACCESS = 1e-3


class ExecutionMode(Enum):
    """How an equation runs at its own dtypes. Reports show the value."""

    COMPILED = "run on the device"
    HLO_INTERPRETER = "run with interpret=True"
    DECOMPOSED = "decomposed"
    SIMULATED = "simulated"


def select_execution_mode(eqn: Eqn) -> ExecutionMode:
    if not is_kernel(eqn):
        needs_substitute = has_decomposition(eqn) and not compat.is_lowered_for(eqn, get_lowering_platform())
        return ExecutionMode.DECOMPOSED if needs_substitute else ExecutionMode.COMPILED
    if compat_pallas.uses_hlo_interpreter(eqn):
        return ExecutionMode.HLO_INTERPRETER
    if compat_pallas.is_compiled_for(eqn, get_lowering_platform()):
        return ExecutionMode.COMPILED
    return ExecutionMode.DECOMPOSED if has_decomposition(eqn) else ExecutionMode.SIMULATED


def has_hardware_kernel(graph: Graph) -> bool:
    """Whether a Pallas kernel runs on the device itself, where it may crash or hang."""
    return ExecutionMode.COMPILED in map(select_execution_mode, graph.kernels)


def has_unsupported_call(graph: Graph) -> bool:
    """Whether JAX itself would raise on the current device, for a kernel or a call that belongs to another."""
    modes = map(select_execution_mode, graph.equations)
    return not {ExecutionMode.DECOMPOSED, ExecutionMode.SIMULATED}.isdisjoint(modes)


def estimate_simulation_seconds(graph: Graph) -> float:
    """Return the time of one call that goes to simulated kernels, which call Python for each memory access."""
    access_count = 0
    for kernel in graph.kernels:
        if select_execution_mode(kernel) is ExecutionMode.SIMULATED:
            equations = iterate_equations(compat_pallas.get_kernel_body(kernel))
            access_count += compat_pallas.count_grid_steps(kernel) * sum(bool(eqn.effects) for eqn in equations)
    return access_count * _SECONDS_PER_SIMULATED_ACCESS


@contextmanager
def reset_simulators_on_error(graph: Graph) -> Iterator[None]:
    """After an exception in a simulated kernel, every later one in the process would raise it again."""
    try:
        yield
    except Exception:
        if graph.kernels:
            compat_simulators.reset_simulators()
        raise


def describe_kernels(graph: Graph) -> dict[str, str]:
    """Return, by the name of each kernel, the ways in which the checks run it on the current device."""
    descriptions = {}
    for kernel in graph.kernels:
        float64_run = "decomposed in float64; " if graph.is_promotable else "only "
        descriptions[compat_pallas.get_kernel_name(kernel)] = (
            f"{float64_run}{select_execution_mode(kernel).value} at the op's dtypes"
        )
    return descriptions


def build_native_function(graph: Graph, interpreter: NativeInterpreter | None = None) -> Callable[..., list[Any]]:
    """Return `graph` itself if all of it is compiled for the current device, and otherwise one with substitutes."""
    if set(map(select_execution_mode, graph.equations)) <= {ExecutionMode.COMPILED}:
        return graph
    return partial((interpreter or NativeInterpreter()).evaluate_jaxpr, graph.jaxpr)


class NativeInterpreter(JaxprInterpreter):
    """Treats a kernel as one primitive, as XLA does: subclasses do not see the equations inside it."""

    def evaluate_equation(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        if not (is_kernel(eqn) or has_decomposition(eqn)):
            return super().evaluate_equation(eqn, args)
        return run_natively(eqn, args)


def run_natively(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    match select_execution_mode(eqn):
        case ExecutionMode.DECOMPOSED:
            return run_decomposition(eqn, args)
        case ExecutionMode.HLO_INTERPRETER:
            return _run_as_one_program(partial(compat_pallas.run_hlo_interpreter, eqn), args)
        case ExecutionMode.SIMULATED:
            return bind_equation(eqn, args, compat_simulators.build_simulator_params(eqn))
    return bind_equation(eqn, args)


def run_decomposition(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    return _run_as_one_program(core.jaxpr_as_fun(decompose_equation(eqn)), args)


def _run_as_one_program(function: Callable[..., Sequence[Any]], args: list[Any]) -> Sequence[Any]:
    with jax.disable_jit(False):  # Even in eager execution, a kernel is one compiled program.
        return jax.jit(function)(*args)
