"""The values that must be checked whatever the budget: each input's bounds, and each value of `also=`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opcheck.generation.signature import Leaf, Signature

# Inputs take their required values one at a time, since a zero in one can hide a fault in another. A model can have
# hundreds of inputs, which then share this many groups.
_MAX_GROUP_COUNT = 8


@dataclass(frozen=True)
class RequiredPoint:
    """A point at which some inputs have given values, and the others are ordinary."""

    values: frozendict[str, Any]  # By input name.
    is_special: bool  # A value of `also=` fills some elements of the input. A bound fills all of them.


def list_required_points(signature: Signature) -> list[RequiredPoint]:
    leaves = [leaf for leaf in signature.leaves if leaf.size and leaf.description and not leaf.key_impl]
    groups = [leaves[start::_MAX_GROUP_COUNT] for start in range(min(len(leaves), _MAX_GROUP_COUNT))]
    points = [point for group in groups for point in _list_special_points(group)]
    for group in groups:
        points.append(RequiredPoint(frozendict({leaf.name: leaf.low for leaf in group}), is_special=False))
        points.append(RequiredPoint(frozendict({leaf.name: leaf.high for leaf in group}), is_special=False))
    return points


def _list_special_points(leaves: Sequence[Leaf]) -> list[RequiredPoint]:
    points = []
    for index in range(max(len(leaf.special_values) for leaf in leaves)):
        values = {leaf.name: leaf.special_values[index] for leaf in leaves if index < len(leaf.special_values)}
        points.append(RequiredPoint(frozendict(values), is_special=True))
    return points
