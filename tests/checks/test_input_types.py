import jax.numpy as jnp
import numpy as np
import pytest
from helpers import declare_op, get_finding

import opcheck
from opcheck import floats, ints
from opcheck.generation import saved_failures
from opcheck.generation.plan import Plan
from opcheck.generation.values import is_allowed
from opcheck.spec.inputs import FLOAT_DTYPES

NARROW_DESCRIPTIONS = [
    *(floats(5, dtype=dtype) for dtype in FLOAT_DTYPES if jnp.dtype(dtype).itemsize == 1),
    *(ints(5, dtype=dtype) for dtype in ("int2", "uint2", "int4", "uint4")),
]


@pytest.mark.parametrize("description", NARROW_DESCRIPTIONS, ids=lambda description: description.dtypes[0].name)
def test_narrow_values_are_valid_and_can_be_saved(description, tmp_path):
    [source] = Plan(opcheck.op(lambda q: q, inputs={"q": description}), seed=0, points=None).generated_sources
    with np.errstate(all="ignore"):
        points = source.generate_first_points(64)
    [values] = points.parameters
    assert is_allowed(values, source.signature.leaves[0]).all()
    assert len(np.unique(values.astype(float))) > 1

    path = tmp_path / "failures" / "op.npz"
    saved_failures.save_failure(path, points)
    assert (
        saved_failures.load_failure(path, lambda _: [source.signature]).parameters[0].tobytes() == values[0].tobytes()
    )


@pytest.mark.parametrize("options", [{"max": 500}, {"also": [np.inf]}])
def test_value_outside_narrow_dtype_is_rejected(options):
    with pytest.raises(opcheck.SpecError, match="float8_e4m3fn"):
        floats(dtype="float8_e4m3fn", **options)


def test_frozen_float8_weights_do_not_hide_small_error():
    inputs = {"x": floats(3), "q": floats(3, dtype="float8_e4m3fn")}
    rule = lambda g, x, q: (1.001 * g * q.astype(g.dtype), None)
    op = declare_op(lambda x, q: x * q.astype(x.dtype), rule, inputs, wrt=["x"], points=16)
    assert get_finding(op, checks=["gradient"]).kind == "BadGradient"


def test_integer_via_gives_permutations():
    inputs = {"x": floats(4), "order": ints(4, max=99, via=jnp.argsort)}
    example = (np.ones(4, np.float32), opcheck.drawn([9, 50, 3, 3]))
    rule = lambda g, x, order: (g[jnp.argsort(order)], None)  # Right only for a permutation.
    op = declare_op(lambda x, order: x[order], rule, inputs, examples=[example], points=16)
    assert opcheck.check(op, checks=["gradient"]).status == "passed"


@pytest.mark.quick
def test_residual_bytes_count_what_backward_reads():
    rule = lambda g, x: g * jnp.cos(jnp.sin(x)) * jnp.cos(x)
    op = declare_op(lambda x: jnp.sin(jnp.sin(x)), rule, dims={"n": [2, 5]}, points=8)
    array_bytes = np.zeros(5, np.float32).nbytes
    assert opcheck.check(op, checks=["gradient"]).residual_bytes == {"rule": array_bytes, "autodiff": 2 * array_bytes}
