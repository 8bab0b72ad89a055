"""The mechanisms by which a function runs different code in different uses. JAX derives all other uses itself."""

import functools
import linecache
import re
from enum import Flag, auto
from pathlib import PurePath

from opcheck.ir import compat, compat_rules
from opcheck.ir.graph import Eqn, Graph, find_source_location, is_foreign
from opcheck.ir.native import has_hardware_kernel

# How Python code tells a tracer from an array: `isinstance`, `is_concrete`, or one of JAX's tracer errors.
_TRACER_TEST_PATTERN = re.compile(r"Tracer|is_concrete|concrete_or_error|Concretization|JAXTypeError")


class Mechanism(Flag):
    NONE = 0
    PRIMITIVE = auto()  # A user's `Primitive` or hijax primitive, which has separate JVP and transpose rules.
    OPAQUE_PRIMITIVE = auto()  # One that also has separate rules for eager execution and for `vmap`.
    CUSTOM_JVP = auto()
    CUSTOM_VMAP = auto()
    LINEAR_CALL = auto()
    SYMBOLIC_ZEROS = auto()
    OPTIMIZE_REMAT = auto()
    CALLBACK = auto()  # Foreign code, which may keep state between calls.
    FOREIGN_CODE = auto()  # Any equation that opcheck cannot interpret, and whose author decides how it is batched.
    TRACER_TEST = auto()  # Python code that may take another branch on concrete arrays.


_ALL_PRIMITIVE_RULES = Mechanism.PRIMITIVE | Mechanism.OPAQUE_PRIMITIVE
_MECHANISM_BY_PRIMITIVE = {
    compat.CUSTOM_VMAP_CALL: Mechanism.CUSTOM_VMAP,
    compat_rules.LINEAR_CALL: Mechanism.LINEAR_CALL,
    compat.OPTIMIZED_FORWARD_CALL: Mechanism.OPTIMIZE_REMAT,
    **dict.fromkeys(compat_rules.CALLBACKS, Mechanism.CALLBACK),
}


def find_mechanisms(graph: Graph) -> Mechanism:
    # Lowering a hijax type removes the primitives that produce and consume it.
    mechanisms = _ALL_PRIMITIVE_RULES if graph.has_hijax_types else Mechanism.NONE
    if has_hardware_kernel(graph):
        mechanisms |= Mechanism.FOREIGN_CODE
    for eqn in graph.equations:
        mechanisms |= _find_equation_mechanisms(eqn)
    return mechanisms


def _find_equation_mechanisms(eqn: Eqn) -> Mechanism:
    if compat_rules.is_equinox_equation(eqn):
        return Mechanism.NONE
    if compat_rules.is_equinox_vprim(eqn.primitive):
        return Mechanism.PRIMITIVE
    mechanisms = _MECHANISM_BY_PRIMITIVE.get(eqn.primitive.name, Mechanism.NONE)
    if is_foreign(eqn):
        mechanisms |= Mechanism.FOREIGN_CODE
    if compat_rules.is_user_primitive(eqn):
        mechanisms |= _ALL_PRIMITIVE_RULES
    if compat_rules.is_user_custom_jvp(eqn):
        mechanisms |= Mechanism.CUSTOM_JVP
    if compat_rules.has_symbolic_zeros(eqn):
        mechanisms |= Mechanism.SYMBOLIC_ZEROS
    # A branch that tracing never takes leaves no equation, so only the source shows it.
    if (location := find_source_location(eqn)) and _has_tracer_test(location[0]):
        mechanisms |= Mechanism.TRACER_TEST
    return mechanisms


@functools.cache
def _has_tracer_test(file: str) -> bool:
    # Like JAX's, the transformations of Equinox test for tracers without changing any result.
    is_transformation = PurePath(file).full_match("**/site-packages/equinox/**")
    return not is_transformation and any(map(_TRACER_TEST_PATTERN.search, linecache.getlines(file)))
