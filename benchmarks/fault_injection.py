"""Make faulty ops from correct ones.

A fault is a function `(gradient, x, xp) -> gradient`, where `x` is the input and `xp` is numpy or jax.numpy.
"""

import copy
import functools

import correct_ops
import jax
import jax.numpy as jnp
import numpy as np

import opcheck
from opcheck.spec.rules import is_floating


def zero_last_element(gradient, x, xp):
    is_kept = xp.arange(gradient.size) < gradient.size - 1
    return gradient * is_kept.reshape(gradient.shape)


CORRECT_OPS = {name: op for name, op in vars(correct_ops).items() if isinstance(op, opcheck.Op)}
FAULTS = {
    "negated": lambda gradient, x, xp: -gradient,
    "ten_percent_too_large": lambda gradient, x, xp: 1.1 * gradient,
    "last_element_zeroed": zero_last_element,
    "halved_where_positive": lambda gradient, x, xp: xp.where(x.real > 0, gradient / 2, gradient),
}


def make_scaling_fault(relative_error):
    return lambda gradient, x, xp: gradient * (1 + relative_error)


def inject_fault(op, fault, all_inputs=False):
    """Return a copy of `op` whose @grad rule applies `fault` to the gradient of the first input, or of all inputs."""
    xp = np if op.host else jnp
    correct_rule = op.rules["grad"]

    def apply_fault(gradient, x):
        if gradient is None or not is_floating(x):
            return gradient
        gradient = xp.asarray(gradient)
        # In half precision, the constant of a small fault would round to 1.
        widened = gradient.astype(xp.promote_types(gradient.dtype, "float32"))
        return fault(widened, x, xp).astype(gradient.dtype)

    @functools.wraps(correct_rule)
    def compute_faulty_gradients(g, *inputs, **keywords):
        gradients = correct_rule(g, *inputs, **keywords)
        gradients = list(gradients) if isinstance(gradients, tuple) else [gradients]
        for index, x in enumerate(inputs if all_inputs else inputs[:1]):
            if gradients[index] is not None:
                gradients[index] = jax.tree.map(apply_fault, gradients[index], x)
        return tuple(gradients)

    faulty_op = copy.copy(op)
    faulty_op.rules = op.rules | {"grad": compute_faulty_gradients}
    faulty_op.name = None  # The loader then names the copy after its own variable.
    return faulty_op
