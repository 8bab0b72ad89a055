"""The path for points that are too large for the host, with its threshold lowered to a size that is quick to check."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import declare_op, get_finding

import opcheck
from opcheck import SpecError, floats, ints
from opcheck.execution import device_memory
from opcheck.generation import device_values, signature
from opcheck.generation.plan import Plan

SHAPE = (40, 50)
INPUTS = {"x": floats(SHAPE)}
LIMIT_TEXT = "over 1,000 input or output elements"


@pytest.fixture(autouse=True)
def lower_host_limit(monkeypatch):
    monkeypatch.setattr(signature, "MAX_HOST_ELEMENTS", 1000)
    monkeypatch.setattr(device_values, "_POOL_SIZE", 512)
    jax.config.update("jax_disable_most_optimizations", True)  # Compiles take most of the time.
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def compute_sin_gradient(g, x):
    return g * jnp.cos(x)


def wrap_in_callback(function):
    return lambda *arrays: jax.pure_callback(function, jax.ShapeDtypeStruct(SHAPE, jnp.float32), *arrays)


def test_a_correct_op_passes_and_lists_the_checks_that_did_not_run():
    result = opcheck.check(declare_op(jnp.sin, compute_sin_gradient, INPUTS))
    assert result.checks == {"signature": 4, "values": 4, "gradient": 4}
    assert result.resolution < 1e-5
    assert result.accuracy["grad x"].error < 1e-6
    assert all(LIMIT_TEXT in result.skipped[name] for name in ("purity", "optimization", "second-order", "batching"))
    assert [name for name, status in result.uses.items() if status == "checked"] == ["vjp"]


def test_one_wrong_element_is_located_although_the_tolerance_of_the_others_exceeds_it():
    op = declare_op(jnp.sin, lambda g, x: (g * jnp.cos(x)).at[13, 7].add(1), INPUTS, tolerance=0.05)
    finding = get_finding(op, checks=["gradient"])
    assert (finding.kind, finding.input) == ("BadGradient", "x")
    assert finding.region == "dx[13:14, 7:8] (1 of 2,000 elements)"
    rule, measured = map(float, finding.evidence[0].split()[-3::2])
    assert rule - measured == pytest.approx(1, abs=1e-5)


def test_a_fault_at_the_large_size_alone_is_found_after_the_small_sizes_pass():
    op = declare_op(
        jnp.sin, lambda g, x: (g * jnp.cos(x)).at[32:].set(0), {"x": floats("n 50")}, dims={"n": [2, 40]}, points=1
    )
    assert get_finding(op, checks=["gradient"]).region == "dx[32:40, 0:50] (400 of 2,000 elements)"


def test_ties_in_half_precision_pass():
    result = opcheck.check(lambda x: jax.nn.relu(x).max(axis=1), jnp.ones(SHAPE, jnp.bfloat16), checks=["gradient"])
    assert result.resolution < 1e-4


def test_an_overflow_at_a_bound_is_found():
    op = opcheck.op(lambda x: jnp.log(jnp.exp(x).sum()), inputs={"x": floats(SHAPE, min=-1, max=85)})
    finding = get_finding(op, checks=["values"])
    assert finding.kind == "InvalidValue"
    assert "85 in every element of x" in finding.diagnosis[-1]


def test_an_example_is_checked_at_its_own_values():
    example = np.random.default_rng(0).random(SHAPE, np.float32)
    example[3, 4] = 60
    op = declare_op(lambda x: jnp.sin(x), lambda g, x: g * jnp.cos(x) * (x < 50), None, examples=[(example,)])
    finding = get_finding(op, checks=["gradient"])
    assert finding.region.startswith("dx[3:4, 4:5]")
    assert "examples[0]" in finding.diagnosis[-1]


def test_a_different_reference_is_located():
    op = opcheck.op(jnp.sin, inputs=INPUTS, reference=lambda x: jnp.sin(x).at[-1].add(0.01))
    finding = get_finding(op, checks=["values"])
    assert (finding.kind, finding.region) == ("BadOutput", "out[39:40, 0:50] (50 of 2,000 elements)")


def test_a_rule_that_rounds_to_bfloat16_is_inaccurate():
    op = declare_op(jnp.sin, lambda g, x: (g * jnp.cos(x)).astype(jnp.bfloat16).astype(x.dtype), INPUTS)
    assert "right in float64" in get_finding(op, checks=["gradient"]).message


def test_large_outputs_of_small_inputs_are_checked():
    op = declare_op(lambda x: jnp.broadcast_to(x, SHAPE), lambda g, x: g.mean(0), {"x": floats(50)})
    assert get_finding(op, checks=["gradient"]).kind == "BadGradient"


def test_a_wrong_forward_mode_rule_is_found_through_via():
    op = opcheck.op(jnp.log, inputs={"x": floats(SHAPE, via=jax.nn.softmax)}, mode="forward")
    op.jvp(lambda tangents, x: 1.001 * tangents[0] / x)
    assert get_finding(op, checks=["gradient"]).evidence[0].startswith("along a random direction")


def test_foreign_code_is_compared_with_its_reference():
    def declare_foreign_op(scale, **options):
        rule = wrap_in_callback(lambda g, x: np.asarray(g) * np.cos(np.asarray(x)) * scale)
        return declare_op(wrap_in_callback(lambda x: np.sin(np.asarray(x))), rule, INPUTS, **options)

    assert opcheck.check(declare_foreign_op(1, reference=jnp.sin)).resolution < 1e-3
    assert get_finding(declare_foreign_op(1.01, reference=jnp.sin), checks=["gradient"]).kind == "BadGradient"
    with pytest.raises(SpecError, match="needs a JAX reference="):
        opcheck.check(declare_foreign_op(1))


def test_a_required_size_that_assume_rejects_is_inconclusive():
    op = opcheck.op(jnp.sin, inputs={"x": floats("n")}, dims={"n": [2000]}, assume=lambda x: len(x) % 3 == 0)
    assert "n=2000: assume= is false" in get_finding(op).message


@pytest.mark.parametrize("size", [2000, 1000], ids=["on the device", "on the host"])
def test_intermediates_count_toward_the_memory_limit(monkeypatch, size):
    monkeypatch.setattr(device_memory, "read_device_bytes", lambda device: 2 * 10**6)
    op = opcheck.op(lambda x: jax.nn.softmax(jnp.outer(x, x)) @ x, inputs={"x": floats(size)})
    with pytest.raises(SpecError, match=r"needs at least [\d.]+ MB of cpu memory, and the limit is 1 MB"):
        opcheck.check(op)


def test_only_requirements_get_large_signatures():
    inputs = {"x": floats("b 4096"), "w": floats((4096, 128_000)), "labels": ints("b", min=0, max=127_999)}
    plan = Plan(opcheck.op(lambda x, w, labels: x @ w, inputs=inputs), seed=0, points=None)
    assert [source.signature.sizes for source in plan.sources] == [{"b": 3}]
