"""The nodes that a rewrite sees, and the changes that are findings."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import get_finding

import opcheck
from opcheck import floats

MATRIX = jnp.arange(6.0).reshape(2, 3) - 2
OPTIONS = {"checks": "optimization", "points": 32, "wrt": []}


def list_nodes(pattern, function, describe=lambda node: node, earlier_rewrites=()):
    descriptions = []
    record = opcheck.rewrite(pattern)(lambda node: descriptions.append(describe(node)))
    jax.eval_shape(opcheck.optimize(function, [*earlier_rewrites, record]), MATRIX)
    return descriptions


def find_producer(node, index, primitive):
    producer = node and node.producer(index)
    return producer if producer and producer.primitive == primitive else None


def scale_rows(x, scale):
    return jax.nn.silu(scale[:, None] * x)


@pytest.mark.quick
@pytest.mark.parametrize("earlier_rewrites", [[], [opcheck.rewrite("erf")(lambda node: None)]])
@pytest.mark.parametrize(
    ("pattern", "function", "expected_params"),
    [
        (jax.nn.relu, lambda x: jax.nn.relu(jax.nn.relu(x)) + jnp.maximum(x, 0), [{}, {}]),
        (jax.nn.softmax, lambda x: jax.nn.softmax(jax.nn.softmax(x), axis=0), [{"axis": -1}, {"axis": 0}]),
        (jax.nn.gelu, lambda x: jax.nn.gelu(x, approximate=False), [{"approximate": False}]),
        (jax.nn.leaky_relu, lambda x: jax.nn.leaky_relu(x, 0.2), []),
        (
            partial(jax.nn.leaky_relu, negative_slope=0.2),
            lambda x: jax.nn.leaky_relu(x, 0.2),
            [{"negative_slope": 0.2}],
        ),
        (scale_rows, lambda x: jax.jit(scale_rows)(x, x[:, 0]), [{}]),
    ],
)
def test_function_pattern_matches_its_calls(pattern, function, expected_params, earlier_rewrites):
    nodes = list_nodes(pattern, function, earlier_rewrites=earlier_rewrites)
    assert [node.params for node in nodes] == expected_params
    assert all(node.inputs[0].shape == MATRIX.shape for node in nodes)


@pytest.mark.quick
def test_consumers_include_calls_and_exclude_dead_code():
    def function(x):
        y = jnp.sin(x)
        jnp.cos(y)
        return jax.nn.softmax(y) + jax.jit(jnp.exp)(y) + jax.nn.relu(y) + jax.nn.sigmoid(y) + y * y

    (node,) = list_nodes("sin", function)
    assert [consumer.primitive for consumer in node.consumers] == ["softmax", "exp", "relu", "logistic", "mul"]
    assert all(consumer.producer(0) is node for consumer in node.consumers)


def test_constant_is_read_through_casts_and_broadcasts():
    constants = []
    record = opcheck.rewrite("mul")(lambda node: constants.extend([node.get_constant(0), node.get_constant(1)]))
    opcheck.optimize(lambda x: x * jnp.broadcast_to(jnp.asarray(np.arange(3)), (2, 3)).astype(x.dtype), [record])(
        MATRIX
    )
    assert constants[0] is None
    np.testing.assert_array_equal(constants[1], np.float32([[0, 1, 2]] * 2), strict=True)


@pytest.mark.parametrize("patterns", [(), (3,), (lambda node: None,)])
def test_invalid_pattern_is_rejected(patterns):
    with pytest.raises(opcheck.SpecError):
        opcheck.rewrite(*patterns)


def test_finding_shows_parameters_of_wrong_reassociation():
    @opcheck.rewrite("dot_general")
    def reassociate(node):
        if inner := find_producer(node, 0, "dot_general"):
            return inner.inputs[0] @ (inner.inputs[1] @ node.inputs[1])

    function = lambda a, b, c: jnp.einsum("ij,kj->ik", a, b) @ c
    finding = get_finding(function, inputs=dict.fromkeys("abc", floats((2, 2))), rewrites=[reassociate], **OPTIONS)
    (old_node,) = [line for line in finding.evidence if line.startswith("old node")]
    assert "dimension_numbers=(((1,), (1,)), ((), ()))" in old_node


@opcheck.rewrite("exp")
def cancel_exp_of_log(node):
    return logarithm.inputs[0] if (logarithm := find_producer(node, 0, "log")) else None


@opcheck.rewrite("mul")
def fold_zero_product(node):
    return jnp.zeros_like(node.inputs[0]) if node.get_constant(1) == 0 else None


@pytest.mark.parametrize(
    ("function", "rewrite", "failing_input", "passing_input"),
    [
        (lambda x: jnp.exp(jnp.log(x)), cancel_exp_of_log, floats(), floats(min=0.1)),
        (lambda x: 1 + x * 0, fold_zero_product, floats(also=[np.inf]), floats()),
    ],
)
def test_changed_nan_is_finding_only_at_declared_inputs(function, rewrite, failing_input, passing_input):
    finding = get_finding(function, inputs={"x": failing_input}, rewrites=[rewrite], **OPTIONS)
    assert (finding.kind, finding.reason) == ("BadOptimization", rewrite.__name__)
    assert opcheck.check(function, inputs={"x": passing_input}, rewrites=[rewrite], **OPTIONS).status == "passed"


def test_removed_cast_is_finding_unless_output_dtype_hides_it():
    @opcheck.rewrite("convert_element_type")
    def remove_cast_pair(node):
        inner = find_producer(node, 0, "convert_element_type")
        return inner.inputs[0] if inner and inner.inputs[0].dtype == node.params["new_dtype"] else None

    round_trip = lambda x: x.astype("float16").astype("float32")
    options = {"inputs": {"x": floats(3)}, "rewrites": [remove_cast_pair], **OPTIONS}
    assert "explicit cast" in get_finding(round_trip, **options).message
    assert opcheck.check(lambda x: (2 * round_trip(x)).astype("bfloat16"), **options).status == "passed"


def test_stabilizing_rewrite_passes_where_original_fails():
    @opcheck.rewrite("log")
    def fuse_logsumexp(node):
        if exponential := find_producer(find_producer(node, 0, "reduce_sum"), 0, "exp"):
            return jax.nn.logsumexp(exponential.inputs[0])

    function = lambda x: jnp.log(jnp.exp(x).sum())
    options = {"inputs": {"x": floats(3, min=-1000, max=1000)}, "checks": "optimization,values,gradient"}
    assert get_finding(function, **options).kind == "InvalidValue"
    assert opcheck.check(function, rewrites=[fuse_logsumexp], **options).status == "passed"


@pytest.mark.parametrize(("scale", "is_correct"), [(1, True), (1.01, False)])
def test_rewrite_is_not_compared_where_original_cancels_in_float64(scale, is_correct):
    @opcheck.rewrite("log")
    def fuse_softplus(node):
        return -scale * jax.nn.softplus(node.producer(0).producer(1).inputs[0])

    function = lambda x: jnp.log(1 - jax.nn.sigmoid(x))
    options = {"examples": [(np.float32(1),), (np.float32(36.1),)], "rewrites": [fuse_softplus], **OPTIONS}
    if is_correct:
        assert opcheck.check(function, **options).status == "passed"
    else:
        assert get_finding(function, **options).reason == "fuse_softplus"


def test_transform_that_avoids_a_wrong_forward_does_not_excuse_it():
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(x) + 1, x), lambda x, g: (g * jnp.cos(x),), optimize_remat=True)
    assert get_finding(sine, np.float32([1, 2]), rewrites=[jax.checkpoint], checks="values").kind == "BadOutput"
