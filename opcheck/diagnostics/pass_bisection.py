"""Localizing a miscompilation: the XLA passes that change a result, and the equations that they change."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core

from opcheck.checks.details import CompilerMismatch
from opcheck.findings import Finding
from opcheck.ir.graph import Eqn, Graph, Jaxpr, format_source_line
from opcheck.ir.interpreter import JaxprInterpreter
from opcheck.journal import UserCodeError

# Passes that only optimize, the most frequent causes first. Disabling a lowering pass can abort the compiler.
OPTIONAL_PASSES = (
    "algsimp",
    "gpu-algebraic-simplifier",
    "fusion",
    "constant_folding",
    "simplify-fp-conversions",
    "tree_reduction_rewriter",  # The CPU's. Without the GPU's tree-reduction-rewriter, a large sum aborts the compiler.
    "cse",
    "reshape-mover",
    "transpose-folding",
    "gpu-transpose-folding",
    "simplify-while-loops",
    "while-loop-constant-sinking",
    "simplify-conditional",
    "simplify-sorts",
    "dot-merger",
    "priority-fusion",
    "multi_output_fusion",
)
# Optimizations that are not HLO passes, with the compiler options that disable them. The keys are JSON values.
_OTHER_OPTIMIZATIONS: dict[str, dict[str, Any]] = {
    "excess precision": {"xla_allow_excess_precision": False},
    "backend optimisation": {"xla_backend_optimization_level": 0},
    "Triton matrix product": {"xla_gpu_enable_triton_gemm": False},
    "autotuning": {"xla_gpu_autotune_level": 0},
}
_MAX_EQUATIONS = 400  # In eager evaluation, each equation costs a compilation.
_MAX_PRIMITIVES_SHOWN = 12
_MAX_SOURCE_LINES_SHOWN = 6


@dataclass(frozen=True)
class FaultyOptimization:
    name: str
    options: dict[str, Any]  # The compiler options that disable it.


def explain_compiler_mismatch(finding: Finding, details: CompilerMismatch) -> Finding:
    evidence = details.mismatch.format_evidence("new value (jit)", "old value (op by op)")
    if eqns := _bisect_equations(details):
        primitive_names = ", ".join(eqn.primitive.name for eqn in eqns[:_MAX_PRIMITIVES_SHOWN])
        source_lines = list(dict.fromkeys(map(format_source_line, eqns)))[:_MAX_SOURCE_LINES_SHOWN]
        evidence += ["", f"the smallest part that differs: {primitive_names}", *(f"at {line}" for line in source_lines)]
    optimization = _bisect_passes(details)
    if not optimization:
        return finding.replace_fields(
            evidence=evidence, diagnosis=["Disabling XLA's optional passes does not correct it."]
        )
    advice = (
        f"To avoid it, write the expression another way, or use jax.jit(f, compiler_options={optimization.options})."
    )
    message = f"XLA's {optimization.name} changes {details.mismatch.description}."
    return finding.replace_fields(message=message, reason=optimization.name, evidence=evidence, diagnosis=[advice])


def _bisect_passes(details: CompilerMismatch) -> FaultyOptimization | None:
    """Find a minimal set of passes to disable for a correct result, or else another optimization."""

    def is_fixed_by(options: dict[str, Any]) -> bool:
        try:
            results = details.evaluator.compile_with_options(options)(details.point)
        except UserCodeError:  # XLA rejects an option that it does not know.
            return False
        return not details.is_reproduced_by(results)

    def is_fixed_without(passes: Sequence[str]) -> bool:
        return is_fixed_by(_build_disabling_options(passes))

    if is_fixed_without(OPTIONAL_PASSES):
        passes = _minimize_passes(is_fixed_without)
        return FaultyOptimization(", ".join(passes), _build_disabling_options(passes))
    for name, options in _OTHER_OPTIMIZATIONS.items():
        if is_fixed_by(options):
            return FaultyOptimization(name, options)
    return None


def _build_disabling_options(passes: Sequence[str]) -> dict[str, Any]:
    return {"xla_disable_hlo_passes": ",".join(passes)}


def _minimize_passes(is_fixed_without: Callable[[Sequence[str]], bool]) -> list[str]:
    required: list[str] = []
    candidates = list(OPTIONAL_PASSES)

    def is_fixed_by_prefix(last_index: int) -> bool:
        return is_fixed_without(required + candidates[: last_index + 1])

    while candidates:
        if required and is_fixed_without(required):
            break
        # The last pass of the shortest sufficient prefix is required, and the passes after it are not.
        last_index = bisect_left(range(len(candidates) - 1), True, key=is_fixed_by_prefix)
        required = [candidates[last_index], *required]
        candidates = candidates[:last_index]
    return required


def _bisect_equations(details: CompilerMismatch) -> list[Eqn]:
    """Return a minimal range of equations that gives the wrong result when only that range is compiled as a unit."""
    evaluator = details.evaluator
    input_types = list(evaluator.input_types.values())
    with evaluator.placement.target_context.activate():
        # Retracing through the interpreter inlines nested calls, so that a range can end inside one.
        jaxpr = Graph(
            lambda *arrays: JaxprInterpreter().evaluate_jaxpr(evaluator.graph.jaxpr, *arrays), input_types
        ).jaxpr
        if len(jaxpr.eqns) > _MAX_EQUATIONS:
            return []
        arguments = [array[0] for array in details.point.values()]

        def is_miscompiled(start: int, stop: int) -> bool:
            outputs = _evaluate_with_compiled_range(jaxpr, arguments, start, stop)
            results = {name: np.asarray(output)[None] for name, output in zip(evaluator.output_types, outputs)}
            return details.is_reproduced_by(frozendict(results))

        stop = bisect_left(range(len(jaxpr.eqns)), True, key=lambda stop: is_miscompiled(0, stop))
        start = bisect_left(range(1, stop), True, key=lambda start: not is_miscompiled(start, stop))
        return list(jaxpr.eqns[start:stop]) if is_miscompiled(start, stop) else []


def _evaluate_with_compiled_range(jaxpr: Jaxpr, arguments: Sequence[Any], start: int, stop: int) -> list[Any]:
    """Evaluate `jaxpr.eqns[start:stop]` under one `jit`, and the other equations eagerly."""
    interpreter = JaxprInterpreter()
    environment = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *arguments]))
    interpreter.evaluate_equations(environment, jaxpr.eqns[:start])

    compiled_eqns, later_eqns = jaxpr.eqns[start:stop], jaxpr.eqns[stop:]
    used_variables = _collect_variables(*[eqn.invars for eqn in compiled_eqns])
    live_variables = _collect_variables(jaxpr.outvars, *[eqn.invars for eqn in later_eqns])
    # Constants stay captured, so that XLA can fold them as it does in the whole program.
    range_inputs = [var for var in used_variables if var in environment and var not in jaxpr.constvars]
    range_outputs = [var for eqn in compiled_eqns for var in eqn.outvars if var in live_variables]

    @jax.jit
    def evaluate_range(*arrays: Any) -> list[Any]:
        range_environment = interpreter.evaluate_equations(environment | dict(zip(range_inputs, arrays)), compiled_eqns)
        return interpreter.read_variables(range_environment, range_outputs)

    results = evaluate_range(*(environment[var] for var in range_inputs))
    environment.update(zip(range_outputs, results))
    interpreter.evaluate_equations(environment, later_eqns)
    return interpreter.read_variables(environment, jaxpr.outvars)


def _collect_variables(*atom_lists: Iterable[Any]) -> set[Any]:
    return {atom for atoms in atom_lists for atom in atoms if not isinstance(atom, core.Literal)}
