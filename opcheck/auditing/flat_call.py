"""One call of a custom rule as a function of arrays alone, which can be called again after its trace has ended."""

import inspect
import keyword
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.hijax import HiPrim
from jax.extend import core

from opcheck.array_types import is_array, is_inexact, is_key
from opcheck.auditing.custom_rule import find_user_function
from opcheck.ir import compat_interception
from opcheck.ir.compat_marker import convert_to_weak_type
from opcheck.spec.rules import RESERVED_NAMES

type FlatFunction = Callable[..., list[Any]]


class FlatCall:
    """The arguments of a call, with the arrays taken out. It holds no tracer that is an argument."""

    def __init__(self, custom_function: Any, args: Sequence[Any]) -> None:
        self.custom_function = custom_function
        static_positions = getattr(custom_function, "nondiff_argnums", ())
        self.static_args = {position: args[position] for position in range(len(args)) if position in static_positions}
        self._argument_count = len(args)
        dynamic_args = {position: arg for position, arg in enumerate(args) if position not in static_positions}
        paths_and_leaves, self.tree = jax.tree.flatten_with_path(dynamic_args)
        leaves = [leaf for _, leaf in paths_and_leaves]
        self.static_leaves = {index: leaf for index, leaf in enumerate(leaves) if not _is_dynamic(leaf)}
        self._paths = [path for path, leaf in paths_and_leaves if _is_dynamic(leaf)]

    def select_arrays(self, args: Sequence[Any]) -> list[Any]:
        dynamic_args = [arg for position, arg in enumerate(args) if position not in self.static_args]
        return list(filter(_is_dynamic, jax.tree.leaves(dynamic_args)))

    def build_arguments(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        remaining_arrays = iter(arrays)
        leaves = [
            self.static_leaves[index] if index in self.static_leaves else next(remaining_arrays)
            for index in range(self.tree.num_leaves)
        ]
        args = self.tree.unflatten(leaves) | self.static_args
        return tuple(args[position] for position in range(self._argument_count))

    def __call__(self, *arrays: Any) -> list[Any]:
        output = self.custom_function(*self.build_arguments(arrays))
        return list(filter(_is_dynamic, jax.tree.leaves(output)))

    def list_array_names(self) -> list[str]:
        primal = compat_interception.get_primal(self.custom_function)
        is_filtered = getattr(primal, "__module__", "") == "equinox._ad" and find_user_function(primal) is not primal
        return choose_input_names([self._format_path(path, is_filtered) for path in self._paths])

    def format_static_arguments(self) -> dict[str, str]:
        scalars = {position: arg for position, arg in self.static_args.items() if isinstance(arg, int | float | str)}
        return {self._get_parameter_name(position): repr(value) for position, value in scalars.items()}

    def _format_path(self, path: Sequence[Any], is_filtered: bool) -> str:
        """Equinox's wrappers take `(args, kwargs)` last. That for a VJP takes the first argument separately."""
        position, keys = path[0].key, path[1:]
        if is_filtered and position < self._argument_count - 1:
            position = 0
        elif is_filtered and keys[0].idx == 0:
            position, keys = keys[1].idx + isinstance(self.custom_function, jax.custom_vjp), keys[2:]
        elif is_filtered:
            return jax.tree_util.keystr(tuple(keys[1:]), simple=True, separator="_")
        return self._get_parameter_name(position) + jax.tree_util.keystr(tuple(keys))

    def _get_parameter_name(self, position: int) -> str:
        names = self._list_parameter_names()
        return names[position] if position < len(names) else f"arg{position}"

    def _list_parameter_names(self) -> list[str]:
        primal = find_user_function(compat_interception.get_primal(self.custom_function))
        names = inspect.getargs(primal.__code__).args if primal else []
        return names[1:] if isinstance(self.custom_function, HiPrim) or names[:1] == ["self"] else names


def choose_input_names(paths: Sequence[str]) -> list[str]:
    """Return an identifier for each of `paths`, such as `params_w` for `params['w']`, or else `input_0` and so on."""
    names = [re.sub(r"\W+", "_", path).rstrip("_") for path in paths]

    def is_usable(name: str) -> bool:
        is_reserved = name in RESERVED_NAMES or keyword.iskeyword(name)
        return name.isidentifier() and not is_reserved and names.count(name) == 1

    return [name if is_usable(name) else f"input_{index}" for index, name in enumerate(names)]


def _is_dynamic(leaf: Any) -> bool:
    return isinstance(leaf, float | complex) or (is_array(leaf) and leaf.dtype != jax.dtypes.float0)


def encode_array(array: Any) -> Any:
    """Return `array` in a dtype that NumPy has."""
    return jax.random.key_data(array) if is_key(array) else array


def get_decoder(array: Any) -> Callable[[Any], Any]:
    """Return the inverse of `encode_array`. It also restores a weak type, which decides how dtypes are promoted."""
    if is_key(array):
        implementation = jax.random.key_impl(array)
        return lambda data: jax.random.wrap_key_data(data, impl=implementation)
    return (lambda data: convert_to_weak_type(jnp.asarray(data))) if jax.typeof(array).weak_type else jnp.asarray


def convert_closure(function: FlatFunction, arrays: Sequence[Any], tracers: Sequence[Any]) -> FlatFunction:
    """Return `function` with the `tracers` that it captures as additional, last arguments.

    `jax.closure_convert` reaches only the primal, so the VJP is traced too, while the tracers are still valid.
    """
    input_types = [_get_type(array) for array in arrays]
    wrt_indices = [index for index, aval in enumerate(input_types) if is_inexact(aval.dtype)]
    forward_jaxpr = jax.make_jaxpr(function)(*input_types)
    cotangent_types = [_get_type(aval) for aval in forward_jaxpr.out_avals if is_inexact(aval.dtype)]

    def compute_vjp(inputs: Sequence[Any], cotangents: list[Any]) -> Any:
        _, pull_back = jax.vjp(bind_inputs(function, inputs, wrt_indices), *(inputs[index] for index in wrt_indices))
        return pull_back(cotangents)

    evaluate_forward = _hoist_tracers(forward_jaxpr, tracers)
    evaluate_vjp = _hoist_tracers(jax.make_jaxpr(compute_vjp)(input_types, cotangent_types), tracers)
    input_count = len(arrays)

    @jax.custom_vjp
    def call_converted(*operands: Any) -> list[Any]:
        return evaluate_forward(operands[input_count:], *operands[:input_count])

    def run_backward(operands: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        cotangents = [cotangent for cotangent in cotangents if is_inexact(cotangent.dtype)]
        gradients = dict(zip(wrt_indices, evaluate_vjp(operands[input_count:], *operands[:input_count], *cotangents)))
        return tuple(map(gradients.get, range(len(operands))))

    call_converted.defvjp(lambda *operands: (call_converted(*operands), operands), run_backward)
    return call_converted


def bind_inputs(function: FlatFunction, inputs: Sequence[Any], wrt_indices: Sequence[int]) -> FlatFunction:
    """Return the floating outputs of `function`, as a function of the inputs at `wrt_indices` alone."""

    def call_function(*primals: Any) -> list[Any]:
        replacements = dict(zip(wrt_indices, primals))
        outputs = function(*(replacements.get(index, array) for index, array in enumerate(inputs)))
        return [output for output in outputs if is_inexact(jax.typeof(output).dtype)]

    return call_function


def _get_type(value: Any) -> jax.ShapeDtypeStruct:
    aval = value if isinstance(value, jax.core.ShapedArray) else jax.typeof(value)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _hoist_tracers(jaxpr: Any, tracers: Sequence[Any]) -> FlatFunction:
    """Return a function of the values of `tracers` and of the arguments of `jaxpr`."""
    tracer_indices = {id(tracer): index for index, tracer in enumerate(tracers)}
    constants = [(tracer_indices.get(id(constant)), constant) for constant in jaxpr.consts]
    constants = [(index, constant if index is None else None) for index, constant in constants]
    open_jaxpr = jaxpr.with_consts([None] * len(constants))

    def evaluate_jaxpr(captured: Sequence[Any], *args: Any) -> list[Any]:
        values = [constant if index is None else captured[index] for index, constant in constants]
        return core.jaxpr_as_fun(open_jaxpr.with_consts(values))(*args)

    return evaluate_jaxpr
