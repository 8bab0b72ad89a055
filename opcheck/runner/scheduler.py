"""Dividing an op's plan into batches: the saved failure, the examples, the required signatures, the optional ones."""

import operator
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import chain, islice

import numpy as np

from opcheck.execution.batch import Batch, Depth
from opcheck.execution.budget import PHASE_SECONDS
from opcheck.execution.device_memory import read_memory_limit
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.large_instance import MemoryLimitError, validate_intermediates
from opcheck.execution.named_arrays import select_rows
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.placement import DevicePlacement, describe_device
from opcheck.findings import Finding
from opcheck.generation.choice_search import find_accepted_choice
from opcheck.generation.plan import MIN_POINT_COUNT, Plan, PointSource
from opcheck.generation.required_points import list_required_points
from opcheck.generation.requirements import Requirement
from opcheck.generation.signature import Points, Signature, describe_host_limit, fits_host
from opcheck.generation.space import Choice
from opcheck.generation.values import BLOCK_SIZE
from opcheck.journal import UserCodeError
from opcheck.runner import cost
from opcheck.runner.branch_coverage import BranchTracker
from opcheck.runner.depth import DepthSelector
from opcheck.runner.device_usage import describe_devices, has_external_kernel
from opcheck.runner.large_signatures import LargeSignatureRunner
from opcheck.runner.run_budget import RunBudget
from opcheck.runner.sampling import REJECTION_REASON, SMALL_BLOCK_SIZE, PointSampler, ValidPoints
from opcheck.runner.statistics import CoverageStatistics

_MAX_TILED_ROWS = 16
_MAX_TILED_ELEMENTS = 2**19
_MAX_BATCH_OUTPUT_ELEMENTS = 2**22  # Bounds the memory of a batch whose outputs are larger than its inputs.
_MAX_PROMOTED_SPARES = 4
_MAX_PREFETCHED = 4  # Signatures that are compiled before their turn. Each holds memory until then.
_PREFETCH_STEP = 2  # Few at a time, since the op may fail before their turn.
_SEARCH_DRAW_COUNT = 24  # For each candidate in the search for a signature that `assume` accepts.
_MAX_SEARCH_BASES = 2  # The signatures that were run, from which that search also starts.
_BRANCH_BATCH_INDEX = 2**31  # Of the first batch of solved points. It is above that of every other batch.

type _Batches = Iterator[BatchEvaluation]


