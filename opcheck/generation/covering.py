"""Selecting a small set of signatures with high coverage, since each signature costs several compiles.

The requirements are covered first. Beyond them a signature has features, such as "n is odd", "m > n" or "the scale is
broadcast". Hypothesis draws candidates, and a greedy search then changes one variable at a time to add features that
no earlier signature has.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache
from itertools import combinations

from hypothesis import strategies as st

from opcheck.generation.drawing import draw_examples
from opcheck.generation.packing import MAX_COMBINED_ELEMENTS, RequirementPacker
from opcheck.generation.requirements import Requirement, list_requirements
from opcheck.generation.signature import fits_host
from opcheck.generation.space import TILE_EDGES, Choice, Space, list_candidate_sizes, round_up_size
from opcheck.settings import SpecError

DEFAULT_SIGNATURE_COUNT = 12  # Compile time grows in proportion.
MAX_SIGNATURE_COUNT = 32  # Optional signatures exceed the default count only to cover every broadcast and rank.
SPARE_SIGNATURE_COUNT = 16  # These are only traced, which is much cheaper than compiling.
_MAX_PAIRED_DIMENSIONS = 6  # The number of pairwise features is quadratic in this.

_SWITCH_WEIGHT = 100  # A static value or a dtype can select different code, so it outweighs the shape features.
_TILE_EDGE_WEIGHT = 8  # One past a power of two leaves a partial block in a tiled kernel.
_SHAPE_WEIGHT = 4  # Parity, ordering and size 1 expose indexing and broadcasting faults.
_SIZE_WEIGHT = 1  # An untested size only breaks ties.


class CoveringSet:
    """`selected` holds the choices to run, in priority order. The `spare` choices are only traced."""

    def __init__(self, space: Space, seed: int) -> None:
        self.space = space
        self.selected: list[Choice] = []
        self.spare: list[Choice] = []
        self.requirements: dict[int, list[Requirement]] = {}  # By index in `selected`. Other choices are optional.
        self.unmet_requirements: list[str] = []  # Each requirement that no signature can meet, with the reason.
        self._candidate_sizes = {name: list_candidate_sizes(options) for name, options in space.dims.items()}
        self._switches = {name: options for name, options in space.switches.items() if len(options) > 1}
        self._covered_features: set[Hashable] = set()
        self._packer = RequirementPacker(space)
        self._pending = list_requirements(space)

        self._add_required_choices()
        for choice in self._generate_fixed_choices():
            self._add_choice(choice)
        for choice in self._generate_random_choices(seed):
            improved = self._maximize_gain(choice, self._is_within_budget)
            self._add_choice(improved if self._compute_gain(improved) > 0 else choice)
            if len(self.spare) == SPARE_SIGNATURE_COUNT and not self._has_uncovered_switch():
                break
        if not self.selected:
            raise SpecError(
                "No sizes fit these inputs: at every size tried, an axis has a negative length "
                "or an integer range is empty."
            )

    def _add_required_choices(self) -> None:
        """Start with a typical signature and one at a tile edge. Pack the other requirements into few more."""
        space = self.space
        self._cover_requirements(self._pending[:1])
        if space.dims:
            last_name = list(space.dims)[-1]
            last_switches = {name: options[-1] for name, options in self._switches.items() if not name.isidentifier()}
            tile_edge = {last_name: round_up_size(space.dims[last_name], TILE_EDGES[1])}
            choice = space.typical | tile_edge | last_switches
            self._add_choice(choice)
            # It gets every check, which a required signature with the same static values would compile again.
            if choice in self.selected and last_switches:
                self._assign_requirements(choice)
        while self._pending:
            self._cover_requirements(self._pending)

    def _cover_requirements(self, requirements: list[Requirement]) -> None:
        """Select a choice that meets the first of `requirements`, and as many of the others as possible."""
        first = requirements[0]
        choice = self._packer.pack_requirements(requirements)
        self._pending = [requirement for requirement in self._pending if requirement is not first]
        if choice is None:
            if not first.is_waivable:
                self.unmet_requirements.append(f"{first.label}: an axis is negative or an integer range is empty")
            return
        covered = [first, *(requirement for requirement in self._pending if requirement.is_covered_by(choice))]

        def is_allowed(candidate: Choice) -> bool:
            is_small = self._is_within_budget(candidate) and self._packer.is_within_budget(candidate)
            return is_small and all(requirement.is_covered_by(candidate) for requirement in covered)

        if self.selected and is_allowed(choice):
            choice = self._maximize_gain(choice, is_allowed)
        if choice not in self.selected:
            self.selected.append(choice)
        self._covered_features.update(self._compute_feature_weights(choice))
        self.requirements.setdefault(self.selected.index(choice), []).append(first)
        self._assign_requirements(choice)

    def _assign_requirements(self, choice: Choice) -> None:
        """Make `choice`, which is selected, responsible for the pending requirements that it covers."""
        if covered := [requirement for requirement in self._pending if requirement.is_covered_by(choice)]:
            self.requirements.setdefault(self.selected.index(choice), []).extend(covered)
            self._pending = [requirement for requirement in self._pending if not requirement.is_covered_by(choice)]

    def _generate_fixed_choices(self) -> Iterator[Choice]:
        """Yield the choice with all sizes minimal, and one with all sizes equal."""
        minimal = self.space.simplest
        dims = self.space.dims
        yield minimal
        common_size = max([4, *(options[0] for options in dims.values())])
        yield minimal | {name: round_up_size(options, common_size) for name, options in dims.items()}

    def _generate_random_choices(self, seed: int) -> Iterator[Choice]:
        variables = {name: options for name, options in self.space.options.items() if len(options) > 1}
        if not variables:
            return
        option_counts = tuple((name, len(options)) for name, options in variables.items())
        for indices in _draw_option_indices(option_counts, seed):
            yield self.space.simplest | {name: variables[name][index] for name, index in indices.items()}

    def _add_choice(self, choice: Choice) -> None:
        if choice in self.selected or choice in self.spare or not self._is_within_budget(choice):
            return
        covers_new_switch = self._compute_gain(choice) >= _SWITCH_WEIGHT
        max_selected = MAX_SIGNATURE_COUNT if covers_new_switch else DEFAULT_SIGNATURE_COUNT
        if len(self.selected) < max_selected:
            self.selected.append(choice)
        elif len(self.spare) < SPARE_SIGNATURE_COUNT:
            self.spare.append(choice)
        self._covered_features.update(self._compute_feature_weights(choice))

    def _has_uncovered_switch(self) -> bool:
        features = ((name, option) for name, options in self._switches.items() for option in options)
        return not self._covered_features.issuperset(features)

    def _is_within_budget(self, choice: Choice) -> bool:
        space = self.space
        element_count = space.count_elements(choice)
        tile_edge_count = sum(self._is_default_tile_edge(name, choice[name]) for name in space.dims)
        if tile_edge_count > 1 or not fits_host(element_count):  # Only a requirement is worth a larger point.
            return False
        if element_count <= MAX_COMBINED_ELEMENTS:
            return True
        # A declared size must be tested however large it is, but then every other dimension has to be minimal.
        single_size_choices = [space.simplest | {name: choice[name]} for name in space.op.dims if name in space.dims]
        max_element_count = max(map(space.count_elements, [space.simplest, *single_size_choices]))
        return element_count <= max_element_count

    def _is_default_tile_edge(self, name: str, size: int) -> bool:
        return size in TILE_EDGES and name not in self.space.op.dims

    def _maximize_gain(self, choice: Choice, is_allowed: Callable[[Choice], bool]) -> Choice:
        """Set each variable in turn to the option that adds most coverage, among those that `is_allowed` accepts."""
        for name, options in (self._switches | self._candidate_sizes).items():
            candidates = [choice, *(choice | {name: option} for option in options)]
            ranked = sorted(candidates, key=self._compute_gain, reverse=True)
            choice = next(filter(is_allowed, ranked), choice | {name: options[0]})
        return choice

    def _compute_gain(self, choice: Choice) -> int:
        weights = self._compute_feature_weights(choice)
        return sum(weight for feature, weight in weights.items() if feature not in self._covered_features)

    def _compute_feature_weights(self, choice: Choice) -> dict[Hashable, int]:
        weights: dict[Hashable, int] = {}
        dims = self.space.dims
        degenerate_names = [name for name in dims if choice[name] <= 1 < dims[name][-1]]
        # With a size of 1 a switch often has no effect, so such a signature does not count as covering it.
        if not degenerate_names:
            for name in self._switches:
                if self.space.is_active(name, choice):
                    weights[name, choice[name]] = _SWITCH_WEIGHT
        if len(degenerate_names) == 1:
            weights["only degenerate dimension", degenerate_names[0]] = _SHAPE_WEIGHT

        for name, options in dims.items():
            size = choice[name]
            if size in self._candidate_sizes[name] and not self._is_default_tile_edge(name, size):
                is_declared_maximum = size == options[-1] and name in self.space.op.dims
                weights[name, size] = _SHAPE_WEIGHT if is_declared_maximum else _SIZE_WEIGHT
            weights[name, "parity and range", size % 2, size > 4, size > 16] = _SHAPE_WEIGHT
            if size > 1 and (size - 1).bit_count() == 1:
                weights["tile edge", size] = _TILE_EDGE_WEIGHT

        for first, second in combinations(list(dims)[:_MAX_PAIRED_DIMENSIONS], 2):
            if min(choice[first], choice[second]) > 1:
                ordering = (choice[first] > choice[second], choice[first] < choice[second])
                weights[first, second, ordering] = _SHAPE_WEIGHT
        return weights


@lru_cache(maxsize=32)  # The ops of a spec often have the same dimensions.
def _draw_option_indices(option_counts: tuple[tuple[str, int], ...], seed: int) -> list[dict[str, int]]:
    strategy = st.fixed_dictionaries({name: st.integers(0, count - 1) for name, count in option_counts})
    return draw_examples(strategy, seed, MAX_SIGNATURE_COUNT + SPARE_SIGNATURE_COUNT)
