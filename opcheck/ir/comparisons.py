"""The comparisons in a jaxpr that depend on floating inputs, and their margins.

The margin of a comparison is positive where it is true and negative where it is false: `a - b` for `a > b`.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from opcheck.array_types import is_inexact
from opcheck.ir import compat, compat_calls
from opcheck.ir.graph import (
    CALL_PRIMITIVES,
    Eqn,
    Jaxpr,
    find_source_location,
    get_scan_counts,
    is_opaque,
    list_subjaxprs,
)
from opcheck.ir.promotion import PromotingInterpreter, promote_dtype

type Location = tuple[str, int]

SAMPLED_ELEMENT_COUNT = 32  # Of each comparison. They are evenly spaced, so that broadcast operands stay aligned.
_MAX_TABLE_SIZE = 64  # Each threshold of a constant table counts as one comparison, up to this many.
_TIE_MARGIN = 1e-300  # Replaces a margin of zero, so that its sign gives the outcome.
_EQUALITIES = ("eq", "ne")
_SELECTIONS = ("max", "min")
_COMPARISONS = ("lt", "le", "gt", "ge", *_EQUALITIES, *_SELECTIONS, "searchsorted")
_TRANSPARENT_FUNCTIONS = ("clip", "digitize")  # The thresholds in these JAX functions are the caller's.


class _Dependency(Flag):
    NONE = 0
    FLOATING_INPUT = auto()
    # A cotangent, foreign code or a `while` loop, none of which is safe or meaningful to evaluate at a trial point.
    UNAVAILABLE = auto()


@dataclass(frozen=True)
class Comparison:
    location: Location
    ordinal: int  # Among the comparisons of one graph at `location`.
    is_equality: bool


@dataclass(frozen=True)
class _Site:
    """An equation that compares. Its margins are split along `table_axis`, into one for each of `comparisons`."""

    comparisons: list[Comparison]
    table_axis: int | None


# By equation index: a site, or one scope for each subjaxpr. Equations with no comparison are omitted.
type _Scope = dict[int, _Site | list[_Scope]]


class ComparisonAnalysis:
    """The comparisons of the forward and its rules. The first `input_count` inputs of each jaxpr are the op's."""

    def __init__(self, jaxprs: Iterable[Jaxpr], input_count: int) -> None:
        self.comparisons: list[Comparison] = []  # A rule repeats those of the forward, which are listed once.
        self.unmeasured_locations: set[Location] = set()
        self._scopes: list[tuple[Jaxpr, _Scope]] = []
        for jaxpr in jaxprs:
            self._ordinals: Counter[Location] = Counter()
            dependencies = [_get_input_dependency(aval) for aval in jaxpr.in_avals[:input_count]]
            dependencies += [_Dependency.UNAVAILABLE] * (len(jaxpr.in_avals) - input_count)
            self._scopes.append((jaxpr, self._analyze_jaxpr(jaxpr, dependencies, None)))

    def compute_margins(self, *point: Any) -> Any:
        """Return the margins at a float64 `point`, indexed `[comparison, element]`. NaN marks a branch not taken."""
        margins: dict[Comparison, Any] = {}
        evaluator = _MarginEvaluator()
        for jaxpr, scope in self._scopes:
            seeds = [_create_zeros(aval) for aval in jaxpr.in_avals[len(point) :]]
            margins = evaluator.collect_margins(jaxpr, scope, [*point, *seeds], needs_outputs=False)[1] | margins
        return jnp.stack([_sample_elements(margins[comparison]) for comparison in self.comparisons])

    def _analyze_jaxpr(self, jaxpr: Jaxpr, inputs: Sequence[_Dependency], call_site: Eqn | None) -> _Scope:
        """`call_site` replaces the source line of the equations, if JAX shares `jaxpr` among its callers."""
        scope: _Scope = {}
        dependencies = _propagate_dependencies(jaxpr, inputs)
        selections = set()
        for index, eqn in enumerate(jaxpr.eqns):
            operands = _read_dependencies(dependencies, eqn.invars)
            if _Dependency.FLOATING_INPUT not in _merge_dependencies(operands):
                continue
            if _get_operation_name(eqn) in _COMPARISONS:
                # The derivative of `max(a, b)` compares `a` with `b` again.
                operand_key = frozenset(str(var.val) if isinstance(var, core.Literal) else var for var in eqn.invars)
                if operand_key not in selections and (site := self._add_site(eqn, operands, call_site)):
                    scope[index] = site
                if eqn.primitive.name in _SELECTIONS:
                    selections.add(operand_key)
            elif any(subscopes := self._analyze_subjaxprs(eqn, operands, call_site)):
                scope[index] = subscopes
        return scope

    def _analyze_subjaxprs(self, eqn: Eqn, operands: list[_Dependency], call_site: Eqn | None) -> list[_Scope]:
        if _get_operation_name(eqn) in _TRANSPARENT_FUNCTIONS:
            call_site = call_site or eqn
        elif compat_calls.is_jax_function_call(eqn):
            return []
        inputs = _list_subjaxpr_inputs(eqn, operands)
        return [self._analyze_jaxpr(subjaxpr, dependencies, call_site) for subjaxpr, dependencies in inputs]

    def _add_site(self, eqn: Eqn, operands: list[_Dependency], call_site: Eqn | None) -> _Site | None:
        location = _is_threshold(eqn, operands) and find_source_location(call_site or eqn)
        if not location or (not call_site and compat_calls.is_inside_jax_function(eqn)):
            return None
        if _Dependency.UNAVAILABLE in _merge_dependencies(operands):
            self.unmeasured_locations.add(location)
            return None
        table_axis, count = _find_table_axis(eqn, operands)
        ordinals = range(self._ordinals[location], self._ordinals[location] + count)
        self._ordinals[location] += count
        comparisons = [Comparison(location, ordinal, eqn.primitive.name in _EQUALITIES) for ordinal in ordinals]
        self.comparisons += [comparison for comparison in comparisons if comparison not in self.comparisons]
        return _Site(comparisons, table_axis)


