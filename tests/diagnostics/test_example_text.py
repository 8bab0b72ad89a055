import sys
from types import ModuleType

import jax
import pytest
from helpers import get_finding

import opcheck
from opcheck.diagnostics.example_text import format_example
from opcheck.generation.examples import group_examples_by_signature

DEFINITIONS = """
import collections, dataclasses, enum, functools
import jax, jax.numpy as jnp, numpy as np
import opcheck
Pair = collections.namedtuple("Pair", "left right")
Mode = enum.Enum("Mode", "SUM MEAN")
x = np.array([1, 2], "float32")

@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Penalty:
    weights: jax.Array
    reduction: str = dataclasses.field(metadata={"static": True})

@dataclasses.dataclass
class Doubled:
    scale: float = dataclasses.field(repr=False)
    def __post_init__(self): self.scale *= 2
"""


@pytest.fixture
def namespace(monkeypatch):
    """The global variables of a spec module."""
    module = ModuleType("pasted_spec")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(DEFINITIONS, vars(module))
    return vars(module)


def parse_example(op, example):
    [point] = group_examples_by_signature(op, [example])
    return point


def assert_round_trip(op, example, namespace):
    expected = parse_example(op, example)
    text = format_example(op, expected)
    actual = parse_example(op, eval(f"dict({text})", namespace)["examples"][0])
    assert actual.signature.key == expected.signature.key
    assert [array.tobytes() for array in actual.parameters] == [array.tobytes() for array in expected.parameters]
    return text


@pytest.mark.parametrize("missing_names", [[], ["np"], ["np", "jnp"], ["np", "jnp", "jax", "opcheck"]])
@pytest.mark.parametrize(
    "source",
    [
        "np.array([np.inf, -np.inf, np.nan, 1e-45], 'float32')",
        "np.array([0.0, -0.0, 0, 0, 0], 'float32')",
        "np.array([0.1, np.inf], 'bfloat16')",
        "np.array([0.1, 1e300])",
        "np.array([complex(np.inf, -0.0)], 'complex64')",
        "np.zeros((0, 2), 'float16')",
        "jax.random.key(1)",
        "jax.random.key(1, impl='rbg')",
        "Pair(x, {'a': [x > 1, None]})",
        "Penalty(x, '<mean>')",
        "(Mode.MEAN, np.dtype('int8'), slice(1, None), frozenset([1]), float)",
    ],
)
def test_example_is_reproduced(namespace, source, missing_names):
    op = eval(f"opcheck.op(lambda x, y: x, examples=[(x, {source})])", namespace)
    for name in missing_names:
        del namespace[name]
    text = assert_round_trip(op, op.examples[0], namespace)
    assert "__import__" not in text or "jax" in missing_names or "float64" in text


@pytest.mark.parametrize(
    "source",
    ["float('-inf')", "jnp.tanh", "jnp.add", "jax.nn.relu", "jnp.bfloat16", "functools.partial(jnp.sum, axis=0)"],
)
def test_static_value_and_drawn_array_are_reproduced(namespace, source):
    inputs = f"dict(x=opcheck.floats(2, via=jnp.exp), y=opcheck.static({source}))"
    op = eval(f"opcheck.op(lambda x, y: x, inputs={inputs})", namespace)
    assert_round_trip(op, (opcheck.drawn(namespace["x"]), op.inputs["y"].choices[0]), namespace)


@pytest.mark.parametrize("source", ["lambda x: x", "object()", "Doubled(1.0)", "collections.namedtuple('B', 'a')(x)"])
def test_value_without_expression_gives_no_example(namespace, source):
    op = eval(f"opcheck.op(lambda x, y: x, examples=[(x, {source})])", namespace)
    assert format_example(op, parse_example(op, op.examples[0])) is None


def test_finding_shows_static_field_and_its_example_reproduces_it(namespace):
    forward = "lambda penalty: getattr(np, penalty.reduction)(penalty.weights**2)"
    op = eval(f"opcheck.op({forward}, examples=[(Penalty(x, 'sum'),), (Penalty(x, 'mean'),)], host=True)", namespace)
    op.grad(lambda g, penalty: jax.tree.map(lambda weights: 2 * g * weights, penalty))
    finding = get_finding(op, checks="gradient")
    assert finding.inputs["penalty.reduction"] == "'mean'"
    assert get_finding(op, checks="gradient", **eval(f"dict({finding.example})", namespace)).inputs == finding.inputs


def test_finding_shows_static_data_and_static_leaves_of_a_pytree():
    @jax.tree_util.register_pytree_node_class
    class Layer:
        def __init__(self, weights, mode):
            self.weights, self.mode = weights, mode

        def tree_flatten(self):
            return [self.weights], self.mode

        @classmethod
        def tree_unflatten(cls, mode, children):
            return cls(*children, mode)

    finding = get_finding(lambda model: model["missing"], {"layer": Layer(1.0, "fast"), "axis": 0}, host=True)
    assert finding.inputs["model['layer'] (static data)"] == "'fast'"
    assert finding.inputs["model['axis']"] == "0"
    assert finding.example is None


def test_example_of_annotated_op_is_printed_only_if_it_is_valid_without_annotations(namespace):
    exec("from typing import Annotated", namespace)
    for options, has_example in [("min=1", True), ("via=jnp.exp", False)]:
        exec(f"@opcheck.op\ndef negate(x: Annotated[jax.Array, opcheck.floats(2, {options})]): return -x", namespace)
        example = (namespace["x"] if has_example else opcheck.drawn(namespace["x"]),)
        op = namespace["negate"]
        assert bool(format_example(op, parse_example(op, example))) == has_example
