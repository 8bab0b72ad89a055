"""Input descriptions from a function's annotations.

Every member of an annotation is drawn, or else a SpecError names it. The exception is a parameter that has a default
and declares neither an array nor a `Literal`, such as `eps: float = 1e-5`: it keeps the default.
"""

import annotationlib
import dataclasses
import enum
import functools
import inspect
import types
import typing
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from inspect import Parameter
from typing import Any

import jax
import numpy as np

from opcheck.settings import SpecError
from opcheck.spec.alternatives import OneOf, list_description_leaves
from opcheck.spec.array_annotations import describe_jaxtyping_array, is_jaxtyping_array, merge_arrays
from opcheck.spec.binding import VARIADIC_KINDS
from opcheck.spec.deferred_imports import Namespace
from opcheck.spec.inputs import Array, Static, bools, floats, ints
from opcheck.spec.type_hints import Scope, TypeNode, is_named_tuple, is_subclass, resolve_annotation

# In a union with arrays, a scalar type is drawn as the rank-0 array that `jax.jit` would turn it into.
_SCALAR_DESCRIPTIONS = {float: floats(), complex: floats(dtype="complex64"), int: ints(), bool: bools()}
_MAPPING_CONSTRUCTORS: dict[Any, type] = {dict: dict, frozendict: frozendict, Mapping: dict, MutableMapping: dict}


def describe_annotated_inputs(fn: Callable[..., Any], signature: inspect.Signature) -> dict[str, Any]:
    """Return a pytree of descriptions for each parameter of `fn` that does not keep its default."""
    scope = Scope(_get_namespace(fn))
    bound_keywords = fn.keywords if isinstance(fn, functools.partial) else {}
    descriptions = {}
    for name, parameter in signature.parameters.items():
        if name in bound_keywords and not _has_inline_declaration(parameter.annotation):
            continue
        node = resolve_annotation(parameter.annotation, scope)
        is_variadic = parameter.kind in VARIADIC_KINDS
        is_optional = is_variadic or parameter.default is not Parameter.empty
        if is_optional and not _must_be_drawn(node, parameter.default):
            continue

        advice = (
            f'Write inputs={{"{name}": floats("n"), ...}}, give examples=, '
            f'or annotate it with jaxtyping, as in {name}: Float[Array, "n"].'
        )
        if parameter.annotation is Parameter.empty:
            raise SpecError(f"Nothing says what values {name} takes. {advice}")
        try:
            if is_variadic:
                raise SpecError("The number of variadic arguments is unknown.")
            descriptions[name] = _describe_type(node)
        except SpecError as error:
            annotation = _format_annotation(parameter.annotation)
            raise SpecError(f"The annotation `{name}: {annotation}` cannot be read. {error} {advice}") from None
    return descriptions


def _get_namespace(fn: Callable[..., Any]) -> Namespace:
    """Return the global variables in which the annotations of `fn` are evaluated."""
    function = inspect.unwrap(fn)
    if isinstance(function, functools.partial):
        return _get_namespace(function.func)
    if hasattr(function, "__globals__"):
        return function.__globals__
    module = inspect.getmodule(function)
    return vars(module) if module else {}


def _has_inline_declaration(annotation: Any) -> bool:
    """Whether a `Literal` or an array is written in `annotation` itself. Only that overrides a partial's keyword."""
    if typing.get_origin(annotation) is typing.Literal or is_jaxtyping_array(annotation):
        return True
    return any(map(_has_inline_declaration, typing.get_args(annotation)))


def _must_be_drawn(node: TypeNode, default: Any) -> bool:
    """Whether passing only `default` would leave out values that `node` declares, or may declare."""
    if default is None and any(map(_is_array_type, node.iterate_nodes())):
        return True  # The code that handles the array would never run.
    return _declares_values(node)


def _declares_values(node: TypeNode) -> bool:
    if node.error or node.origin is typing.Literal or is_jaxtyping_array(node.annotation) or _find_metadata(node):
        return True
    # A dataclass is never constructed here, so a default instance stands for it.
    return not dataclasses.is_dataclass(node.origin) and any(map(_declares_values, node.children))


def _is_array_type(node: TypeNode) -> bool:
    return is_jaxtyping_array(node.annotation) or node.origin in (jax.Array, np.ndarray)


def _find_metadata(node: TypeNode) -> Array | Static | None:
    """Return the description in `Annotated[T, floats(...)]`, which takes precedence over T."""
    metadata = node.annotation.__metadata__ if node.origin is typing.Annotated else ()
    return next((item for item in reversed(metadata) if isinstance(item, Array | Static)), None)


def _list_members(node: TypeNode) -> list[TypeNode]:
    """Flatten nested unions. Any other type is a union of one member."""
    if node.origin in (typing.Union, typing.Annotated) and not _find_metadata(node):
        return [member for child in node.children for member in _list_members(child)]
    return [node]


