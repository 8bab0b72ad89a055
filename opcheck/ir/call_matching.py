"""Finding the calls of a Python function in a jaxpr, from which tracing has removed them.

The function is traced on the types that an equation and its ancestors read, and that jaxpr is unified with them. So a
match computes exactly what the function does.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, product
from types import CodeType
from typing import Any

import jax
import numpy as np

from opcheck.ir import compat
from opcheck.ir.flat_jaxpr import Atom, FlatJaxpr
from opcheck.ir.graph import Eqn, list_subjaxprs
from opcheck.settings import SpecError

_MAX_CANDIDATE_TRACES = 256  # For one equation. Their number is exponential in the number of parameters.
_MAX_CACHED_TRACES = 4096
_MAX_ANCESTORS = 48  # Of the last equation of a call, among which its operands are read.
_WRAPPED_ATTRIBUTES = ("func", "fn", "__wrapped__")  # Of a partial, an op, and `jit` or a custom rule.


@dataclass(frozen=True)
class Call:
    name: str
    options: dict[str, Any]  # The values of `axis` and of boolean keyword arguments.
    operands: list[Atom]
    eqns: list[Eqn]


class FunctionPattern:
    """`function` takes an array for each parameter without a default, and returns one array."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        source = _unwrap_function(function)
        if not inspect.isfunction(source):
            raise SpecError(f"A pattern must be a primitive's name or a Python function, not {function!r}.")
        self.name = source.__name__
        self._code = source.__code__
        parameters = inspect.signature(function if isinstance(function, functools.partial) else source).parameters
        self._defaults = {name: item.default for name, item in parameters.items() if item.default is not item.empty}
        self._operand_count = len(parameters) - len(self._defaults)
        self._fixed_options = function.keywords if isinstance(function, functools.partial) else {}
        self._get_trace = functools.lru_cache(_MAX_CACHED_TRACES)(self._trace_function)

    def match_call(self, jaxpr: FlatJaxpr, eqn: Eqn) -> Call | None:
        """Return the call whose result `eqn` computes, if there is one."""
        avals = _list_operand_types(jaxpr, eqn)
        signatures = product(avals, repeat=self._operand_count) if avals else ()
        candidates = ((types, options) for types in signatures for options in self._generate_options(types))
        for types, options in islice(candidates, _MAX_CANDIDATE_TRACES):
            if not (pattern := self._get_trace(types, tuple(options.items()))):
                continue
            unifier = _Unifier(pattern, jaxpr)
            if len(pattern.outvars) == 1 and unifier.unify_atoms(pattern.outvars, eqn.outvars) and unifier.eqns:
                operands = [unifier.bindings.get(var) for var in pattern.invars]
                if all(operand is not None for operand in operands):
                    return Call(self.name, options | self._fixed_options, operands, unifier.eqns)
        return None

    def _generate_options(self, types: tuple[Any, ...]) -> Iterator[dict[str, Any]]:
        choices: dict[str, list[Any]] = {}
        for name, default in self._defaults.items():
            if name == "axis" and name not in self._fixed_options:
                choices[name] = [default, *range(types[0].ndim)]
            elif isinstance(default, bool) and name not in self._fixed_options:
                choices[name] = [default, not default]
        return (dict(zip(choices, values)) for values in product(*choices.values()))

    def _trace_function(self, types: tuple[Any, ...], options: tuple[tuple[str, Any], ...]) -> FlatJaxpr | None:
        try:
            return FlatJaxpr(jax.make_jaxpr(lambda *operands: self._function(*operands, **dict(options)))(*types))
        except Exception:  # `types` is a guess, which the function may reject in any way.
            return None


class StandardPattern(FunctionPattern):
    """It is tried only where a traceback shows the function, since tracing all of `jax.nn` for each node is slow."""

    def match_call(self, jaxpr: FlatJaxpr, eqn: Eqn) -> Call | None:
        return super().match_call(jaxpr, eqn) if self._has_created(eqn) else None

    def _has_created(self, eqn: Eqn) -> bool:
        lines = (line for file, line in compat.list_source_frames(eqn) if file == self._code.co_filename)
        if any(line in _get_line_range(self._code) for line in lines):
            return True
        primal = compat.get_custom_rule_primal(eqn)  # A function with a custom rule is not running when it is bound.
        return primal is not None and any(map(self._has_created, FlatJaxpr(primal).eqns))