class BatchScheduler:
    def __init__(self, plan: Plan, placement: DevicePlacement, memory_limit_gb: float | None = None) -> None:
        self.plan = plan
        self.placement = placement
        self.budget = RunBudget(plan)
        self.signatures: dict[Hashable, str] = {}  # The text of each signature that was run, by its key.
        self.skipped_signatures: list[str] = []
        self.unmet_requirements = list(plan.unmet_requirements)
        self.rejected_count = 0
        self.has_external_kernel = False
        self.branches = BranchTracker()
        self.large_runners: list[LargeSignatureRunner] = []  # For the signatures that are too large for batches.
        self._limit_bytes = read_memory_limit(placement.target, memory_limit_gb)
        self._examples: list[tuple[OpInstance, ValidPoints]] = []
        self._first_evaluation: BatchEvaluation | None = None  # Of the current signature, which it calibrates.
        self._depths = DepthSelector(plan)
        self._example_sources = [source for source in plan.example_sources if source.fits_host]
        generated_sources = [source for source in plan.generated_sources if source.fits_host]
        self._required_sources = [source for source in generated_sources if source.requirements]
        self._optional_sources = [source for source in generated_sources if not source.requirements]
        self._unstarted_sources = [*self._example_sources, *self._required_sources, *self._optional_sources]
        self._prefetched: dict[PointSource, OpInstance] = {}
        self._started_signatures: list[Signature] = []  # Of the generated sources.
        self._acceptance_by_choice: dict[Hashable, bool] = {}
        self._checked_required_points: set[Hashable] = set()
        self._special_values: dict[str, bool] = {}  # For each value of `also=`, whether it was run.
        self._excluded_draw_count = 0  # At the signatures that have no valid point.

    def schedule_batches(self) -> _Batches:
        """Required batches come before optional signatures, so that nothing that the budget drops can affect them."""
        for source in self.plan.sources:
            if not source.fits_host:  # First, so that a signature that does not fit its device is refused at once.
                self._add_large_runner(self._create_instance(source), source)
        self.budget.restart_clock()
        if self.plan.saved_source:
            yield from self._schedule_saved_failure(self.plan.saved_source)
            self.budget.restart_clock()
        for source in self._example_sources:
            yield from self._schedule_examples(source)
        for source in self._required_sources:
            yield from self._schedule_required_source(source)
        for label, was_run in self._special_values.items():
            if not was_run:
                self.unmet_requirements.append(f"{label}: {REJECTION_REASON} at every point tried")
        for source in self._optional_sources:
            yield from self._schedule_optional_source(source)
        yield from self._schedule_spare_signatures()
        for instance, examples in self._examples:  # Last, so that they cannot affect which points are solved for.
            self.branches.measure_points(instance, examples)
        if not self._started_signatures:
            self.rejected_count += self._excluded_draw_count

    def prefetch_instances(self) -> Iterator[OpInstance]:
        """Yield the instances of the next signatures, each of them once."""
        sources = [source for source in self._unstarted_sources[:_MAX_PREFETCHED] if source not in self._prefetched]
        for source in sources[:_PREFETCH_STEP]:
            instance = self._prefetched[source] = self._create_instance(source)
            if not _has_large_outputs(instance):
                yield instance

    def build_shrinking_batch(
        self, instance: OpInstance, points: Points, repeat_count: int, original: BatchEvaluation
    ) -> BatchEvaluation | None:
        """Return a batch that has the calibration of `original`, with consecutive copies of each valid point."""
        instance.record_signature()
        points, arguments = instance.filter_valid_points(points)
        if not len(points):
            return None
        max_rows = cost.compute_point_budget(PHASE_SECONDS / 2, cost.estimate_seconds_per_point(instance, arguments))
        rows = np.repeat(np.arange(len(points)), repeat_count)[:max_rows]
        batch = Batch(points[rows], select_rows(arguments, rows), (self.plan.seed,), Depth.THOROUGH)
        return BatchEvaluation(instance, batch, original, is_random_sample=False)

    # Each kind of source.

    def _schedule_saved_failure(self, source: PointSource) -> _Batches:
        """The saved point was shrunk, so typical points of its signature come first, to calibrate the checks."""
        sampler = self._create_sampler(source)
        if not (saved := sampler.find_valid_points()) or _has_large_outputs(sampler.instance):
            return
        typical_sampler = PointSampler(sampler.instance, self.plan.create_spare_source(source.signature))
        typical, _ = typical_sampler.draw_points(SMALL_BLOCK_SIZE, min(SMALL_BLOCK_SIZE, self.plan.draw_count))
        for batch_index, block in enumerate(filter(None, [typical and typical[::2], saved])):
            batch = self._build_batch(sampler.instance, block, batch_index, Depth.THOROUGH, is_tiled=block is saved)
            yield self._create_evaluation(sampler.instance, replace(batch, is_replay=True))

    def _schedule_examples(self, source: PointSource) -> _Batches:
        assert source.given_points is not None
        sampler = self._create_sampler(source)
        instance = sampler.instance
        valid = sampler.find_valid_points()
        self.rejected_count += sampler.rejected_count
        for index in np.setdiff1d(source.given_points.indices, valid.points.indices if valid else []):
            self.unmet_requirements.append(f"examples[{index}], with {source.signature}: {REJECTION_REASON}")
        if not valid:
            return
        if _has_large_outputs(instance):
            self._add_large_runner(instance, replace(source, given_points=valid.points))
            return
        self._validate_memory(instance)
        self._examples.append((instance, valid))
        has_new_graph = self._depths.register_graph(instance)
        for batch_index, block in enumerate(valid.split_rows(_get_max_batch_rows(instance))):
            batch = self._build_batch(instance, block, batch_index, Depth.THOROUGH, is_tiled=batch_index == 0)
            yield self._create_evaluation(instance, replace(batch, has_new_graph=has_new_graph))

    def _schedule_required_source(self, source: PointSource) -> _Batches:
        """Run `source`. If it cannot be run, meet each of its requirements with another signature."""
        sampler = self._create_sampler(source)
        if self._is_started(source.signature):
            return
        valid = self._find_valid_points(sampler)
        if valid and not self._describe_excess_size(sampler.instance):
            yield from self._schedule_points(sampler, valid, self._depths.select_thorough(sampler.instance, source))
            return
        is_leading = self._depths.is_always_thorough(source)
        for requirement in source.requirements:
            if any(map(requirement.is_covered_by, self._list_started_choices())):
                continue
            # Arrays that are too large may be due to the other requirements that were packed into this signature.
            choice = self._find_replacement(requirement, source.signature, is_smallest=valid is not None)
            if choice is None:
                if not requirement.is_waivable:
                    self.unmet_requirements.append(f"{requirement.label}: {REJECTION_REASON} at every point tried")
            elif choice not in self._list_started_choices():
                signature = requirement.space.build_signature(choice)
                yield from self._schedule_replacement(replace(source, signature=signature, is_leading=is_leading))
                is_leading = False

    def _schedule_replacement(self, source: PointSource) -> _Batches:
        sampler = self._create_sampler(source)
        valid = sampler.find_valid_points()
        assert valid  # The search accepted a prefix of the same points.
        if _has_large_outputs(sampler.instance):
            self._started_signatures.append(source.signature)
            self._add_large_runner(sampler.instance, source)
        else:
            self._validate_memory(sampler.instance)
            yield from self._schedule_points(sampler, valid, self._depths.select_thorough(sampler.instance, source))

    def _schedule_optional_source(self, source: PointSource) -> _Batches:
        sampler = self._create_sampler(source)
        if not self._is_started(source.signature) and (valid := self._admit_optional_source(sampler)):
            yield from self._schedule_optional_points(sampler, valid)

    def _schedule_spare_signatures(self) -> _Batches:
        """Trace the signatures that are not run, and run those at which the op has new equations after all."""
        plan = self.plan
        promoted_count = 0
        for signature in (*plan.dropped_signatures, *plan.spare_signatures):
            if self._is_started(signature) or not fits_host(signature.size):
                continue
            sampler = self._create_sampler(plan.create_spare_source(signature))
            if not (valid := self._admit_optional_source(sampler, _SEARCH_DRAW_COUNT)):
                continue
            instance = sampler.instance
            batch = self._build_batch(instance, valid[:MIN_POINT_COUNT], 0, Depth.TRACE_ONLY, is_tiled=False)
            yield BatchEvaluation(instance, batch)
            if signature in plan.dropped_signatures:
                self._skip_signature(signature, f"points={plan.draw_count} leaves it no points, so it was only traced")
            may_promote = not plan.has_point_limit and promoted_count < _MAX_PROMOTED_SPARES
            if may_promote and self._depths.has_new_features(instance):
                promoted_count += 1
                yield from self._schedule_optional_points(sampler, valid)

    def _add_large_runner(self, instance: OpInstance, source: PointSource) -> None:
        self.large_runners.append(LargeSignatureRunner(instance, source, self.plan.seed, self._limit_bytes))

    def run_large_signatures(self, check_names: Sequence[str], statistics: CoverageStatistics) -> Finding | None:
        """Call this after the batches, since a fault that they show too can be shrunk and diagnosed there."""
        for runner in self.large_runners:
            signature = runner.source.signature
            self.signatures[signature.key] = (
                f"{signature} on {describe_device(self.placement.target)}, as a large point"
            )
            if finding := runner.run_checks(check_names, statistics):
                return finding
            self.unmet_requirements += runner.unmet_requirements
            self.rejected_count += runner.rejected_count
        return None

    # Whether a signature is run.

    def _create_sampler(self, source: PointSource) -> PointSampler:
        if source in self._unstarted_sources:
            self._unstarted_sources.remove(source)
        instance = self._prefetched.pop(source, None) or self._create_instance(source)
        instance.record_signature()
        return PointSampler(instance, source)

    def _create_instance(self, source: PointSource) -> OpInstance:
        needs_target_run = bool(source.requirements) and not self._depths.is_always_thorough(source)
        return OpInstance(self.plan.op, source.signature, self.placement, needs_target_run)

    def _find_valid_points(self, sampler: PointSampler, max_draw_count: int | None = None) -> ValidPoints | None:
        if not (valid := sampler.find_valid_points(max_draw_count)):
            self._excluded_draw_count += sampler.rejected_count
        return valid

    def _admit_optional_source(self, sampler: PointSampler, max_draw_count: int | None = None) -> ValidPoints | None:
        """Return the first valid points, with the op traced, or else record why the signature is skipped."""
        signature = sampler.source.signature
        if reason := self._get_budget_reason(is_foreign=self.plan.op.host):
            self._skip_signature(signature, reason)
        elif not (valid := self._find_valid_points(sampler, max_draw_count)):
            self._skip_signature(signature, f"{REJECTION_REASON} at every point tried")
        elif reason := self._describe_excess_size(sampler.instance):
            self._skip_signature(signature, reason)
        else:
            self.budget.charge_graphs(sampler.instance)
            return valid
        return None

    def _describe_excess_size(self, instance: OpInstance) -> str | None:
        """Return why a signature whose inputs fit the host cannot be run in batches, or None if it can."""
        if _has_large_outputs(instance):
            return f"it has {describe_host_limit()}"
        try:
            self._validate_memory(instance)
        except MemoryLimitError:
            return "its intermediates exceed the device's memory"
        return None

    def _validate_memory(self, instance: OpInstance) -> None:
        with suppress(UserCodeError):  # A check will raise it again, and report it.
            if not instance.is_host:
                validate_intermediates(instance, self._limit_bytes)

    def _get_budget_reason(self, is_foreign: bool) -> str | None:
        """The budget never drops the first signature that can be run, such as the first of a strategy."""
        return self.budget.get_skip_reason(is_foreign) if self._started_signatures else None

    def _find_replacement(self, requirement: Requirement, signature: Signature, is_smallest: bool) -> Choice | None:
        """Return a choice with valid points that meets `requirement`, which `signature` was planned to meet."""
        space = requirement.space

        def is_accepted(choice: Choice) -> bool:
            key = tuple(choice.items())
            if key not in self._acceptance_by_choice and space.is_within_limit(choice):
                sampler = self._create_sampler(self.plan.create_source(space.build_signature(choice), MIN_POINT_COUNT))
                self._acceptance_by_choice[key] = bool(sampler.find_valid_points(_SEARCH_DRAW_COUNT))
            return self._acceptance_by_choice.get(key, False)

        base = space.simplest if is_smallest else dict(signature.choice or {})
        started_choices = islice(self._list_started_choices(), _MAX_SEARCH_BASES)
        return find_accepted_choice(requirement, [base, *started_choices], is_accepted)

    def _list_started_choices(self) -> list[Choice]:
        return [dict(signature.choice) for signature in self._started_signatures if signature.choice is not None]

    def _is_started(self, signature: Signature) -> bool:
        """Whether `signature` was already run as a replacement."""
        return signature.choice in self._list_started_choices()

    def _skip_signature(self, signature: Signature, reason: str) -> None:
        self.skipped_signatures.append(f"{signature}: {reason}")

    # The batches of one signature.

    def _schedule_optional_points(self, sampler: PointSampler, valid: ValidPoints) -> _Batches:
        instance = sampler.instance
        # Before the deadline is tested, so that the depth of later signatures does not depend on the clock.
        is_thorough = self._depths.select_thorough(instance, sampler.source)
        if cost.has_foreign_code(instance) and (reason := self._get_budget_reason(is_foreign=True)):
            self._skip_signature(instance.signature, reason)
        else:
            yield from self._schedule_points(sampler, valid, is_thorough)

    def _schedule_points(self, sampler: PointSampler, valid: ValidPoints, is_thorough: bool) -> _Batches:
        """Yield the first batch, the other required points, and then as many optional points as the budget allows."""
        instance, source = sampler.instance, sampler.source
        self._started_signatures.append(source.signature)
        if source.requirements:
            self.budget.charge_graphs(instance)
        has_new_graph = is_thorough and self._depths.register_graph(instance)
        max_rows = _get_max_batch_rows(instance)
        point_count = self.budget.allocate_points(instance, valid.arguments, source.point_count)
        if cost.has_foreign_code(instance):  # `point_count` depends on wall time, which the first batch must not.
            first, optional_blocks = sampler.draw_points(min(SMALL_BLOCK_SIZE, max_rows), source.point_count)
        else:
            first, optional_blocks = sampler.draw_points(min(BLOCK_SIZE, max_rows), point_count)
        first = first or valid[: min(MIN_POINT_COUNT, max_rows)]

        def create_evaluation(block: ValidPoints, batch_index: int, is_thorough: bool) -> BatchEvaluation:
            depth = Depth.THOROUGH if is_thorough else Depth.STANDARD
            batch = self._build_batch(instance, block, batch_index, depth, is_tiled=batch_index == 0)
            batch = replace(batch, is_optional=not source.requirements, is_first=batch_index == 0)
            return self._create_evaluation(instance, replace(batch, has_new_graph=has_new_graph))

        batch_index = 0
        drawn_blocks = []
        for block in chain([first], self._draw_required_points(sampler, first)):
            drawn_blocks.append(block)
            for rows in block.split_rows(max_rows):
                yield create_evaluation(rows, batch_index, is_thorough)
                batch_index += 1
                point_count -= len(rows)
        if is_thorough:
            yield from self._schedule_branch_points(sampler, reduce(operator.add, drawn_blocks), max_rows)
        optional_batches = (rows for block in optional_blocks for rows in block.split_rows(max_rows))
        while point_count > 0 and (optional := next(optional_batches, None)):
            yield create_evaluation(optional[:point_count], batch_index, is_thorough)
            batch_index += 1
            point_count -= len(optional)
            is_thorough = False  # Further points would only repeat the costly checks.
        self.rejected_count += sampler.rejected_count

    def _schedule_branch_points(self, sampler: PointSampler, drawn: ValidPoints, max_rows: int) -> _Batches:
        """Yield points in the branches that few of `drawn` take. Like required points, they ignore the budget."""
        instance = sampler.instance
        if sampler.source.given_points is not None:
            self.branches.measure_points(instance, drawn)
            return
        rng = np.random.default_rng([self.plan.seed, instance.signature.digest, _BRANCH_BATCH_INDEX])
        if not (solved := self.branches.solve_points(instance, drawn, rng)):
            return
        for batch_index, block in enumerate(solved.split_rows(max_rows), start=_BRANCH_BATCH_INDEX):
            batch = self._build_batch(instance, block, batch_index, Depth.STANDARD, is_tiled=False)
            yield self._create_evaluation(instance, replace(batch, has_new_graph=False))

    def _draw_required_points(self, sampler: PointSampler, first: ValidPoints) -> Iterator[ValidPoints]:
        """Yield the required points that `first` lacks, unless a signature that differs only in shape has run them."""
        if not sampler.source.requirements:
            return
        signature = sampler.source.signature
        required_points = list_required_points(signature)
        keys = [(signature.variant, point) for point in required_points]
        cases = np.array([case for case, key in enumerate(keys) if key not in self._checked_required_points], int)
        cases_run = set(first.points.indices)
        for block in sampler.draw_required_points(np.setdiff1d(cases, first.points.indices)):
            cases_run.update(block.points.indices)
            yield block
        for case, point in enumerate(required_points):
            if case in cases_run:
                self._checked_required_points.add(keys[case])
            if point.is_special:  # `assume` may rule out a bound, but a value of `also=` was asked for.
                for name, value in point.values.items():
                    label = f"The value {value} of also= for {name}"
                    self._special_values[label] = self._special_values.get(label, False) or case in cases_run

    def _build_batch(
        self, instance: OpInstance, block: ValidPoints, batch_index: int, depth: Depth, is_tiled: bool
    ) -> Batch:
        repeat_count = max(self._count_tiled_rows(instance, block) // len(block), 1) if is_tiled else 1
        if repeat_count > 1:
            block = block[np.tile(np.arange(len(block)), repeat_count)]
        seed = (self.plan.seed, instance.signature.digest, batch_index)
        return Batch(block.points.drop_indices(), block.arguments, seed, depth, repeat_count)

    def _count_tiled_rows(self, instance: OpInstance, block: ValidPoints) -> int:
        element_count = max(instance.signature.size, cost.count_output_elements(instance), 1)
        is_foreign = cost.has_foreign_code(instance)
        point_limit = SMALL_BLOCK_SIZE if is_foreign else self.budget.get_point_limit(instance, block.arguments)
        return min(_MAX_TILED_ROWS, _MAX_TILED_ELEMENTS // element_count, point_limit)

    def _create_evaluation(self, instance: OpInstance, batch: Batch) -> BatchEvaluation:
        self.signatures[instance.signature.key] = f"{instance.signature} on {describe_devices(instance, batch)}"
        self.has_external_kernel |= has_external_kernel(instance)
        if self._first_evaluation and self._first_evaluation.instance is instance:
            return BatchEvaluation(instance, batch, self._first_evaluation)
        self._first_evaluation = BatchEvaluation(instance, batch)
        return self._first_evaluation


def _get_max_batch_rows(instance: OpInstance) -> int:
    return max(_MAX_BATCH_OUTPUT_ELEMENTS // max(cost.count_output_elements(instance), 1), 1)


def _has_large_outputs(instance: OpInstance) -> bool:
    return not fits_host(cost.count_output_elements(instance))
