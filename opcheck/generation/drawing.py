"""Running Hypothesis so that the seed alone determines its draws."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest import mock

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis.internal.conjecture.providers import HypothesisProvider
from hypothesis.strategies import SearchStrategy


class _CounterexampleFound(Exception):
    """Makes Hypothesis start shrinking."""


def search_counterexample[T](
    strategy: SearchStrategy[T], seed: int, max_examples: int, is_failing: Callable[[T], Any]
) -> None:
    """Call `is_failing` on up to `max_examples` examples. Once it returns true, call it on shrunk examples."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=max_examples,
        phases=[Phase.generate, Phase.target, Phase.shrink],
        backend="hypothesis",  # Another backend ignores the seed.
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def check_example(example: T) -> None:
        if is_failing(example):
            raise _CounterexampleFound

    # Hypothesis mixes in constants from whichever modules are loaded, and caches them in the working directory.
    no_constants = mock.patch.object(HypothesisProvider, "_maybe_draw_constant", lambda *_, **__: None, create=True)
    with no_constants, suppress(_CounterexampleFound, hypothesis.errors.Flaky):
        check_example()


def draw_examples[T](strategy: SearchStrategy[T], seed: int, max_examples: int) -> list[T]:
    examples: list[T] = []
    search_counterexample(strategy, seed, max_examples, examples.append)
    return examples
