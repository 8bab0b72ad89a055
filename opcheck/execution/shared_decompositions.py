"""Evaluating a graph on the CPU with the target's eigenvectors, singular vectors and QR factors.

Each library chooses their signs, and a basis for a repeated value, in its own way. With the same choice on both
devices, the rest of the op can be compared element by element.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from opcheck.execution.device_context import Device
from opcheck.execution.dispatch import call_sequentially
from opcheck.execution.evaluator import Evaluator
from opcheck.execution.named_arrays import NamedArrays, Program, cast_arrays
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.ir.device_code import NONUNIQUE_DECOMPOSITIONS
from opcheck.ir.graph import Eqn
from opcheck.ir.interpreter import JaxprInterpreter, bind_equation


class _SharedDecompositionInterpreter(JaxprInterpreter):
    def __init__(self, target: Device) -> None:
        self._target = target

    def evaluate_primitive(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        if eqn.primitive.name not in NONUNIQUE_DECOMPOSITIONS:
            return super().evaluate_primitive(eqn, args)
        with jax.default_device(self._target):
            return jax.device_get(bind_equation(eqn, jax.device_get(args)))


def has_decompositions(evaluator: Evaluator) -> bool:
    return isinstance(evaluator, TracedEvaluator) and bool(evaluator.graph.primitives & NONUNIQUE_DECOMPOSITIONS)


def build_shared_decomposition_program(evaluator: TracedEvaluator, target: Device) -> Program:
    """Return an eager program that runs the decompositions on `target`, and the rest on the evaluator's device."""
    function = partial(_SharedDecompositionInterpreter(target).evaluate_jaxpr, evaluator.graph.jaxpr)

    def evaluate_arrays(arrays: NamedArrays) -> NamedArrays:
        inputs = list(cast_arrays(arrays, evaluator.input_types).values())
        with jax.disable_jit(), evaluator.placement.target_context.activate():
            return frozendict(zip(evaluator.output_types, call_sequentially(function, inputs, evaluator.stage)))

    return evaluate_arrays