def _describe_type(node: TypeNode) -> Any:
    """Return the pytree of descriptions for `node`, which is a `OneOf` if its members need different ones."""
    members = _list_members(node)
    has_array = any(is_jaxtyping_array(member.annotation) for member in members)
    scalar_members = [member for member in members if has_array and _is_scalar_type(member)]
    options = [option for member in members if member not in scalar_members for option in _describe_member(member)]

    arrays = [option for option in options if isinstance(option, Array)]
    # `Float[ArrayLike, "..."]` expands to arrays and scalar types, and the rank-0 arrays already cover the latter.
    if not any(all(axis.is_variadic for axis in array.shape) for array in arrays):
        arrays += [_describe_scalar(member) for member in scalar_members]
    containers = [option for option in options if not isinstance(option, Array | Static)]
    statics = [option for option in options if isinstance(option, Static)]

    # Arrays come first, since the simplest signature takes the first alternative and must contain an array.
    containers.sort(key=lambda container: not _contains_array(container))
    alternatives = [*merge_arrays(arrays), *containers]
    if statics:
        alternatives.append(_merge_statics(statics))
    return alternatives[0] if len(alternatives) == 1 else OneOf(tuple(alternatives))


def _contains_array(description: Any) -> bool:
    return any(isinstance(leaf, Array) for leaf in list_description_leaves(description))


def _is_scalar_type(node: TypeNode) -> bool:
    return node.origin in _SCALAR_DESCRIPTIONS or is_subclass(node.origin, np.generic)


def _describe_scalar(node: TypeNode) -> Array:
    if node.origin not in _SCALAR_DESCRIPTIONS:
        raise SpecError(f"{_format_annotation(node.annotation)} is not a jaxtyping array.")
    return _SCALAR_DESCRIPTIONS[node.origin]


def _merge_statics(statics: Sequence[Static]) -> Static:
    if len(statics) == 1:
        return statics[0]
    # The type is part of the key because 1 == True.
    choices = {(type(choice), repr(choice)): choice for static in statics for choice in static.choices}
    return Static(tuple(choices.values()))


def _describe_member(node: TypeNode) -> list[Any]:
    """Return the alternative descriptions of a type that is not a union."""
    origin = node.origin
    text = _format_annotation(node.annotation)
    if node.error:
        raise SpecError(f"{text} cannot be evaluated at run time ({node.error}).")
    if description := _find_metadata(node):
        return [description]
    if is_jaxtyping_array(node.annotation):
        return describe_jaxtyping_array(node.annotation)
    if values := _enumerate_values(node):
        return [Static(values)]
    if typing.is_typeddict(origin):
        return _describe_typed_dict(node)
    if is_named_tuple(origin):
        return [_describe_named_tuple(node)]
    if _is_fixed_length_tuple(node):
        return [tuple(map(_describe_type, node.children))]
    if origin in _MAPPING_CONSTRUCTORS and node.children and (keys := _enumerate_keys(node.children[0])):
        return [_MAPPING_CONSTRUCTORS[origin]({key: _describe_type(node.children[1]) for key in keys})]

    if _is_array_type(node):
        raise SpecError(f"{text} declares no shape.")
    if node.children and not node.field_names:
        raise SpecError(f"{text} has no fixed length or keys, unlike tuple[X, Y], a NamedTuple or a TypedDict.")
    raise SpecError(f"{text} does not specify which values to draw.")


def _enumerate_values(node: TypeNode) -> tuple[Any, ...]:
    """Return all values of a finite type, or `()` for any other type."""
    if node.origin is typing.Literal:
        return typing.get_args(node.annotation)
    if node.origin is types.NoneType:
        return (None,)
    if node.origin is bool:
        return (False, True)
    if is_subclass(node.origin, enum.Enum):
        return tuple(node.origin)
    return ()


def _enumerate_keys(node: TypeNode) -> list[Any]:
    values_by_member = [_enumerate_values(member) for member in _list_members(node)]
    return [key for values in values_by_member for key in values] if all(values_by_member) else []


def _is_fixed_length_tuple(node: TypeNode) -> bool:
    if typing.get_origin(node.annotation) is not tuple or getattr(node.annotation, "__unpacked__", False):
        return False
    return ... not in typing.get_args(node.annotation)


def _describe_named_tuple(node: TypeNode) -> Any:
    defaults = node.origin._field_defaults
    fields = [
        Static((defaults[name],))
        if name in defaults and not _must_be_drawn(child, defaults[name])
        else _describe_type(child)
        for name, child in zip(node.field_names, node.children)
    ]
    return node.origin._make(fields)


def _describe_typed_dict(node: TypeNode) -> list[dict[str, Any]]:
    """Return the dict with all keys, then without each optional key, and then without all of them."""
    fields = dict(zip(node.field_names, node.children))
    optional_keys = [
        key for key, child in fields.items() if child.is_optional_key or key in node.origin.__optional_keys__
    ]
    descriptions = {key: _describe_type(child) for key, child in fields.items()}
    omitted_key_sets = dict.fromkeys([(), *((key,) for key in optional_keys), tuple(optional_keys)])
    return [
        {key: description for key, description in descriptions.items() if key not in omitted_keys}
        for omitted_keys in omitted_key_sets
    ]


def _format_annotation(annotation: Any) -> str:
    if isinstance(annotation, typing.ForwardRef):
        return annotation.evaluate(format=annotationlib.Format.STRING)
    return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
