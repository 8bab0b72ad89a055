"""Searching for another signature that meets a requirement, when `assume` or the shapes exclude the planned one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from opcheck.generation.requirements import Requirement
from opcheck.generation.space import SMALL_SIZES, Choice, list_candidate_sizes, round_up_size

_MAX_CANDIDATE_COUNT = 128  # Testing one calls `assume` on several points, and may compile `via`.
_NEIGHBOR_COUNT = 16  # On each side of a size. Any divisor up to this has a multiple among them.


def find_accepted_choice(
    requirement: Requirement, bases: Sequence[Choice], is_accepted: Callable[[Choice], bool]
) -> Choice | None:
    """Return a choice near `bases` that meets `requirement`. A size from a range moves to the nearest accepted one."""
    candidates = islice(_generate_candidates(requirement, bases), _MAX_CANDIDATE_COUNT)
    if choice := next(filter(is_accepted, candidates), None):
        return choice
    name = requirement.size_name
    if name and isinstance(sizes := requirement.space.dims.get(name), range):
        return _find_nearest_size(requirement, name, sizes, bases, is_accepted)
    return None


def _generate_candidates(requirement: Requirement, bases: Sequence[Choice]) -> Iterator[Choice]:
    """Yield `bases`, then the first of them with equal sizes or one variable changed. Any size of 1 comes last."""
    space = requirement.space
    base = bases[0]
    candidates = [*bases, _equalize_sizes(requirement, base)]
    for size in SMALL_SIZES:
        candidates.append(base | {name: round_up_size(options, size) for name, options in space.dims.items()})
    for name, options in space.options.items():
        values = list_candidate_sizes(options) if name in space.dims else options
        candidates += [base | {name: value} for value in values]
    candidates += [space.typical, space.simplest]
    distinct = {tuple(choice.items()): choice for choice in map(requirement.apply_to, candidates)}
    # The stable sort puts the covering candidates first, but the smallest choice stays first if it was asked for.
    first, *others = distinct.values()
    yield first
    yield from sorted(others, key=lambda choice: not requirement.is_covered_by(choice))


def _equalize_sizes(requirement: Requirement, choice: Choice) -> Choice:
    """Set every dimension that can have the required size to that size, for an `assume` such as `m == n`."""
    dims = requirement.space.dims
    if requirement.size_name not in dims:
        return choice
    size = requirement.values[requirement.size_name]
    return choice | {name: size for name, options in dims.items() if size in options}


def _find_nearest_size(
    requirement: Requirement, name: str, sizes: range, bases: Sequence[Choice], is_accepted: Callable[[Choice], bool]
) -> Choice | None:
    def find_choice(index: int) -> Choice | None:
        moved = replace(requirement, values=requirement.values | {name: sizes[index]})
        candidates = map(moved.apply_to, [*bases, _equalize_sizes(moved, bases[0])])
        return next(filter(is_accepted, candidates), None)

    target_index = sizes.index(requirement.values[name])
    rejected_index = target_index
    for index in _list_nearby_indices(sizes, target_index):
        if choice := find_choice(index):
            break
        rejected_index = index
    else:
        return None
    while abs(index - rejected_index) > 1:  # Bisection finds the threshold of an `assume` such as `n <= 100`.
        middle_index = (index + rejected_index) // 2
        if nearer_choice := find_choice(middle_index):
            index, choice = middle_index, nearer_choice
        else:
            rejected_index = middle_index
    return choice


def _list_nearby_indices(sizes: range, target_index: int) -> list[int]:
    """List the indices of the sizes to try, nearest first: neighbors, multiples of round numbers, and small sizes."""
    target = sizes[target_index]
    candidates = {*sizes[max(target_index - _NEIGHBOR_COUNT, 0) : target_index + _NEIGHBOR_COUNT + 1]}
    candidates.update(list_candidate_sizes(sizes))
    for divisor in (*(2**exponent for exponent in range(5, 26)), 100, 1000):
        multiple = target // divisor * divisor
        candidates |= {multiple, multiple + divisor}
    indices = (sizes.index(size) for size in candidates - {target} if size in sizes)
    return sorted(indices, key=lambda index: (abs(index - target_index), index))