def has_floating_comparison(equations: Iterable[Eqn]) -> bool:
    return any(_get_operation_name(eqn) in _COMPARISONS and is_inexact(eqn.invars[0].aval.dtype) for eqn in equations)


def _get_operation_name(eqn: Eqn) -> str:
    return compat_calls.get_jax_function_name(eqn) or eqn.primitive.name


def _find_table_axis(eqn: Eqn, operands: list[_Dependency]) -> tuple[int | None, int]:
    """Return the axis along which a value meets several constants, as in `x[:, None] > edges`, and its size."""
    shapes = [var.aval.shape for var in eqn.invars]
    if _get_operation_name(eqn) == "searchsorted":
        shapes = [(1,) * len(shapes[1]) + shapes[0], (*shapes[1], 1)]
    if _Dependency.NONE in operands:
        table_shape = shapes.pop(operands.index(_Dependency.NONE))
        for axis, size in enumerate(table_shape):
            if 1 < size <= _MAX_TABLE_SIZE and shapes[0][axis : axis + 1] in ((), (1,)):
                return axis, size
    return None, 1


def _is_threshold(eqn: Eqn, operands: list[_Dependency]) -> bool:
    """Whether `eqn` compares real numbers. A test for NaN or infinity is no threshold, nor is a test for a tie."""
    if not all(jnp.issubdtype(var.aval.dtype, jnp.floating) and var.aval.size for var in eqn.invars):
        return False
    if not all(np.isfinite(var.val) for var in eqn.invars if isinstance(var, core.Literal)):
        return False
    return eqn.primitive.name not in _EQUALITIES or _Dependency.NONE in operands


# Which values depend on a floating input.


def _get_input_dependency(aval: Any) -> _Dependency:
    return _Dependency.FLOATING_INPUT if is_inexact(aval.dtype) else _Dependency.NONE


def _merge_dependencies(dependencies: Iterable[_Dependency]) -> _Dependency:
    merged = _Dependency.NONE
    for dependency in dependencies:
        merged |= dependency
    return merged


def _read_dependencies(dependencies: dict[Any, _Dependency], variables: Sequence[Any]) -> list[_Dependency]:
    return [_Dependency.NONE if isinstance(var, core.Literal) else dependencies[var] for var in variables]


