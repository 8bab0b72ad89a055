"""An op's results on one batch. Each is computed on first use, and then shared by all checks."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from opcheck.array_text import format_array
from opcheck.array_types import is_inexact
from opcheck.execution.batch import Batch
from opcheck.execution.calibration import Calibration
from opcheck.execution.evaluator import Evaluator, Precision
from opcheck.execution.named_arrays import (
    NamedArrays,
    Program,
    cast_arrays,
    get_cotangent_name,
    get_gradient_name,
    is_finite,
    is_representable,
    map_arrays,
    select_names,
    select_rows,
)
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.generation.signature import Signature
from opcheck.journal import attribute_errors_to
from opcheck.numerics.arrays import Arrays, flatten_rows, promote_to_float64
from opcheck.numerics.cotangents import draw_cotangents
from opcheck.numerics.precision import is_half_precision
from opcheck.numerics.probes import MAX_CHUNK_ELEMENTS

_MAX_INPUTS_SHOWN = 4
_LARGE_INPUT_SIZE = 2**18  # Elements. Above this, calls and copies dominate the time and the memory.


def is_large(signature: Signature) -> bool:
    return signature.size > _LARGE_INPUT_SIZE


class BatchEvaluation:
    def __init__(
        self,
        instance: OpInstance,
        batch: Batch,
        first_evaluation: BatchEvaluation | None = None,
        *,
        cotangents: NamedArrays | None = None,
        is_random_sample: bool = True,
    ) -> None:
        """Evaluate `batch` lazily.

        Args:
            first_evaluation: The batch that calibrates this one, unless this is the first of its signature.
            cotangents: Replaces the random cotangents.
            is_random_sample: False if the points were derived from others, as they are in shrinking.
        """
        self.instance = instance
        self.batch = batch
        self.op = instance.op
        self.signature = batch.points.signature
        self.has_large_inputs = is_large(self.signature)
        self.is_random_sample = is_random_sample
        self._first_evaluation = first_evaluation
        self._given_cotangents = cotangents

    @cached_property
    def calibration(self) -> Calibration:
        first = self._first_evaluation
        # Shrinking may reach another alternative of a union, which has other inputs or outputs.
        if first and first._result_names == self._result_names and first.in_domain.any():
            return first.calibration
        return Calibration(self)

    @property
    def _result_names(self) -> list[str]:
        return [*self.signature.names, *self.instance.vjp_or_forward.output_types]

    def select_rows(
        self, rows: np.ndarray, changes: Mapping[str, np.ndarray], is_random_sample: bool
    ) -> BatchEvaluation:
        """Return the evaluation of `rows` with the arguments in `changes` replaced, reusing the unaffected results."""
        instance = self.instance
        arguments = select_rows(self.arguments, rows) | frozendict(changes)
        batch = replace(self.batch.select_rows(rows), arguments=select_names(arguments, instance.signature.names))
        cotangents = select_names(arguments, instance.cotangent_types) if instance.vjp else None
        selection = BatchEvaluation(instance, batch, self, cotangents=cotangents, is_random_sample=is_random_sample)
        if changes.keys().isdisjoint(instance.signature.names):
            for name in ["outputs"] if changes else ["outputs", "vjp_results", "native_results"]:
                if name in vars(self):
                    vars(selection)[name] = select_rows(vars(self)[name], rows)
        return selection

    # Inputs.

    def format_point(self, row: int) -> str:
        arguments = list(self.batch.arguments.items())[:_MAX_INPUTS_SHOWN]
        return ", ".join(f"{name} = {format_array(array[row, ...])}" for name, array in arguments)

    @cached_property
    def parameters(self) -> Arrays:
        """The drawn arrays, with floats in float64."""
        arrays = self.batch.points.parameters
        return [promote_to_float64(array) if is_inexact(array.dtype) else array for array in arrays]

    @cached_property
    def cotangents(self) -> NamedArrays:
        """One for each differentiable output. It is zero where the output is -inf, which excludes that element."""
        cotangents = dict(self._drawn_cotangents)
        for name in self.instance.differentiable_outputs:
            if (is_excluded := self.outputs[name] == -np.inf).any():
                cotangent_name = get_cotangent_name(name)
                cotangents[cotangent_name] = np.where(is_excluded, 0, cotangents[cotangent_name])
        return frozendict(cotangents)

    @cached_property
    def arguments(self) -> NamedArrays:
        """The op's arguments, and the cotangents if it has a reverse rule."""
        return self.batch.arguments | self.cotangents if self.instance.vjp else self.batch.arguments

    @cached_property
    def _drawn_cotangents(self) -> NamedArrays:
        """Float64 values that each output's dtype represents exactly."""
        if self._given_cotangents is not None:
            return self._given_cotangents
        types = self.instance.cotangent_types
        rng = self.batch.create_rng("cotangents")
        values = draw_cotangents(rng, len(self.batch), list(types.values()), self._select_cotangent_scales())
        return map_arrays(promote_to_float64, cast_arrays(frozendict(zip(types, values)), types))

    def _select_cotangent_scales(self) -> tuple[float, float]:
        """Return a large and a small scale, which expose a rule that is not linear in its cotangent."""
        rules = [derivative.rule.capabilities for derivative in self.instance.derivatives]
        if is_half_precision(self.instance.forward.eps):  # Extreme values would overflow or underflow.
            return 5, 0.125
        may_have_absolute_tolerance = any(rule.may_be_solver for rule in rules)
        return 100, 0.125 if may_have_absolute_tolerance else 1e-7

    # Results at the highest precision.

    @cached_property
    def outputs(self) -> NamedArrays:
        """The outputs of a plain call."""
        if vjp := self.instance.vjp:
            return vjp.get_outputs(self._initial_vjp_results)
        return self.instance.forward.evaluate_batch(self.batch.arguments, Precision.HIGHEST)

    @cached_property
    def vjp_results(self) -> NamedArrays:
        """The results of `instance.vjp.program`."""
        assert self.instance.vjp
        if all(self.cotangents[name] is cotangent for name, cotangent in self._drawn_cotangents.items()):
            return self._initial_vjp_results
        return self.instance.vjp.program(self.arguments)

    @cached_property
    def _initial_vjp_results(self) -> NamedArrays:
        assert self.instance.vjp
        return self.instance.vjp.program(self.batch.arguments | self._drawn_cotangents)

    @cached_property
    def precise_results(self) -> NamedArrays:
        """The outputs and any gradients, from one call of `instance.vjp_or_forward`."""
        vjp = self.instance.vjp
        return vjp.get_rule_results(self.vjp_results) if vjp else self.outputs

    @property
    def float64_results(self) -> NamedArrays | None:
        """The outputs of a plain call and any gradients, or None if they cannot be computed in float64."""
        results = self.precise_results | self.outputs
        return results if all(evaluator.reaches_float64 for evaluator in self.instance.forward_and_vjp) else None

    @cached_property
    def reference_outputs(self) -> NamedArrays | None:
        if not (reference := self.instance.reference):
            return None
        with attribute_errors_to("the reference"):
            return reference.forward.evaluate_batch(self.batch.arguments, Precision.HIGHEST)

    # Results at the op's own dtypes.

    @cached_property
    def native_results(self) -> NamedArrays:
        """Like `precise_results`."""
        return self.get_native_program(self.instance.vjp_or_forward)(self.arguments)

    def release_native_results(self) -> None:
        """Free the results at the op's own dtypes if they are large. One call recomputes each."""
        if self.signature.size > MAX_CHUNK_ELEMENTS:
            vars(self).pop("native_results", None)
            vars(self).pop("unoptimized_results", None)

    @cached_property
    def unoptimized_results(self) -> NamedArrays:
        """Like `native_results`, with each equation run separately. The op must be traceable."""
        evaluator = self.instance.vjp_or_forward
        assert isinstance(evaluator, TracedEvaluator)
        return evaluator.unoptimized_program(self.arguments)

    def get_native_program(self, evaluator: Evaluator) -> Program:
        """Return the user's own `jit` for a thorough batch, which compiles it anyway, and otherwise a quick compile."""
        return evaluator.jit_program if self.batch.is_thorough else evaluator.get_program(Precision.NATIVE)

    @property
    def runs_on_target(self) -> bool:
        """Whether the native program is worth its compile. On an accelerator, the float64 one may run elsewhere."""
        instance = self.instance
        if self.batch.is_thorough or not instance.placement.target_context.is_accelerator:
            return self.batch.is_thorough
        return instance.needs_target_run or instance.vjp_or_forward.capabilities.has_foreign_code

    @property
    def compares_precisions(self) -> bool:
        """Whether `native_results` are worth comparing with `precise_results`, which must have been computed."""
        evaluator = self.instance.vjp_or_forward
        if evaluator.capabilities.is_promotable:
            return self.runs_on_target
        return evaluator.reaches_float64

    # The domain.

    @cached_property
    def in_domain(self) -> np.ndarray:
        """For each point, whether the op is defined there."""
        in_domain = self.is_defined(self.outputs)
        has_excluded_element = in_domain & ~is_finite(self.outputs)
        if has_excluded_element.any() and self.instance.vjp:
            # A masked logit has finite gradients. A pole, such as log(0), does not, and is outside the domain.
            in_domain &= ~has_excluded_element | self.has_finite_gradients
        return in_domain

    @property
    def has_computed_domain(self) -> bool:
        return "in_domain" in vars(self)

    @property
    def has_finite_gradients(self) -> np.ndarray:
        gradient_names = map(get_gradient_name, self.instance.differentiated_inputs)
        return is_finite(select_names(self.precise_results, gradient_names))

    def is_defined(self, outputs: NamedArrays) -> np.ndarray:
        """Return for each point whether `outputs` are within the range of the op's dtypes. Some may be -inf."""
        is_defined = is_finite(outputs)
        if not is_defined.all():
            has_valid_elements = is_finite(map_arrays(lambda output: np.where(output == -np.inf, 0, output), outputs))
            has_finite_element = [np.isfinite(flatten_rows(output)).any(axis=1) for output in outputs.values()]
            is_defined |= has_valid_elements & np.any(has_finite_element, axis=0)
        return is_defined & is_representable(outputs, self.instance.forward.output_types)
