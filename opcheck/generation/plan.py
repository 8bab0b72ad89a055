"""The points at which an op is checked, and their order."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from hypothesis.errors import HypothesisException
from hypothesis.strategies import SearchStrategy

from opcheck.generation import saved_failures
from opcheck.generation.covering import CoveringSet
from opcheck.generation.drawing import draw_examples
from opcheck.generation.examples import apply_observed_bounds, group_declared_examples, group_examples_by_signature
from opcheck.generation.requirements import Requirement
from opcheck.generation.signature import IndexedPoints, Points, Signature, describe_host_limit, fits_host
from opcheck.generation.space import Space
from opcheck.generation.values import ORDINARY_CASE, generate_blocks
from opcheck.settings import SpecError
from opcheck.spec.op import Op

DEFAULT_POINT_COUNT = 512  # Over all signatures, unless `points=` is given.
FULL_CHECK_SIGNATURE_COUNT = 2  # This many leading signatures also get the checks that need additional compiles.
MIN_POINT_COUNT = 4  # For a signature that is run, whatever the budget.
_DEFAULT_POINTS_PER_SIGNATURE = 96  # Half are ordinary. The rest hold the 32 fixed recipes and some random ones.
_FULL_CHECK_POINT_COUNT = 256  # The leading signatures get more points, to amortize the compiles.
_MIN_POINTS_PER_COMPILE = 8  # Fewer points do not justify compiling an optional signature.
_MAX_STRATEGY_SIGNATURES = 12  # A strategy can give every draw its own signature. As many again are kept as spares.
_MAX_RANKED_SIZE = 16  # Above this element count, a strategy's signatures are ranked by point count alone.
_DEFAULT_FIRST_BLOCK_SIZE = 64


@dataclass(frozen=True, eq=False)
class PointSource:
    """The points of one signature. `point_count` of them are planned, and the required ones are run in any case."""

    signature: Signature
    point_count: int
    seed: tuple[int, ...] = ()
    given_points: IndexedPoints | None = None  # None if the points are generated from descriptions.
    requirements: Sequence[Requirement] = ()  # Those that this signature was selected for.
    is_leading: bool = False  # Whether it is among the first `FULL_CHECK_SIGNATURE_COUNT` generated signatures.

    @classmethod
    def from_points(cls, points: Points) -> PointSource:
        if not isinstance(points, IndexedPoints):
            points = IndexedPoints(points.signature, points.parameters, np.full(len(points), ORDINARY_CASE))
        return cls(points.signature, len(points), given_points=points)

    @property
    def fits_host(self) -> bool:
        return fits_host(self.signature.size)

    def generate_indexed_blocks(self, first_block_size: int) -> Iterator[IndexedPoints]:
        if not self.fits_host:
            raise SpecError(
                f"{self.signature} has {describe_host_limit()}. "
                "Only `opcheck run` and `opcheck.check` accept that. Declare smaller sizes."
            )
        if self.given_points is not None:
            return iter([self.given_points])
        return generate_blocks(self.signature, self.seed, first_block_size)

    def generate_blocks(self, first_block_size: int = _DEFAULT_FIRST_BLOCK_SIZE) -> Iterator[Points]:
        return (block.drop_indices() for block in self.generate_indexed_blocks(first_block_size))

    def generate_first_points(self, count: int) -> Points:
        return next(self.generate_blocks(count))[:count]


class Plan:
    """`points` caps the optional points, or is None for the default. With `draws=False` only the examples are used."""

    def __init__(self, op: Op, seed: int, points: int | None, saved_at: Path | None = None, draws: bool = True) -> None:
        self.op = op
        self.seed = seed
        self.space = Space(op) if op.input_descriptions and draws else None
        self.draw_count = points or DEFAULT_POINT_COUNT
        self.has_point_limit = points is not None
        self.strategy_draws: list[Points] = []  # The draws of the op's Hypothesis strategy, grouped by signature.
        self.example_sources = [PointSource.from_points(group) for group in group_declared_examples(op)]
        self.generated_sources: list[PointSource] = []
        self.dropped_signatures: list[Signature] = []  # Optional ones for which `points` is too small. Only traced.
        self.spare_signatures: list[Signature] = []  # Only traced, unless the trace shows a new code path.
        self.unmet_requirements: list[str] = []

        if self.space:
            self._plan_described_inputs(self.space, points)
        elif isinstance(op.inputs, SearchStrategy) and draws:
            self._plan_strategy_inputs()
        for index, source in enumerate(self.generated_sources[:FULL_CHECK_SIGNATURE_COUNT]):
            self.generated_sources[index] = replace(source, is_leading=True)

        self.saved_source: PointSource | None = None
        if saved_at and self.generated_sources:
            failure = saved_failures.load_failure(saved_at, self._list_candidates)
            self.saved_source = PointSource.from_points(failure) if failure else None

    @property
    def explicit_sources(self) -> list[PointSource]:
        return [self.saved_source, *self.example_sources] if self.saved_source else self.example_sources

    @property
    def sources(self) -> list[PointSource]:
        """The saved failure, the op's examples, and the generated points."""
        return self.explicit_sources + self.generated_sources

    def create_source(self, signature: Signature, count: int, stream: int = 0) -> PointSource:
        """Return a source of `count` points from the signature's independent random stream number `stream`."""
        return PointSource(signature, count, (self.seed, stream))

    def create_spare_source(self, signature: Signature) -> PointSource:
        """Return the source for a signature that is not among `generated_sources`."""
        if self.space:
            return self.create_source(signature, _DEFAULT_POINTS_PER_SIGNATURE)
        group = next(group for group in self.strategy_draws if group.signature is signature)
        return self._create_strategy_source(group)

    def _plan_described_inputs(self, space: Space, requested_count: int | None) -> None:
        covering = CoveringSet(space, self.seed)
        self.unmet_requirements = covering.unmet_requirements
        signatures = [space.build_signature(choice) for choice in covering.selected]
        if requested_count:
            total_count = max(requested_count - len(self.op.examples), 0)
        else:
            total_count = max(DEFAULT_POINT_COUNT, _DEFAULT_POINTS_PER_SIGNATURE * len(signatures))
        optional_count = max(math.ceil(total_count / _MIN_POINTS_PER_COMPILE) - len(covering.requirements), 0)
        optional_indices = [index for index in range(len(signatures)) if index not in covering.requirements]
        indices = sorted([*covering.requirements, *optional_indices[:optional_count]])
        self.dropped_signatures = [signatures[index] for index in optional_indices[optional_count:]]
        self.spare_signatures = [space.build_signature(choice) for choice in covering.spare]

        for position, index in enumerate(indices):
            count, remainder = divmod(total_count, len(indices))
            if position < remainder:
                count += 1
            if position < FULL_CHECK_SIGNATURE_COUNT and not requested_count:
                count = max(count, _FULL_CHECK_POINT_COUNT)
            source = self.create_source(signatures[index], max(count, MIN_POINT_COUNT))
            self.generated_sources.append(replace(source, requirements=covering.requirements.get(index, ())))

    def _plan_strategy_inputs(self) -> None:
        try:
            groups = group_examples_by_signature(self.op, draw_examples(self.op.inputs, self.seed, self.draw_count))
        except HypothesisException as error:
            raise SpecError(f"The strategy gives no examples: {error}") from None
        self.strategy_draws = apply_observed_bounds(groups, groups)
        ranked = sorted(self.strategy_draws, key=_compute_priority, reverse=True)
        self.spare_signatures = [
            group.signature for group in ranked[_MAX_STRATEGY_SIGNATURES : 2 * _MAX_STRATEGY_SIGNATURES]
        ]
        self.generated_sources = [self._create_strategy_source(group) for group in ranked[:_MAX_STRATEGY_SIGNATURES]]

    def _create_strategy_source(self, group: Points) -> PointSource:
        """Shuffle `group`. Hypothesis draws its simplest values first, and the first batch must be typical."""
        rng = np.random.default_rng([group.signature.digest, self.seed])
        return PointSource.from_points(group[rng.permutation(len(group))])

    def _list_candidates(self, choice: dict[str, Any] | None) -> list[Signature]:
        """Return the signatures that a failure saved with `choice` could belong to."""
        if not self.space:
            return [group.signature for group in self.strategy_draws]
        if choice is None or not (self.space.is_valid_choice(choice) and self.space.is_within_limit(choice)):
            return []
        return [self.space.build_signature(choice)]


def _compute_priority(group: Points) -> int:
    """Hypothesis draws empty and one-element arrays most often, and those expose the fewest faults."""
    return len(group) * min(group.signature.size, _MAX_RANKED_SIZE)
