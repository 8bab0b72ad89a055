"""A function bound to one signature, with an evaluator for its forward and for each of its derivatives."""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opcheck.array_types import MalformedOutputError, format_array_type, is_array, is_inexact, is_key
from opcheck.execution.derivative import Derivative
from opcheck.execution.differentiation import compute_host_jvp, compute_host_vjp, compute_jvp, compute_vjp
from opcheck.execution.evaluator import Evaluator, NamedFunction, Precision
from opcheck.execution.first_call import create_sample_arrays
from opcheck.execution.host_evaluator import HostEvaluator
from opcheck.execution.meshes import replicate_output, shard_input
from opcheck.execution.named_arrays import (
    NamedArrays,
    NamedTypes,
    count_rows,
    fill_arrays,
    get_cotangent_name,
    get_tangent_name,
    get_types,
)
from opcheck.execution.placement import DevicePlacement
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.generation.signature import Signature
from opcheck.ir.interpreter import JaxprInterpreter
from opcheck.journal import UserCodeError
from opcheck.spec.op import Op


class BoundFunction:
    """`function` is the op, or a substitute with the same inputs: a reference, a surrogate or the op after a rewrite.

    `sample` is a batch of at most one valid point. JAX code needs only its types, but NumPy code is called on it.
    Each evaluator is built on first use, which raises `UserCodeError` if the user's code does.
    """

    def __init__(
        self,
        op: Op,
        signature: Signature,
        placement: DevicePlacement,
        sample: NamedArrays,
        function: Callable[..., Any],
        is_host: bool,
        original: BoundFunction | None = None,
        shards_inputs: bool = True,
    ) -> None:
        self.op = op
        self.signature = signature
        self.placement = placement
        self.sample = sample
        self.function = function
        self.is_host = is_host
        self._original = original
        self._shards_inputs = shards_inputs
        differentiated_leaves = [signature.leaves[index] for index in signature.wrt]
        # `via` may map floats to integers, as `argsort` does.
        self.differentiated_inputs = [
            leaf.name for leaf in differentiated_leaves if leaf.low < leaf.high and is_inexact(sample[leaf.name].dtype)
        ]
        self.output_tree: Any = None  # Set by the first call.
        self._output_names: dict[str, str] = {}  # By the key path of each output, in the order of its leaves.

    def substitute_function(
        self,
        function: Callable[..., Any],
        *,
        is_host: bool | None = None,
        placement: DevicePlacement | None = None,
        shards_inputs: bool = True,
    ) -> BoundFunction:
        """Bind another function, which takes the op's arguments, to the same signature."""
        self.build_forward()  # The substitute takes its output names, and must not be blamed for its errors.
        is_host = self.op.host if is_host is None else is_host
        placement = placement or self.placement
        return BoundFunction(self.op, self.signature, placement, self.sample, function, is_host, self, shards_inputs)

    # Calling the function on named arrays.

    def call(self, arrays: Mapping[str, Any], function: Callable[..., Any] | None = None) -> dict[str, Any]:
        inputs = self.unflatten_inputs(self._shard_inputs(arrays))
        outputs = self.flatten_outputs(self.signature.binding.call_function(function or self.function, inputs))
        return outputs if self.is_host else {name: replicate_output(output) for name, output in outputs.items()}

    def _shard_inputs(self, arrays: Mapping[str, Any]) -> Mapping[str, Any]:
        mesh = self.placement.mesh
        if mesh is None or self.is_host or not self._shards_inputs:
            return arrays
        leaves = [leaf for leaf in self.signature.leaves if leaf.sharding is not None]
        return {**arrays, **{leaf.name: shard_input(arrays[leaf.name], leaf.sharding, mesh) for leaf in leaves}}

    def unflatten_inputs(self, arrays: Mapping[str, Any]) -> tuple[Any, ...]:
        return self.signature.build_arguments([arrays[name] for name in self.signature.names])

    def flatten_outputs(self, output: Any) -> dict[str, Any]:
        paths_and_leaves, tree = jax.tree.flatten_with_path(output)
        if not paths_and_leaves:
            raise MalformedOutputError(f"The op returns {output!r}, and no array. Is a `return` missing?")
        if self.output_tree is None:
            self._output_names = self._name_outputs([path for path, _ in paths_and_leaves])
            self.output_tree = tree
        if tree != self.output_tree:
            raise MalformedOutputError(
                f"The output has the structure {self.output_tree} in one call and {tree} in another."
            )

        convert_array = np.asarray if self.is_host else jnp.asarray
        outputs = {}
        for name, (_, leaf) in zip(self._output_names.values(), paths_and_leaves):
            if not (is_array(leaf) or isinstance(leaf, bool | int | float | complex)):
                raise MalformedOutputError(f"{name} is a {type(leaf).__name__}, but an op must return arrays.")
            outputs[name] = convert_array(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        if self._original and outputs.keys() == set(self._original.output_names):
            return {name: outputs[name] for name in self._original.output_names}
        return outputs

    def _name_outputs(self, paths: list[Any]) -> dict[str, str]:
        keys = [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]
        names = ["out" + jax.tree_util.keystr(path) for path in paths]
        if len(set(keys)) < len(keys):  # A custom pytree may give several leaves the same key.
            keys = names = [f"{name}#{index}" for index, name in enumerate(names)]

        # A substitute may return the op's arrays in another container. They are matched by key, or else by position.
        original_names = self._original._output_names if self._original else {}
        if original_names.keys() == set(keys):
            return {key: original_names[key] for key in keys}
        return dict(zip(keys, original_names.values() if len(original_names) == len(keys) else names))

    def validate_rule_outputs(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """Return `outputs`, which were computed under differentiation, if they have the types of a plain call."""
        for name, expected in self.forward.output_types.items():
            actual = outputs[name]
            # Foreign code is also traced with float64 inputs, to see whether it accepts them.
            is_float64_trace = jax.enable_x64.value and not self.placement.x64
            if actual.shape != expected.shape or not (
                self.is_host or is_float64_trace or actual.dtype == expected.dtype
            ):
                raise MalformedOutputError(
                    f"{name} is {format_array_type(expected)}, "
                    f"but under differentiation the rule makes it {format_array_type(actual)}."
                )
        return outputs

    # The forward.

    @cached_property
    def forward(self) -> Evaluator:
        if self.is_host:
            return HostEvaluator(self.call, self.sample, self.placement, "forward")
        return TracedEvaluator(self.call, get_types(self.sample), self.placement, "forward")

    def build_forward(self) -> Evaluator:
        """Trace or call the forward now, so that the caller controls where its errors are raised."""
        return self.forward

    @property
    def output_names(self) -> list[str]:
        return list(self.forward.output_types)

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        return [aval.shape for aval in self.forward.output_types.values()]

    @cached_property
    def differentiable_outputs(self) -> list[str]:
        return [name for name, aval in self.forward.output_types.items() if is_inexact(aval.dtype) and aval.size]

    @cached_property
    def cotangent_types(self) -> NamedTypes:
        output_types = self.forward.output_types
        return frozendict({get_cotangent_name(name): output_types[name] for name in self.differentiable_outputs})

    # The derivatives.

    @cached_property
    def no_derivative_reason(self) -> str | None:
        """Why there is no derivative to check, or None if there is one."""
        if not self.differentiated_inputs:
            return "no input is differentiated"
        has_declared_rule = self.function is self.op and ("grad" in self.op.rules or "jvp" in self.op.rules)
        if self.is_host and not has_declared_rule:
            return "the host op has no rule"
        return None if self.differentiable_outputs else "no output is floating"

    @cached_property
    def vjp(self) -> Derivative | None:
        """The reverse-mode derivative, if there is one."""
        needs_declared_rule = self.is_host or self.op.mode == "forward"
        if self.no_derivative_reason or (needs_declared_rule and "grad" not in self.op.rules):
            return None
        rule = partial(compute_host_vjp, self) if self.is_host else self._compute_vjp
        try:
            return self._build_derivative(rule, self.cotangent_types, is_reverse=True)
        except UserCodeError as raised:
            has_only_jvp_rule = "jvp" in self.op.rules and "grad" not in self.op.rules
            if has_only_jvp_rule and not isinstance(raised.error, MalformedOutputError):
                return None  # A forward-mode rule need not be one that JAX can transpose.
            raise

    @cached_property
    def derivatives(self) -> list[Derivative]:
        """Each first derivative to check. JAX derives reverse mode from forward mode, unless both are declared."""
        if self.no_derivative_reason:
            return []
        has_forward_mode = "jvp" in self.op.rules or (self.op.mode == "forward" and not self.is_host)
        if self.vjp and not (has_forward_mode and "grad" in self.op.rules):
            return [self.vjp]
        input_types = self.forward.input_types
        tangent_types = frozendict({get_tangent_name(name): input_types[name] for name in self.differentiated_inputs})
        rule = partial(compute_host_jvp, self) if self.is_host else self._compute_jvp
        jvp = self._build_derivative(rule, tangent_types, is_reverse=False)
        return [self.vjp, jvp] if self.vjp else [jvp]

    @cached_property
    def autodiff_vjp(self) -> Derivative | None:
        """The VJP that JAX derives from the forward when every custom rule is removed, if it can derive one."""
        forward = self.forward
        if not (self.vjp and isinstance(forward, TracedEvaluator) and forward.capabilities.is_promotable):
            return None
        rule = partial(compute_vjp, self.call_without_rules, self.differentiated_inputs, self.differentiable_outputs)
        try:
            return self._build_derivative(rule, self.cotangent_types, is_reverse=True)
        except UserCodeError:  # A `while_loop` has no reverse mode.
            return None

    def call_without_rules(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        forward = self.forward
        assert isinstance(forward, TracedEvaluator)
        inputs = [arrays[name] for name in forward.input_types]
        return dict(zip(forward.output_types, JaxprInterpreter().evaluate_jaxpr(forward.graph.jaxpr, *inputs)))

    @property
    def forward_and_vjp(self) -> list[Evaluator]:
        """The forward, followed by the reverse rule if there is one."""
        return [self.forward, self.vjp.rule] if self.vjp else [self.forward]

    @property
    def vjp_or_forward(self) -> Evaluator:
        """The evaluator that returns the outputs and any gradients in one call."""
        return self.forward_and_vjp[-1]

    def build_evaluators(self) -> list[Evaluator]:
        """Return the forward and each first-order rule. This traces JAX code, and calls NumPy code once."""
        return [self.forward, *(derivative.rule for derivative in self.derivatives)]

    def _build_derivative(self, rule: NamedFunction, seed_types: NamedTypes, is_reverse: bool) -> Derivative:
        evaluator: Evaluator
        if self.is_host:
            sample = self.sample | create_sample_arrays(seed_types)
            evaluator = HostEvaluator(rule, sample, self.placement, "backward")
        else:
            evaluator = TracedEvaluator(rule, self.forward.input_types | seed_types, self.placement, "backward")
        return Derivative(self.forward, evaluator, self.differentiated_inputs, self.differentiable_outputs, is_reverse)

    def _compute_vjp(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        def call_function(inputs: Mapping[str, Any]) -> dict[str, Any]:
            return self.validate_rule_outputs(self.call(inputs))

        return compute_vjp(call_function, self.differentiated_inputs, self.differentiable_outputs, arrays)

    def _compute_jvp(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        function = self.function
        if function is self.op:  # Without its reverse rule, so that the forward rule is traced as it is written.
            function = copy.copy(self.op)
            function.rules = {kind: rule for kind, rule in self.op.rules.items() if kind != "grad"}
        call_function = partial(self.call, function=function)
        results = compute_jvp(call_function, self.differentiated_inputs, self.differentiable_outputs, arrays)
        return self.validate_rule_outputs(results)

    # Evaluation at the highest precision, through the one program that the gradient check compiles anyway.

    def evaluate_outputs(self, arrays: NamedArrays) -> NamedArrays:
        if not (self.vjp and self.vjp.is_promotable):
            return self.forward.evaluate_batch(arrays, Precision.HIGHEST)
        cotangents = fill_arrays(self.cotangent_types, count_rows(arrays), value=0)
        return self.vjp.get_outputs(self.vjp.program(arrays | cotangents))

    def evaluate_outputs_and_gradients(self, arrays: NamedArrays) -> NamedArrays:
        """Return the outputs of a plain call, and the gradients. There must be a `vjp`."""
        assert self.vjp
        results = self.vjp.program(arrays)
        return self.vjp.get_rule_results(results) | self.vjp.get_outputs(results)

    def evaluate_vjp_or_forward(self, arrays: NamedArrays) -> NamedArrays:
        if not self.vjp:
            return self.forward.evaluate_batch(arrays, Precision.HIGHEST)
        return self.vjp.get_rule_results(self.vjp.program(arrays))


def describe_shape_mismatch(actual: BoundFunction, expected: BoundFunction, actual_name: str) -> str | None:
    if actual.output_shapes == expected.output_shapes:
        return None
    actual_types = ", ".join(map(format_array_type, actual.forward.output_types.values()))
    expected_types = ", ".join(map(format_array_type, expected.forward.output_types.values()))
    return f"{actual_name} returns {actual_types}, where the op returns {expected_types}."
