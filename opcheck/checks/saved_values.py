"""Part of the purity check: one forward pass may be followed by several backward passes, as in a Jacobian."""

import copy
import functools
from typing import Any

import jax
import numpy as np

from opcheck.execution.differentiation import compute_host_vjp
from opcheck.execution.host_evaluator import HostEvaluator
from opcheck.execution.named_arrays import NamedArrays, select_names, select_point
from opcheck.execution.op_instance import OpInstance


def has_saved_values(instance: OpInstance) -> bool:
    return instance.is_host and "fwd" in instance.op.rules and instance.vjp is not None


def evaluate_second_backward(instance: OpInstance, arguments: NamedArrays) -> NamedArrays:
    """Return the results of a host op's rule, when an earlier call of it has had the same `saved` object."""
    rule = instance.op.rules["grad"]

    @functools.wraps(rule)
    def call_twice(*args: Any, **kwargs: Any) -> Any:
        first_kwargs = {name: value if name == "saved" else _copy_arrays(value) for name, value in kwargs.items()}
        rule(*_copy_arrays(args), **first_kwargs)
        return rule(*args, **kwargs)

    substitute = copy.copy(instance)
    substitute.op = copy.copy(instance.op)
    substitute.op.rules = instance.op.rules | {"grad": call_twice}
    sample = select_point(select_names(arguments, instance.vjp_or_forward.input_types), 0)
    evaluator = HostEvaluator(functools.partial(compute_host_vjp, substitute), sample, instance.placement, "backward")
    return evaluator.jit_program(arguments)


def _copy_arrays(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)
