"""Traced jaxprs, and their static analysis."""

import functools
import hashlib
import linecache
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from opcheck import wording
from opcheck.array_types import is_inexact, is_key, is_storage_format
from opcheck.authorship import is_framework_file, is_library_file, is_opcheck_file
from opcheck.ir import compat, compat_hijax, compat_sharding
from opcheck.ir.decompositions import decompose_equation, has_decomposition
from opcheck.numerics.precision import FLOAT64_EPS

type Eqn = Any  # A `core.JaxprEqn`. JAX types its `aval`s as `AbstractValue`, which declares no shape or dtype.
type Jaxpr = Any  # A `core.Jaxpr`, for the same reason.

CUSTOM_RULE_PRIMITIVES = compat.CUSTOM_RULE_CALLS
# Each of these passes its operands unchanged to one jaxpr.
CALL_PRIMITIVES = {
    *compat.PLAIN_CALLS,
    *CUSTOM_RULE_PRIMITIVES,
    compat.CHECKPOINT_CALL,
    compat.OPTIMIZED_FORWARD_CALL,
    compat.CUSTOM_VMAP_CALL,
    compat.HI_PRIMITIVE_CALL,
}
CONTROL_FLOW_PRIMITIVES = ("scan", "while", "cond")
# The interpreter can promote the jaxprs inside these.
_HIGHER_ORDER_PRIMITIVES = {*CALL_PRIMITIVES, *CONTROL_FLOW_PRIMITIVES, compat.LINEAR_SOLVE, "reduce", "reduce_window"}
# Broadcasting and type promotion emit these, so they vary with shapes even when the Python code does not branch.
_SHAPE_DEPENDENT_PRIMITIVES = {
    *CALL_PRIMITIVES,
    "broadcast_in_dim",
    "convert_element_type",
    "reduce_sum",
    "reshape",
    "slice",
    "squeeze",
    "transpose",
}
_NARROWING_PRIMITIVES = {"convert_element_type", "dot_general", "add", "sub", "mul", "div", *compat.FOREIGN_CALLS}
# On a square matrix of `size` elements, these take about `size ** 1.5` operations.
_CUBIC_PRIMITIVES = {"dot_general", "conv_general_dilated", "cholesky", "lu", "eigh", "svd", "qr"}
_CUBIC_SPEEDUP = 16  # Their kernels are much faster per operation than an elementwise primitive.
_ASSUMED_WHILE_ITERATIONS = 30  # The count is not known statically. This is typical of an iterative solver.
_ASSUMED_KERNEL_ITERATIONS = 3  # A `while` in a kernel visits blocks, of which a test shape has few.

_trace_cache_key = jax.make_user_context(default_value=None)


def disable_trace_cache() -> Any:
    """Return a context in which JAX reuses no earlier trace, not even that of an inner `jit`."""
    return _trace_cache_key(object())


