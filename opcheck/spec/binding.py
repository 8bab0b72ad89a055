"""Mapping an op's inputs to its function's parameters."""

import annotationlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import jax.numpy as jnp
import numpy as np

from opcheck.settings import SpecError, validate_choices

VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_VARARGS_SIGNATURE = inspect.Signature([Parameter("args", Parameter.VAR_POSITIONAL)])


@dataclass(frozen=True)
class Binding:
    """The names of an op's inputs in parameter order, and how each is passed."""

    names: tuple[str, ...]
    passed_by_position_count: int  # The remaining inputs are passed by keyword.
    positional_count: int  # The number of inputs that are not keyword-only. A reverse rule returns a gradient for each.

    def call_function(
        self, fn: Callable[..., Any], values: Sequence[Any], *leading_args: Any, **extra_kwargs: Any
    ) -> Any:
        count = self.passed_by_position_count
        kwargs = dict(zip(self.names[count:], values[count:]))
        return fn(*leading_args, *values[:count], **kwargs, **extra_kwargs)


def get_signature(fn: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `fn`, or `(*args)` for a ufunc or a callable that cannot be introspected."""
    if isinstance(fn, np.ufunc | jnp.ufunc):
        return _VARARGS_SIGNATURE
    try:
        # By default annotations are evaluated, which raises a NameError for a name imported under TYPE_CHECKING.
        return inspect.signature(fn, annotation_format=annotationlib.Format.FORWARDREF)
    except TypeError, ValueError:
        return _VARARGS_SIGNATURE


def bind_names(signature: inspect.Signature, input_names: Iterable[str]) -> Binding:
    """Return the binding for named inputs. Names that match no parameter go to `*args`, or else to `**kwargs`."""
    input_names = list(input_names)
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    parameters = {
        name: parameter for name, parameter in signature.parameters.items() if parameter.kind not in VARIADIC_KINDS
    }
    if kinds.isdisjoint(VARIADIC_KINDS):
        validate_choices("parameter", input_names, parameters)
    for name, parameter in parameters.items():
        if parameter.default is Parameter.empty and name not in input_names:
            raise SpecError(f"The parameter {name!r} has no input. The parameters are: {', '.join(parameters)}.")

    positional_parameters = [name for name, parameter in parameters.items() if parameter.kind != Parameter.KEYWORD_ONLY]
    keyword_parameters = [name for name in parameters if name not in positional_parameters]
    variadic_names = [name for name in input_names if name not in parameters]
    if Parameter.VAR_POSITIONAL in kinds:
        positional_parameters += variadic_names
    else:
        keyword_parameters += variadic_names

    positional_inputs = [name for name in positional_parameters if name in input_names]
    keyword_inputs = [name for name in keyword_parameters if name in input_names]
    # After a parameter that keeps its default, the inputs must be passed by keyword.
    omitted_indices = [index for index, name in enumerate(positional_parameters) if name not in input_names]
    passed_by_position_count = min(omitted_indices, default=len(positional_parameters))
    return Binding((*positional_inputs, *keyword_inputs), passed_by_position_count, len(positional_inputs))


def bind_unnamed_arguments(signature: inspect.Signature, argument_count: int) -> Binding:
    """Return the binding for a tuple of arguments. The last ones go to the required keyword-only parameters."""
    required_keywords: list[str] = []
    other_names: list[str] = []
    for name, parameter in signature.parameters.items():
        if parameter.kind == Parameter.KEYWORD_ONLY and parameter.default is Parameter.empty:
            required_keywords.append(name)
        elif parameter.kind == Parameter.VAR_POSITIONAL:
            other_names += [f"{name}[{index}]" for index in range(argument_count)]
        elif parameter.kind != Parameter.VAR_KEYWORD:
            other_names.append(name)

    all_names = other_names + required_keywords
    if argument_count > len(all_names):
        raise SpecError(
            f"An example has {argument_count} arguments, but the function takes only: {', '.join(all_names)}."
        )
    other_count = max(argument_count - len(required_keywords), 0)
    input_names = other_names[:other_count] + required_keywords
    return bind_names(signature, input_names[:argument_count])
