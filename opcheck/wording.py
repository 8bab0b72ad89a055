"""Formatting numbers, names, source locations and exceptions for the messages of findings."""

import os
from collections.abc import Callable, Sequence
from typing import Any

_MAX_LISTED_NAMES = 5  # More would bury the rest of the sentence.
_MAX_ERROR_LENGTH = 300  # Characters. JAX's messages can contain a whole jaxpr.


def format_element(name: str, index: Sequence[Any]) -> str:
    """Return `x[1,2]`, or `x` for the empty index of a scalar."""
    return f"{name}[{','.join(map(str, index))}]" if len(index) else name


def format_number(value: Any) -> str:
    """Use nine significant digits, which distinguish any two float32 values."""
    return f"{value:.9g}"


def format_name_list(names: Sequence[str]) -> str:
    """Return `a, b and c`. A long list ends in `and 7 others`."""
    if len(names) > _MAX_LISTED_NAMES:
        shown_count = _MAX_LISTED_NAMES - 1
        names = [*names[:shown_count], f"{len(names) - shown_count} others"]
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def get_function_name(function: Callable[..., Any]) -> str:
    """Return the name of a function, of the function inside a `functools.partial`, or of a callable's class."""
    if name := getattr(function, "__name__", None):
        return name
    wrapped_function = getattr(function, "func", None)
    return getattr(wrapped_function, "__name__", type(function).__name__)


def format_source_location(file: str, line: int) -> str:
    """Return `file:line`, relative to the working directory or to site-packages if `file` is inside either."""
    path = os.path.relpath(file)
    if path.startswith(".."):
        path = file.rpartition("site-packages/")[2]
    return f"{path}:{line}"


def summarize_exception(error: BaseException) -> str:
    """Return the type of `error` and the first sentence of its message, on one line."""
    message = " ".join(str(error).split())
    sentence = message.partition(". ")[0][:_MAX_ERROR_LENGTH]
    return f"{type(error).__name__}: {sentence}".removesuffix(": ")
