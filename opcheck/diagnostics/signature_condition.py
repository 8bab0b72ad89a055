"""The sizes, static values and dtypes at which a failure occurs.

Each variable is varied alone. A candidate predicate must be true at every failing signature and false at every passing
one. Where the remaining candidates disagree about a declared value, the check is run there.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from opcheck.diagnostics.rerun import CheckRerunner, Outcome
from opcheck.generation.signature import Constant, Signature
from opcheck.generation.space import Choice, Space

_MIN_BLOCK_SIZE = 8
_MAX_BLOCK_SIZE = 1024
_MAX_SCANNED_SIZES = 4 * _MAX_BLOCK_SIZE  # A range can be huge, and these separate any two candidates.
_MAX_SWITCH_OPTIONS = 6
_MAX_VALUE_LENGTH = 40  # Characters of a static value's repr.


class SignatureSearch:
    def __init__(self, rerunner: CheckRerunner, space: Space, failing_choice: Choice) -> None:
        self._rerunner = rerunner
        self._space = space
        self._choice = failing_choice

    def list_switch_conditions(self) -> Iterator[str]:
        """Yield a condition for each static value or dtype that matters."""
        for name, options in self._space.switches.items():
            if name[0] not in "=:" or len(options) > _MAX_SWITCH_OPTIONS:
                continue
            outcomes = [self._run_variant(name, option) for option in options]
            if Outcome.PASSED not in outcomes or Outcome.UNKNOWN in outcomes:
                continue
            signatures = [self._space.build_signature(self._choice | {name: option}) for option in options]
            subject, texts = _describe_difference(signatures)
            failing_texts = [text for text, outcome in zip(texts, outcomes) if outcome is Outcome.REPRODUCED]
            if subject and len(failing_texts) == 1:
                yield f"{subject} == {failing_texts[0]}"
            elif subject:
                yield f"{subject} in ({', '.join(failing_texts)})"

    def list_size_conditions(self) -> Iterator[str]:
        """Yield a condition for each dimension that matters. A relation between two dimensions is yielded for both."""
        for name, options in self._space.dims.items():
            if not name.startswith("_") and len(options) > 1 and (predicate := self._find_size_predicate(name)):
                yield predicate

    def describe_nearest_passing_shape(self) -> str | None:
        """Name a size of one dimension at which the check passes. Size 1 is omitted: most ops are trivial there."""
        for name in self._space.dims:
            size = self._choice[name]
            sizes = [choice[name] for choice in self._list_passing_variants(name) if choice[name] > 1]
            if sizes and not name.startswith("_"):
                nearest_size = min(sizes, key=lambda other: abs(other - size))
                return f"It fails with {name} = {size}. The nearest shape that passes has {name} = {nearest_size}."
        return None

    def _find_size_predicate(self, name: str) -> str | None:
        block_size = self._rerunner.infer_block_size(self._choice, name)
        sizes = [size for size in islice(self._space.dims[name], _MAX_SCANNED_SIZES) if size % block_size == 0]
        variants = [self._choice | {name: size} for size in sizes]
        if not self._list_passing_variants(name):
            # The failure occurs at the smallest size, so a passing size can only be larger: try the best aligned.
            aligned_size = max(sizes, key=lambda size: size & -size, default=1)
            is_aligned = aligned_size % _MIN_BLOCK_SIZE == 0 and self._choice[name] % aligned_size != 0
            if not (is_aligned and self._run_variant(name, aligned_size) is Outcome.PASSED):
                return None
        candidates = self._filter_predicates(name, self._list_size_predicates(name))
        for variant in variants:
            if len({_is_true(candidate, variant) for candidate in candidates}) > 1:
                if self._run_variant(name, variant[name]) is Outcome.UNKNOWN:
                    return None
                candidates = self._filter_predicates(name, candidates)
        return next(iter(candidates), None)

    def _list_size_predicates(self, name: str) -> Iterator[str]:
        """Yield the likeliest first, since it is reported if the declared sizes do not separate it from another."""
        size = self._choice[name]
        block_sizes = [2**power for power in range(_MAX_BLOCK_SIZE.bit_length() - 1, 0, -1)]
        limit = max((choice[name] for choice in self._list_passing_variants(name) if choice[name] < size), default=0)
        for other in self._space.dims:
            if other != name and not other.startswith("_"):
                yield from (operator.join(sorted((name, other))) for operator in (" != ", " == "))
        yield f"{name} > {limit}"
        yield from (f"{name} % {block_size} != 0" for block_size in block_sizes)
        yield f"{name} == {size}"
        yield from (f"{name} % {block_size} == 0" for block_size in block_sizes)
        yield from (f"{name} > {limit} and {name} % {block_size} != 0" for block_size in block_sizes)

    def _filter_predicates(self, name: str, predicates: Iterable[str]) -> list[str]:
        failing, passing = self._list_failing_choices(), self._list_passing_variants(name)
        return [
            predicate
            for predicate in predicates
            if all(_is_true(predicate, choice) for choice in failing)
            if not any(_is_true(predicate, choice) for choice in passing)
        ]

    def _list_failing_choices(self) -> list[Choice]:
        original = dict(self._rerunner.original.evaluation.signature.choice or {})
        return [original, self._choice, *self._rerunner.list_choices(Outcome.REPRODUCED)]

    def _list_passing_variants(self, name: str) -> list[Choice]:
        passing_choices = self._rerunner.list_choices(Outcome.PASSED)
        return [choice for choice in passing_choices if choice == self._choice | {name: choice[name]}]

    def _run_variant(self, name: str, value: Any) -> Outcome:
        variant = self._choice | {name: value}
        if variant in self._list_failing_choices():
            return Outcome.REPRODUCED
        known_outcomes = (outcome for choice, outcome in self._rerunner.choice_outcomes if choice == variant)
        return next(known_outcomes, None) or self._rerunner.run_choice(variant).outcome


def _is_true(predicate: str, choice: Choice) -> bool:
    """A predicate is a Python expression in the names of dimensions, so the reported text is what was tested."""
    return eval(predicate, {}, choice)


def _describe_difference(signatures: Sequence[Signature]) -> tuple[str | None, list[str]]:
    """Return the first static value or dtype in which `signatures` differ, and its text in each of them."""
    for slots in zip(*(signature.slots for signature in signatures)):
        texts = [repr(slot.value) if isinstance(slot, Constant) else slot.dtype.name for slot in slots]
        if len(set(texts)) > 1:
            subject = slots[0].name if isinstance(slots[0], Constant) else f"{slots[0].name}.dtype"
            return subject, [text[:_MAX_VALUE_LENGTH] for text in texts]
    return None, []
