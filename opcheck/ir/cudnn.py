"""What cuDNN's fused attention and block-scaled product compute, in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp


def evaluate_scaled_matmul(eqn: Any, left: Any, right: Any, left_scales: Any, right_scales: Any) -> list[Any]:
    def dequantize(values: Any, scales: Any) -> Any:
        block_size = values.shape[-1] // scales.shape[-1]
        return values.astype(jnp.float32) * jnp.repeat(scales.astype(jnp.float32), block_size, axis=-1)

    product = jnp.einsum("bmk,bnk->bmn", dequantize(left, left_scales), dequantize(right, right_scales))
    return [product.astype(eqn.outvars[0].aval.dtype)]


def evaluate_attention(eqn: Any, query: Any, key: Any, value: Any, bias: Any, *others: Any) -> list[Any]:
    """Return the output, and under differentiation also the logarithm of each softmax denominator."""
    attention = _Attention(eqn, query, key, bias, others)
    log_sums = jax.nn.logsumexp(attention.scores, axis=-1)
    output = jnp.exp(attention.scores - log_sums[..., None]) @ attention.read_operand(value)
    return [attention.write_result(output, eqn.outvars[0].aval), log_sums][: len(eqn.outvars)]


def evaluate_attention_vjp(eqn: Any, query: Any, key: Any, value: Any, bias: Any, *others: Any) -> list[Any]:
    """Like cuDNN, this uses the saved `log_sums` and `output`, which a caller such as ring attention may replace."""
    attention = _Attention(eqn, query, key, bias, others)
    log_sums, output, cotangent = others[_SEQUENCE_OPERAND_COUNT:]
    query, key, value, output, cotangent = map(attention.read_operand, (query, key, value, output, cotangent))
    weights = jnp.exp(attention.scores - log_sums[..., None])
    score_gradient = weights * (cotangent @ value.mT - jnp.sum(cotangent * output, axis=-1, keepdims=True))
    scaled = score_gradient * eqn.params["scale"]
    gradients = [scaled @ key, scaled.mT @ query, weights.mT @ cotangent]
    results = [attention.write_result(gradient, var.aval) for gradient, var in zip(gradients, eqn.outvars)]
    if len(eqn.outvars) > len(results):
        broadcast_axes = [axis for axis, size in enumerate(bias.shape) if size == 1]
        results.append(score_gradient.sum(broadcast_axes, keepdims=True).astype(bias.dtype))
    return results


_SEQUENCE_OPERAND_COUNT = 6  # The lengths, offsets and page tables of queries and keys. An unused one is empty.


class _Attention:
    """Computes in float32, with the axes (batch, query head, position, feature)."""

    def __init__(self, eqn: Any, query: Any, key: Any, bias: Any, others: tuple[Any, ...]) -> None:
        params = eqn.params
        mask_name = params["mask_type"].name
        has_ragged_sequences = any(operand.size for operand in others[:_SEQUENCE_OPERAND_COUNT])
        has_modified_scores = params["dropout_rate"] or params.get("score_mod")
        if has_ragged_sequences or has_modified_scores or mask_name not in ("NO_MASK", "CAUSAL"):
            raise NotImplementedError("cuDNN's dropout bits, and its results in padded rows, are not specified.")
        self.head_axis = 1 if params["layout"] else 2  # BNTH or BTNH.
        self.head_count = query.shape[self.head_axis]

        scores = self.read_operand(query) @ self.read_operand(key).mT * params["scale"]
        if bias.size:
            scores += bias.astype(jnp.float32)
        distances = jnp.arange(scores.shape[-2])[:, None] - jnp.arange(scores.shape[-1])
        if mask_name == "CAUSAL":
            scores = jnp.where(distances >= 0, scores, -jnp.inf)
        if window_length := params["sliding_window_length"]:
            scores = jnp.where(distances < window_length, scores, -jnp.inf)
        self.scores = scores

    def read_operand(self, array: Any) -> Any:
        array = jnp.swapaxes(array.astype(jnp.float32), 1, self.head_axis)
        return jnp.repeat(array, self.head_count // array.shape[1], axis=1)

    def write_result(self, array: Any, aval: Any) -> Any:
        """Sum over the query heads that share a head of `aval`, and convert to its layout and dtype."""
        grouped = array.reshape(len(array), aval.shape[self.head_axis], -1, *array.shape[2:])
        return jnp.swapaxes(grouped.sum(axis=2), 1, self.head_axis).astype(aval.dtype)
