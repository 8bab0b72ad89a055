"""Rules for the tests of recorded programs. Each name that starts with `wrong` has a wrong rule."""

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import linen, nnx


@jax.custom_vjp
def correct(x, key, scale):
    return jnp.tanh(x) * jax.random.bernoulli(key, 0.9, x.shape) * scale


def compute_correct_vjp(inputs, g):
    x, key, scale = inputs
    return g * (1 - jnp.tanh(x) ** 2) * jax.random.bernoulli(key, 0.9, x.shape) * scale, None, None


correct.defvjp(lambda *inputs: (correct(*inputs), inputs), compute_correct_vjp)

wrong_late = jax.custom_jvp(lambda x: x * x)
wrong_late.defjvps(lambda t, out, x: t * jnp.where(x > 498, x, 2 * x))

wrong_rounding = jax.custom_vjp(lambda x: jnp.round(x))
wrong_rounding.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))

wrong_clip = jax.custom_vjp(lambda x: x)
wrong_clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))

wrong_cotangent = jax.custom_vjp(lambda x, y: (x * y).sum())
wrong_cotangent.defvjp(lambda x, y: ((x * y).sum(), (x, y)), lambda inputs, g: (g * inputs[1], inputs[0]))

wrong_collective = jax.custom_jvp(lambda x: jax.lax.psum(x, "devices"))
wrong_collective.defjvps(lambda t, out, x: jax.lax.pmean(t, "devices"))


@eqx.filter_custom_vjp
def wrong_equinox(x, y):
    return x * x * y


wrong_equinox.def_fwd(lambda perturbed, x, y: (x * x * y, None))
wrong_equinox.def_bwd(lambda residuals, g, perturbed, x, y: g * x * y)


@nnx.custom_vjp
def wrong_nnx(x):
    return jnp.sin(x)


wrong_nnx.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (jax.tree.leaves(g)[-1] * jnp.sin(x),))


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x):
        def wrong_linen(module, x):
            return linen.Dense(2, parent=module)(x)

        def run_backward(pull_back, g):
            parameter_gradients, gradient = pull_back(g)
            return parameter_gradients, 2 * gradient

        return linen.custom_vjp(wrong_linen, lambda *args: linen.vjp(wrong_linen, *args), run_backward)(self, x)


def apply_mask(x, mask):
    @jax.custom_jvp
    def wrong_closure(x):
        return jnp.sin(x) * mask

    wrong_closure.defjvps(lambda t, out, x: t * jnp.cos(x))
    return wrong_closure(x)
