"""Optimizations of compile time must not change results."""

import ctypes
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import declare_op, get_finding

import opcheck
from opcheck import floats
from opcheck.execution import call_threads, compile_tasks
from opcheck.execution.device_context import DeviceContext
from opcheck.ir.promotion import PromotingInterpreter


def evaluate_in_float64(function, x):
    """Return the outputs and the jaxpr of `function` after promotion to float64."""
    jaxpr = jax.make_jaxpr(function)(x)
    with jax.enable_x64():
        promoted_function = lambda x: PromotingInterpreter().evaluate_jaxpr(jaxpr, x)
        return jax.jit(promoted_function)(np.float64(x)), jax.make_jaxpr(promoted_function)(np.float64(x))


@pytest.mark.quick
def test_identical_equations_are_merged_and_similar_ones_are_not():
    function = lambda x: (jnp.sin(x), jnp.sin(x), x + 1, x + 2, x**2, x**3, x * 0.0, x * -0.0)
    results, jaxpr = evaluate_in_float64(function, np.float32(2))
    assert str(jaxpr).count("sin") == 1
    assert list(map(float, results[2:6])) == [3, 4, 4, 8]
    assert np.signbit(results[6:]).tolist() == [False, True]


@pytest.mark.quick
def test_equation_inside_branch_or_loop_is_not_reused_outside():
    def sum_exponentials(x):
        branch_output = jax.lax.cond(x > 0, lambda: jnp.exp(x), lambda: -jnp.exp(x))
        return branch_output + jax.lax.fori_loop(0, 2, lambda i, total: total + jnp.exp(x), 0 * x) + jnp.exp(x)

    outputs, _ = evaluate_in_float64(sum_exponentials, np.float32(-1))
    assert outputs[0] == pytest.approx(2 / np.e, 1e-12)


def test_dtype_dependent_equation_is_not_merged_across_dtypes():
    function = lambda x: [jnp.nextafter(x.astype(dtype), dtype(2)) for dtype in (np.float32, np.float16)]
    outputs, _ = evaluate_in_float64(function, np.float32(1))
    assert [float(output) - 1 for output in outputs] == [2**-23, 2**-10]


def test_background_compilation_does_not_change_results(monkeypatch):
    results = []
    for all_cores_busy in (True, False):
        monkeypatch.setattr(compile_tasks, "all_cores_busy", ctypes.c_bool(all_cores_busy))
        result = opcheck.check(jax.nn.softmax, inputs={"x": floats("n")}, points=48)
        finding = get_finding(declare_op(jnp.sin, lambda g, x: (g * jnp.cos(x)).at[16:].set(0)), points=48)
        results.append((replace(result, seconds=0), finding.message, finding.shrunk_from))
    assert results[0] == results[1]


def test_calls_on_several_threads_give_the_same_results(monkeypatch):
    def run_recurrence(x):
        return jax.lax.scan(lambda state, row: (jnp.tanh(state / 2 + row),) * 2, x[0], x)[1]

    submit_call, results, call_counts = mock.Mock(wraps=call_threads._executor.submit), [], []
    monkeypatch.setattr(call_threads._executor, "submit", submit_call)
    for all_cores_busy in (True, False):
        monkeypatch.setattr(compile_tasks, "all_cores_busy", ctypes.c_bool(all_cores_busy))
        result = opcheck.check(run_recurrence, inputs={"x": floats((64, 256))}, checks="gradient", points=8)
        results.append(replace(result, seconds=0))
        call_counts.append(submit_call.call_count)
    assert results[0] == results[1]
    assert call_counts[0] == 0 < call_counts[1]


def test_queued_calls_are_canceled_after_an_error(monkeypatch):
    monkeypatch.setattr(compile_tasks, "all_cores_busy", ctypes.c_bool(False))
    monkeypatch.setattr(call_threads._executor, "submit", lambda *args: Future())
    context = DeviceContext(jax.devices("cpu")[0])
    with pytest.raises(KeyboardInterrupt), call_threads.dispatch_to_threads(jnp.sin, context) as start_call:
        results = start_call(1.0)
        raise KeyboardInterrupt
    with pytest.raises(CancelledError):
        next(results)


def test_shape_rejected_by_assume_is_not_traced():
    traced_sizes = set()

    def record_size(x):
        traced_sizes.add(len(x))
        return jnp.sin(x)

    assert opcheck.check(record_size, inputs={"x": floats("n")}, assume=lambda x: len(x) % 2, checks="gradient").ok
    assert {size % 2 for size in traced_sizes} == {1}


def test_queued_compilations_are_canceled_after_failure(monkeypatch):
    futures = []  # They never start, as when all compiler threads are busy.
    monkeypatch.setattr(compile_tasks, "all_cores_busy", ctypes.c_bool(False))
    monkeypatch.setattr(compile_tasks._executor, "submit", lambda work: futures.append(Future()) or futures[-1])
    assert get_finding(declare_op(jnp.sin, lambda g, x: g), checks="gradient").kind == "BadGradient"
    assert futures
    assert all(future.cancelled() for future in futures)
