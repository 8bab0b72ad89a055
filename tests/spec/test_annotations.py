# ruff: noqa: F401, F722, F821, UP037
import enum
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, NewType, NotRequired, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import pytest
from jaxtyping import (
    Array,
    ArrayLike,
    Float,
    Float8e5m2,
    Float16,
    Float32,
    Inexact,
    Int,
    PRNGKeyArray,
    PyTree,
    ScalarLike,
)

import opcheck
from opcheck import SpecError, floats, static
from opcheck.generation.covering import CoveringSet
from opcheck.generation.space import Space

if TYPE_CHECKING:
    import jaxtyping as jt
    from jax.typing import DTypeLike
    from no_such_module import Undefined

pytestmark = pytest.mark.quick

type Vector = Float[Array, "3"]
type Matrix = Float[Array, "2 3"]
type Reduction = Literal["sum", "mean"]
type Pair[T] = tuple[T, T]
type Maybe[T = Vector] = T | None
type Tree = Vector | tuple[Tree, Tree]
type Json = int | list[Json]
type GuardedVector = jt.Float[Array, "3"]
Logits = NewType("Logits", Vector)


class Padding(enum.Enum):
    SAME = 1
    VALID = 2


class Parameters(TypedDict):
    weight: Matrix
    bias: NotRequired[jt.Float[Array, "2"]]


class State[T](NamedTuple):
    position: T
    step_size: float = 0.5


@dataclass
class Layer:
    weight: Matrix
    reduction: Reduction


def declare_op(annotation, *default):
    def function(x, y):
        return x

    function.__annotations__ = {"x": Vector, "y": annotation}
    function.__defaults__ = default
    return opcheck.op(function)


def list_signatures(op):
    space = Space(op)
    choices = [dict(zip(space.options, values)) for values in itertools.product(*space.options.values())]
    return {str(space.build_signature(choice)) for choice in choices if space.is_valid_choice(choice)}


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (Vector, ["y: float32[3]"]),
        (Logits, ["y: float32[3]"]),
        (GuardedVector, ["y: float32[3]"]),
        (Reduction, ["y='sum'", "y='mean'"]),
        (Reduction | Literal["max", "sum"] | None, ["y='sum'", "y='mean'", "y='max'", "y=None"]),
        (Literal[1] | bool, ["y=1", "y=False", "y=True"]),
        (Padding, ["y=<Padding.SAME: 1>", "y=<Padding.VALID: 2>"]),
        (Vector | None, ["y: float32[3]", "y=None"]),
        ("jt.Float[Array, '3'] | None", ["y: float32[3]", "y=None"]),
        (Maybe, ["y: float32[3]", "y=None"]),
        (Maybe[Matrix], ["y: float32[2,3]", "y=None"]),
        (Vector | Matrix, ["y: float32[3]", "y: float32[2,3]"]),
        (Vector | float, ["y: float32[3]", "y: float32[]"]),
        (Float32[Array, "3"] | Float16[Array, "3"], ["y: float32[3]", "y: float16[3]"]),
        (Vector | Int[Array, "3"], ["y: float32[3]", "y: int32[3]"]),
        (Inexact[Array, "3"], ["y: float32[3]", "y: complex64[3]"]),
        (Annotated[Reduction, "a comment"] | None, ["y='sum'", "y='mean'", "y=None"]),
        (Annotated[float, static(0.0, 0.5)], ["y=0.0", "y=0.5"]),
        (Pair[Vector], ["y[0]: float32[3], y[1]: float32[3]"]),
        (tuple[Vector, Matrix] | None, ["y[0]: float32[3], y[1]: float32[2,3]", "y=None"]),
        (State[Vector], ["y.position: float32[3]"]),
        (dict[Literal["a", "b"], Vector], ["y['a']: float32[3], y['b']: float32[3]"]),
        (Parameters, ["y['bias']: float32[2], y['weight']: float32[2,3]", "y['weight']: float32[2,3]"]),
    ],
)
def test_every_member_is_drawn(annotation, expected):
    assert list_signatures(declare_op(annotation)) == {f"x: float32[3], {signature}" for signature in expected}


def test_nested_generic_alias_is_expanded():
    description = declare_op(Pair[Pair[Vector]]).inputs["y"]
    assert description == ((floats(3), floats(3)), (floats(3), floats(3)))


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (Float[ArrayLike, "n"], floats("n")),
        (Float[ArrayLike, "..."], floats("...")),
        (ScalarLike, floats()),
        (PRNGKeyArray, opcheck.keys()),
    ],
)
def test_union_of_equivalent_members_is_one_array(annotation, expected):
    assert declare_op(annotation).inputs["y"] == expected


@pytest.mark.parametrize(
    ("annotation", "default"),
    [
        (float, 1e-5),
        (bool, True),
        (int | None, None),
        (tuple[int, ...], (0,)),
        (ArrayLike, 1.0),
        (Callable[[Vector], Vector], jnp.tanh),
        ("DTypeLike", jnp.float32),
        (npt.DTypeLike, np.float32),
        (jax.lax.PrecisionLike, None),
        (Json, 0),
        (Layer, Layer(None, "sum")),
    ],
)
def test_parameter_without_declared_values_keeps_its_default(annotation, default):
    assert list(declare_op(annotation, default).inputs) == ["x"]


