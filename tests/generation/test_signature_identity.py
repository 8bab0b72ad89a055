import dataclasses
import functools
import json
import threading
from collections import OrderedDict, namedtuple
from fractions import Fraction
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import opcheck
from opcheck import floats, static
from opcheck.generation import saved_failures
from opcheck.generation.examples import group_examples_by_signature
from opcheck.generation.plan import Plan
from opcheck.generation.static_keys import compute_static_key

WEIGHTS = np.array([1, 2], np.float32)
Pair = namedtuple("Pair", ["first", "second"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    weights: jax.Array
    option: object = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass
class Config:
    """Unhashable, and all instances have the same repr and are equal."""

    scale: object = dataclasses.field(repr=False, compare=False)


class Opaque:
    def __repr__(self):
        return "Opaque()"


@jax.tree_util.register_pytree_with_keys_class
class RepeatedKeys:
    def __init__(self, *children):
        self.children = children

    def tree_flatten_with_keys(self):
        return [(jax.tree_util.GetAttrKey("w"), child) for child in self.children], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def make_long_array(middle_value):
    """NumPy's repr omits the middle element."""
    array = np.zeros(2001)
    array[1000] = middle_value
    return array


def make_cycle():
    items = []
    items.append(items)
    return items


def group_examples(examples, **options):
    return group_examples_by_signature(opcheck.op(lambda x: x, examples=examples, **options), examples)


@pytest.mark.quick
@pytest.mark.parametrize(
    "make_values",
    [
        lambda: [1, 1.0, True, 1 + 0j, np.float32(1), np.float64(1), Fraction(1), "1", b"1"],
        lambda: [0.0, -0.0, float("nan"), None],
        lambda: [(1, 2), (1.0, 2), [1, 2], Pair(1, 2), {1, 2}, {True, 2}, range(1, 3), slice(1, 2)],
        lambda: [{"a": 1}, {"a": True}, frozendict(a=1), frozendict(a=True), OrderedDict(a=1), OrderedDict(a=True)],
        lambda: [Config(1.0), Config(3.0), Config(1), Config([1])],
        lambda: [make_long_array(1), make_long_array(2), np.zeros(2), np.zeros((2, 1)), np.zeros(2, np.int64)],
        lambda: [jnp.asarray(make_long_array(1)), jnp.asarray(make_long_array(2)), jnp.asarray(1.0), jnp.float32(1)],
        lambda: [np.dtype("float32"), np.dtype(jnp.bfloat16), np.float32, jnp.float32, jnp.sin, np.sin, abs],
        lambda: [functools.partial(round, ndigits=1), functools.partial(round, ndigits=2)],
    ],
)
def test_static_fields_share_a_signature_only_if_interchangeable(make_values):
    values = make_values() + make_values()
    groups = group_examples([(Layer(WEIGHTS, value),) for value in values])
    assert [len(group) for group in groups] == [2] * (len(values) // 2)
    assert len({group.signature.variant for group in groups}) == len(groups)
    for group, expected in zip(groups, values):
        (layer,) = group.signature.build_arguments([WEIGHTS])
        assert layer.option is expected


@pytest.mark.parametrize("make_value", [Opaque, lambda: lambda: 0, lambda: Config(threading.Lock())])
def test_objects_without_value_semantics_are_compared_by_identity(make_value):
    first, second = make_value(), make_value()
    groups = group_examples([({"x": WEIGHTS, "option": value},) for value in (first, second, first)])
    assert [len(group) for group in groups] == [2, 1]


def test_a_reference_cycle_has_a_key():
    cycle = make_cycle()
    assert compute_static_key(cycle) == compute_static_key(cycle) != compute_static_key([[]])


def test_the_container_type_is_part_of_the_signature():
    assert len(group_examples([([WEIGHTS],), ((WEIGHTS,),), ([WEIGHTS, None],)])) == 3


def test_the_prng_implementation_is_part_of_the_signature():
    examples = [(jax.random.key(0, impl=impl),) for impl in ("rbg", "unsafe_rbg", "rbg")]
    assert [len(group) for group in group_examples(examples)] == [2, 1]


def test_a_described_example_keeps_its_own_static_fields():
    examples = [({"layer": Layer(WEIGHTS, option), "axes": (0, 1), "bias": None},) for option in (1, True)]
    inputs = {"x": {"layer": Layer(floats(2), 1), "axes": static((0, 1)), "bias": None}}
    arguments = [group.signature.build_arguments([WEIGHTS])[0] for group in group_examples(examples, inputs=inputs)]
    assert [type(argument["layer"].option) for argument in arguments] == [int, bool]
    assert [argument["axes"] for argument in arguments] == [(0, 1), (0, 1)]


def test_equal_draws_of_a_strategy_share_a_signature():
    configs = st.builds(Config, st.sampled_from(["0.5", "1.5"]).map(float))
    arrays = st.floats(-1, 1, width=32).map(np.float32)
    plan = Plan(opcheck.op(lambda x, config: x, inputs=st.tuples(arrays, configs)), 0, 32)
    assert sorted(source.signature.slots[1].value.scale for source in plan.sources) == [0.5, 1.5]


@pytest.mark.parametrize("make_option", [Config, lambda scale: Config(make_long_array(scale))])
def test_a_rule_that_is_wrong_only_for_the_second_static_field_fails(make_option):
    examples = [(Layer(WEIGHTS, make_option(scale)),) for scale in (1.0, 3.0)]
    op = opcheck.op(lambda layer: float(np.sum(layer.option.scale)) * layer.weights**2, examples=examples)
    op.grad(lambda g, layer: Layer(2 * g * layer.weights, layer.option))
    with pytest.raises(opcheck.BadGradient):
        opcheck.check(op, checks=["gradient"])


def test_repeated_key_paths_get_unique_names():
    (group,) = group_examples([(RepeatedKeys(WEIGHTS, WEIGHTS, WEIGHTS),)])
    assert group.signature.names == ["x.w", "x.w#2", "x.w#3"]


def test_described_leaves_with_one_key_path_keep_their_own_shapes():
    op = opcheck.op(lambda x: x, inputs={"x": RepeatedKeys(floats(2), floats(3))})
    (source,) = Plan(op, 0, 8).sources
    assert [(leaf.name, leaf.shape) for leaf in source.signature.leaves] == [("x.w", (2,)), ("x.w#2", (3,))]


def test_a_saved_failure_is_replayed_with_its_own_static_field():
    layers = st.builds(Layer, st.just(WEIGHTS), st.sampled_from(["sum", "mean", "max"]))
    op = opcheck.op(lambda layer: layer.weights, inputs=st.tuples(layers))
    path = Path("state/failures/op.npz")
    replayed_options = set()
    for source in Plan(op, 0, 16).sources:
        saved_failures.save_failure(path, source.generate_first_points(1))
        (replayed,) = Plan(op, 1, 16, path).explicit_sources
        assert replayed.signature.key == source.signature.key
        replayed_options.add(replayed.signature.build_arguments([WEIGHTS])[0].option)
    assert replayed_options == {"sum", "mean", "max"}


def test_the_key_text_of_format_1_is_read_and_written():
    strategy = st.tuples(st.just(RepeatedKeys(WEIGHTS, WEIGHTS)), st.sampled_from(["sum", "mean"]))
    op = opcheck.op(lambda x, mode: x, inputs=strategy)
    released_header = {
        "format": 1,
        "choice": None,
        "key": """[('x.w', 'float32', True), ('x.w', 'float32', True), "'mean'"][((2,), True), ((2,), True)]""",
        "inputs": ["x.w", "x.w"],
    }
    np.savez("released.npz", WEIGHTS, WEIGHTS[::-1], header=np.array(json.dumps(released_header)))
    (replayed,) = Plan(op, 0, 8, Path("released.npz")).explicit_sources
    assert replayed.signature.slots[2].value == "mean"
    assert replayed.generate_first_points(1).parameters[1].tolist() == [[2, 1]]

    saved_failures.save_failure(Path("state/failures/op.npz"), replayed.generate_first_points(1))
    with np.load("state/failures/op.npz") as file:
        assert json.loads(str(file["header"])).items() >= released_header.items()