class Graph:
    """The jaxpr of `fn` at the shapes and dtypes of `inputs`. `fn` takes arrays and returns a list of arrays.

    `traced_jaxpr` is what JAX would run, and `jaxpr` is the same function with its refs replaced by values.
    """

    def __init__(self, fn: Callable[..., Any], inputs: Sequence[Any]) -> None:
        # JAX caches traces by function identity, so a new wrapper makes it call `fn` again.
        self.jaxpr = jax.make_jaxpr(lambda *arrays: fn(*arrays))(*inputs)
        self.has_hijax_types = compat_hijax.has_hijax_types(self.jaxpr)
        if self.has_hijax_types:  # The interpreters know only arrays.
            self.jaxpr = compat_hijax.lower_hijax_types(self.jaxpr)
        self.traced_jaxpr = self.jaxpr
        self.primitives = {eqn.primitive.name for eqn in iterate_equations(self.jaxpr, enters_kernels=False)}
        if not self.primitives.isdisjoint(compat.REF_PRIMITIVES):
            with suppress(NotImplementedError):  # The refs then remain, as opaque equations.
                self.jaxpr = compat.discharge_refs(self.jaxpr)
        self.equations = list(iterate_equations(self.jaxpr))  # Including those of nested jaxprs.
        self.outputs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self.jaxpr.out_avals]

    def __call__(self, *arrays: Any) -> list[Any]:
        return core.jaxpr_as_fun(self.traced_jaxpr)(*arrays)

    @functools.cached_property
    def kernels(self) -> list[Eqn]:
        """The equations that launch a Pallas kernel."""
        return list(filter(is_kernel, iterate_equations(self.jaxpr, enters_kernels=False)))

    @functools.cached_property
    def has_loops(self) -> bool:
        """Whether the jaxpr may be an iterative solver. A kernel's loops over blocks have integer conditions."""
        conditions = [eqn.params["cond_jaxpr"] for eqn in self.equations if eqn.primitive.name == "while"]
        operands = (var for condition in conditions for eqn in condition.eqns for var in eqn.invars)
        return not self.primitives.isdisjoint({"while", "scan"}) or any(is_inexact(var.aval.dtype) for var in operands)

    @functools.cached_property
    def is_promotable(self) -> bool:
        """Whether no equation is opaque, so that the jaxpr can be promoted to float64 and batched."""
        return not any(map(is_opaque, self.equations))

    @functools.cached_property
    def has_foreign_code(self) -> bool:
        return any(map(is_foreign, self.equations))

    @functools.cached_property
    def max_eps(self) -> float:
        """The machine epsilon of the least precise floating format in the jaxpr."""
        # A float8 input is exact, and so is a copy of one. Such a format counts only where a result is rounded to it.
        dtypes = {aval.dtype for aval in self.jaxpr.in_avals if not is_storage_format(aval.dtype)}
        reduced_epsilons = []
        for eqn in self.equations:
            result_dtypes = [var.aval.dtype for var in eqn.outvars if hasattr(var.aval, "dtype")]
            may_round = eqn.primitive.name in _NARROWING_PRIMITIVES
            dtypes.update(dtype for dtype in result_dtypes if may_round or not is_storage_format(dtype))
            if eqn.primitive.name == "reduce_precision":
                reduced_epsilons.append(2.0 ** -eqn.params["mantissa_bits"])
        return max([get_max_eps(list(dtypes)), *reduced_epsilons])

    @functools.cached_property
    def arithmetic_primitives(self) -> tuple[str, ...]:
        """The names of the arithmetic primitives. Two signatures differ here if the Python code branches on them."""
        names = (eqn.primitive.name for eqn in self.equations)
        return tuple(name for name in names if name not in _SHAPE_DEPENDENT_PRIMITIVES)

    @functools.cached_property
    def estimated_cost(self) -> int:
        """An estimate of the cost of one call, in elementwise operations."""
        return _estimate_cost(self.jaxpr)

    def format_equations(self) -> list[str]:
        """Return one line for each equation. Unlike `str(jaxpr)`, it distinguishes constants and has no addresses."""
        return list(_format_jaxpr(self.jaxpr, indent=""))


def get_max_eps(dtypes: Sequence[Any]) -> float:
    """Return the largest machine epsilon among the floating `dtypes`, or that of float64 if there are none."""
    return max((float(jnp.finfo(dtype).eps) for dtype in dtypes if is_inexact(dtype)), default=FLOAT64_EPS)


def list_subjaxprs(eqn: Eqn) -> list[Jaxpr]:
    """Return the jaxprs that `eqn` runs. A call primitive has exactly one, which takes the operands of `eqn`."""
    executed = decompose_equation(eqn) if has_decomposition(eqn) else compat.find_executed_jaxpr(eqn)
    if executed is not None:
        return [executed]
    subjaxprs: list[Jaxpr] = []
    for param in eqn.params.values():
        items = param if type(param) is tuple else (param,)
        subjaxprs.extend(item for item in items if isinstance(item, core.Jaxpr))
    return subjaxprs


def get_scan_counts(eqn: Eqn) -> tuple[int, int]:
    """Return the number of constants and the number of carried values among the operands of a `scan`."""
    constants, carry, _ = compat.get_scan_input_groups(eqn)
    return len(constants), len(carry)


def is_kernel(eqn: Eqn) -> bool:
    return eqn.primitive.name in compat.KERNEL_CALLS


def is_opaque(eqn: Eqn) -> bool:
    """Whether the interpreter cannot promote `eqn`: it runs foreign code, has effects or has no 64-bit form."""
    name = eqn.primitive.name
    if name in _HIGHER_ORDER_PRIMITIVES or name.startswith("scatter") or compat.is_debug_primitive(eqn.primitive):
        return False
    if name == compat_sharding.SHARD_MAP:
        return False
    return not has_decomposition(eqn) and (
        name in compat.FOREIGN_CALLS
        or name in compat.WITHOUT_FLOAT64
        or bool(compat_sharding.has_side_effects(eqn) or list_subjaxprs(eqn))
        or not compat.is_builtin_primitive(eqn.primitive)
    )


