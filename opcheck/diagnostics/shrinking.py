"""Shrinking a failure to small shapes and simple values."""

import math
from collections.abc import Sequence
from typing import Any

from opcheck.checks.details import Bias, WrongDerivative
from opcheck.checks.result import Counterexample
from opcheck.diagnostics.fresh_points import draw_ordinary_points
from opcheck.diagnostics.rerun import SINGLE_POINT_REPEATS, CheckRerunner, Outcome, Rerun
from opcheck.diagnostics.simplification import crop_point, generate_simpler_points
from opcheck.generation.drawing import search_counterexample
from opcheck.generation.examples import apply_observed_bounds, group_examples_by_signature
from opcheck.generation.signature import Points, Signature
from opcheck.generation.space import Choice, Space

_LINEAR_SCAN_COUNT = 5  # The smallest sizes are tried in order, since a fault at 5 may not occur at 4 or 8.
_MAX_SIMPLIFIED_ELEMENTS = 2**12  # Simple values do not make a larger input readable.
_MIN_VALUE_BATCH_SIZE = 16  # Few candidate values are repeated, so that each meets several cotangents and tangents.
_SMOOTH_POINT_COUNT = 16  # The ordinary points that are tried in place of a failure at a kink.


class Shrinker:
    def __init__(self, rerunner: CheckRerunner) -> None:
        self.history = [rerunner.original]  # The failure after each successful step, the simplest last.
        self._rerunner = rerunner
        self._only_smooth = False

    @property
    def simplest_failure(self) -> Counterexample:
        return self.history[-1]

    @property
    def _simplest_signature(self) -> Signature:
        return self.simplest_failure.evaluation.signature

    @property
    def _simplest_choice(self) -> Choice:
        return dict(self._simplest_signature.choice or {})

    def shrink_failure(self) -> None:
        """Append ever simpler failures to `history`. A failure at one of the user's examples is left as it is."""
        plan = self._rerunner.plan
        if plan.space and self._simplest_signature.choice is not None:
            self._only_smooth = self._find_smooth_failure()
            self._shrink_shapes(plan.space)
            self._rerunner.start_phase()
            self._shrink_values()
        elif plan.strategy_draws:  # The inputs come from a Hypothesis strategy, so Hypothesis shrinks them.
            self._only_smooth = self._find_smooth_failure()
            search_counterexample(plan.op.inputs, plan.seed, plan.draw_count, self._try_example)

    def _find_smooth_failure(self) -> bool:
        """Return whether a derivative is wrong where the op is smooth. At a kink it would look like a false alarm."""
        failure, signature = self.simplest_failure, self._simplest_signature
        if not isinstance(failure.details, WrongDerivative):
            return False
        if not self._rerunner.is_affordable(signature) or self._rerunner.select_smooth_points(get_point(failure)):
            return True
        if signature.choice is None:
            return False
        points = draw_ordinary_points(signature, failure.evaluation.batch.create_rng("smooth"), _SMOOTH_POINT_COUNT)
        if smooth_failure := self._rerunner.run_points(points, only_smooth=True).failure:
            self.history = [smooth_failure]
        return bool(smooth_failure)

    def _shrink_shapes(self, space: Space) -> None:
        if self._simplest_choice == space.simplest or self._try_choice(space, space.simplest) is Outcome.REPRODUCED:
            return
        # Start with the dimension that is furthest from its simplest option.
        for name in sorted(space.options, key=lambda name: len(self._list_simpler_options(space, name)), reverse=True):
            self._shrink_dimension(space, name)

    def _list_simpler_options(self, space: Space, name: str) -> Sequence[Any]:
        options = space.options[name]
        return options[: options.index(self._simplest_choice[name])]

    def _shrink_dimension(self, space: Space, name: str) -> None:
        """A kernel may accept only multiples of its block size, which is inferred from the sizes that it rejects."""
        self._search_options(space, name, self._list_simpler_options(space, name))
        choice, block_size = self._simplest_choice, 1
        while name in space.dims and block_size < (block_size := self._rerunner.infer_block_size(choice, name)):
            multiples = range(block_size, self._simplest_choice[name], block_size)
            options = [option for option in multiples if option in space.options[name]]
            self._search_options(space, name, options, stops_if_rejected=True)

    def _search_options(self, space: Space, name: str, options: Sequence[Any], stops_if_rejected: bool = False) -> None:
        """Search for the first of `options` that reproduces the failure."""
        low, high = 0, len(options)
        while low < high:
            index = low if low < _LINEAR_SCAN_COUNT else math.isqrt(low * (high - 1))  # Small sizes are cheaper.
            outcome = self._try_choice(space, self._simplest_choice | {name: options[index]})
            if outcome is Outcome.REJECTED and stops_if_rejected:
                return
            if outcome is Outcome.REPRODUCED:
                high = index
            else:
                low = index + 1

    def _shrink_values(self) -> None:
        failure, size = self.simplest_failure, self._simplest_signature.size
        if failure.row is None or size > _MAX_SIMPLIFIED_ELEMENTS or isinstance(failure.details, Bias):
            return
        while candidates := generate_simpler_points(get_point(self.simplest_failure)):
            repeats = max(2, _MIN_VALUE_BATCH_SIZE // len(candidates))
            rerun = self._rerunner.run_points(candidates, repeats, self._only_smooth)
            if self._record_rerun(rerun) is not Outcome.REPRODUCED:
                return

    def _try_choice(self, space: Space, choice: Choice) -> Outcome:
        """Run the check at the shapes and static values in `choice`."""
        for outcome in (Outcome.PASSED, Outcome.REJECTED):
            if choice in self._rerunner.list_choices(outcome):
                return outcome
        if not (space.is_valid_choice(choice) and space.is_within_limit(choice)):
            return Outcome.UNKNOWN
        cropped_point = crop_point(get_point(self.simplest_failure), space.build_signature(choice))
        return self._record_rerun(self._rerunner.run_choice(choice, cropped_point, self._only_smooth))

    def _try_example(self, example: Any) -> bool:
        """Return whether the failure is reproduced at an example that Hypothesis drew."""
        plan = self._rerunner.plan
        [points] = apply_observed_bounds(group_examples_by_signature(plan.op, [example]), plan.strategy_draws)
        rerun = self._rerunner.run_points(points, SINGLE_POINT_REPEATS, self._only_smooth)
        return self._record_rerun(rerun) is Outcome.REPRODUCED

    def _record_rerun(self, rerun: Rerun) -> Outcome:
        if rerun.failure:
            self.history.append(rerun.failure)
        return rerun.outcome


def get_point(failure: Counterexample) -> Points:
    return failure.evaluation.batch.points[[failure.row or 0]]
