"""Formatting arrays: abbreviated for reports, and exact for pasting into a spec."""

from typing import Any

import numpy as np

_MAX_DISPLAYED_ELEMENTS = 36  # A 6x6 matrix is still readable in a report.
_MAX_REPEATED_ELEMENTS = 4  # For a larger constant array, `np.full` is the shorter expression.


def format_array(array: np.ndarray) -> str:
    """Return `array` on one line. A large array is abbreviated, and followed by its shape."""
    text = np.array2string(
        array, separator=", ", threshold=_MAX_DISPLAYED_ELEMENTS, edgeitems=2, formatter={"all": _format_scalar}
    )
    text = " ".join(text.split())
    return f"{text} (shape {array.shape})" if array.size > _MAX_DISPLAYED_ELEMENTS else text


def format_array_literal(array: np.ndarray, module: str) -> str:
    """Return a Python expression that evaluates to `array`. `module` is an expression for NumPy or `jax.numpy`."""
    dtype = repr(array.dtype.name)
    if array.size == 0:
        return f"{module}.zeros({array.shape}, {dtype})"
    first_element = np.asarray(array.flat[0])
    is_constant = array.tobytes() == first_element.tobytes() * array.size  # `==` would equate 0.0 and -0.0.
    if array.size > _MAX_REPEATED_ELEMENTS and is_constant:
        return f"{module}.full({array.shape}, {_format_nested_list(first_element)}, {dtype})"
    return f"{module}.array({_format_nested_list(array)}, {dtype})"


def _format_nested_list(array: np.ndarray) -> str:
    if array.ndim:
        rows = [_format_nested_list(array[i, ...]) for i in range(len(array))]
        return f"[{', '.join(rows)}]"
    if array.dtype.kind == "c":
        return f"complex({_format_nested_list(array.real)}, {_format_nested_list(array.imag)})"
    text = _format_scalar(array[()])
    return f"float({text!r})" if text in ("inf", "-inf", "nan") else text


def _format_scalar(value: Any) -> str:
    return str(np.float32(value) if value.dtype.name == "bfloat16" else value)
