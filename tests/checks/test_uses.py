import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import declare_op, get_finding
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import opcheck
from opcheck import floats
from opcheck.diagnostics.shrinking import Shrinker
from opcheck.ir.fingerprint import compute_fingerprints
from opcheck.ir.graph import Graph

ONE_INPUT = {"x": floats(3, min=-2, max=2)}
TWO_INPUTS = {"a": floats(3, min=-2, max=2), "b": floats(3, min=-2, max=2)}


@pytest.fixture(autouse=True)
def disable_shrinking(monkeypatch):
    monkeypatch.setattr(Shrinker, "shrink_failure", lambda self: None)


def get_use_finding(op, checks="gradient"):
    return get_finding(op, checks=checks, points=16)


def get_uses(op, **options):
    result = opcheck.check(op, points=16, **options)
    assert result.status == "passed"
    return result.uses


def declare_cumsum(fault=None):
    """Return an op on a `Primitive`, of which the rule named `fault` is wrong."""
    primitive = Primitive("prefix_sum")

    def compute_sums(x, *, reverse):
        return jax.lax.cumsum(x, x.ndim - 1, reverse=reverse)

    def bind_tangent(tangent, x, *, reverse):
        return primitive.bind(tangent, reverse=reverse ^ (fault == "jvp"))

    def bind_batch(args, axes, *, reverse):
        x = jnp.moveaxis(args[0], axes[0], 0)
        if fault == "axis":
            return primitive.bind(args[0], reverse=reverse), axes[0]
        if fault == "inlined":
            return jax.lax.stop_gradient(compute_sums(x, reverse=reverse)), 0
        return primitive.bind(x, reverse=reverse), 0

    primitive.def_impl(lambda x, *, reverse: compute_sums(x, reverse=reverse ^ (fault == "impl")))
    primitive.def_abstract_eval(lambda x, *, reverse: x)
    mlir.register_lowering(primitive, mlir.lower_fun(compute_sums, multiple_results=False))
    ad.defjvp(primitive, bind_tangent)
    ad.primitive_transposes[primitive] = lambda g, x, *, reverse: [
        primitive.bind(g, reverse=reverse ^ (fault != "jvp"))
    ]
    batching.primitive_batchers[primitive] = bind_batch
    return opcheck.op(lambda x: primitive.bind(x, reverse=False), inputs=ONE_INPUT)


@pytest.mark.quick
def test_every_use_of_correct_primitive_is_checked():
    uses = get_uses(declare_cumsum())
    unchecked = [name for name, status in uses.items() if status != "checked"]
    assert unchecked == ["same array twice", "input not differentiated", "output unused", "empty axis"]


@pytest.mark.parametrize(
    ("fault", "checks", "expected_kind", "expected_text"),
    [
        ("impl", "gradient", "BadOutput", "Without jit"),
        ("jvp", "gradient", "BadGradient", "forward-mode"),
        ("axis", "batching", "BadBatching", "in_axes=-1"),
        ("inlined", "batching", "BadBatching", "grad of vmap"),
    ],
)
def test_faulty_primitive_rule_is_detected(fault, checks, expected_kind, expected_text):
    finding = get_use_finding(declare_cumsum(fault), checks)
    assert finding.kind == expected_kind
    assert expected_text in finding.message


def test_plain_rule_compiles_no_use():
    op = declare_op(lambda a, b: jnp.sin(a) * b, lambda g, a, b: (g * b * jnp.cos(a), g * jnp.sin(a)), TWO_INPUTS)
    result = opcheck.check(op, checks="gradient", points=16)
    assert result.compile_count <= 2  # The rule in float64, and at its own dtypes.
    assert result.uses["same array twice"] == result.uses["two forwards before a backward"] == "checked"
    assert "derives" in result.uses["input not differentiated"]
    assert result.uses["grad of vmap"] == "not selected"


def test_fingerprints_ignore_dead_code_but_not_operand_order():
    def get_fingerprints(function):
        return compute_fingerprints(Graph(function, [np.float32(1), np.float32(2)]), "ab")

    expected = get_fingerprints(lambda a, b: [a - b])
    assert get_fingerprints(lambda a, b: [jnp.sin(a), jax.jit(jnp.subtract)(a.copy(), b)][1:]) == expected
    assert get_fingerprints(lambda a, b: [b - a]) != expected
    assert get_fingerprints(lambda a, b: [a - 1]) != get_fingerprints(lambda a, b: [a - 2])


