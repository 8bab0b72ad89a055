import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from helpers import VECTOR_INPUTS, get_finding

import opcheck

POINT = np.float32([0.3, -0.7, 1.1])


def make_custom_tanh(factor):
    """Return tanh with a rule that is `factor` times the true gradient."""

    @jax.custom_vjp
    def custom_tanh(x):
        return jnp.tanh(x)

    custom_tanh.defvjp(lambda x: (custom_tanh(x), x), lambda x, g: (factor * g * (1 - jnp.tanh(x) ** 2),))
    return custom_tanh


@jax.custom_jvp
def rational(x):
    return x / (1 + x * x)


rational.defjvps(lambda t, _, x: t * (1 - x * x) / (1 + x * x) ** 2)


def make_nnx_model(custom_tanh):
    class Recurrent(nnx.Module):
        def __init__(self):
            self.linear = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
            self.label = "not an array"

        def __call__(self, xs):
            advance_state = lambda state, x: (custom_tanh(self.linear(state) + rational(x)), None)
            return jax.nn.relu(jax.lax.scan(jax.checkpoint(advance_state), jnp.zeros(3), xs)[0]).sum()

    return lambda model, xs: model(xs), Recurrent(), np.linspace(-1, 1, 15, dtype="float32").reshape(5, 3)


def make_linen_model(custom_tanh):
    class Recurrent(linen.Module):
        @linen.compact
        def __call__(self, xs):
            weights = self.param("w", linen.initializers.normal(1), (3, 3))
            advance_state = lambda state, x: (custom_tanh(state @ weights + rational(x)), None)
            return jax.lax.scan(advance_state, jnp.zeros(3), xs)[0]

    xs = np.stack([POINT, -POINT, POINT])
    return Recurrent().apply, Recurrent().init(jax.random.key(0), xs), xs


def make_equinox_model(custom_tanh):
    model = eqx.nn.MLP(3, 2, 4, 2, activation=lambda x: custom_tanh(rational(x)), key=jax.random.key(0))
    return lambda model, xs: jax.vmap(model)(xs), model, np.stack([POINT, -POINT])


def make_diffrax_model(custom_tanh):
    def solve_ode(y0, rate):
        term = diffrax.ODETerm(lambda t, y, rate: -rate * custom_tanh(y) + rational(y))
        controller = diffrax.PIDController(rtol=1e-5, atol=1e-5)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, y0, rate, stepsize_controller=controller)

    return solve_ode, POINT, 0.8


MODEL_FACTORIES = [
    pytest.param(make_nnx_model, marks=pytest.mark.quick),
    pytest.param(make_linen_model, marks=pytest.mark.quick),
    make_equinox_model,
    make_diffrax_model,
]


@pytest.mark.parametrize("make_model", MODEL_FACTORIES)
def test_faulty_rule_is_reported_with_file_and_line(make_model):
    with pytest.raises(opcheck.BadGradient) as exception_info:
        opcheck.audit(*make_model(make_custom_tanh(1.01)))
    assert exception_info.value.reason.startswith("custom_tanh (")
    line_number = make_custom_tanh(1).fun.__code__.co_firstlineno
    assert exception_info.value.reason.endswith(f"test_audit.py:{line_number})")


@pytest.mark.parametrize("make_model", MODEL_FACTORIES)
def test_correct_rules_pass(make_model):
    result = opcheck.audit(*make_model(make_custom_tanh(1)))
    verdicts = {name.split()[0]: verdict for name, verdict in result.rules.items()}
    assert (result.status, verdicts["custom_tanh"], verdicts["rational"]) == ("passed", "right", "right")


def test_rules_are_ignored_by_name():
    result = opcheck.audit(lambda x: rational(make_custom_tanh(2)(x)), POINT, ignore=["custom_tanh"])
    assert sorted(result.rules.values()) == ["ignored", "right"]


@pytest.mark.quick
def test_innermost_faulty_rule_is_blamed():
    inner = make_custom_tanh(2)

    @jax.custom_jvp
    def outer(x):
        return inner(x) * 3

    outer.defjvps(lambda t, _, x: t * jax.vmap(jax.grad(inner))(x) * 3)
    with pytest.raises(opcheck.BadGradient) as exception_info:
        opcheck.audit(outer, POINT)
    assert exception_info.value.reason.startswith("custom_tanh")


def test_rule_inside_while_loop_and_branch_is_found():
    custom_tanh = make_custom_tanh(2)

    def model(x):
        body = lambda state: (state[0] + 1, jax.lax.cond(state[0] > 1, custom_tanh, jnp.sin, state[1]))
        return jax.lax.while_loop(lambda state: state[0] < 4, body, (0, x))[1]

    with pytest.raises(opcheck.BadGradient, match="custom_tanh"):
        opcheck.audit(model, POINT)


