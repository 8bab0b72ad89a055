"""Hashing the expression that each output of a jaxpr computes. Outputs with equal hashes need only one compile."""

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from opcheck.ir import compat_rules
from opcheck.ir.graph import CALL_PRIMITIVES, Eqn, Graph, is_kernel, iterate_equations, list_subjaxprs
from opcheck.ir.interpreter import JaxprInterpreter
from opcheck.ir.structure import compute_structure_key

type Fingerprint = tuple[int, ...]  # The sorted hashes of the terms of a sum of cotangents. Other values have one.

_ADDRESS_PATTERN = re.compile(r"0x[0-9a-f]+")


class _FingerprintInterpreter(JaxprInterpreter):
    def __init__(self) -> None:
        self._effects_hash = 0  # A read of a reference depends on the earlier writes, which are not its operands.

    def convert_constant(self, value: Any, aval: Any) -> Fingerprint:
        try:
            return (hash((str(aval), np.asarray(value).tobytes())),)
        except TypeError:  # A PRNG key or a reference.
            return (id(value),)

    def evaluate_equation(self, eqn: Eqn, args: list[Any]) -> Sequence[Fingerprint]:
        name = eqn.primitive.name
        if name in CALL_PRIMITIVES:
            return super().evaluate_equation(eqn, args)
        if name == "copy":
            return args
        if name == "add_any":  # The order in which JAX accumulates cotangents depends on the caller.
            return [tuple(sorted(args[0] + args[1]))]
        eqn_hash = hash((name, _compute_params_key(eqn), *args))
        if eqn.effects:
            eqn_hash = self._effects_hash = hash((eqn_hash, self._effects_hash))
        return [(hash((eqn_hash, index)),) for index in range(len(eqn.outvars))]


def _compute_params_key(eqn: Eqn) -> Hashable:
    if eqn.primitive.name in compat_rules.CALLBACKS:  # Two callbacks may have the same name and different closures.
        return id(eqn)
    # The text of a kernel omits its index maps. A key is no substitute for the text: its hash omits static indices.
    nested_equations = [*iterate_equations(jaxpr, enters_kernels=False) for jaxpr in list_subjaxprs(eqn)]
    kernel_keys = map(compute_structure_key, filter(is_kernel, [eqn, *nested_equations]))
    return _ADDRESS_PATTERN.sub("", str(eqn.params)), *kernel_keys


def compute_fingerprints(graph: Graph, input_names: Iterable[str]) -> list[Fingerprint]:
    """Return one fingerprint for each output. Dead code, copies and the boundaries of calls do not affect it."""
    return _FingerprintInterpreter().evaluate_jaxpr(graph.jaxpr, *[(hash(name),) for name in input_names])
