import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opcheck
from opcheck.drop_in.programs import EagerProgram, InterpretedProgram
from opcheck.drop_in.screen import DerivativeScreen, Tolerance
from opcheck.execution.compile_tasks import CompileTask

POINT = np.linspace(0.2, 1.4, 6)  # float64, which JAX narrows.


def make_sine(compute_slope):
    sine = jax.custom_jvp(lambda x: jnp.sin(x))
    sine.defjvps(lambda t, out, x: t * compute_slope(x))
    return sine


@pytest.mark.quick
def test_correct_function_passes_without_compiling_a_program():
    initial_count = CompileTask.used_count
    args = ({"x": POINT, "count": 2}, 0.5 + 1j)
    opcheck.check_grads(lambda p, z: jnp.sin(p["x"] * z) * p["count"], args, 2, modes=("fwd", "rev", "lin"))
    assert CompileTask.used_count == initial_count


@pytest.mark.parametrize("mode", ["fwd", "rev"])
def test_error_below_tolerance_of_jax_fails_unless_rtol_allows_it(mode):
    sine = make_sine(lambda x: 1.001 * jnp.cos(x))
    opcheck.check_grads(sine, (POINT,), 1, [mode], rtol=1e-2)
    opcheck.check_grads(sine, (POINT,), 1, [mode], atol=1e-2)
    with pytest.raises(opcheck.BadGradient):
        opcheck.check_grads(sine, (POINT,), 1, [mode])


def screen_accepts(function, point, mode, program_type=InterpretedProgram):
    with np.errstate(all="ignore"):
        screen = DerivativeScreen(lambda *arrays: jax.tree.leaves(function(*arrays)), point, 1e-4, program_type)
        return screen.accepts_derivative(mode, Tolerance(screen.default_tolerance))


@pytest.mark.parametrize("program_type", [InterpretedProgram, EagerProgram])
@pytest.mark.parametrize("mode", ["fwd", "rev"])
@pytest.mark.parametrize(
    ("embed_rule", "point"),
    [
        pytest.param(lambda sine: sine, [POINT.astype(jnp.bfloat16)], id="step below the resolution of the dtype"),
        pytest.param(lambda sine: sine, [np.float32(1e4 * POINT)], id="step below the resolution of the input"),
        pytest.param(lambda sine: lambda x: 1 + sine(x), [np.float32(1e-12 * POINT)], id="change below an ulp"),
        pytest.param(lambda sine: lambda x, y: x + sine(y), np.float32([POINT, 1e-8 * POINT]), id="small input"),
    ],
)
def test_screen_does_not_accept_zero_derivative_where_rounding_hides_the_slope(embed_rule, point, mode, program_type):
    assert not screen_accepts(embed_rule(make_sine(jnp.zeros_like)), list(point), mode, program_type)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("mode", ["fwd", "rev"])
def test_screen_resolves_small_error_and_overflow_at_any_dtype(mode, dtype):
    point = [POINT.astype(dtype)]
    assert screen_accepts(make_sine(jnp.cos), point, mode)
    assert not screen_accepts(make_sine(lambda x: jnp.cos(x) + x**2 / 2**16), point, mode)
    assert not screen_accepts(make_sine(lambda x: jnp.cos(x) * jnp.exp(x + 100) / jnp.exp(x + 100)), point, mode)


@pytest.mark.quick
def test_interpreter_matches_jax_on_loops_and_branches():
    def halve_until_small(x):
        return jax.lax.while_loop(lambda x: x.sum() > 0.5, lambda x: x / 2, x)

    def call_function(x):
        _, products = jax.lax.scan(lambda product, y: (product * y, product), 1.0, x, reverse=True)
        halved = jax.vmap(halve_until_small)(x.reshape(3, 2))
        return [products, halved, jax.lax.cond(x[0] > 0, jnp.flip, jnp.sin, x), (x * 1j).imag]

    point = [np.float32(POINT)]
    native, precise = InterpretedProgram(call_function, point).evaluate_native_and_precise(point)
    for actual, expected in zip(native + precise, jax.jit(call_function)(*point) * 2, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("mode", ["fwd", "rev"])
def test_nan_output_element_excludes_only_itself(mode):
    opcheck.check_grads(lambda x: jnp.sqrt(x - 0.5) * make_sine(jnp.cos)(x), (POINT,), 1, [mode])
    assert not screen_accepts(lambda x: jnp.sqrt(x - 0.5) * make_sine(jnp.sin)(x), [np.float32(POINT)], mode)


def test_nan_argument_does_not_excuse_wrong_derivative_of_other_elements():
    point = np.append(POINT, np.nan)
    opcheck.check_grads(make_sine(jnp.cos), (point,), 1)
    with pytest.raises(opcheck.Finding):
        opcheck.check_grads(make_sine(jnp.sin), (point,), 1)


def test_tolerance_may_be_an_array():
    opcheck.check_grads(make_sine(lambda x: 1.001 * jnp.cos(x)), (POINT,), 1, atol=jnp.float32(1e-2))


def test_wrong_gradient_of_minor_input_fails():
    sine = make_sine(jnp.sin)
    with pytest.raises(opcheck.BadGradient, match="for y"):
        opcheck.check_grads(lambda x, y: (x, 1e-6 * sine(y)), (POINT, POINT), 1, ["rev"])


def test_wrong_second_derivative_fails_only_at_order_2():
    sine = make_sine(lambda x: jax.lax.stop_gradient(jnp.cos(x)))
    opcheck.check_grads(sine, (POINT,), 1)
    with pytest.raises(opcheck.BadGradient, match="Differentiating the JVP"):
        opcheck.check_grads(sine, (POINT,), 2)


def test_correct_function_passes_where_float32_differences_fail():
    opcheck.check_grads(lambda x: jnp.sin(x) + 1e5, (POINT,), 1, ["rev"])


def test_point_near_the_edge_of_the_domain_passes():
    opcheck.check_grads(jax.nn.log1mexp, (np.logspace(-2, 2, 5),), 1, atol=1e-3, rtol=1e-3)


def test_wrong_rule_of_untraceable_function_fails():
    sine = make_sine(jnp.sin)
    with pytest.raises(opcheck.BadGradient):
        opcheck.check_grads(lambda x: sine(x) if x > 0 else x, (0.3,), 1, ["rev"])


@pytest.mark.parametrize(("args", "options"), [((1,), {}), ((1.0,), {"modes": ["forward"]}), ((1.0,), {"rtol": -1})])
def test_invalid_arguments_are_rejected(args, options):
    with pytest.raises(opcheck.SpecError):
        opcheck.check_grads(jnp.sin, args, 1, **options)
