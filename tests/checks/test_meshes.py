from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import declare_op, get_finding
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import opcheck
from opcheck import SpecError, bools, floats, ints
from opcheck.execution import dispatch
from opcheck.generation.plan import Plan
from opcheck.ir.compat_sharding import create_cpu_devices

MESH = {"data": 2}
OPTIONS = {"mesh": MESH, "inputs": {"x": floats(4, sharding=P("data")), "w": floats()}, "points": 8}


def scale_shards(x, w):
    return jax.shard_map(jnp.multiply, in_specs=(P("data"), P()), out_specs=P("data"))(x, w)


def declare_scaling(psum_count):
    def compute_shard_gradients(g, x, w):
        w_gradient = (g * x).sum()
        for _ in range(psum_count):
            w_gradient = lax.psum(w_gradient, "data")
        return g * w, w_gradient

    specs = {"in_specs": (P("data"), P("data"), P()), "out_specs": (P("data"), P())}
    rule = jax.shard_map(compute_shard_gradients, **specs, check_vma=False)
    return declare_op(scale_shards, lambda g, x, w: rule(g, x, w), **OPTIONS)


def shard_array(array, axis_type):
    mesh = Mesh(create_cpu_devices(2), ("data",), axis_types=(axis_type,))
    return jax.device_put(np.float32(array), NamedSharding(mesh, P("data")))


@pytest.mark.quick
def test_sharded_rule_is_verified_in_float64_without_changing_jax_devices():
    devices = jax.devices()
    result = opcheck.check(declare_scaling(psum_count=1))
    assert result.resolution < 1e-5
    assert {"devices", "second-order", "batching"} <= result.checks.keys()
    assert jax.devices() == devices


@pytest.mark.parametrize("psum_count", [0, 2])
def test_missing_or_doubled_psum_is_found(psum_count):
    finding = get_finding(declare_scaling(psum_count), checks=["gradient"])
    assert (finding.kind, finding.input) == ("BadGradient", "w")


def test_reduction_over_one_shard_is_found():
    center_shards = jax.shard_map(lambda x: x - x.mean(), in_specs=P("data"), out_specs=P("data"))
    finding = get_finding(lambda x, w: w * center_shards(x), **OPTIONS, checks=["devices"])
    assert (finding.kind, finding.reason) == ("BadOutput", "sharding")


def test_ring_shift_may_depend_on_mesh_size():
    def shift_shard(x):
        size = lax.axis_size("data")
        return lax.ppermute(x, "data", [(index, (index + 1) % size) for index in range(size)])

    shift = jax.shard_map(shift_shard, in_specs=P("data"), out_specs=P("data"))
    assert opcheck.check(lambda x, w: w * shift(x), **OPTIONS, checks=["devices"]).status == "passed"


@pytest.mark.quick
def test_op_that_needs_explicit_axes_gets_them():
    sum_squares = jax.shard_map(lambda x: lax.psum(x @ x, "data"), out_specs=P())
    options = {"reference": lambda x, w: w * (x @ x), "checks": ["values", "gradient"]}
    assert opcheck.check(lambda x, w: w * sum_squares(x), **OPTIONS, **options).resolution < 1e-5


@pytest.mark.quick
def test_example_keeps_explicit_sharding():
    x = shard_array([1, 2, 3, 4], AxisType.Explicit)
    sine = jax.shard_map(jnp.sin, mesh=x.sharding.mesh, in_specs=P("data"), out_specs=P("data"))
    assert opcheck.check(sine, x, checks=["gradient"]).status == "passed"


def test_cotangent_is_sharded_like_the_output():
    sum_rows = custom_partitioning(lambda g: g.sum(0))
    sum_rows.def_partition(  # The psum is missing.
        partition=lambda mesh, args, _: (mesh, lambda g: g.sum(0), NamedSharding(mesh, P()), (args[0].sharding,)),
        sharding_rule="b d -> d",
    )
    example = (shard_array([[1], [2], [3], [4]], AxisType.Auto), np.ones(1, np.float32))
    op = declare_op(lambda x, bias: x + bias, lambda g, x, bias: (g, sum_rows(g)), inputs=None, examples=[example])
    assert get_finding(op, checks=["gradient"]).input == "bias"


def test_generated_sizes_are_divisible():
    inputs = {
        "x": floats("b n+1 h*d", sharding=P("data", "model", "pipeline")),
        "mask": bools("b", sharding=P(("data", "model"))),
        "ids": ints("k", sharding=P("model")),
    }
    mesh = {"data": 2, "model": 3, "pipeline": 4}
    op = opcheck.op(lambda x, mask, ids: x, inputs=inputs, mesh=mesh, dims={"k": range(1, 20)})
    plan = Plan(op, seed=0, points=None)
    shapes = np.array([[*leaf.shape for leaf in source.signature.leaves] for source in plan.generated_sources])
    assert not (shapes % [2, 3, 4, 6, 3]).any()
    assert {3, 15, 18} <= set(shapes[:, -1])
    assert not plan.unmet_requirements


@pytest.mark.parametrize(
    ("shape", "sharding", "options", "message"),
    [
        ("n", P("data"), {}, "needs a mesh"),
        ("n", P("date"), {"mesh": MESH}, "mesh axis"),
        ("n", "data", {"mesh": MESH}, "takes a jax.P"),
        ("n", P("data", None), {"mesh": MESH}, "rank 1"),
        ("n m", P("data", "data"), {"mesh": MESH}, "twice"),
        ("*batch n", P("data"), {"mesh": MESH}, "rank varies"),
        (3, P("data"), {"mesh": MESH}, "unequal shards"),
        ("n", P("data"), {"mesh": MESH, "dims": {"n": [2, 5]}}, "holds 5"),
        ("n", P("data"), {"mesh": MESH, "dims": {"n": range(1, 9, 2)}}, "holds no size"),
        ("n", None, {"mesh": {"data": 0}}, "mesh"),
        ("n", None, {"mesh": {"data": 1000}}, "limit is 64"),
        ("n", None, {"mesh": MESH, "host": True}, "host op"),
    ],
)
def test_invalid_declaration_is_rejected(shape, sharding, options, message):
    with pytest.raises(SpecError, match=message):
        opcheck.op(lambda x: x, inputs={"x": floats(shape, sharding=sharding)}, **options)


@pytest.mark.quick
def test_audit_checks_rule_inside_shard_map():
    def audit_sum(factor):
        total = jax.custom_vjp(lambda x: lax.psum(x * x, "data"))
        total.defvjp(lambda x: (total(x), x), lambda x, g: (factor * x * g,))
        model = jax.shard_map(total, in_specs=P("data"), out_specs=P())
        return opcheck.audit(model, np.float32([1, 2, 3, 4]), mesh=MESH)

    assert list(audit_sum(factor=2).rules.values()) == ["right"]
    with pytest.raises(opcheck.BadGradient):
        audit_sum(factor=4)


def test_sharded_calls_are_not_queued(monkeypatch):
    wait_for_results = mock.Mock(wraps=jax.block_until_ready)
    monkeypatch.setattr(jax, "block_until_ready", wait_for_results)
    sharded = shard_array(np.ones(4), AxisType.Auto)
    dispatch.call_asynchronously(lambda x: [jnp.ones(4)], [np.ones((3, 4))], "forward")
    assert wait_for_results.call_count == 0
    dispatch.call_asynchronously(lambda x: [sharded], [np.ones((3, 4))], "forward")
    dispatch.call_in_chunks(lambda x: [sharded], [np.ones((8, 4))], 4, "forward")
    assert wait_for_results.call_count == 3 + 2
