from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import VECTOR_INPUTS, declare_op
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxtyping import Array, Float, Int

import opcheck
from opcheck import SpecError, floats, ints, static
from opcheck.spec import shapes


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: opcheck.op(lambda x: x, input=VECTOR_INPUTS), "Did you mean 'inputs'"),
        (
            lambda: opcheck.op(lambda x, gain: x, inputs={**VECTOR_INPUTS, "gian": floats()}),
            "Did you mean 'gain'.*x, gain",
        ),
        (lambda: opcheck.op(lambda x, y: x, inputs=VECTOR_INPUTS), "'y' has no input"),
        (lambda: opcheck.op(lambda x: x), "Nothing says what values x takes"),
        (lambda: opcheck.op(lambda x: x, inputs=VECTOR_INPUTS, dims={"n": (1, 8)}), "tuple"),
        (lambda: opcheck.op(lambda x: x, inputs=VECTOR_INPUTS, dims={"m": 3}), "no dimension 'm'"),
        (lambda: opcheck.op(lambda x: x, inputs=VECTOR_INPUTS, wrt=["y"]), "wrt"),
        (lambda: opcheck.op(lambda x: x, inputs=VECTOR_INPUTS, skip=["gradients"]), "Did you mean 'gradient'"),
        (lambda: opcheck.op(lambda out: out, inputs={"out": floats()}), "named 'out'"),
        (lambda: opcheck.op(lambda x: x, examples=[np.ones(2)]), r"examples=\[\(x,\)\]"),
        (lambda: opcheck.op(lambda x: x, inputs=VECTOR_INPUTS, devices=[]), "devices= is empty"),
        (lambda: opcheck.op(lambda x: x, inputs=VECTOR_INPUTS).property(True), "property takes a function"),
        (lambda: opcheck.op(lambda x: x, inputs=VECTOR_INPUTS).impl("cpu")(None), "impl takes a function"),
        (lambda: opcheck.like(SimpleNamespace(w=np.ones(2))), "no array.*SimpleNamespace.*pytree"),
        (lambda: opcheck.like({"b": 0.0}), "no array"),
        (lambda: opcheck.like(None), "no array"),
        (lambda: floats("2*'n'"), "cannot be parsed"),
        (lambda: floats("n", minimum=0), "Did you mean 'min'"),
        (lambda: floats(min=2, max=1), "above"),
        (lambda: floats("b,n"), "Separate axes with spaces"),
        (lambda: floats(max=1e6, dtype="float16"), "does not fit"),
        (lambda: opcheck.check(lambda x: x, inputs={"x": floats((2**20, 2**20))}), "the limit is"),
        (lambda: opcheck.check(lambda x: x, inputs=VECTOR_INPUTS, dims={"n": range(1, 2**40)}), "the limit is"),
    ],
)
def test_a_mistake_is_answered_with_what_to_write(make, words):
    with pytest.raises(SpecError, match=words):
        make()


@pytest.mark.parametrize("name", ["grad", "fwd", "jvp", "impl", "property"])
def test_assignment_to_decorator_is_rejected(name):
    op = opcheck.op(jnp.sin, inputs=VECTOR_INPUTS)
    with pytest.raises(SpecError, match=f"@op.{name}"):
        setattr(op, name, jnp.cos)


def test_second_implementation_for_one_device_is_rejected():
    op = opcheck.op(jnp.sin, inputs=VECTOR_INPUTS)
    op.impl("gpu")(jnp.sin)
    op.impl("cpu")(jnp.sin)
    with pytest.raises(SpecError, match=r'@impl\("gpu"\) already'):
        op.impl("gpu")(jnp.cos)
    assert op.impls["gpu"] is jnp.sin


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.text(max_size=20) | st.text("nb012 +-*/#%()_.,=", max_size=20))
def test_the_shape_parser_reads_or_refuses(text):
    try:
        shape = shapes.parse_shape(text)
    except SpecError:
        return
    assert len(shape) == len(text.split())


def test_the_shape_parser_runs_no_code(tmp_path):
    with pytest.raises(SpecError):
        shapes.parse_shape("open('made','w')")
    assert not list(tmp_path.iterdir())


def test_shapes_resolve():
    sizes = {"batch": (2, 3), "n": 4, "b": 5}
    assert shapes.resolve_shape(shapes.parse_shape("*batch 2*n n+1 #b 3"), sizes, broadcast_indices=[3]) == (
        2,
        3,
        8,
        5,
        1,
        3,
    )


@pytest.mark.parametrize("name", ["\u00b5", "\ufb01", "x\u0302", "in", "lambda", "None", "min"])
def test_any_identifier_can_name_a_dimension(name):
    shape = floats(f"{name} 2*{name} max({name},4)+1").shape
    assert [axis.dimension_names for axis in shape] == [[name]] * 3
    assert shapes.resolve_shape(shape, {name: 3}) == (3, 6, 5)
    assert shapes.infer_sizes([(shape[1:2], (6,))]) == {name: 3}


def test_inputs_are_read_from_annotations():
    def pick(x: Float[Array, "n d"], rows: Int[Array, " k"]):  # noqa: F722
        return x[rows % len(x)]

    assert opcheck.check(pick, checks="gradient", points=16).resolution < 1e-5


def test_a_host_op_is_callable_under_transforms():
    phi = declare_op(
        lambda x: np.arange(5) * x, lambda g, x: (np.arange(5) * g).sum(), {"x": floats()}, returns=floats(5), host=True
    )
    assert jax.jacobian(phi)(1.0).tolist() == [0, 1, 2, 3, 4]
    assert jax.jit(jax.vmap(phi))(jnp.array([1.0, 2.0]))[1].tolist() == [0, 2, 4, 6, 8]


def test_a_call_uses_the_declared_rules():
    inputs = {**VECTOR_INPUTS, "bits": ints(), "scale": static(2)}
    op = declare_op(lambda x, bits, *, scale: jnp.round(x), lambda g, x, bits, *, scale: (scale * g, None), inputs)
    op.jvp(lambda tangents, x, bits, *, scale: 5 * tangents[0])
    call, x = lambda x: op(x, 3, scale=2), jnp.ones(2)
    assert jax.jit(jax.vmap(jax.grad(lambda x: call(x).sum())))(x[None]).tolist() == [[2, 2]]
    assert jax.jvp(call, (x,), (x,))[1].tolist() == [5, 5]


def test_checking_leaves_the_configuration_alone():
    before = dict(jax.config.values)
    opcheck.check(jnp.sin, inputs={"x": floats(2, dtype="float64")}, points=8)
    assert dict(jax.config.values) == before


def test_checking_works_under_debug_nans():
    with jax.debug_nans(True):
        assert opcheck.check(jnp.sqrt, inputs={"x": floats(2)}, points=64).set_aside > 0