@pytest.mark.quick
@pytest.mark.parametrize("factor", [1, 2])
def test_surrogate_of_inner_op_is_used(factor):
    rounded = opcheck.op(lambda x: jnp.round(x), inputs=VECTOR_INPUTS, surrogate=lambda x: x, name="rounded")
    rounded.grad(lambda g, x: factor * g)
    model = jax.jit(lambda x: jnp.sin(rounded(3 * x)))
    model(POINT)  # Fills the trace cache, which the audit must bypass.
    if factor == 1:
        assert list(opcheck.audit(model, POINT).rules.values()) == ["right"]
    else:
        with pytest.raises(opcheck.BadGradient, match="rounded"):
            opcheck.audit(model, POINT)


def test_rules_with_canceling_errors_add_note():
    @jax.custom_jvp
    def halve_tangent(x):
        return x

    halve_tangent.defjvps(lambda t, _, x: t / 2)
    result = opcheck.audit(lambda x: halve_tangent(make_custom_tanh(2)(x)), POINT)
    assert "the whole gradient is right" in result.notes[0]


def test_rule_from_installed_package_adds_note():
    result = opcheck.audit(lambda x: rational(optax.scale_gradient(x, 0.5)), POINT)
    assert "installed package" in result.notes[0]


def test_constant_argument_needs_no_gradient():
    scale = jax.custom_vjp(lambda x, factor: x * factor)
    scale.defvjp(lambda x, factor: (x * factor, factor), lambda factor, g: (g * factor, None))
    assert opcheck.audit(lambda x: scale(x, 2.5), POINT).status == "passed"
    with pytest.raises(opcheck.BadGradient):
        opcheck.audit(scale, POINT, 2.5)


def test_model_without_rules_is_skipped():
    assert opcheck.audit(lambda x: x * x, POINT).status == "skipped"


@pytest.mark.quick
def test_check_blames_faulty_inner_rule():
    custom_tanh = make_custom_tanh(1.5)
    finding = get_finding(
        opcheck.op(lambda x: rational(custom_tanh(rational(x))), inputs=VECTOR_INPUTS), checks="gradient"
    )
    assert finding.reason.startswith("custom_tanh (")


def test_check_blames_inner_rule_for_wrong_second_derivative():
    @jax.custom_vjp
    def custom_cosine(x):
        return jnp.cos(x)

    custom_cosine.defvjp(lambda x: (custom_cosine(x), x), lambda x, g: (g * jnp.sin(x),))
    op = opcheck.op(lambda x: jnp.sin(x), inputs={"x": opcheck.floats(2)})
    op.grad(lambda g, x: g * custom_cosine(x))
    assert get_finding(op).reason.startswith("custom_cosine (")


def test_check_diagnoses_inner_op_with_surrogate():
    rounded = opcheck.op(lambda x: jnp.round(x), inputs=VECTOR_INPUTS, surrogate=lambda x: x, name="rounded")
    rounded.grad(lambda g, x: g)
    assert "holds rounded" in get_finding(lambda x: rounded(x) ** 2, POINT).diagnosis[0]


def make_custom_gradient_square():
    @jax.custom_gradient
    def square(x):
        return x * x, lambda g: g * x

    return square


def make_equinox_square():
    @eqx.filter_custom_jvp
    def square(x):
        return x * x

    square.def_jvp(lambda primals, tangents: (primals[0] ** 2, primals[0] * tangents[0]))
    return square


@pytest.mark.quick
@pytest.mark.parametrize("make_square", [make_custom_gradient_square, make_equinox_square])
def test_library_decorator_does_not_hide_user_rule(make_square):
    square = make_square()
    with pytest.raises(opcheck.BadGradient, match=r"square \(.*test_audit.py"):
        opcheck.audit(lambda x: jnp.sin(square(x)), POINT)


def test_faulty_rule_inside_training_step_is_detected():
    custom_tanh = make_custom_tanh(2)
    with pytest.raises(opcheck.BadGradient):
        opcheck.audit(lambda x: x - jax.grad(lambda x: (custom_tanh(x) ** 2).sum())(x), POINT)


@pytest.mark.quick
def test_stateful_nnx_module_passes():
    model = nnx.Sequential(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), nnx.Dropout(0.1, rngs=nnx.Rngs(1)), rational)
    assert opcheck.audit(model, np.stack([POINT, -POINT])).status == "passed"


def test_host_op_is_audited_with_its_own_rule():
    op = opcheck.op(lambda x: np.sin(x), inputs=VECTOR_INPUTS, host=True, points=16)
    op.grad(lambda g, x: g * np.cos(x))
    assert opcheck.audit(op).resolution < 1e-5


def test_exception_in_rule_is_op_error():
    raising_function = jax.custom_vjp(lambda x: 2 * x)
    raising_function.defvjp(lambda x: (2 * x, None), lambda _, g: (int("two") * g,))
    with pytest.raises(opcheck.OpError, match="two"):
        opcheck.audit(lambda x: rational(raising_function(x)), POINT)


def test_audit_without_gradient_check_is_inconclusive():
    with pytest.raises(opcheck.Inconclusive):
        opcheck.audit(lambda x: make_custom_tanh(2)(x), POINT, checks="values")
