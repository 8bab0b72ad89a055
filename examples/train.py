"""A training script that does not import opcheck. Its loss falls, although the rule of `squash` is wrong."""

import jax
import jax.numpy as jnp


@jax.custom_vjp
def squash(x):
    return jnp.tanh(x)


squash.defvjp(lambda x: (squash(x), x), lambda x, g: (g / jnp.cosh(x),))  # It should be cosh(x)**2.


@jax.jit
def train_step(weights):
    loss, gradient = jax.value_and_grad(lambda w: ((squash(w) - 0.5) ** 2).mean())(weights)
    return weights - gradient, loss


weights = jnp.array([-1.0, 2.0])
for _ in range(100):
    weights, loss = train_step(weights)
print(f"loss {loss:.4f}")
