"""An external program that prints six digits, with a gradient derived analytically."""

import subprocess

import numpy as np

import opcheck
from opcheck import floats

TIMES = np.array([1.0, 2.0, 3.0])
AWK_PROGRAM = "BEGIN { for (t = 1; t <= 3; t++) print amount * exp(-rate * t) }"


@opcheck.op(
    inputs={"amount": floats(min=0.1, max=10), "rate": floats(min=0, max=2)}, returns=floats(3), host=True, points=64
)
def decay(amount, rate):
    command = ["awk", "-v", f"amount={float(amount)!r}", "-v", f"rate={float(rate)!r}", AWK_PROGRAM]
    return np.array(subprocess.check_output(command).split(), float)


@decay.grad
def _(g, amount, rate):
    decay_factors = np.exp(-rate * TIMES)
    return g @ decay_factors, g @ (-amount * TIMES * decay_factors)