@pytest.mark.parametrize("is_host", [False, True])
def test_gradients_stored_by_identity_are_detected(is_host):
    def compute_gradients(g, a, b):
        gradients = {id(a): g * b * b, id(b): 2 * g * a * b}
        return gradients[id(a)], gradients[id(b)]

    op = declare_op(lambda a, b: a * b * b, compute_gradients, TWO_INPUTS, host=is_host)
    assert "a also passed as b" in get_use_finding(op).message


@pytest.mark.parametrize("implementation", ["host", "traced", "callback"])
def test_activations_kept_outside_residuals_are_detected(implementation):
    activations = {}

    def run_forward(x):
        activations["x"] = np.array(x) if implementation == "callback" else x
        return x * x

    def run_backward(g, x):
        return 2 * g * activations["x"]

    if implementation == "callback":
        # The backward takes the output, so that XLA runs it after the forward.
        op = declare_op(
            lambda x: jax.pure_callback(run_forward, x, x),
            lambda g, x, *, out: jax.pure_callback(run_backward, x, g, out),
            ONE_INPUT,
        )
    else:
        op = declare_op(run_forward, run_backward, ONE_INPUT, host=implementation == "host")
        op.fwd(lambda x: (run_forward(x), None))
    assert "second forward" in get_use_finding(op).message


@pytest.mark.quick
@pytest.mark.parametrize("fault", [None, "frozen", "unused"])
def test_symbolic_zeros(fault):
    multiply = jax.custom_vjp(lambda a, b: (a * b, 3 * a))

    def run_forward(a, b):
        return multiply(a.value, b.value), (a.value if b.perturbed else None, b.value)

    def run_backward(residuals, cotangents):
        a, b = residuals
        if fault == "unused" and isinstance(cotangents[0], SymbolicZero):
            return None, None
        g, h = (jnp.zeros_like(b) if isinstance(item, SymbolicZero) else item for item in cotangents)
        if a is None:
            return g * b + (0 if fault == "frozen" else 3 * h), None
        return g * b + 3 * h, g * a

    multiply.defvjp(run_forward, run_backward, symbolic_zeros=True)
    op = opcheck.op(multiply, inputs=TWO_INPUTS)
    if fault:
        assert {"frozen": "only a differentiated", "unused": "out[0] unused"}[fault] in get_use_finding(op).message
    else:
        uses = get_uses(op, checks="gradient")
        assert uses["input not differentiated"] == uses["output unused"] == uses["checkpoint"] == "checked"


@pytest.mark.quick
def test_constant_term_in_tangent_is_detected():
    sine = jax.custom_jvp(lambda x: jnp.sin(x))
    sine.defjvp(lambda primals, tangents: (sine(*primals), jnp.cos(*primals) * tangents[0] + 1))
    assert "forward-mode" in get_use_finding(opcheck.op(sine, inputs=ONE_INPUT)).message


def test_custom_vmap_rule_that_fails_when_nested_is_detected():
    reverse = custom_vmap(lambda x: x[::-1])
    reverse.def_vmap(lambda size, is_batched, x: (reverse(x.T).T if size == 3 else x, True))
    finding = get_use_finding(opcheck.op(lambda x: reverse(x), inputs=ONE_INPUT, wrt=[]), "batching")
    assert (finding.kind, finding.reason) == ("BadBatching", "vmap of vmap")


@pytest.mark.parametrize(
    ("rule", "expected_kind", "expected_text"),
    [
        (lambda g, x: 2 * g / jnp.abs(g).max() * jnp.abs(g).max(), "InvalidValue", "zero cotangent"),
        (lambda g, x: 2 * jnp.clip(g, -500, 500), "BadGradient", "magnitude 1024"),
    ],
)
def test_rule_must_be_linear_at_extreme_cotangents(rule, expected_kind, expected_text):
    finding = get_use_finding(declare_op(lambda x: 2 * x, rule, ONE_INPUT))
    assert finding.kind == expected_kind
    assert expected_text in finding.message