@pytest.mark.parametrize(
    ("annotation", "reason"),
    [
        (list[Vector], "no fixed length"),
        (tuple[Vector, ...], "no fixed length"),
        (dict[str, Vector], "no fixed length or keys"),
        (PyTree[Float[Array, "3"]], "no fixed length or keys"),
        (tuple[Vector, *tuple[Vector, ...]], "no fixed length"),
        (Tree, "Tree does not specify"),
        (Reduction | int, "int does not specify"),
        (Layer | None, "Layer does not specify"),
        (Array | None, "declares no shape"),
        ("Undefined | None", "name 'Undefined' is not defined"),
    ],
)
def test_unreadable_annotation_is_named_even_with_a_default(annotation, reason):
    with pytest.raises(SpecError, match=f"The annotation `y: .*` cannot be read.*{reason}"):
        declare_op(annotation, None)


def test_variadic_arrays_are_rejected():
    def add(x: Vector, *others: Vector):
        return x + sum(others)

    with pytest.raises(SpecError, match=r"`others: Vector` cannot be read"):
        opcheck.op(add)


def test_keyword_bound_by_partial_is_kept():
    def reduce(x: Vector, reduction: Reduction):
        return getattr(jnp, reduction)(x)

    assert list(opcheck.op(functools.partial(reduce, reduction="sum")).inputs) == ["x"]


def test_deferred_annotation_uses_type_checking_imports():
    def scale(x: jt.Float[Array, "3"], gain: Vector | jt.Float[Array, ""] | None = None) -> Undefined:
        return x

    assert len(list_signatures(opcheck.op(scale))) == 3


def test_deferred_annotation_that_is_undefined_is_named():
    def scale(x: Vector, gain: Float[Array, "3"] | Undefined = None):
        return x

    with pytest.raises(SpecError, match=r"`gain: .*Float.* \| Undefined` cannot be read"):
        opcheck.op(scale)


def test_undefined_annotations_are_ignored_if_inputs_are_given():
    @opcheck.op(inputs={"x": floats(2)})
    def square(x: Undefined) -> Undefined:
        return x**2

    @square.grad
    def _(g: Undefined, x: Undefined) -> Undefined:
        return 2 * g * x

    @square.jvp
    def _(tangents: Undefined, x: Undefined) -> Undefined:
        return 2 * tangents[0] * x

    assert jax.jit(jax.grad(square))(3.0) == 6
    assert opcheck.check(square, checks="gradient", points=8).status == "passed"


def test_signature_without_arrays_is_not_drawn():
    def add(x: Vector | None, y: Vector | None):
        return y if x is None else x

    assert len(list_signatures(opcheck.op(add))) == 3


def test_variable_names_of_saved_failures_are_stable():
    inputs = {"mode": static("a", "b"), "x": {"w": floats("*batch _ #n", dtype=["float32", "float16"])}}
    space = Space(opcheck.op(lambda mode, x: x, inputs=inputs))
    assert list(space.options) == ["_1_1", "n", "=mode", ":float32,float16", "batch", "#x['w'].2"]


def test_values_nested_in_alternatives_are_covered():
    op = declare_op(tuple[Vector, Literal[1, 2, 3, 4]] | Literal["a", "b", "c", "d"] | Matrix | None)
    space = Space(op)
    signatures = [space.build_signature(choice) for choice in CoveringSet(space, seed=0).selected]
    drawn_values = {getattr(signature.slots[-1], "value", "matrix") for signature in signatures}
    assert drawn_values == {1, 2, 3, 4, "a", "b", "c", "d", None, "matrix"}


def declare_optional_gain(factor_without_gain):
    @opcheck.op
    def scale(x: Float[Array, "n"], gain: Float[Array, "n"] | None = None):
        return x**2 if gain is None else gain * x

    scale.grad(lambda g, x, gain: (factor_without_gain * g * x, None) if gain is None else (g * gain, g * x))
    return scale


def test_optional_array_is_callable_with_each_alternative():
    scale = declare_optional_gain(5)
    assert jax.grad(scale)(1.0) == 5
    assert jax.grad(scale, argnums=(0, 1))(2.0, 3.0) == (3, 2)


def test_fault_in_none_alternative_is_found_and_shrunk():
    with pytest.raises(opcheck.BadGradient):
        opcheck.check(declare_optional_gain(1), checks="gradient")


def test_examples_select_their_alternative():
    x = np.ones(2, np.float32)
    result = opcheck.check(declare_optional_gain(2), examples=[(x, None), (x, x)], checks="gradient", points=2)
    assert (result.status, result.shapes) == ("passed", 4)  # Each alternative is also a required signature.


def test_host_op_is_callable_with_none_in_a_pytree():
    @opcheck.op(host=True, returns=floats("n"))
    def double(pair: tuple[Matrix | None, Float[Array, "n"]]):
        return 2 * pair[1]

    assert jax.jit(double)((None, jnp.ones(2))).tolist() == [2, 2]
