"""Calling an op, so that JAX's transforms use its declared rules."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from inspect import Parameter
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from opcheck.array_types import is_array, is_floating
from opcheck.ir.interpreter import get_current_platform
from opcheck.settings import SpecError
from opcheck.spec import rules, shapes
from opcheck.spec.alternatives import select_alternatives
from opcheck.spec.binding import Binding, bind_names
from opcheck.spec.custom_derivatives import FlatRules, build_custom_jvp, build_custom_vjp
from opcheck.spec.host_callbacks import HostCallbacks
from opcheck.spec.inputs import Array, Static

if TYPE_CHECKING:
    from opcheck.spec.op import Op

# An audit sets this hook to intercept each op that a model calls. It returns the function to call instead.
call_interceptor: ContextVar[Callable[[Call], Callable[..., Any]] | None] = ContextVar("observer", default=None)


class Call:
    """One call of an op, as the `FlatRules` of its array leaves. The other leaves keep the values that were passed."""

    def __init__(self, op: Op, binding: Binding, values: Sequence[Any]) -> None:
        self.op = op
        self.binding = binding
        self._implementation = _get_implementation(op)
        self._descriptions = [
            select_alternatives(op.input_descriptions.get(name), value) for name, value in zip(binding.names, values)
        ]
        converted_values = tuple(map(_convert_declared_arrays, self._descriptions, values))
        self._leaves, self._tree = jax.tree.flatten(converted_values)
        self._array_indices = [index for index, leaf in enumerate(self._leaves) if is_array(leaf)]
        self.arrays = [self._leaves[index] for index in self._array_indices]

    def unflatten_inputs(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """Return the op's inputs, with `arrays` substituted for the array leaves."""
        leaves = list(self._leaves)
        for index, array in zip(self._array_indices, arrays):
            leaves[index] = array
        return jax.tree.unflatten(self._tree, leaves)

    def compute_output(self, *arrays: Any) -> Any:
        return self.binding.call_function(self._implementation, self.unflatten_inputs(arrays))

    def compute_output_and_residuals(self, arrays: Sequence[Any], forward: Callable[..., Any]) -> tuple[Any, Any]:
        if "fwd" in self.op.rules:
            return rules.call_fwd_rule(self.op, self.binding, self.unflatten_inputs(arrays))
        return forward(*arrays), None

    def compute_vjp(self, arrays: Sequence[Any], cotangent: Any, output: Any, saved: Any) -> list[Any]:
        leaf_gradients = rules.call_grad_rule(
            self.op, self.binding, self.unflatten_inputs(arrays), cotangent, output, saved
        )
        return [leaf_gradients[index] for index in self._array_indices]

    def compute_jvp(self, arrays: Sequence[Any], tangents: Sequence[Any], output: Any) -> list[Any]:
        leaf_tangents = [None] * len(self._leaves)
        for index, array, tangent in zip(self._array_indices, arrays, tangents):
            if is_floating(array):
                leaf_tangents[index] = tangent
        return rules.call_jvp_rule(self.op, self.binding, self.unflatten_inputs(arrays), leaf_tangents, output)

    def build_differentiable_function(self) -> Callable[..., Any]:
        """Return the op as a JAX function of the array leaves, with the declared rules as its custom derivative."""
        op = self.op
        has_reverse_rule = "grad" in op.rules
        flat_rules: FlatRules = HostCallbacks(self, self._infer_output_type(), has_reverse_rule) if op.host else self
        if "jvp" in op.rules:
            # JAX cannot transpose a callback, so a host op always supplies the transpose.
            return build_custom_jvp(flat_rules, op.display_name, has_transpose=has_reverse_rule or op.host)
        if has_reverse_rule:
            return build_custom_vjp(flat_rules, op.display_name)
        return flat_rules.compute_output

    def _infer_output_type(self) -> Any:
        """Return `op.returns` as a pytree of `jax.ShapeDtypeStruct`, with the sizes and dtypes of this call."""
        op = self.op
        if op.returns is None:
            raise SpecError(
                f"To call the host op {op.display_name} under a JAX transform, "
                'describe its output: returns=floats("n").'
            )
        described_arrays: list[tuple[Array, Any]] = []
        for description, value in zip(self._descriptions, self.unflatten_inputs(self.arrays)):
            leaf_pairs = zip(_list_leaves(description), _list_leaves(value))
            described_arrays += [pair for pair in leaf_pairs if isinstance(pair[0], Array)]
        sizes = shapes.infer_sizes((description.shape, array.shape) for description, array in described_arrays)

        def infer_leaf_type(output: Array) -> jax.ShapeDtypeStruct:
            input_dtypes = (
                array.dtype for description, array in described_arrays if description.dtypes == output.dtypes
            )
            dtype = next(input_dtypes, output.dtypes[0])
            try:
                shape = shapes.resolve_shape(output.shape, sizes)
            except KeyError as error:
                message = f"The dimension {error} in the returns= of {op.display_name} is in none of its inputs."
                raise SpecError(message) from None
            return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))

        return jax.tree.map(infer_leaf_type, op.returns)


def call_op(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    intercept_call = call_interceptor.get()
    if not (op.host or op.rules or (op.surrogate and intercept_call)):
        return _get_implementation(op)(*args, **kwargs)

    arguments = _name_arguments(op, args, kwargs)
    binding = bind_names(op.__signature__, arguments)
    values = [arguments[name] for name in binding.names]
    if op.host and not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        return _get_implementation(op)(*args, **kwargs)

    call = Call(op, binding, values)
    function = intercept_call(call) if intercept_call else call.build_differentiable_function()
    return function(*call.arrays)


def _get_implementation(op: Op) -> Callable[..., Any]:
    return op.impls.get(get_current_platform(), op.fn)


def _list_leaves(tree: Any) -> list[Any]:
    """None counts as a leaf, so that it lines up with the `static(None)` that describes it."""
    return jax.tree.leaves(tree, is_leaf=lambda node: node is None)


def _name_arguments(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments by input name. Described inputs that were omitted get their defaults, for the rules."""
    parameters = op.__signature__.parameters
    descriptions = op.input_descriptions
    arguments = {
        name: parameter.default
        for name, parameter in parameters.items()
        if name in descriptions and parameter.default is not Parameter.empty
    }
    for name, value in op.__signature__.bind(*args, **kwargs).arguments.items():
        match parameters[name].kind:
            case Parameter.VAR_POSITIONAL:
                declared_names = [input_name for input_name in descriptions if input_name not in parameters]
                indexed_names = [f"{name}[{index}]" for index in range(len(value))]
                arguments.update(zip(declared_names or indexed_names, value))
            case Parameter.VAR_KEYWORD:
                arguments.update(value)
            case _:
                arguments[name] = value
    return arguments


def _convert_declared_arrays(description: Any, value: Any) -> Any:
    """Return `value` with Python scalars converted to arrays wherever `description` declares an array."""
    if description is None:
        return value

    def convert_leaf(leaf_description: Any, leaf: Any) -> Any:
        if isinstance(leaf_description, Static) or is_array(leaf) or leaf is None:
            return leaf
        return jnp.asarray(leaf)

    try:
        return jax.tree.map(convert_leaf, description, value)
    except ValueError:  # The function may accept other pytree structures than the declared one.
        return value
