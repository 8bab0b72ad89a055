"""A signature whose batches hold one point gets fewer calls, which must find the same faults."""

import jax
import jax.numpy as jnp
import pytest
from helpers import declare_op, get_finding

import opcheck
from opcheck.checks import perturbation
from opcheck.diagnostics.shrinking import Shrinker
from opcheck.execution import evaluation
from opcheck.generation import values
from opcheck.runner import scheduler

LARGE_SIZE = 16
LARGE = opcheck.floats(2 * LARGE_SIZE, min=-2, max=2)


@pytest.fixture(autouse=True)
def lower_size_limits(monkeypatch):
    monkeypatch.setattr(evaluation, "_LARGE_INPUT_SIZE", LARGE_SIZE)
    monkeypatch.setattr(values, "_MAX_BLOCK_ELEMENTS", LARGE_SIZE)
    monkeypatch.setattr(scheduler, "_MAX_TILED_ELEMENTS", LARGE_SIZE)
    monkeypatch.setattr(perturbation, "MAX_CHUNK_ELEMENTS", LARGE_SIZE)
    monkeypatch.setattr(Shrinker, "shrink_failure", lambda self: None)


def declare_sum(small_factor=1.0, offset_factor=1.0):
    def compute_vjp(g, x, y):
        return g * jnp.cos(x) * jnp.where(x == 2, offset_factor, 1), 1e-4 * g * jnp.cos(y) * small_factor

    return declare_op(lambda x, y: jnp.sin(x) + 1e-4 * jnp.sin(y), compute_vjp, {"x": LARGE, "y": LARGE}, points=1)


def test_stated_resolution_holds_for_the_less_sensitive_input():
    resolution = opcheck.check(declare_sum(), checks="gradient").resolution
    assert resolution <= 1e-6
    assert get_finding(declare_sum(small_factor=1 + 10 * resolution), checks="gradient").input == "y"


def test_fault_only_at_a_bound_is_found():
    assert get_finding(declare_sum(offset_factor=1.1), checks="gradient").input == "x"


@pytest.mark.parametrize("is_correct", [True, False])
def test_second_order_in_forward_mode(is_correct):
    def compute_cosine(x):  # Its loop has no reverse mode.
        return jax.lax.while_loop(lambda state: state[0] < 1, lambda state: (1, jnp.cos(state[1])), (0, x))[1]

    def compute_vjp(g, x, y):
        return g * compute_cosine(x), 1e-4 * g * jnp.cos(y if is_correct else jax.lax.stop_gradient(y))

    op = declare_op(lambda x, y: jnp.sin(x) + 1e-4 * jnp.sin(y), compute_vjp, {"x": LARGE, "y": LARGE}, points=1)
    if is_correct:
        assert opcheck.check(op, checks="second-order").checks["second-order"]
    else:
        assert get_finding(op, checks="second-order").input == "y"


def test_batching_rule_that_mixes_members_is_found():
    sine = jax.custom_batching.custom_vmap(lambda x: jnp.sin(x))
    sine.def_vmap(lambda axis_size, is_batched, x: (jnp.sin(x)[::-1], True))
    assert get_finding(sine, inputs={"x": LARGE}, wrt=[], checks="batching", points=1).kind == "BadBatching"


def test_example_is_not_rotated():
    def scale_maximum(x, w):
        assert (x[1:] > x[:-1]).all()
        return w * x[-1]

    inputs = {"x": opcheck.floats(4, min=0.5, max=1, via=jnp.cumsum), "w": opcheck.floats()}
    examples = [(jnp.arange(4.0), jnp.ones(()))]
    op = declare_op(scale_maximum, lambda g, x, w: (None, g * x[-1]), inputs, host=True, wrt=["w"], examples=examples)
    assert opcheck.check(op, checks="gradient", points=4).uses["two forwards before a backward"] == "checked"


def test_derived_batching_is_reported_as_skipped():
    result = opcheck.check(lambda x: jnp.sin(x), inputs={"x": LARGE}, checks=["values", "batching"], points=1)
    assert "only traced" in result.skipped["batching"] and result.uses["vmap"] != "checked"


def test_derived_batching_runs_at_a_small_example_that_follows_a_large_one():
    examples = [(jnp.linspace(0, 1, size),) for size in (2 * LARGE_SIZE, 4)]
    result = opcheck.check(opcheck.op(lambda x: jnp.sin(x), examples=examples), checks="batching")
    assert result.checks["batching"] and "batching" not in result.skipped and result.uses["vmap"] == "checked"


def test_activations_kept_outside_residuals_are_found():
    activations = {}

    def run_forward(x):
        activations["x"] = x
        return x * x

    op = declare_op(run_forward, lambda g, x: 2 * g * activations["x"], {"x": LARGE}, host=True, points=1)
    assert "second forward" in get_finding(op, checks="gradient").message


def test_mismatch_is_confirmed_without_holding_every_perturbation(monkeypatch):
    row_counts, perturb_input = [], perturbation._perturb_input

    def count_rows(*args):
        perturbed = perturb_input(*args)
        row_counts.append(len(perturbed))
        return perturbed

    monkeypatch.setattr(perturbation, "_perturb_input", count_rows)
    op = opcheck.op(lambda x: 1.001 * x, reference=lambda x: x, inputs={"x": LARGE}, wrt=[], points=1)
    assert get_finding(op, checks="values").kind == "BadOutput"
    assert row_counts[:32] == [2] * 32
