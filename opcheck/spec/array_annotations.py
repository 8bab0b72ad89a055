"""Array descriptions from jaxtyping annotations. They are recognized by attribute, so jaxtyping is not a dependency."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opcheck.settings import SpecError
from opcheck.spec.inputs import FLOAT_DTYPES, INT_DTYPES, Array, bools, floats, ints, keys

# A category such as `Float` is drawn in the first of these that it includes: JAX's default dtypes come first.
_PREFERRED_DTYPES = ("float32", "complex64", "int32", "uint32", "bool", *FLOAT_DTYPES, *INT_DTYPES)
_DTYPE_CATEGORIES = ("Bool", "Complex", "Float", "Inexact", "Int", "Integer", "Num", "Real", "Shaped", "UInt")
_RAW_KEY_LENGTHS = ("2", "4")  # `PRNGKeyArray` includes the uint32 data of threefry and rbg keys.


def is_jaxtyping_array(annotation: Any) -> bool:
    return hasattr(annotation, "dim_str")


def describe_jaxtyping_array(annotation: Any) -> list[Array]:
    """Return one description for each dtype that is drawn for `annotation`."""
    return [_describe_array(annotation.dim_str, dtype_name) for dtype_name in _select_dtype_names(annotation)]


def merge_arrays(arrays: Sequence[Array]) -> list[Array]:
    """Merge the members of a union that differ only in dtype, and drop those that are another encoding of a key."""
    key_shapes = [array.shape for array in arrays if array.kind == "keys"]
    dtypes_by_array: dict[Array, list[Any]] = {}
    for array in arrays:
        if not (_is_raw_key(array) and array.shape[:-1] in key_shapes):
            dtypes_by_array.setdefault(replace(array, dtypes=()), []).extend(array.dtypes)
    return [replace(array, dtypes=tuple(dict.fromkeys(dtypes))) for array, dtypes in dtypes_by_array.items()]


def _is_raw_key(array: Array) -> bool:
    has_key_length = bool(array.shape) and array.shape[-1].expression in _RAW_KEY_LENGTHS
    return array.kind == "ints" and array.dtypes == ("uint32",) and has_key_length


def _select_dtype_names(annotation: Any) -> list[Any]:
    allowed_names = annotation.dtypes if isinstance(annotation.dtypes, tuple | list) else _PREFERRED_DTYPES
    supported_names = [name for name in _PREFERRED_DTYPES if name in allowed_names]
    category = annotation.dtype.__name__
    if category not in _DTYPE_CATEGORIES or not supported_names:
        return list(allowed_names)
    if category == "Inexact" and {"float32", "complex64"} <= set(supported_names):
        return ["float32", "complex64"]  # Complex values are all that distinguishes it from `Float`.
    return supported_names[:1]


def _describe_array(shape: str, dtype_name: Any) -> Array:
    if dtype_name == "prng_key":
        return keys(shape)
    if dtype_name in ("bool", "bool_"):
        return bools(shape)
    if dtype_name in INT_DTYPES:
        return ints(shape, dtype=dtype_name)
    if dtype_name in FLOAT_DTYPES:
        return floats(shape, dtype=dtype_name)
    raise SpecError(f"The dtype {dtype_name} is not supported.")