def is_foreign(eqn: Eqn) -> bool:
    """Whether `eqn` is opaque for another reason than that it has no 64-bit form."""
    return is_opaque(eqn) and eqn.primitive.name not in compat.WITHOUT_FLOAT64


def find_source_location(eqn: Eqn) -> tuple[str, int] | None:
    """Return the file and line that created `eqn`: in the user's code if possible, and otherwise in a library."""
    # The frames outside `Graph.__init__` belong to whatever called opcheck, not to the traced function.
    traced_frames = takewhile(lambda frame: frame[0] != __file__, compat.list_source_frames(eqn))
    frames = [(file, line) for file, line in traced_frames if not is_opcheck_file(file)]
    user_frames = ((file, line) for file, line in frames if not is_library_file(file))
    library_frames = ((file, line) for file, line in frames if not is_framework_file(file))
    return next(user_frames, None) or next(library_frames, None)


def format_source_line(eqn: Eqn) -> str:
    location = find_source_location(eqn)
    if location is None:
        return "(no source line)"
    return f"{wording.format_source_location(*location)}: {linecache.getline(*location).strip()}"


def iterate_equations(jaxpr: Jaxpr, enters_kernels: bool = True) -> Iterator[Eqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        if enters_kernels or not is_kernel(eqn):
            for subjaxpr in list_subjaxprs(eqn):
                yield from iterate_equations(subjaxpr, enters_kernels)


def _estimate_cost(jaxpr: Jaxpr, while_iterations: int = _ASSUMED_WHILE_ITERATIONS) -> int:
    """XLA's `cost_analysis` is no substitute, because it counts the body of a `scan` once."""
    total = 0
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        shapes = (getattr(var.aval, "shape", ()) for var in _list_accessed_variables(eqn))
        size = max(map(math.prod, shapes), default=0)
        if name not in CALL_PRIMITIVES:
            total += size
        if name in _CUBIC_PRIMITIVES:
            total += int(size**1.5) // _CUBIC_SPEEDUP
        inner_iterations = _ASSUMED_KERNEL_ITERATIONS if is_kernel(eqn) else while_iterations
        body_cost = sum(_estimate_cost(subjaxpr, inner_iterations) for subjaxpr in list_subjaxprs(eqn))
        total += _estimate_iteration_count(eqn, while_iterations) * body_cost
    return total


def _list_accessed_variables(eqn: Eqn) -> list[Any]:
    """Return the operands and results of `eqn`, except an array of which it reads or writes only a slice."""
    if eqn.primitive.name == "dynamic_slice":
        return eqn.outvars
    return eqn.invars[1:] if eqn.primitive.name == "dynamic_update_slice" else [*eqn.invars, *eqn.outvars]


def _estimate_iteration_count(eqn: Eqn, while_iterations: int) -> int:
    if eqn.primitive.name == "scan":
        return compat.get_scan_options(eqn)["length"]
    return while_iterations if eqn.primitive.name == "while" else 1


def _format_jaxpr(jaxpr: Jaxpr, indent: str) -> Iterator[str]:
    names = {var: _format_constant(value) for var, value in zip(jaxpr.constvars, jaxpr.consts)}

    def format_variable(var: Any) -> str:
        if isinstance(var, core.Literal):
            return _format_constant(var.val)
        return names.setdefault(var, f"v{len(names)}")

    yield f"{indent}inputs {' '.join(map(format_variable, jaxpr.invars))}"
    for eqn in jaxpr.eqns:
        operands = ", ".join(map(format_variable, eqn.invars))
        results = " ".join(map(format_variable, eqn.outvars))
        params = [f" {key}={value}" for key, value in eqn.params.items() if key != "name" and _has_stable_text(value)]
        yield f"{indent}{results} = {eqn.primitive.name}({operands}){''.join(params)}"
        for subjaxpr in list_subjaxprs(eqn):
            yield from _format_jaxpr(subjaxpr, indent + "  ")
    yield f"{indent}outputs {' '.join(map(format_variable, jaxpr.outvars))}"


def _has_stable_text(value: Any) -> bool:
    """Whether `str(value)` is known to be the same in every trace."""
    if isinstance(value, tuple):
        return all(map(_has_stable_text, value))
    return isinstance(value, int | float | str | np.dtype)


def _format_constant(value: Any) -> str:
    try:
        array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
    except TypeError:  # A tracer or a mutable reference that a nested jaxpr closes over.
        return "captured"
    return str(array) if array.ndim == 0 else f"array_{hashlib.sha256(array.tobytes()).hexdigest()[:8]}"
