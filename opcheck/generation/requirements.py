"""What the signatures of a run must cover whatever the budget: each static value, dtype and declared size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, product

from opcheck.generation.space import Choice, Space, is_above_one, list_required_sizes


@dataclass(frozen=True, eq=False)
class Requirement:
    space: Space
    label: str  # Names it in an `Inconclusive` finding.
    values: Choice = field(default_factory=dict)  # The variables that must have exactly these values.
    names_above_one: Sequence[str] = ()
    size_name: str | None = None  # The dimension, if this is a size from `dims=`.
    is_waivable: bool = False  # Whether `assume` may exclude it, because the user did not list these sizes.

    def is_met_by(self, choice: Choice) -> bool:
        has_values = all(choice[name] == value for name, value in self.values.items())
        return has_values and all(is_above_one(choice[name]) for name in self.names_above_one)

    def is_covered_by(self, choice: Choice) -> bool:
        """Whether `choice` meets it with the other sizes above 1. At size 1, a wrong rule is often right."""
        if not self.is_met_by(choice):
            return False
        other_names = (name for name in self.space.smallest_above_one if name not in self.values)
        return bool(self.names_above_one) or all(is_above_one(choice[name]) for name in other_names)

    def apply_to(self, choice: Choice) -> Choice:
        """Return `choice` with the fewest changes that meet this requirement."""
        small_names = [name for name in self.names_above_one if not is_above_one(choice[name])]
        return choice | {name: self.space.smallest_above_one[name] for name in small_names} | self.values

    def get_smallest_choice(self) -> Choice:
        return self.apply_to(self.space.simplest)


def list_requirements(space: Space) -> list[Requirement]:
    """The first requirement is any signature. The largest sizes follow, since they are the hardest to combine."""
    sizes = sorted(
        _generate_size_requirements(space),
        key=lambda requirement: space.count_elements(requirement.get_smallest_choice()),
        reverse=True,
    )
    any_signature = Requirement(space, "Any signature", is_waivable=True)
    return [any_signature, *sizes, *_generate_switch_requirements(space), *_generate_pair_requirements(space)]


def _generate_size_requirements(space: Space) -> Iterator[Requirement]:
    for name, sizes in space.op.dims.items():
        is_variadic = name in space.switches
        is_waivable = is_variadic and isinstance(sizes, range)  # The sizes of a `*batch` have no neighbors to move to.
        for size in list_required_sizes(sizes):
            values = _list_activations(space, [name])[0] | {name: (size,) if is_variadic else size}
            yield Requirement(space, f"The size {name}={size}", values, size_name=name, is_waivable=is_waivable)


def _generate_switch_requirements(space: Space) -> Iterator[Requirement]:
    for name, options in space.switches.items():
        if name[0] in "=:|" and len(options) > 1:
            for index in options:
                values = dict(space.conditions[name][0]) | {name: index}
                yield Requirement(space, space.describe_option(name, index), values)


def _generate_pair_requirements(space: Space) -> Iterator[Requirement]:
    names = list(space.smallest_above_one)
    for group in [*combinations(names, 2), *combinations(names, 1)]:
        if activations := _list_activations(space, group):
            is_listed = all(isinstance(space.op.dims.get(name), list) for name in group)
            label = "A signature with " + " and ".join(f"{name} > 1" for name in group)
            yield Requirement(space, label, activations[0], names_above_one=group, is_waivable=not is_listed)


def _list_activations(space: Space, names: Sequence[str]) -> list[Choice]:
    """List the values of switches with which all of `names` size an axis: in a selected alternative, not broadcast."""
    no_broadcasts = {name: False for name in space.switches if name.startswith("#")}
    activations = []
    for condition_lists in product(*(dict.fromkeys(space.conditions[name]) for name in names)):
        conditions = {condition for conditions in condition_lists for condition in conditions}
        if len(dict(conditions)) == len(conditions):  # No union needs two alternatives at once.
            activations.append(no_broadcasts | dict(conditions))
    return activations
