"""Resolving an annotation to a tree of types that contains no aliases, type variables or forward references."""

import annotationlib
import dataclasses
import sys
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opcheck.spec.deferred_imports import Namespace, import_type_checking_names

_QUALIFIERS = (typing.Final, typing.ReadOnly, typing.Required, typing.NotRequired)


@dataclass(frozen=True, eq=False)
class TypeNode:
    annotation: Any
    origin: Any = None  # The class or special form without its subscript, such as `tuple`, `Literal` or `Union`.
    children: tuple[TypeNode, ...] = ()  # The members of a union, the fields of a class, or the type arguments.
    field_names: tuple[str, ...] = ()  # One for each child of a TypedDict, a NamedTuple or a dataclass.
    is_optional_key: bool = False  # Set for a TypedDict field that is marked `NotRequired`.
    error: str | None = None  # Why the annotation cannot be evaluated.

    def iterate_nodes(self) -> Iterator[TypeNode]:
        yield self
        for child in self.children:
            yield from child.iterate_nodes()


@dataclass(frozen=True)
class Scope:
    """The context in which an annotation is resolved."""

    namespace: Namespace
    type_arguments: Mapping[Any, TypeNode] = field(default_factory=dict)  # By type variable.
    enclosing_definitions: tuple[Any, ...] = ()  # The aliases and classes being expanded, to detect recursion.


def resolve_annotation(annotation: Any, scope: Scope) -> TypeNode:
    """Return the tree for `annotation`. A part that cannot be evaluated becomes a node with an `error`."""
    try:
        return _expand_annotation(annotation, scope)
    except Exception as error:  # Evaluating an annotation runs the user's code.
        return TypeNode(annotation, error=f"{type(error).__name__}: {error}")


def is_named_tuple(origin: Any) -> bool:
    return is_subclass(origin, tuple) and hasattr(origin, "_fields")


def is_subclass(origin: Any, base: Any) -> bool:
    return isinstance(origin, type) and issubclass(origin, base)


def _expand_annotation(annotation: Any, scope: Scope) -> TypeNode:
    origin = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if annotation is None:
        return TypeNode(None, types.NoneType)
    if isinstance(annotation, str | typing.ForwardRef):
        return resolve_annotation(_evaluate_forward_reference(annotation, scope), scope)
    if isinstance(annotation, typing.TypeVar):
        return _resolve_type_variable(annotation, scope)
    if isinstance(annotation, typing.NewType):
        return resolve_annotation(annotation.__supertype__, scope)
    if origin in _QUALIFIERS and arguments:
        node = resolve_annotation(arguments[0], scope)
        return replace(node, is_optional_key=True) if origin is typing.NotRequired else node
    if origin is typing.Annotated:
        return TypeNode(annotation, origin, _resolve_all(arguments[:1], scope))
    if origin in (typing.Union, types.UnionType):
        return TypeNode(annotation, typing.Union, _resolve_all(arguments, scope))
    if isinstance(origin, typing.TypeAliasType) or _has_fields(origin):
        return _expand_definition(annotation, origin, scope)
    if hasattr(annotation, "leaftype"):  # jaxtyping's `PyTree[leaftype]`.
        return TypeNode(annotation, origin, _resolve_all([annotation.leaftype], scope))
    if is_subclass(origin, Iterable) and not is_subclass(origin, np.ndarray):
        return TypeNode(annotation, origin, _resolve_all(arguments, scope))
    # The arguments of other generics, such as `Callable`, are not the types of values that the input contains.
    return TypeNode(annotation, origin)


def _resolve_all(annotations: Iterable[Any], scope: Scope) -> tuple[TypeNode, ...]:
    return tuple(resolve_annotation(annotation, scope) for annotation in annotations)


def _has_fields(origin: Any) -> bool:
    return typing.is_typeddict(origin) or is_named_tuple(origin) or dataclasses.is_dataclass(origin)


def _evaluate_forward_reference(reference: str | typing.ForwardRef, scope: Scope) -> Any:
    if isinstance(reference, str):
        reference = typing.ForwardRef(reference)
    # A TypedDict can inherit a field from another module, which the reference then names.
    module = sys.modules.get(reference.__forward_module__ or "")
    namespace = vars(module) if module else scope.namespace
    local_names = {variable.__name__: variable for variable in scope.type_arguments}
    try:
        return typing.evaluate_forward_ref(reference, globals=namespace, locals=local_names)
    except NameError:
        local_names |= import_type_checking_names(namespace)
        return typing.evaluate_forward_ref(reference, globals=namespace, locals=local_names)


def _resolve_type_variable(variable: typing.TypeVar, scope: Scope) -> TypeNode:
    if variable in scope.type_arguments:
        return scope.type_arguments[variable]
    if variable.__constraints__:
        return TypeNode(variable, typing.Union, _resolve_all(variable.__constraints__, scope))
    if variable.__bound__ is not None:
        return resolve_annotation(variable.__bound__, scope)
    return TypeNode(variable)


def _expand_definition(annotation: Any, definition: Any, scope: Scope) -> TypeNode:
    """Expand a `type` alias, or a class with fields, in the module that defines it."""
    if definition in scope.enclosing_definitions:  # A recursive type has no fixed structure.
        return TypeNode(annotation)
    variables = getattr(definition, "__parameters__", ())
    if any(isinstance(variable, typing.TypeVarTuple) for variable in variables):
        return TypeNode(annotation, error="variadic type parameters are not supported")

    module = sys.modules.get(definition.__module__)
    type_arguments = dict(zip(variables, _resolve_all(typing.get_args(annotation), scope)))
    inner_scope = Scope(
        vars(module) if module else scope.namespace, type_arguments, (*scope.enclosing_definitions, definition)
    )
    for variable in variables[len(type_arguments) :]:
        default = variable.__default__ if variable.has_default() else variable
        type_arguments[variable] = resolve_annotation(default, inner_scope)

    if isinstance(definition, typing.TypeAliasType):
        return resolve_annotation(_evaluate_alias(definition), inner_scope)
    fields = _get_field_annotations(definition)
    return TypeNode(annotation, definition, _resolve_all(fields.values(), inner_scope), tuple(fields))


def _evaluate_alias(alias: typing.TypeAliasType) -> Any:
    try:
        return alias.__value__
    except NameError:  # The source text may still resolve with the names that are imported under TYPE_CHECKING.
        return annotationlib.call_evaluate_function(alias.evaluate_value, annotationlib.Format.STRING)


def _get_field_annotations(cls: type) -> dict[str, Any]:
    annotations: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        annotations |= annotationlib.get_annotations(base, format=annotationlib.Format.FORWARDREF)
    if is_named_tuple(cls):
        return {name: annotations.get(name, Any) for name in cls._fields}  # type: ignore[attr-defined]
    return annotations
