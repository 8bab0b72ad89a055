"""User-defined jaxpr rewrites: `opcheck.rewrite` and `opcheck.optimize`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from opcheck.array_types import is_array
from opcheck.ir import compat
from opcheck.ir.call_matching import FunctionPattern
from opcheck.ir.flat_jaxpr import Atom, FlatJaxpr
from opcheck.ir.formulas import FormulaFormatter
from opcheck.ir.graph import CONTROL_FLOW_PRIMITIVES, CUSTOM_RULE_PRIMITIVES, Eqn, Jaxpr
from opcheck.ir.interpreter import JaxprInterpreter, bind_equation
from opcheck.ir.node import Node, NodeGraph
from opcheck.settings import SpecError

type Function = Callable[..., Any]


@dataclass(frozen=True)
class AppliedRewrite:
    """An equation that a rewrite replaced, with its formula `before` and `after`."""

    eqn: Eqn
    before: str
    after: str


class RewriteError(Exception):
    """A rewrite raised an exception at `eqn`, or returned values of the wrong shape or dtype."""

    def __init__(self, rewrite: Rewrite, eqn: Eqn, problem: str) -> None:
        super().__init__(f"The rewrite {rewrite.__name__} {problem}")
        self.eqn = eqn


class Rewrite:
    """A function-to-function transform, created by `opcheck.rewrite`."""

    def __init__(
        self, primitives: Sequence[str], functions: Sequence[FunctionPattern], replace: Callable[[Node], Any]
    ) -> None:
        self.primitives = primitives
        self.functions = functions
        self.replace = replace
        self.__name__ = getattr(replace, "__name__", repr(replace))

    def __call__(self, fn: Function, log: list[AppliedRewrite] | None = None) -> Function:
        """Return `fn` rewritten. Each time it is traced, its replacements are appended to `log`."""

        @functools.wraps(fn, updated=())
        def call_rewritten(*args: Any, **kwargs: Any) -> Any:
            input_arrays, rebuild_inputs = _partition_arrays((args, kwargs))
            rebuild_outputs: Any = None  # The output structure is known only after tracing.

            def call_flat(*arrays: Any) -> list[Any]:
                nonlocal rebuild_outputs
                traced_args, traced_kwargs = rebuild_inputs(arrays)
                output_arrays, rebuild_outputs = _partition_arrays(fn(*traced_args, **traced_kwargs))
                return output_arrays

            jaxpr = jax.make_jaxpr(call_flat)(*input_arrays)
            return rebuild_outputs(_RewritingInterpreter(self, log).evaluate_jaxpr(jaxpr, *input_arrays))

        return call_rewritten


def rewrite(*patterns: str | Function) -> Callable[[Callable[[Node], Any]], Rewrite]:
    """Make a rewrite from `(node) -> replacement | None`, which is called on each node that matches one of `patterns`.

    A pattern is the name of a primitive, or a function, which matches its calls.
    """
    if not patterns or any(map(_is_replacement_function, patterns)):
        raise SpecError('Name the primitives that the rewrite is for, as in @opcheck.rewrite("add").')
    primitives = [pattern for pattern in patterns if isinstance(pattern, str)]
    functions = [FunctionPattern(pattern) for pattern in patterns if not isinstance(pattern, str)]
    return functools.partial(Rewrite, primitives, functions)


def _is_replacement_function(pattern: Any) -> bool:
    """Whether `pattern` is the decorated function itself, because the decorator has no parentheses."""
    return inspect.isfunction(pattern) and list(inspect.signature(pattern).parameters) == ["node"]


def optimize(fn: Function, rewrites: Sequence[Callable[[Function], Function]]) -> Function:
    """Return `fn` with each of `rewrites` applied in order. Any function-to-function transform is accepted."""
    for transform in rewrites:
        fn = transform(fn)
    return fn


def _partition_arrays(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """Return the arrays in `tree`, and a function that rebuilds `tree` with other arrays substituted for them."""
    leaves, treedef = jax.tree.flatten(tree)
    dynamic_mask = [is_array(leaf) and leaf.dtype != jax.dtypes.float0 for leaf in leaves]

    def rebuild_tree(arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        pairs = zip(leaves, dynamic_mask)
        return treedef.unflatten([next(remaining) if is_dynamic else leaf for leaf, is_dynamic in pairs])

    return [leaf for leaf, is_dynamic in zip(leaves, dynamic_mask) if is_dynamic], rebuild_tree


class _RewritingInterpreter(JaxprInterpreter):
    """Unlike its base class, it preserves custom rules and checkpoints, since its result is differentiated later."""

    def __init__(self, rewrite: Rewrite, log: list[AppliedRewrite] | None) -> None:
        self.rewrite = rewrite
        self.log = log

    def evaluate_jaxpr(self, jaxpr: Jaxpr, *args: Any) -> list[Any]:
        flat = FlatJaxpr(jaxpr)
        environment = {var: self.convert_constant(value, var.aval) for var, value in zip(flat.constvars, flat.consts)}
        environment.update(zip(flat.invars, args, strict=True))

        def read_value(atom: Atom) -> Any:
            if isinstance(atom, core.Literal) or atom in environment:
                return self.read_variables(environment, [atom])[0]
            return jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype)

        graph = NodeGraph(flat, self.rewrite.functions, read_value)
        for eqn in flat.eqns:
            results = self._replace_equation(graph, eqn)
            if results is None:
                results = self.evaluate_equation(eqn, self.read_variables(environment, eqn.invars))
            environment.update(zip(eqn.outvars, results))
        return self.read_variables(environment, flat.outvars)

    def evaluate_equation(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if name in CUSTOM_RULE_PRIMITIVES:
            params = compat.transform_custom_rule_params(eqn, functools.partial(self.rewrite, log=self.log))
            return bind_equation(eqn, args, params)
        if name == compat.CHECKPOINT_CALL:
            evaluate_body = functools.partial(self.evaluate_jaxpr, eqn.params["jaxpr"])
            return jax.checkpoint(evaluate_body, **compat.get_checkpoint_options(eqn))(*args)
        if name in CONTROL_FLOW_PRIMITIVES:
            return super().evaluate_equation(eqn, args)
        return bind_equation(eqn, args)

    def _replace_equation(self, graph: NodeGraph, eqn: Eqn) -> Sequence[Any] | None:
        """A call is replaced at its last equation, which leaves its other equations as dead code."""
        nodes = [graph.find_call_node(eqn, pattern) for pattern in self.rewrite.functions]
        if eqn.primitive.name in self.rewrite.primitives:
            nodes.append(graph.get_equation_node(eqn))
        return next(filter(None, (self._apply_rewrite(eqn, node) for node in nodes if node)), None)

    def _apply_rewrite(self, eqn: Eqn, node: Node) -> list[Any] | None:
        """Return the values that replace the results of `eqn`, or None if the rewrite returns None for `node`."""
        try:
            replacement = jax.make_jaxpr(lambda: jax.tree.leaves(self.rewrite.replace(node)))()
            results = core.jaxpr_as_fun(replacement)()
        except Exception as error:
            raise RewriteError(self.rewrite, eqn, f"raised {type(error).__name__}: {error}") from error
        if not results:
            return None
        out_avals = [var.aval for var in eqn.outvars]
        if len(results) == len(out_avals):
            results = list(map(_cast_weak_type, results, out_avals))
        actual_types = _format_types(results)
        expected_types = _format_types(out_avals)
        if actual_types != expected_types:
            raise RewriteError(self.rewrite, eqn, f"returned {actual_types} in place of {expected_types}")
        if self.log is not None:
            formatter = FormulaFormatter(replacement)
            self.log.append(AppliedRewrite(eqn, formatter.format_node(node), formatter.format_replacement()))
        return results


def _cast_weak_type(value: Any, aval: Any) -> Any:
    """Give a Python number the dtype of the result that it replaces."""
    return jnp.asarray(value, aval.dtype) if jax.typeof(value).weak_type else value


def _format_types(arrays: Sequence[Any]) -> str:
    return ", ".join(f"{array.dtype}{list(np.shape(array))}" for array in arrays)
