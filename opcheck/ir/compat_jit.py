"""Intercepting some of the runs of the compiled programs that contain a marker, at almost no cost to the others.

Such a program is compiled without its markers, so that its results are those of an ordinary run. JAX dispatches it
from C++, where a hook counts the runs. Before a run that is to be sampled, the hook clears the function's dispatch
cache, so that this run goes through Python. The private JAX names here are the same in JAX 0.11.2 and 0.12.2.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax._src import api, core, pjit

from opcheck.ir.compat_interception import hide_frames
from opcheck.ir.compat_marker import MARKER_EFFECT, omits_markers

type Replay = Callable[[Sequence[Any]], None]  # Runs a program again, with its markers, on the given arguments.

_CONSECUTIVE_RUN_COUNT = 16  # The first runs of a program are all sampled.
_GAP_DIVISOR = 8  # After run n, the next sample is run n + n / 8: about 50 of 1,000 runs, and 110 of a million.
_run_program = pjit._pjit_call_impl_python
_call_function = pjit._run_python_pjit


@dataclass(eq=False, slots=True)
class _Program:
    marked_jaxpr: Any  # A copy, so that JAX compiles and caches it separately.
    run_count: int = 0
    next_sampled_run: int = 1
    is_dispatched_from_python: bool = False

    @property
    def is_next_run_sampled(self) -> bool:
        return self.run_count + 1 >= self.next_sampled_run

    def count_run(self) -> bool:
        """Return whether this run is sampled."""
        self.run_count += 1
        if self.run_count < self.next_sampled_run:
            return False
        gap = 1 if self.run_count < _CONSECUTIVE_RUN_COUNT else self.run_count // _GAP_DIVISOR
        self.next_sampled_run = self.run_count + gap
        return True


class _RunSampler:
    def __init__(self, handle_sample: Callable[[Replay, Sequence[Any]], None]) -> None:
        self._handle_sample = handle_sample
        self._programs: WeakKeyDictionary[Any, _Program] = WeakKeyDictionary()  # By jaxpr.
        self._programs_by_function: WeakKeyDictionary[Any, _Program] = WeakKeyDictionary()

    def run_program(self, *args: Any, **params: Any) -> Any:
        jaxpr = params["jaxpr"]
        if MARKER_EFFECT not in jaxpr.effects:
            return _run_program(*args, **params)
        if jaxpr not in self._programs:
            self._programs[jaxpr] = _Program(jaxpr.replace())
        program = self._programs[jaxpr]
        if program.count_run():
            marked_params = params | {"jaxpr": program.marked_jaxpr}
            if _has_other_effects(jaxpr):  # A replay would repeat them.
                return _run_program(*args, **marked_params)
            self._handle_sample(_build_replay(marked_params), args)
        token = omits_markers.set(True)
        try:
            return _run_program(*args, **params)
        finally:
            omits_markers.reset(token)

    def call_function(self, params: Any, flat_args: Any, function: Any, *other_args: Any) -> Any:
        """Let JAX dispatch the next calls from C++, which it never does for a program that has an effect."""
        results = _call_function(params, flat_args, function, *other_args)
        jaxpr, executable = results[4:6]
        if executable is None or MARKER_EFFECT not in jaxpr.effects or _has_other_effects(jaxpr):
            return results
        if api._post_hook_state.value is None:  # `jax_debug_nans` uses the same hook.
            api._post_hook_state.set_local(self.count_cpp_run)
        program = self._programs_by_function[function] = self._programs[jaxpr]
        is_counted = api._post_hook_state.value == self.count_cpp_run
        needs_python = program.is_next_run_sampled or not is_counted
        if program.is_dispatched_from_python and not needs_python:  # The dispatch caches remember that choice.
            pjit._cpp_pjit_cache_fun_only.clear()
            pjit._cpp_pjit_cache_explicit_attributes.clear()
        program.is_dispatched_from_python = executable.unsafe_call.has_unordered_effects = needs_python
        return results

    def count_cpp_run(self, jitted_function: Any, args: Any, kwargs: Any, outputs: Any) -> None:
        function = getattr(jitted_function, "_fun", None)
        if function is not None and (program := self._programs_by_function.get(function)):
            program.run_count += 1
            if program.is_next_run_sampled:
                jitted_function._clear_cache()


@contextmanager
def sample_program_runs(handle_sample: Callable[[Replay, Sequence[Any]], None]) -> Iterator[None]:
    """Call `handle_sample` before each sampled run, with a function that replays it and with its arguments."""
    sampler = _RunSampler(handle_sample)
    originals = pjit._pjit_call_impl_python, pjit._run_python_pjit
    pjit._pjit_call_impl_python, pjit._run_python_pjit = sampler.run_program, sampler.call_function
    try:
        yield
    finally:
        pjit._pjit_call_impl_python, pjit._run_python_pjit = originals
        if api._post_hook_state.value == sampler.count_cpp_run:
            api._post_hook_state.set_local(None)


def _has_other_effects(jaxpr: Any) -> bool:
    internal_types = (type(MARKER_EFFECT), core.NamedAxisEffect, core.InternalMutableArrayEffect)
    return not all(isinstance(effect, internal_types) for effect in jaxpr.effects)


def _build_replay(params: dict[str, Any]) -> Replay:
    params = params | {"donated_invars": (False,) * len(params["donated_invars"])}
    enable_x64 = jax.enable_x64.value

    def replay_program(args: Sequence[Any]) -> None:
        with jax.enable_x64(enable_x64):
            _run_program(*args, **params)
            jax.effects_barrier()

    return replay_program


hide_frames(__file__)