def test_surrogate_with_own_rule_may_be_nonlinear():
    clip_gradient = jax.custom_vjp(lambda x: x)
    clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
    op = declare_op(lambda x: x, lambda g, x: jnp.clip(g, -1, 1), ONE_INPUT, surrogate=clip_gradient)
    assert "surrogate" in get_uses(op, checks="gradient")["loss-scaled cotangent"]


def test_early_return_on_one_zero_cotangent_is_detected():
    rule = lambda g, x: 2 * g[0] + 3 * g[1] if g[0].any() else np.zeros_like(x)
    op = declare_op(lambda x: (2 * x, 3 * x), rule, ONE_INPUT, host=True)
    assert "zero cotangent out[0]" in get_use_finding(op).message


def test_absolute_tolerance_on_cotangent_gives_note():
    op = declare_op(lambda x: 2 * x, lambda g, x: 0 * g if np.allclose(g, 0) else 2 * g, ONE_INPUT, host=True)
    assert "absolute tolerance" in opcheck.check(op, checks="gradient", points=16).notes[0]


def test_loss_scale_must_not_overflow_in_rule():
    def declare_loss(cotangent_dtype):
        rule = lambda g, x: jnp.full_like(x, g.astype(cotangent_dtype) / 8)
        return declare_op(lambda x: x.astype("float32").mean(), rule, {"x": floats(8, dtype="float16")})

    assert get_uses(declare_loss("float32"), checks="gradient")["loss-scaled cotangent"] == "checked"
    finding = get_use_finding(declare_loss("float16"))
    assert finding.reason == "convert_element_type"
    assert abs(finding.cotangent) == 65536


def test_gradient_through_empty_output_must_be_zero():
    def declare_shift(sum_rows):
        inputs = {"x": floats("n 2"), "b": floats(2)}
        return declare_op(lambda x, b: x + b, lambda g, x, b: (g, sum_rows(g)), inputs, dims={"n": [0, 2]})

    assert get_uses(declare_shift(lambda g: g.sum(0)), checks="gradient")["empty axis"] == "checked"
    assert get_use_finding(declare_shift(lambda g: g.mean(0) * len(g))).kind == "InvalidValue"


def declare_quartic(order):
    """Return x**4, with a rule whose first derivative is right and whose second is zero."""
    cube = jax.custom_jvp(lambda x: x**3)
    cube.defjvps(lambda tangent, out, x: 3 * jax.lax.stop_gradient(x) ** 2 * tangent)
    return declare_op(lambda x: x**4, lambda g, x: 4 * g * cube(x), ONE_INPUT, order=order)


def test_third_order_is_checked_on_request():
    assert "order 3" not in get_uses(declare_quartic(order=2), checks="second-order")
    assert "order 3" in get_use_finding(declare_quartic(order=3), "second-order").message
    uses = get_uses(opcheck.op(lambda x: jnp.sin(x), inputs=ONE_INPUT, order=4), checks="second-order")
    assert uses["order 3"] == uses["order 4"] == "checked"


@pytest.mark.quick
def test_rule_with_while_loop_is_differentiated_in_forward_mode():
    def declare_cube(transform):
        def run_backward(g, x):
            add_term = lambda state: (state[0] + 1, state[1] + g * x * transform(x))
            return jax.lax.while_loop(lambda state: state[0] < 3, add_term, (0, 0 * x))[1]

        return declare_op(lambda x: x**3, run_backward, ONE_INPUT, order=3)

    uses = get_uses(declare_cube(lambda x: x), checks="second-order")
    assert uses["hessian"] == uses["order 3"] == "checked"
    assert "second derivative" in get_use_finding(declare_cube(jax.lax.stop_gradient), "second-order").message


def test_nan_that_jit_hides_is_traced_to_its_equation():
    def mask_exponential(x):
        return jnp.exp(x) * (x < 50).astype(x.dtype)

    assert jax.jit(mask_exponential)(100.0) == 0
    op = opcheck.op(mask_exponential, inputs={"x": floats(3, min=0, max=100)}, wrt=[])
    finding = get_use_finding(op, "values")
    assert (finding.kind, finding.reason) == ("InvalidValue", "exp")
    assert "return jnp.exp(x) * (x < 50)" in str(finding)
