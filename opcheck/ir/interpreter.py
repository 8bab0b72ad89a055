"""The jaxpr interpreter. Promotion, rewriting, NaN tracking and the audit each override some of its methods."""

import copy
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from opcheck.array_types import is_key
from opcheck.ir import compat, compat_sharding
from opcheck.ir.decompositions import decompose_equation, has_decomposition
from opcheck.ir.graph import CALL_PRIMITIVES, Eqn, Jaxpr, get_scan_counts, is_opaque, list_subjaxprs

type Environment = dict[Any, Any]  # The value of each jaxpr variable.


class JaxprInterpreter:
    """Evaluates a jaxpr on arrays or tracers, recursing into its calls, loops, branches and kernels.

    Custom derivative rules are discarded, so differentiate a function before interpreting its jaxpr. Under
    `jax.disable_jit`, loops run in Python and every value is concrete.
    """

    def evaluate_jaxpr(self, jaxpr: Jaxpr, *args: Any) -> list[Any]:
        environment = {var: self.convert_constant(value, var.aval) for var, value in zip(jaxpr.constvars, jaxpr.consts)}
        environment.update(zip(jaxpr.invars, args, strict=True))
        self.evaluate_equations(environment, jaxpr.eqns)
        return self.read_variables(environment, jaxpr.outvars)

    def evaluate_equations(self, environment: Environment, eqns: Sequence[Eqn]) -> Environment:
        """Add the results of `eqns` to `environment`, and return it."""
        for eqn in eqns:
            args = self.read_variables(environment, eqn.invars)
            environment.update(zip(eqn.outvars, self.evaluate_equation(eqn, args)))
        return environment

    def read_variables(self, environment: Environment, variables: Sequence[Any]) -> list[Any]:
        return [
            self.convert_constant(var.val, var.aval) if isinstance(var, core.Literal) else environment[var]
            for var in variables
        ]

    def convert_constant(self, value: Any, aval: Any) -> Any:
        """Return the value to use for a literal or a closed-over constant."""
        if isinstance(value, jax.core.Tracer) or is_key(value) or type(aval) is not jax.core.ShapedArray:
            return value
        return np.asarray(value, aval.dtype)

    def evaluate_equation(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        """Evaluate any equation. Override this to intercept calls and control flow."""
        name = eqn.primitive.name
        if name == compat.EXPORTED_CALL and has_decomposition(eqn):
            with jax.enable_x64(True):  # As in `evaluate_exported`.
                return self.evaluate_jaxpr(decompose_equation(eqn), *args)
        if name in CALL_PRIMITIVES or has_decomposition(eqn):
            return self.evaluate_jaxpr(list_subjaxprs(eqn)[0], *args)
        if name == "scan":
            return self._evaluate_scan(eqn, args)
        if name == "while":
            return self._evaluate_while(eqn, args)
        if name == "cond":
            return self._evaluate_cond(eqn, args)
        if name == compat_sharding.SHARD_MAP:
            return compat_sharding.bind_shard_map(eqn, partial(self.evaluate_jaxpr, list_subjaxprs(eqn)[0]), args)
        if name == compat.LINEAR_SOLVE:
            return self.evaluate_jaxpr(list_subjaxprs(eqn)[0], *compat.select_solve_operands(eqn, args))
        if compat.is_debug_primitive(eqn.primitive):
            return []
        return self.evaluate_primitive(eqn, args)

    def evaluate_primitive(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        """Evaluate an equation that the interpreter does not recurse into. Override this to change arithmetic."""
        return bind_equation(eqn, args)

    def _evaluate_scan(self, eqn: Eqn, args: list[Any]) -> list[Any]:
        constant_count, carry_count = get_scan_counts(eqn)
        carry_end = constant_count + carry_count
        constants = args[:constant_count]
        initial_carry = args[constant_count:carry_end]
        scanned_inputs = args[carry_end:]

        def evaluate_body(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.evaluate_jaxpr(eqn.params["jaxpr"], *constants, *carry, *slices)
            return results[:carry_count], results[carry_count:]

        carry, stacked = jax.lax.scan(evaluate_body, initial_carry, scanned_inputs, **compat.get_scan_options(eqn))
        return [*carry, *stacked]

    def _evaluate_while(self, eqn: Eqn, args: list[Any]) -> list[Any]:
        condition_constants, body_constants, initial_carry = compat.split_while_operands(eqn, args)
        return jax.lax.while_loop(
            lambda carry: self.evaluate_jaxpr(eqn.params["cond_jaxpr"], *condition_constants, *carry)[0],
            lambda carry: self.evaluate_jaxpr(eqn.params["body_jaxpr"], *body_constants, *carry),
            initial_carry,
        )

    def _evaluate_cond(self, eqn: Eqn, args: list[Any]) -> list[Any]:
        branch_index, *operands = args
        branches = eqn.params["branches"]
        branch_platforms = compat.get_branch_platforms(eqn)
        if branch_platforms:  # The branches for other platforms may not compile on this one.
            return self.evaluate_jaxpr(branches[_find_platform_index(branch_platforms)], *operands)
        return jax.lax.switch(branch_index, [partial(self.evaluate_jaxpr, branch) for branch in branches], *operands)


class CseInterpreter(JaxprInterpreter):
    """Eliminates common subexpressions. A rule repeats much of its forward pass, and each copy adds compile time."""

    def __init__(self) -> None:
        # Each entry holds the results, and the operands so that the ids in its key are not reused. None disables it.
        self._cache: dict[Hashable, tuple[Sequence[Any], list[Any]]] | None = {}

    def evaluate_equation(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        if self._cache is None or eqn.primitive.name in CALL_PRIMITIVES:
            return super().evaluate_equation(eqn, args)
        if is_opaque(eqn) or (list_subjaxprs(eqn) and not has_decomposition(eqn)):
            return self._evaluate_uncached(eqn, args)
        key = _compute_equation_key(eqn, args)
        if key not in self._cache:
            evaluate = self._evaluate_uncached if has_decomposition(eqn) else super().evaluate_equation
            self._cache[key] = evaluate(eqn, args), args
        results, _ = self._cache[key]
        return results

    def _evaluate_uncached(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        uncached = copy.copy(self)
        uncached._cache = None  # A tracer created in a loop or a branch is invalid outside it.
        return uncached.evaluate_equation(eqn, args)


def _compute_equation_key(eqn: Eqn, args: list[Any]) -> Hashable:
    # Each read of a literal creates a new array, so scalar constants are compared by value.
    operands = tuple(arg.tobytes() if type(arg) is np.ndarray and arg.ndim == 0 else id(arg) for arg in args)
    if has_decomposition(eqn):  # Equal kernels share it.
        return decompose_equation(eqn), operands
    avals = tuple(var.aval for var in eqn.invars)
    return eqn.primitive, compat.get_equation_context(eqn), tuple(eqn.params.items()), operands, avals


def bind_equation(eqn: Eqn, args: Sequence[Any], params: dict[str, Any] | None = None) -> list[Any]:
    """Apply the primitive of `eqn` to `args`, keeping its source location. `params` replaces its parameters."""
    if params is None:
        params = compat.get_bind_params(eqn)
    with compat.restore_equation_context(eqn):
        result = eqn.primitive.bind(*args, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


def get_current_platform() -> str:
    device = compat.get_default_device()
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def get_lowering_platform() -> str:
    """Return the lowering platform of the default device, such as "cpu", "cuda", "rocm" or "tpu"."""
    device = compat.get_default_device()
    if device is None or isinstance(device, str):
        device = jax.devices(device)[0]
    return compat.get_lowering_platform(device)


def _find_platform_index(branch_platforms: Sequence[Sequence[str] | None]) -> int:
    """Return the index of the first branch of a `lax.platform_dependent` that applies to the current platform."""
    platform = get_lowering_platform()
    return next(i for i, names in enumerate(branch_platforms) if names is None or platform in names)
