"""Building an op from one variant of a custom rule, so that the rule can be checked outside its program."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval

from opcheck.array_types import is_inexact
from opcheck.auditing.flat_call import FlatCall, FlatFunction, bind_inputs
from opcheck.auditing.perturbation import generate_perturbed_points
from opcheck.auditing.samples import Sample
from opcheck.auditing.sites import CallSite, Variant
from opcheck.checks.result import Counterexample
from opcheck.findings import Finding, OpError
from opcheck.ir.graph import Graph
from opcheck.spec.calling import Call
from opcheck.spec.op import Op

TRACER_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)  # What code that needs concrete values raises.
_MAX_PERTURBED_POINTS = 64
_MIN_PERTURBED_POINTS = 2
_MAX_PERTURBED_ELEMENTS = 2**18  # Over all points of a variant.


@dataclass(frozen=True, eq=False)
class Example:
    arrays: list[np.ndarray]
    call_site: CallSite
    sample: Sample  # The recorded call, of which `arrays` may be a perturbation.

    @property
    def is_recorded(self) -> bool:
        return self.arrays is self.sample.arrays


class IsolatedRule:
    """With `checks_inactive_inputs`, an input that the program does not differentiate is checked if it has a rule."""

    def __init__(self, variant: Variant, seed: int, checks_inactive_inputs: bool) -> None:
        self.variant = variant
        self.recorded = [Example(sample.arrays, call_site, sample) for call_site, sample in variant.list_samples()]
        arrays = self.recorded[0].arrays
        self.is_active = [*variant.active_inputs, *[False] * (len(arrays) - len(variant.active_inputs))]
        self.names: list[str] = []
        if isinstance(variant.call, FlatCall):
            self.names = variant.call.list_array_names()
            self.names += [f"captured_{index}" for index in range(len(arrays) - len(self.names))]
        self.is_differentiated = list(self.is_active)
        if checks_inactive_inputs:
            for index, array in enumerate(arrays[: len(variant.active_inputs)]):
                if is_inexact(array.dtype) and not self.is_active[index]:
                    self.is_differentiated[index] = isinstance(variant.call, Call) or self._has_gradient(index)
        self.is_differentiated = [bool(flag and array.size) for flag, array in zip(self.is_differentiated, arrays)]
        self.examples = self.recorded + self._list_perturbed_examples(seed)

    def call_function(self, *arrays: Any) -> list[Any]:
        assert self.variant.function
        return self.variant.function(*self.variant.decode_arrays(arrays))

    def build_op(
        self,
        examples: Sequence[Example],
        mode: str = "reverse",
        projections: Mapping[int, Callable[[Any], Any]] = frozendict(),
    ) -> Op:
        """Return a first-order op. `mode` may also be "eager" or "sharded". `projections` apply by index."""
        variant = self.variant
        if isinstance(variant.call, Call):
            return _copy_declared_op(variant.call, [variant.decode_arrays(example.arrays) for example in examples])

        def call_projected(*arrays: Any) -> list[Any]:
            projected = [projections[i](array) if i in projections else array for i, array in enumerate(arrays)]
            return self.call_function(*projected)

        function: FlatFunction = call_projected
        points = [example.arrays for example in examples]
        if mode == "sharded" and variant.sharding:
            function, points = variant.sharding.map_function(function), variant.sharding.stack_points(points)
        op = build_flat_op(function, variant.rule.name, self.names, self.is_differentiated, points, mode)
        if mode == "sharded":
            op.mesh = variant.mesh.update_axis_types(
                dict.fromkeys(variant.mesh.manual_axes, jax.sharding.AxisType.Auto)
            )
        return op

    def find_example(self, failure: Counterexample) -> Example:
        point = [array[failure.row or 0] for array in failure.evaluation.batch.arguments.values()]
        matches = (example for example in self.examples if all(map(np.array_equal, example.arrays, point)))
        return next(matches, self.examples[0])

    def drop_rejected_examples(self) -> bool:
        """Drop the examples at which the function itself raises, as an assertion does. Return whether any did."""
        call_compiled = jax.jit(self.call_function)

        def is_accepted(example: Example) -> bool:
            try:
                jax.block_until_ready(call_compiled(*example.arrays))
            except Exception:
                return False
            return True

        accepted = list(filter(is_accepted, self.examples))
        recorded = [example for example in accepted if example.is_recorded]
        if not recorded or len(accepted) == len(self.examples):
            return False
        self.recorded, self.examples = recorded, accepted
        return True

    def trace_forward(self) -> Graph | None:
        try:
            return Graph(self.call_function, self.recorded[0].arrays)
        except Exception:  # The checks report this error.
            return None

    def _has_gradient(self, index: int) -> bool:
        """Whether the rule computes a derivative for input `index`, unlike a None, a zero or an exception."""
        arrays = self.recorded[0].arrays

        def compute_vjp(inputs: Sequence[Any], seed: Any) -> Any:
            outputs, pull_back = jax.vjp(bind_inputs(self.call_function, inputs, [index]), inputs[index])
            return pull_back([jnp.full_like(output, seed) for output in outputs])

        def compute_jvp(inputs: Sequence[Any], seed: Any) -> Any:
            function = bind_inputs(self.call_function, inputs, [index])
            return jax.jvp(function, [inputs[index]], [jnp.full_like(inputs[index], seed)])[1]

        for differentiate in (compute_vjp, compute_jvp):
            try:
                jaxpr = jax.make_jaxpr(differentiate)(arrays, 1.0)
            except TRACER_ERRORS:
                return not any(self.is_active)
            except Exception as error:
                # A gradient of the wrong type is a fault, which the checks report.
                if isinstance(error, TypeError | ValueError) and "Custom" in str(error):
                    return True
            else:
                if partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][-1]:
                    return True
                # A derivative that ignores its seed is a fault, unless it is a placeholder: zero or NaN.
                derivatives = jax.tree.leaves(differentiate(arrays, 1.0))
                return any(is_inexact(array.dtype) and (np.abs(array) > 0).any() for array in derivatives)
        return False

    def _list_perturbed_examples(self, seed: int) -> list[Example]:
        call = self.variant.call
        if isinstance(call, Call) and (call.op.assume or call.op.input_descriptions):
            return []  # Its spec says where it may be called, and checks it there.
        graph = self.trace_forward()
        # An iterative solver need not converge away from the recorded values.
        strength = 0 if graph is None or "while" in graph.primitives else 1
        points = [example.arrays for example in self.recorded]
        affordable_count = _MAX_PERTURBED_ELEMENTS // max(sum(array.size for array in points[0]), 1)
        # Code that cannot be traced is called at one point at a time.
        count = max(min(affordable_count, _MAX_PERTURBED_POINTS) if graph else 0, _MIN_PERTURBED_POINTS)
        perturbed = generate_perturbed_points(points, self.is_differentiated, count, seed, strength)
        return [Example(arrays, self.recorded[i].call_site, self.recorded[i].sample) for i, arrays in perturbed]


def build_flat_op(
    function: FlatFunction,
    name: str,
    input_names: Sequence[str],
    is_differentiated: Sequence[bool],
    points: Sequence[Sequence[Any]],
    mode: str,
    tolerance: float = 0.0,
) -> Op:
    """Return a first-order op. In the `mode` "eager", `function` and its VJP are only called on concrete values."""

    def call_function(*arrays: Any) -> Any:
        outputs = function(*arrays)
        return outputs[0] if len(outputs) == 1 else outputs

    def compute_eager_vjp(g: Any, *arrays: Any) -> tuple[Any, ...]:
        wrt_indices = list(map(int, np.flatnonzero(is_differentiated)))
        _, pull_back = jax.vjp(bind_inputs(function, arrays, wrt_indices), *(arrays[i] for i in wrt_indices))
        cotangents = [cotangent for cotangent in jax.tree.leaves(g) if is_inexact(cotangent.dtype)]
        return tuple(map(dict(zip(wrt_indices, pull_back(cotangents))).get, range(len(arrays))))

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in input_names]
    call_function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    op = Op(
        call_function,
        examples=list(map(tuple, points)),
        wrt=[name for name, is_selected in zip(input_names, is_differentiated) if is_selected],
        order=1,
        mode="forward" if mode == "forward" else "reverse",
        host=mode == "eager",
        tolerance=tolerance,
        name=name,
    )
    op.origin = __file__, 0  # A reproducer needs a module to load. `retarget_reproducer` names the actual one.
    if mode == "eager":
        op.grad(compute_eager_vjp)
    return op


def needs_concrete_values(finding: Finding | None) -> bool:
    error_names = [error_type.__name__ for base in TRACER_ERRORS for error_type in _list_subclasses(base)]
    return isinstance(finding, OpError) and finding.reason in error_names


def _list_subclasses(base: type) -> list[type]:
    return [base, *chain.from_iterable(map(_list_subclasses, base.__subclasses__()))]


def _copy_declared_op(call: Call, points: list[list[Any]]) -> Op:
    op = copy.copy(call.op)
    op.examples = [call.unflatten_inputs(point) for point in points]
    op.order = 1
    op.rewrites = ()
    if not all(name in op.input_descriptions for name in call.binding.names):
        op.inputs = None  # The model passes an argument that `inputs=` does not describe.
    return op
