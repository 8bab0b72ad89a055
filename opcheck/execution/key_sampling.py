"""Evaluating a function at many values of one key input."""

from collections.abc import Callable, Iterator

import numpy as np

from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.evaluator import Evaluator, Precision
from opcheck.execution.named_arrays import NamedArrays, count_rows, map_arrays, select_names, select_point
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.ir.graph import get_max_eps
from opcheck.numerics.arrays import to_real_vectors
from opcheck.numerics.sample_mean import SampleMoments
from opcheck.settings import SpecError

MIN_KEY_COUNT = 2**10  # With fewer than 402 keys, the confidence radius exceeds every possible mean error.
_MAX_CHUNK_ELEMENTS = 2**22
# A cast to a narrow dtype is the quantization that must be unbiased. These round deterministically.
_ARITHMETIC_PRIMITIVES = frozenset(
    """add add_any conv_general_dilated cumsum div dot_general exp integer_pow log logistic mul reduce_sum rsqrt
    scatter-add sqrt sub tanh""".split()
)

type ErrorFunction = Callable[[NamedArrays], NamedArrays]  # From copies of one point, each with its own key.


class KeySampler:
    def __init__(self, evaluation: BatchEvaluation) -> None:
        self._instance = evaluation.instance
        self.rng = evaluation.batch.create_rng("keys")
        self._key_name = find_key_name(evaluation) or ""
        if not any(leaf.name == self._key_name and leaf.key_impl for leaf in evaluation.signature.leaves):
            raise SpecError(f"unbiased_over= names {self._key_name}, which must be a key from jax.random.key.")
        evaluator = self._instance.vjp_or_forward
        types = [*evaluator.input_types.values(), *evaluator.output_types.values()]
        element_count = sum(aval.size for aval in types)
        # A power of two, so that it divides every key count.
        self._chunk_rows = min(MIN_KEY_COUNT, 2 ** int(np.log2(max(_MAX_CHUNK_ELEMENTS // element_count, 1))))

    def is_random(self, evaluator: Evaluator, arguments: NamedArrays) -> bool:
        """Whether other keys change any result at `arguments`."""
        first = evaluator.evaluate_batch(arguments, Precision.NATIVE)
        second = evaluator.evaluate_batch(self._draw_keys(arguments), Precision.NATIVE)
        return any(first[name].tobytes() != second[name].tobytes() for name in first)

    def sample_errors(
        self, compute_errors: ErrorFunction, arguments: NamedArrays, row: int, key_count: int
    ) -> dict[str, SampleMoments]:
        """Return the moments of each result of `compute_errors` at one row, with its elements as a real vector."""
        moments: dict[str, SampleMoments] = {}
        for chunk in self._generate_chunks(select_point(arguments, row), key_count):
            for name, errors in compute_errors(chunk).items():
                chunk_moments = SampleMoments.from_samples(to_real_vectors(errors))
                moments[name] = moments[name] + chunk_moments if name in moments else chunk_moments
        return moments

    def evaluate_chunk(self, evaluator: Evaluator, chunk: NamedArrays) -> NamedArrays:
        """Evaluate at the function's own dtypes, since promotion would remove the casts that do the rounding."""
        if not (isinstance(evaluator, TracedEvaluator) and evaluator.capabilities.is_promotable):
            return evaluator.evaluate_batch(chunk, Precision.NATIVE)
        vectorized = self._instance.get_cached(
            (__name__, evaluator), lambda: evaluator.vectorize_function(evaluator.input_types, self._chunk_rows)
        )
        results = vectorized.jit_program(
            map_arrays(lambda array: array[None], select_names(chunk, evaluator.input_types))
        )
        return map_arrays(lambda array: array[0], results)

    def _generate_chunks(self, point: NamedArrays, key_count: int) -> Iterator[NamedArrays]:
        copies = map_arrays(lambda array: np.repeat(array, self._chunk_rows, axis=0), point)
        for _ in range(key_count // count_rows(copies)):
            yield self._draw_keys(copies)

    def _draw_keys(self, arguments: NamedArrays) -> NamedArrays:
        key_data = self.rng.integers(2**32, size=arguments[self._key_name].shape, dtype=np.uint32)
        return arguments | {self._key_name: key_data}


def find_key_name(evaluation: BatchEvaluation) -> str | None:
    """Return the input that `unbiased_over=` names, or else the first key."""
    key_names = (leaf.name for leaf in evaluation.signature.leaves if leaf.key_impl)
    return evaluation.op.unbiased_over or next(key_names, None)


def get_arithmetic_eps(evaluator: Evaluator) -> float:
    """Return the machine epsilon of the least precise arithmetic, which a mean over keys does not average out."""
    if not isinstance(evaluator, TracedEvaluator):
        return evaluator.eps
    equations = [eqn for eqn in evaluator.graph.equations if eqn.primitive.name in _ARITHMETIC_PRIMITIVES]
    return get_max_eps([var.aval.dtype for eqn in equations for var in eqn.outvars])