def _propagate_dependencies(jaxpr: Jaxpr, inputs: Sequence[_Dependency]) -> dict[Any, _Dependency]:
    dependencies = dict.fromkeys(jaxpr.constvars, _Dependency.NONE) | dict(zip(jaxpr.invars, inputs))
    for eqn in jaxpr.eqns:
        operands = _read_dependencies(dependencies, eqn.invars)
        results = [_merge_dependencies(operands)] * len(eqn.outvars)
        if _is_unavailable(eqn):
            results = [result | _Dependency.UNAVAILABLE for result in results]
        elif eqn.primitive.name in (*CALL_PRIMITIVES, "scan"):  # Each result may depend on only some operands.
            ((subjaxpr, subjaxpr_inputs),) = _list_subjaxpr_inputs(eqn, operands)
            results = _compute_output_dependencies(subjaxpr, subjaxpr_inputs)
        dependencies.update(zip(eqn.outvars, results))
    return dependencies


def _compute_output_dependencies(jaxpr: Jaxpr, inputs: Sequence[_Dependency]) -> list[_Dependency]:
    return _read_dependencies(_propagate_dependencies(jaxpr, inputs), jaxpr.outvars)


def _list_subjaxpr_inputs(eqn: Eqn, operands: list[_Dependency]) -> list[tuple[Jaxpr, list[_Dependency]]]:
    name, subjaxprs = eqn.primitive.name, list_subjaxprs(eqn)
    if name in CALL_PRIMITIVES:
        return [(subjaxprs[0], operands)]
    if name == "scan":
        return [(subjaxprs[0], _find_scan_fixed_point(eqn, operands))]
    if name == "cond" and not _is_unavailable(eqn) and _Dependency.UNAVAILABLE not in operands[0]:
        return [(branch, operands[1:]) for branch in subjaxprs]
    unavailable = _Dependency.FLOATING_INPUT | _Dependency.UNAVAILABLE
    return [(subjaxpr, [unavailable] * len(subjaxpr.invars)) for subjaxpr in subjaxprs]


def _find_scan_fixed_point(eqn: Eqn, operands: list[_Dependency]) -> list[_Dependency]:
    """Return the dependencies of the body's inputs over all iterations."""
    constant_count, carry_count = get_scan_counts(eqn)
    while True:
        updated = list(operands)
        carry = _compute_output_dependencies(eqn.params["jaxpr"], operands)[:carry_count]
        for index, dependency in enumerate(carry, start=constant_count):
            updated[index] |= dependency
        if updated == operands:
            return operands
        operands = updated


def _is_unavailable(eqn: Eqn) -> bool:
    """Whether `_MarginEvaluator` substitutes zeros for the results of `eqn`."""
    if eqn.primitive.name in (*CALL_PRIMITIVES, "scan"):
        return False
    return _contains_unavailable(eqn)


def _contains_unavailable(eqn: Eqn) -> bool:
    nested = (inner for subjaxpr in list_subjaxprs(eqn) for inner in subjaxpr.eqns)
    return eqn.primitive.name == "while" or is_opaque(eqn) or any(map(_contains_unavailable, nested))


# Evaluating the margins.

type _Margins = dict[Comparison, Any]


