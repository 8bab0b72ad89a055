import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import declare_op, get_finding

import opcheck
from opcheck import floats, ints, journal
from opcheck.execution import probed_function
from opcheck.execution.probed_function import DeviceProbedFunction
from opcheck.numerics.probes import ProbedFunction

CASES = {
    "bounded": (lambda x, w: (jnp.log1p(x) @ w, x.sum()), {"x": floats((3, 4), min=0), "w": floats(4)}, {}),
    "complex": (lambda z, i: (z * z.conj())[i] * z[0], {"z": floats(3, dtype="complex64"), "i": ints(2, max=2)}, {}),
    "not finite": (lambda x, y: jnp.sqrt(x) + y, {"x": floats(3, min=0), "y": floats(3)}, {}),
    "forward mode": (lambda x, y: jnp.tanh(x) * y, {"x": floats(3), "y": floats()}, {"mode": "forward"}),
}


@pytest.fixture
def sample_pairs(monkeypatch):
    """Force sampling on the device, and return a list that collects (device samples, host samples) for each batch."""
    monkeypatch.setattr(probed_function, "_COMPILE_COST", 0)
    monkeypatch.setattr(probed_function, "_COMPILE_COST_PER_EQUATION", 0)
    pairs, sample = [], DeviceProbedFunction.sample_steps

    def sample_on_device_and_host(function, probes, steps):
        samples = sample(function, probes, steps)
        if 2 * len(probes) >= function._sampler.chunk_rows:
            pairs.append((samples, ProbedFunction.sample_steps(function, probes, steps)))
        return samples

    monkeypatch.setattr(DeviceProbedFunction, "sample_steps", sample_on_device_and_host)
    return pairs


@pytest.mark.quick
@pytest.mark.parametrize("name", CASES)
def test_device_samples_match_host_samples(sample_pairs, name):
    function, inputs, options = CASES[name]
    result = opcheck.check(function, inputs=inputs, points=100, checks="gradient,second-order", **options)
    assert result.status == "passed"
    assert sample_pairs
    for device_samples, host_samples in sample_pairs:
        np.testing.assert_allclose(device_samples, host_samples, rtol=1e-6, atol=1e-6)


def test_small_relative_error_is_detected_on_device(sample_pairs):
    rule = lambda g, x, y: (g * y, g * x * (1 + 1e-9))
    op = declare_op(jnp.multiply, rule, {"x": floats(5, dtype="float64"), "y": floats(5, dtype="float64")})
    assert get_finding(op, checks="gradient").input == "y"
    assert sample_pairs


@pytest.mark.parametrize(("size", "uses_device"), [(8, False), (2**15, True)])
def test_only_large_batches_are_sampled_on_device(monkeypatch, size, uses_device):
    batches, put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda *args: batches.append(args) or put(*args))
    assert opcheck.check(jnp.tanh, inputs={"x": floats(size)}, points=64, checks="gradient").status == "passed"
    assert bool(batches) == uses_device


def test_each_device_call_has_its_own_timeout(sample_pairs, monkeypatch):
    calls, begin, step = [], journal.current.begin_stage, probed_function._DeviceSampler.sample_steps

    def sample(sampler, probes, steps):
        calls.clear()
        samples = step(sampler, probes, steps)
        assert calls.count("backward") >= steps.shape[1] > 1
        return samples

    monkeypatch.setattr(journal.current, "begin_stage", lambda stage, *row: calls.append(stage) or begin(stage, *row))
    monkeypatch.setattr(probed_function._DeviceSampler, "sample_steps", sample)
    assert opcheck.check(jnp.sin, inputs={"x": floats(3)}, checks="gradient").ok
    assert sample_pairs
