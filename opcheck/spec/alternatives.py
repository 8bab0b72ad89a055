"""Descriptions of union types, whose members can differ in shape, dtype and pytree structure."""

from dataclasses import dataclass
from numbers import Number
from typing import Any

import jax
import numpy as np

from opcheck.array_types import is_array, is_key
from opcheck.spec import shapes
from opcheck.spec.inputs import Array, Static


@dataclass(frozen=True, eq=False)
class OneOf:
    """A pytree leaf that stands for any one of `alternatives`, each of which is a pytree of descriptions."""

    alternatives: tuple[Any, ...]


def list_description_leaves(description: Any) -> list[Any]:
    """Return the leaves of `description`, including those of every alternative."""
    leaves = []
    for leaf in jax.tree.leaves(description):
        leaves += list_description_leaves(leaf.alternatives) if isinstance(leaf, OneOf) else [leaf]
    return leaves


def select_alternatives(description: Any, value: Any) -> Any:
    """Return `description` with each `OneOf` replaced by the alternative that best matches that part of `value`."""
    leaves, tree = jax.tree.flatten(description)
    if not any(isinstance(leaf, OneOf) for leaf in leaves):
        return description
    try:
        subtrees = tree.flatten_up_to(value)
    except ValueError:  # The caller detects the mismatch in the result.
        subtrees = [None] * len(leaves)
    return tree.unflatten([_select_alternative(leaf, subtree) for leaf, subtree in zip(leaves, subtrees)])


def _select_alternative(leaf: Any, value: Any) -> Any:
    if not isinstance(leaf, OneOf):
        return leaf
    candidates = [select_alternatives(alternative, value) for alternative in leaf.alternatives]
    return min(candidates, key=lambda candidate: _count_mismatches(candidate, value))


def _count_mismatches(description: Any, value: Any) -> tuple[float, int]:
    """Return how many leaves of `value` are the wrong kind of object, and how many have a wrong shape or value."""
    leaves, tree = jax.tree.flatten(description)
    try:
        pairs = list(zip(leaves, tree.flatten_up_to(value)))
    except ValueError:
        return np.inf, 0
    incompatible_count = sum(not _is_compatible(leaf, subtree) for leaf, subtree in pairs)
    non_instance_count = sum(not _is_instance(leaf, subtree) for leaf, subtree in pairs)
    return incompatible_count, non_instance_count


def _is_compatible(leaf: Array | Static, value: Any) -> bool:
    if isinstance(leaf, Static):
        return _is_instance(leaf, value) or isinstance(value, str | None)
    return is_array(value) or isinstance(value, Number)


def _is_instance(leaf: Array | Static, value: Any) -> bool:
    if isinstance(leaf, Static):
        return any(type(choice) is type(value) and choice == value for choice in leaf.choices)
    if not _is_compatible(leaf, value) or is_key(value) != (leaf.kind == "keys"):
        return False
    dtype = value.dtype if is_array(value) else jax.dtypes.result_type(value)
    has_dtype = is_key(value) or dtype in leaf.dtypes
    return has_dtype and shapes.is_matching_shape(leaf.shape, np.shape(value), {})