class _MarginEvaluator(PromotingInterpreter):
    def evaluate_equation(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        if _is_unavailable(eqn):
            return [_create_zeros(var.aval) for var in eqn.outvars]
        return super().evaluate_equation(eqn, args)

    def collect_margins(
        self, jaxpr: Jaxpr, scope: _Scope, args: Sequence[Any], needs_outputs: bool = True
    ) -> tuple[list[Any], _Margins]:
        """Return the outputs of `jaxpr` if they are needed, and the margins of the comparisons in `scope`."""
        environment = {var: self.convert_constant(value, var.aval) for var, value in zip(jaxpr.constvars, jaxpr.consts)}
        environment.update(zip(jaxpr.invars, args))
        margins: _Margins = {}
        outvars = jaxpr.outvars if needs_outputs else []
        for index, eqn in _list_needed_equations(jaxpr, scope, outvars):
            operands = self.read_variables(environment, eqn.invars)
            entry = scope.get(index)
            if isinstance(entry, list):
                results, nested_margins = self._collect_nested_margins(eqn, entry, operands)
                margins |= nested_margins
            else:
                results = list(self.evaluate_equation(eqn, operands))
                if entry:
                    margin = _compute_margin(_get_operation_name(eqn), *operands)
                    parts = [margin] if entry.table_axis is None else jnp.unstack(margin, axis=entry.table_axis)
                    margins.update(zip(entry.comparisons, parts))
            environment.update(zip(eqn.outvars, results))
        return self.read_variables(environment, outvars), margins

    def _collect_nested_margins(self, eqn: Eqn, scopes: list[_Scope], args: list[Any]) -> tuple[list[Any], _Margins]:
        if eqn.primitive.name == "scan":
            return _collect_scan_margins(eqn, scopes[0], args)
        if eqn.primitive.name != "cond":
            return self.collect_margins(list_subjaxprs(eqn)[0], scopes[0], args)
        margins = {}
        for index, (branch, scope) in enumerate(zip(list_subjaxprs(eqn), scopes)):
            for comparison, margin in self.collect_margins(branch, scope, args[1:], needs_outputs=False)[1].items():
                margins[comparison] = jnp.where(args[0] == index, margin, np.nan)
        return list(self.evaluate_equation(eqn, args)), margins


def _collect_scan_margins(eqn: Eqn, scope: _Scope, args: list[Any]) -> tuple[list[Any], _Margins]:
    constant_count, carry_count = get_scan_counts(eqn)
    carry_end = constant_count + carry_count
    comparisons: list[Comparison] = []

    def evaluate_body(carry: list[Any], slices: list[Any]) -> tuple[list[Any], Any]:
        body_args = [*args[:constant_count], *carry, *slices]
        results, margins = _MarginEvaluator().collect_margins(eqn.params["jaxpr"], scope, body_args)
        comparisons[:] = margins
        return results[:carry_count], (results[carry_count:], list(margins.values()))

    initial_carry, scanned_inputs = args[constant_count:carry_end], args[carry_end:]
    options = compat.get_scan_options(eqn)
    carry, (stacked, margins) = jax.lax.scan(evaluate_body, initial_carry, scanned_inputs, **options)
    return [*carry, *stacked], dict(zip(comparisons, margins))


def _list_needed_equations(jaxpr: Jaxpr, scope: _Scope, outvars: Sequence[Any]) -> list[tuple[int, Eqn]]:
    """Return the equations of `scope`, and those on which they or `outvars` depend."""
    needed_ids = set(map(id, outvars))
    equations = []
    for index, eqn in reversed(list(enumerate(jaxpr.eqns))):
        if index in scope or not needed_ids.isdisjoint(map(id, eqn.outvars)):
            needed_ids.update(map(id, eqn.invars))
            equations.append((index, eqn))
    return equations[::-1]


def _compute_margin(operation_name: str, left: Any, right: Any) -> Any:
    """For `ne`, return the margin of `eq`. For `max` and `min`, return that of `ge`."""
    if operation_name == "searchsorted":
        return _compute_margin("lt", *jnp.broadcast_arrays(left, right[..., None]))
    difference = jax.lax.sub(left, right)
    if operation_name in _EQUALITIES:
        margin = -jax.lax.abs(difference)
    else:
        margin = -difference if operation_name in ("lt", "le") else difference
    tie_margin = -_TIE_MARGIN if operation_name in ("lt", "gt") else _TIE_MARGIN
    return jax.lax.select(jax.lax.eq(left, right), jax.lax.full_like(margin, tie_margin), margin)


def _sample_elements(margin: Any) -> Any:
    if not margin.size:  # A `scan` of length zero.
        return jnp.full(SAMPLED_ELEMENT_COUNT, np.nan)
    return margin.ravel()[np.arange(SAMPLED_ELEMENT_COUNT) * margin.size // SAMPLED_ELEMENT_COUNT]


def _create_zeros(aval: Any) -> Any:
    """Return None for a value that is not an array, such as a token or a reference."""
    return jnp.zeros(aval.shape, promote_dtype(aval.dtype)) if type(aval) is jax.core.ShapedArray else None
