"""The Hypothesis strategy for an op's argument tuples, built from the recipes that the runner uses."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from hypothesis import strategies as st

from opcheck.generation.examples import parse_example
from opcheck.generation.signature import Leaf, Signature
from opcheck.generation.space import Choice, Space, list_required_sizes
from opcheck.generation.values import RECIPE_OPTION_COUNTS, expand_recipes, is_allowed, round_within_bounds
from opcheck.spec.op import Op

type Arguments = tuple[Any, ...]

# Hypothesis shrinks toward the first option, and toward zero.
_DECIMAL_COUNTS = (0, 1, 2, *[None] * 13)  # None keeps all digits, as most draws should.
_KEPT_COUNT_FACTOR = 16  # A count of kept elements is drawn up to this multiple of the size, so most draws keep all.


def build_strategy(op: Op) -> st.SearchStrategy[Arguments]:
    strategies = []
    if op.input_descriptions:
        strategies.append(_draw_described_arguments(Space(op)))
    elif op.inputs is not None:
        strategies.append(op.inputs)
    if op.examples:
        strategies.append(st.sampled_from(op.examples).map(lambda example: _convert_example(op, example)))
    candidates: st.SearchStrategy[Any] = st.one_of(strategies)  # None is a draw that was rejected.
    return candidates.filter(lambda arguments: arguments is not None and _is_assumed(op, arguments))


@st.composite
def _draw_described_arguments(draw: st.DrawFn, space: Space) -> Arguments | None:
    signature = space.build_signature(draw(_build_choice_strategy(space)))
    return _build_arguments(signature, [_draw_array(draw, leaf) for leaf in signature.leaves])


def _build_choice_strategy(space: Space) -> st.SearchStrategy[Choice]:
    variables = st.tuples(*map(_build_option_strategy, space.options.values()))
    return variables.map(lambda values: dict(zip(space.options, values))).filter(space.is_within_limit)


def _build_option_strategy(options: Sequence[Any]) -> st.SearchStrategy[Any]:
    """Indices beyond a range stand for its required sizes, which a uniform draw would seldom reach."""
    extra_options = list_required_sizes(options) if isinstance(options, range) else []
    indices = st.integers(0, len(options) + len(extra_options) - 1)
    return indices.map(lambda index: options[index] if index < len(options) else extra_options[index - len(options)])


def _draw_array(draw: st.DrawFn, leaf: Leaf) -> np.ndarray:
    """Expand a recipe. The draws after it let Hypothesis shrink the elements to round numbers, and then to zero."""
    recipe = [draw(st.integers(0, count - 1)) for count in RECIPE_OPTION_COUNTS]
    seed = draw(st.integers(0, 2**32 - 1))
    with np.errstate(all="ignore"):
        array = expand_recipes(np.random.default_rng(seed), seed, np.array([recipe]), leaf)[0, ...]
        if leaf.key_impl:
            return array
        if leaf.is_floating and (decimal_count := draw(st.sampled_from(_DECIMAL_COUNTS))) is not None:
            promoted = array.astype(complex if leaf.dtype.kind == "c" else float)
            rounded = np.asarray(np.round(promoted, decimal_count) + 0.0).astype(leaf.dtype)  # -0 + 0 is 0.
            array = np.where(is_allowed(rounded, leaf), rounded, array)
    kept_count = draw(st.integers(0, _KEPT_COUNT_FACTOR * leaf.size))
    array.flat[kept_count:] = _get_simplest_value(leaf)
    return array


def _get_simplest_value(leaf: Leaf) -> Any:
    """Return the value within the bounds that is nearest to zero."""
    if not leaf.is_floating:
        return min(max(0, leaf.low), leaf.high)
    real_leaf = replace(leaf, dtype=np.zeros((), leaf.dtype).real.dtype)
    value = round_within_bounds(np.zeros(()), real_leaf)
    return value * (1 + 1j) if leaf.dtype.kind == "c" else value


def _convert_example(op: Op, example: Arguments) -> Arguments | None:
    """Give an example the declared dtypes, and apply `via` to the arrays that are marked as `drawn`."""
    return _build_arguments(*parse_example(op, example)) if op.input_descriptions else example


def _build_arguments(signature: Signature, parameters: Sequence[np.ndarray]) -> Arguments | None:
    """Apply each `via`. Return None if a result is not finite, since the runner rejects such a point too."""
    has_64_bit_input = any(leaf.dtype.name in ("float64", "complex128") for leaf in signature.leaves)
    arrays = []
    for leaf, array in zip(signature.leaves, parameters):
        if leaf.via:
            with jax.enable_x64(has_64_bit_input or jax.enable_x64.value):
                array = np.asarray(leaf.via(jax.numpy.asarray(array)))
            if not np.isfinite(array).all():
                return None
        arrays.append(array)
    return signature.build_arguments(arrays)


def _is_assumed(op: Op, arguments: Arguments) -> bool:
    if not op.assume:
        return True
    with np.errstate(all="ignore"):
        return bool(np.all(op.bind_inputs(len(arguments)).call_function(op.assume, arguments)))
