"""Combining requirements into few signatures, since each signature costs several compiles."""

import math
from collections.abc import Sequence

from opcheck.generation.choice_search import find_accepted_choice
from opcheck.generation.requirements import Requirement
from opcheck.generation.signature import fits_host
from opcheck.generation.space import SMALL_SIZES, Choice, Space

MAX_COMBINED_ELEMENTS = 2**18  # Several dimensions are large at once only while the inputs stay below this.
_MAX_SIZE_PRODUCT = 2**20  # Of the large sizes. Small inputs can have an output or a cost of this size.
_MAX_GROWTH = 1.5  # Over the smallest inputs with all sizes above 1, if those already exceed the limits above.


class RequirementPacker:
    def __init__(self, space: Space) -> None:
        self._space = space
        smallest = space.simplest | space.smallest_above_one
        self._bases = (space.typical, smallest)
        element_count = min(map(space.count_elements, self._bases))
        self._max_element_count = max(MAX_COMBINED_ELEMENTS, _MAX_GROWTH * element_count)
        self._base_fits_host = element_count == math.inf or fits_host(element_count)
        self._max_size_product = max(_MAX_SIZE_PRODUCT, self._multiply_large_sizes(smallest))

    def pack_requirements(self, requirements: Sequence[Requirement]) -> Choice | None:
        """Return a choice that meets the first of `requirements`, and covers as many others as fit beside it."""
        first, *others = requirements
        packed, values = [first], first.values
        if (choice := self._complete_choice(values)) is None:
            return find_accepted_choice(first, [first.get_smallest_choice()], self._space.is_feasible)
        for requirement in others:
            if any(values.get(name, value) != value for name, value in requirement.values.items()):
                continue
            candidate = self._complete_choice(values | requirement.values)
            if candidate and all(item.is_covered_by(candidate) for item in (*packed, requirement)):
                choice, values = candidate, values | requirement.values
                packed.append(requirement)
        return choice

    def is_within_budget(self, choice: Choice) -> bool:
        element_count = self._space.count_elements(choice)
        if element_count == math.inf or (self._base_fits_host and not fits_host(element_count)):
            return False  # Combining requirements must not move them to the device, where fewer checks run.
        return element_count <= self._max_element_count and self._multiply_large_sizes(choice) <= self._max_size_product

    def _complete_choice(self, values: Choice) -> Choice | None:
        """Return `values` with every other size above 1, or None if that exceeds the budget."""
        return next(filter(self.is_within_budget, (base | values for base in self._bases)), None)

    def _multiply_large_sizes(self, choice: Choice) -> int:
        return math.prod(choice[name] for name in self._space.dims if choice[name] > SMALL_SIZES[-1])