def _list_operand_types(jaxpr: FlatJaxpr, eqn: Eqn) -> list[Any]:
    """Return the distinct types that `eqn` and its ancestors read, nearest first."""
    eqns = [eqn]
    for current in islice(eqns, _MAX_ANCESTORS):  # The list grows during the iteration.
        producers = filter(None, map(jaxpr.get_producer, current.invars))
        eqns += [producer for producer in producers if not any(producer is listed for listed in eqns)]
    return list(dict.fromkeys(atom.aval for current in eqns for atom in current.invars))


@functools.cache
def list_standard_patterns() -> list[StandardPattern]:
    """The functions of `jax.nn`, whose calls every rewrite sees as producers and consumers."""
    functions = (getattr(jax.nn, name) for name in dir(jax.nn) if not name.startswith("_"))
    distinct_functions = {id(function): function for function in functions}.values()
    return [StandardPattern(item) for item in distinct_functions if inspect.isfunction(_unwrap_function(item))]


def _unwrap_function(function: Any) -> Any:
    wrapped = next(filter(callable, (getattr(function, name, None) for name in _WRAPPED_ATTRIBUTES)), None)
    return function if wrapped is None else _unwrap_function(wrapped)


@functools.cache
def _get_line_range(code: CodeType) -> range:
    return range(code.co_firstlineno, max(line for _, _, line in code.co_lines() if line) + 1)


class _Unifier:
    """Binds the variables of `pattern` to the atoms of `target`."""

    def __init__(self, pattern: FlatJaxpr, target: FlatJaxpr) -> None:
        self._pattern = pattern
        self._target = target
        self.bindings: dict[Atom, Atom] = {}
        self.eqns: list[Eqn] = []  # Of `target`.

    def unify_atoms(self, pattern_atoms: list[Atom], target_atoms: list[Atom]) -> bool:
        return len(pattern_atoms) == len(target_atoms) and all(map(self._unify_atom, pattern_atoms, target_atoms))

    def _unify_atom(self, pattern_atom: Atom, atom: Atom) -> bool:
        if (pattern_atom.aval.shape, pattern_atom.aval.dtype) != (atom.aval.shape, atom.aval.dtype):
            return False
        if (expected := self._pattern.get_constant(pattern_atom)) is not None:
            actual = self._target.get_constant(atom)
            return actual is not None and actual.tobytes() == expected.tobytes()
        if pattern_atom in self.bindings:
            return self.bindings[pattern_atom] is atom
        self.bindings[pattern_atom] = atom
        pattern_eqn, eqn = self._pattern.get_producer(pattern_atom), self._target.get_producer(atom)
        if not (pattern_eqn and eqn):
            return pattern_atom in self._pattern.invars
        self.eqns.append(eqn)
        is_same_result = pattern_eqn.outvars.index(pattern_atom) == eqn.outvars.index(atom)
        return (
            is_same_result and _is_same_operation(pattern_eqn, eqn) and self.unify_atoms(pattern_eqn.invars, eqn.invars)
        )


def _is_same_operation(first: Eqn, second: Eqn) -> bool:
    if first.primitive is not second.primitive:
        return False
    # The rules of a custom derivative are new objects in each trace, so they are compared by their function's name.
    if _get_rule_name(first) != _get_rule_name(second):
        return False
    values = ((value, second.params.get(name)) for name, value in first.params.items() if _is_plain_value(value))
    subjaxprs = zip(map(FlatJaxpr, list_subjaxprs(first)), map(FlatJaxpr, list_subjaxprs(second)))
    return all(left == right for left, right in values) and all(_is_same_jaxpr(*pair) for pair in subjaxprs)


def _get_rule_name(eqn: Eqn) -> str | None:
    primal = compat.get_custom_rule_primal(eqn)
    return None if primal is None else primal.debug_info.func_name


def _is_same_jaxpr(first: FlatJaxpr, second: FlatJaxpr) -> bool:
    unifier = _Unifier(first, second)
    return unifier.unify_atoms(first.invars, second.invars) and unifier.unify_atoms(first.outvars, second.outvars)


def _is_plain_value(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain_value, value))
    return value is None or isinstance(value, int | float | str | np.dtype | np.generic)
