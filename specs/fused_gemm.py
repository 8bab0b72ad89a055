"""Two rewrites that fold a scale and an added matrix into a matrix product: alpha * (a @ b) + c becomes one call."""

import jax.numpy as jnp

import opcheck
from opcheck import floats


def find_product_operand(node):
    """Return the matrix product that is an operand of the binary `node`, and the other operand."""
    for index in (0, 1):
        producer = node.producer(index)
        if producer and producer.primitive == "dot_general":
            return producer, node.inputs[1 - index]
    return None, None


@opcheck.rewrite("mul")
def fold_scale(node):
    product, alpha = find_product_operand(node)
    if product and jnp.ndim(alpha) == 0:
        a, b = product.inputs
        return (alpha * a) @ b


@opcheck.rewrite("add")
def fold_addend(node):
    product, c = find_product_operand(node)
    if product:
        a, b = product.inputs
        return jnp.hstack([a, c]) @ jnp.vstack([b, jnp.eye(b.shape[1], dtype=b.dtype)])


gemm = opcheck.op(
    lambda alpha, a, b, c: alpha * (a @ b) + c,
    inputs={"alpha": floats(), "a": floats("m k"), "b": floats("k n"), "c": floats("m n")},
    rewrites=[fold_scale, fold_addend],
)
