"""Checking a rule against finite differences of the function's own values.

A discrepancy between the two may come from truncation, noise, a kink, a jump or chaos, as well as from a wrong rule. So
agreement is accepted cheaply, and a mismatch needs an argument:

1. `screening` accepts nearly every probe of a correct rule, at a cost of two evaluations.
2. Each remaining suspect gets a Richardson table, which estimates the derivative and its error at many steps.
3. `interval_mismatch` shows that the rule is wrong over a whole step. Failing that, `point_mismatch` shows that it is
   wrong at a point where the function is differentiable.
4. Before a mismatch is reported, `rule_error` measures the error that a correct rule would have there.

A probe that neither agrees nor differs is undetermined.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opcheck.numerics.estimate import NONSMOOTH_RATIO, SAFETY_FACTOR, SIGNIFICANT_RATIO, Estimate
from opcheck.numerics.noise_model import NoiseModel
from opcheck.numerics.probes import DirectionalProbes
from opcheck.numerics.richardson import DerivativeEstimate, RichardsonTable
from opcheck.numerics.simpson import run_simpson_test
from opcheck.oracles.interval_mismatch import find_interval_mismatches
from opcheck.oracles.oracle import Oracle, ProbeResults, ProbeStatus
from opcheck.oracles.point_mismatch import PointMismatchTest
from opcheck.oracles.rule_error import RuleErrorEstimator, estimate_solver_error
from opcheck.oracles.screening import ScreeningResult, screen_probes

# One mismatch is enough, so suspects are examined in batches that start small and grow.
_BATCH_GROWTH_FACTOR = 8

_MAX_RELATIVE_ERROR = 1 / 8  # An estimate with a larger error bound would agree with a wrong rule too.
_CHAOS_MARGIN = 8  # A step that changes the output by an eighth of its magnitude is far from linear.
_MIN_DERIVATIVE_TO_OUTPUT_RATIO = 1e-6  # Gives a scale to a derivative that is zero everywhere.


@dataclass(kw_only=True)
class FiniteDifferenceOracle(Oracle):
    eps: float  # Of the dtype that the function is evaluated in.
    relative_noise: float
    max_relative_noise: float  # A jump above max_relative_noise * output_magnitude is a discontinuity.
    output_magnitudes: list[float]  # The typical magnitude of each output.
    # The relative tolerance for an error that is absent from most probes, as that of a polynomial approximation is.
    intermittent_tolerance: float = 0.0
    can_evaluate_out_of_bounds: bool = False  # True for plain arithmetic, where evaluation has no side effects.
    has_costly_probes: bool = False  # Whether evaluations, and not compiles, take most of the time.
    has_kinks: Callable[[], bool] = lambda: False  # Whether the function is known to have kinks within its bounds.
    rule_error_estimators: Sequence[RuleErrorEstimator] = ()  # The cheapest first.
    # The typical relative error of the rule if the op is a solver, and otherwise zero. It may need measurements.
    get_solver_accuracy: Callable[[], float] = lambda: 0.0
    accepted_solver_error: float = 0.0  # Relative. It is added to the tolerance once a probe has needed it.

    def __post_init__(self) -> None:
        self._noise_model = NoiseModel(self.eps, self.relative_noise, self.max_relative_noise, self.output_magnitudes)
        self.evaluations_per_probe = 2 * len(self._noise_model.steps)

    def compute_tolerance(self, probes: DirectionalProbes) -> np.ndarray:
        return (self.relative_tolerance + self.accepted_solver_error) * probes.error_scale

    def estimate_derivative(self, probes: DirectionalProbes) -> tuple[np.ndarray, np.ndarray]:
        table = self._noise_model.build_table(probes)
        estimate = table.select_best_estimate()
        is_undefined = table.has_kink(self.compute_tolerance(probes)) | np.isinf(estimate.error)
        return np.where(is_undefined, np.nan, estimate.value), estimate.error

    def estimate_many_derivatives(self, probes: DirectionalProbes) -> tuple[np.ndarray, np.ndarray]:
        results, _ = self.screen_probes(probes)
        derivatives, errors = results.oracle_derivative, results.error_bound
        if len(rows := np.flatnonzero(results.status != ProbeStatus.AGREES)):
            derivatives[rows], errors[rows] = self.estimate_derivative(probes[rows])
        return derivatives, errors

    def estimate_discrepancy(self, probes: DirectionalProbes, step: float | np.ndarray) -> np.ndarray:
        return run_simpson_test(probes, step).residual

    def screen_probes(self, probes: DirectionalProbes) -> tuple[ProbeResults, ScreeningResult]:
        """Run only the first stage, which leaves the suspects unexamined."""
        results = ProbeResults.from_rule_derivative(probes.origin.directional_derivative)
        tolerance = self.compute_tolerance(probes)
        screening = screen_probes(probes, results, self._noise_model, tolerance, self.has_costly_probes)
        results.status[screening.suspect_rows] = ProbeStatus.UNEXAMINED
        return results, screening

    def check_probes(self, probes: DirectionalProbes) -> ProbeResults:
        results, screening = self.screen_probes(probes)
        is_systematic = screening.median_relative_residual > self.relative_tolerance
        oracle = (
            self
            if is_systematic
            else replace(self, relative_tolerance=max(self.relative_tolerance, self.intermittent_tolerance))
        )

        suspect_rows = screening.suspect_rows
        start = 0
        while start < len(suspect_rows) and not len(results.mismatch_indices):
            rows = suspect_rows[start : _BATCH_GROWTH_FACTOR * start + 1]
            has_solver_error = oracle._examine_suspects(probes[rows], rows, results)
            # Most probes of a solver have that error, and with it most of them pass screening.
            if has_solver_error and not self.accepted_solver_error and not len(results.mismatch_indices):
                return replace(self, accepted_solver_error=self.get_solver_accuracy()).check_probes(probes)
            start += len(rows)
        return results

    def _examine_suspects(self, probes: DirectionalProbes, rows: np.ndarray, results: ProbeResults) -> bool:
        """Classify `probes` by Richardson extrapolation, and record them in the `rows` of `results`.

        Returns whether a solver's error explains a mismatch.
        """
        rule = Estimate(probes.origin.directional_derivative, self.compute_tolerance(probes))
        table = self._noise_model.build_table(probes)
        best = table.select_best_estimate()
        has_kink = table.has_kink(rule.error)
        discrepancy = np.abs(rule.value - best.value)
        is_precise = best.error < _MAX_RELATIVE_ERROR * probes.error_scale
        agrees = best.to_estimate(has_kink).confirms(rule) & is_precise

        differs_on_interval, interval_estimate = find_interval_mismatches(probes, table, self._noise_model, rule.error)
        # Report the best estimate if it shows the mismatch itself, and otherwise the one that does.
        shows_mismatch = best.to_estimate(has_kink).refutes(rule)
        best = DerivativeEstimate(*np.where(differs_on_interval & ~shows_mismatch, interval_estimate, best))

        is_chaotic = self._is_chaotic(probes, table)
        differs_on_interval &= ~is_chaotic
        is_candidate = ~(is_chaotic | differs_on_interval | has_kink)
        differs_at_point = self._find_point_mismatches(probes, best, discrepancy, is_candidate)

        is_mismatch = differs_on_interval | differs_at_point
        is_explained = np.zeros(len(probes), bool)
        for estimate_error in (self._estimate_solver_error, *self.rule_error_estimators):
            is_pending = is_mismatch & ~is_explained & np.isfinite(rule.value)
            added_error = np.zeros(len(probes))
            if is_pending.any():
                added_error[is_pending] = estimate_error(probes[is_pending], best.step[is_pending])
            rule = rule.add_error(added_error)
            is_explained |= (added_error > 0) & Estimate(best.value).confirms(rule)

        status = np.select(
            [differs_on_interval, differs_at_point, np.isnan(rule.value), agrees],
            [ProbeStatus.DIFFERS, ProbeStatus.DIFFERS_AT_POINT, ProbeStatus.NAN_AT_KINK, ProbeStatus.AGREES],
            ProbeStatus.UNDETERMINED,
        )
        is_resolved = ~has_kink & (rule.error < _MAX_RELATIVE_ERROR * probes.error_scale)
        status[is_explained] = np.where(is_resolved, ProbeStatus.AGREES, ProbeStatus.UNDETERMINED)[is_explained]
        results.status[rows] = status
        results.oracle_derivative[rows] = best.value
        results.error_bound[rows] = best.error
        results.step[rows] = best.step
        results.min_detectable_error[rows] = rule.error + SIGNIFICANT_RATIO * best.error + SAFETY_FACTOR * discrepancy
        return bool(is_explained.any() and self.get_solver_accuracy())

    def _estimate_solver_error(self, probes: DirectionalProbes, step: np.ndarray) -> np.ndarray:
        accuracy = self.get_solver_accuracy()
        return estimate_solver_error(accuracy, probes, step) if accuracy else np.zeros(len(probes))

    def _is_chaotic(self, probes: DirectionalProbes, table: RichardsonTable) -> np.ndarray:
        """Whether the rule predicts that even the shortest step changes the output entirely, and the values concur."""
        predicted_change = _CHAOS_MARGIN * probes.origin.derivative_scale * self._noise_model.steps[-1]
        return (predicted_change > self._noise_model.compute_output_magnitude(probes)) & table.is_rough

    def _find_point_mismatches(
        self, probes: DirectionalProbes, estimate: DerivativeEstimate, discrepancy: np.ndarray, is_candidate: np.ndarray
    ) -> np.ndarray:
        """Return a mask of the candidates whose rule is significantly wrong, or not finite, at the point alone."""
        # The estimate must be precise on its own scale. A rule that returns 1e16 does not make a rough one sufficient.
        min_scale = _MIN_DERIVATIVE_TO_OUTPUT_RATIO * self._noise_model.compute_output_magnitude(probes)
        estimate_scale = np.maximum(np.maximum(probes.typical_scale, np.abs(estimate.value)), min_scale)
        capped_discrepancy = np.fmin(discrepancy, estimate_scale)
        min_discrepancy = NONSMOOTH_RATIO * estimate.error
        is_precise = min_discrepancy <= capped_discrepancy  # Both are zero for a function that is zero everywhere.
        is_significant = ~np.isfinite(probes.origin.directional_derivative) | (
            discrepancy > min_discrepancy + self.compute_tolerance(probes)
        )

        is_mismatch = is_candidate & is_precise & is_significant
        # At a bound, only one side can be measured. If the function has kinks, the rule may describe the other side.
        is_one_sided = (probes.max_backward_step < self._noise_model.steps[-1]) & (not self.can_evaluate_out_of_bounds)
        is_ambiguous = is_mismatch & is_one_sided & np.isfinite(probes.origin.directional_derivative)
        if is_ambiguous.any() and self.has_kinks():
            is_mismatch &= ~is_ambiguous
        if is_mismatch.any():
            test = PointMismatchTest(
                self._noise_model, self.rng, self.relative_tolerance, self.can_evaluate_out_of_bounds
            )
            is_mismatch[is_mismatch] = test.confirm_mismatches(
                probes[is_mismatch], estimate.value[is_mismatch], capped_discrepancy[is_mismatch]
            )
        return is_mismatch
