"""Proving a kernel's memory accesses valid, by evaluating only its index arithmetic. That needs no compile.

It never finds a fault: a kernel that it cannot prove valid is simulated.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core

from opcheck.ir import compat, compat_pallas
from opcheck.ir.compat_pallas import Window
from opcheck.ir.graph import CALL_PRIMITIVES, Eqn, Jaxpr, get_scan_counts, list_subjaxprs
from opcheck.ir.interpreter import JaxprInterpreter
from opcheck.ir.numpy_primitives import translate_equation

_MAX_EQUATION_COUNT = 2**18  # A few seconds, which is what simulating a kernel takes.


@dataclass(frozen=True)
class AccessProof:
    is_in_bounds: bool = False  # Every access is synchronous, and inside its ref and its array.
    is_initialized: bool = False  # Every element that is read or returned was written before.


class _UnprovenError(Exception):
    pass


def prove_accesses(kernel: Eqn) -> AccessProof:
    """Return what holds for any operands of `kernel`, if its grid steps run in order."""
    if kernel.primitive.name != "pallas_call" or compat_pallas.has_scalar_operands(kernel):
        return AccessProof()
    interpreter = _IndexInterpreter(kernel)
    try:
        interpreter.run_grid()
    except _UnprovenError:
        return AccessProof()
    return AccessProof(is_in_bounds=True, is_initialized=interpreter.is_initialized)


class _IndexInterpreter(JaxprInterpreter):
    """A ref is a mask of its initialized elements. An index is an array of shape `[1]`, and any other value is None."""

    def __init__(self, kernel: Eqn) -> None:
        self.kernel = kernel
        self.launch = compat_pallas.read_launch(kernel, [var.aval for var in kernel.invars])
        self.is_initialized = True
        self._grid_indices: list[np.ndarray] = []
        self._equation_count = 0
        self._select_equations = functools.cache(_select_equations)
        self._translate_equation = functools.cache(translate_equation)

    def run_grid(self) -> None:
        launch = self.launch
        output_types = [var.aval for var in self.kernel.outvars]
        operand_count = len(launch.operands)
        initial_masks = [np.ones(aval.shape, bool) for aval in launch.operands]
        initial_masks += [np.full(aval.shape, index in launch.aliases) for index, aval in enumerate(output_types)]
        masks = [
            np.pad(mask, window.padding) if mask.ndim else mask for mask, window in zip(initial_masks, launch.windows)
        ]
        scratch_masks = [np.zeros(var.aval.shape, bool) for var in launch.body.invars[len(masks) :]]
        if None in (index_maps := compat_pallas.list_block_index_maps(self.kernel)):
            raise _UnprovenError

        for indices in np.ndindex(*launch.grid):
            self._grid_indices = [np.array([index], np.int32) for index in indices]
            blocks = map(self._select_block, masks, launch.windows, index_maps)
            self.evaluate_jaxpr(launch.body, *blocks, *scratch_masks)
        for mask, aval in zip(masks[operand_count:], output_types):
            self.is_initialized &= bool(mask[tuple(map(slice, aval.shape))].all())

    def _select_block(self, mask: np.ndarray, window: Window, index_map: Jaxpr) -> np.ndarray:
        block_indices = map(_read_index, self.evaluate_jaxpr(index_map, *self._grid_indices))
        slices = [slice(index * size, (index + 1) * size) for index, size in zip(block_indices, window.shape)]
        return _select_elements(mask, slices).squeeze(window.squeezed_axes)

    def evaluate_jaxpr(self, jaxpr: Jaxpr, *args: Any) -> list[Any]:
        equations, used_variables = self._select_equations(jaxpr)
        self._equation_count += len(equations) + 1
        if self._equation_count > _MAX_EQUATION_COUNT:
            raise _UnprovenError
        environment = dict.fromkeys(used_variables) | dict(zip(jaxpr.invars, args, strict=True))
        for eqn in equations:
            operands = self.read_variables(environment, eqn.invars)
            if eqn.primitive.name in ("get", "swap", "addupdate"):
                uses_old_values = not eqn.outvars or eqn.outvars[0] in used_variables
                self._access_memory(eqn, operands, uses_old_values)
            else:
                environment.update(zip(eqn.outvars, self.evaluate_equation(eqn, operands)))
        return self.read_variables(environment, jaxpr.outvars)

    def convert_constant(self, value: Any, aval: Any) -> np.ndarray | None:
        return np.array([value], aval.dtype) if _is_index(aval) else None

    def _access_memory(self, eqn: Eqn, operands: list[Any], uses_old_values: bool) -> None:
        mask, *others = operands
        is_load = eqn.primitive.name == "get"
        indices = list(map(_read_index, others if is_load else others[1:]))
        indexers = compat_pallas.read_basic_indexers(eqn, indices)
        if mask is None or indexers is None:
            raise _UnprovenError
        elements = functools.reduce(_select_elements, indexers, mask)
        if uses_old_values:
            self.is_initialized &= bool(elements.all())
        if not is_load:
            elements[...] = True

    def evaluate_primitive(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if name == "program_id":
            return [self._grid_indices[self.launch.axis_names[eqn.params["axis"]]]]
        if name in compat_pallas.IDENTITY_PRIMITIVES:
            return args
        if _may_access_memory(eqn):
            raise _UnprovenError
        if len(eqn.outvars) == 1 and all(arg is not None for arg in args):
            function = self._translate_equation(eqn)
            return [function and function(*args).astype(eqn.outvars[0].aval.dtype)]
        return [None] * len(eqn.outvars)

    def _evaluate_scan(self, eqn: Eqn, args: list[Any]) -> list[Any]:
        constant_count, carry_count = get_scan_counts(eqn)
        constants, carry = args[:constant_count], args[constant_count:][:carry_count]
        slices = [None] * (len(args) - constant_count - carry_count)
        for _ in range(compat.get_scan_options(eqn)["length"]):
            carry = self.evaluate_jaxpr(eqn.params["jaxpr"], *constants, *carry, *slices)[:carry_count]
        return carry + [None] * (len(eqn.outvars) - carry_count)

    def _evaluate_while(self, eqn: Eqn, args: list[Any]) -> list[Any]:
        condition_constants, body_constants, carry = compat.split_while_operands(eqn, args)
        while _read_index(*self.evaluate_jaxpr(eqn.params["cond_jaxpr"], *condition_constants, *carry)):
            carry = self.evaluate_jaxpr(eqn.params["body_jaxpr"], *body_constants, *carry)
        return carry

    def _evaluate_cond(self, eqn: Eqn, args: list[Any]) -> list[Any]:
        branch_index, *operands = args
        return self.evaluate_jaxpr(eqn.params["branches"][_read_index(branch_index)], *operands)


def _select_equations(jaxpr: Jaxpr) -> tuple[list[Eqn], set[Any]]:
    """Return the equations that access memory or may compute an index, and the variables that are used."""

    def computes_index(eqn: Eqn) -> bool:
        is_loop_or_branch = eqn.primitive.name not in CALL_PRIMITIVES and bool(list_subjaxprs(eqn))
        return not is_loop_or_branch and any(_is_index(var.aval) for var in eqn.outvars)

    operands = [*[*eqn.invars for eqn in jaxpr.eqns], *jaxpr.outvars]
    used_variables = {var for var in operands if not isinstance(var, core.Literal)}
    return [eqn for eqn in jaxpr.eqns if _may_access_memory(eqn) or computes_index(eqn)], used_variables


def _may_access_memory(eqn: Eqn) -> bool:
    return bool(eqn.effects) or any(isinstance(var.aval, jax.ref.AbstractRef) for var in eqn.invars)


def _is_index(aval: Any) -> bool:
    is_scalar = type(aval) is jax.core.ShapedArray and not aval.shape
    return is_scalar and isinstance(aval.dtype, np.dtype) and aval.dtype.kind in "biu"


def _read_index(value: np.ndarray | None) -> int:
    if value is None:  # It depends on the kernel's operands.
        raise _UnprovenError
    return int(value.item())


def _select_elements(mask: np.ndarray, indexer: Sequence[int | slice]) -> np.ndarray:
    """Return a view of `mask`. NumPy would accept a negative index, and would shorten a slice."""
    for index, size in zip(indexer, mask.shape, strict=True):
        start, stop = (index.start, index.stop) if isinstance(index, slice) else (index, index + 1)
        if not 0 <= start < stop <= size:
            raise _UnprovenError
    return mask[*indexer, ...]
