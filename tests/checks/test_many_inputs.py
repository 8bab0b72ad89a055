import jax.numpy as jnp
import numpy as np
import pytest
from helpers import declare_op, get_finding

import opcheck
from opcheck.execution.derivative import Derivative

SCALES = {f"w{i:02}": 1e4 if i % 2 else 1e-2 for i in range(40)}


def declare_weighted_sum(faulty_names=()):
    def compute_vjp(g, params):
        gradients = {}
        for name, weights in params.items():
            factor = 1 + 1e-3 if name in faulty_names else 1.0
            gradients[name] = g * (SCALES[name] * jnp.cos(weights) * factor)
        return (gradients,)

    forward = lambda params: sum(SCALES[name] * jnp.sin(w) for name, w in params.items())
    return declare_op(forward, compute_vjp, None, examples=[({name: jnp.array([0.3, 1.1]) for name in SCALES},)])


@pytest.mark.parametrize("faulty_names", [["w00"], ["w38"], ["w04", "w07"]])
def test_small_gradient_among_large_ones_is_checked_at_its_own_scale(faulty_names):
    finding = get_finding(declare_weighted_sum(faulty_names), checks="gradient")
    assert finding.input == f"params['{faulty_names[0]}']"
    assert ("and so for params['w07'];" in finding.message) == (len(faulty_names) > 1)


def test_inputs_share_derivative_evaluations(monkeypatch):
    calls, read = [], Derivative.read_probes
    monkeypatch.setattr(Derivative, "read_probes", lambda *args: calls.append(1) or read(*args))
    assert opcheck.check(declare_weighted_sum(), checks="gradient").resolution < 1e-5
    assert len(calls) < len(SCALES)


def test_large_error_in_host_op_does_not_mask_small_error():
    def sum_sines(p):
        return sum(map(np.sin, p))

    def compute_vjp(g, p):
        factors = [np.where(p[0] > 0.5, 1.02, 1), *[1] * 7, 3]
        return ([g * np.cos(weights) * factor for weights, factor in zip(p, factors)],)

    op = declare_op(sum_sines, compute_vjp, None, examples=[([np.array([0.3, 1.1])] * 9,)], host=True)
    finding = get_finding(op, checks="gradient")
    assert "p[0] is wrong, and so for p[8];" in finding.message


def test_message_counts_every_input():
    message = get_finding(declare_weighted_sum(["w01", *list(SCALES)[30:]]), checks="gradient").message
    assert "params['w33'] and 6 others; for" in message
    assert message.endswith("and 25 others it is right.")


def test_joint_probe_does_not_hide_a_fault_at_rare_values_of_one_input():
    def compute_vjp(g, p):
        gradients = [g * jnp.cos(weights) for weights in p]
        gradients[7] *= jnp.where(p[7] < -0.9, 1.001, 1)
        return (gradients,)

    op = declare_op(lambda p: sum(map(jnp.sin, p)), compute_vjp, {"p": [opcheck.floats(2, min=-1, max=1)] * 12})
    assert get_finding(op, checks="gradient").input == "p[7]"
