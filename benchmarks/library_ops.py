"""Functions of JAX and Optax, on their natural domains. `library.py` confirms the findings."""

import jax.numpy as jnp
import optax
from jax import nn
from jax.scipy import linalg, special, stats

import opcheck
from opcheck import floats, ints

ANY = floats("n")
BOUNDED = floats("n", min=-10, max=10)  # For functions that overflow on the default range.
POSITIVE = floats("n", min=0.01, max=50)
SIGNED_UNIT_INTERVAL = floats("n", min=-1, max=1)
OPEN_UNIT_INTERVAL = floats("n", min=0.001, max=0.999)
MATRIX = floats("n n", min=-3, max=3)
POSITIVE_DEFINITE = floats("n n", min=-2, max=2, via=lambda a: a @ a.T + jnp.eye(len(a)))
LOGITS = floats("2 n")
PROBABILITIES = floats("2 n", min=-4, max=4, via=nn.softmax)
ops = []


def hide_parameter_names(function):
    """Make opcheck pass the inputs by position, since each library function names its parameters differently."""
    return lambda *args: function(*args)


def declare_ops(module, function_names, *descriptions, **options):
    inputs = dict(zip("xyz", descriptions))
    for name in function_names.split():
        function = hide_parameter_names(getattr(module, name))
        qualified_name = f"{module.__name__}.{name}"
        ops.append(opcheck.op(function, name=qualified_name, inputs=inputs, dims={"n": [1, 2, 5]}, **options))


declare_ops(nn, "relu relu6 elu selu celu gelu silu softplus sigmoid log_sigmoid soft_sign leaky_relu", ANY)
declare_ops(nn, "hard_tanh hard_sigmoid hard_silu mish squareplus sparse_plus", ANY)
declare_ops(nn, "softmax log_softmax logsumexp standardize", ANY)
declare_ops(jnp, "tanh arctan arcsinh sinc cumsum std max median sort cbrt", ANY)
declare_ops(jnp, "expm1 cosh prod cumprod i0", BOUNDED)
declare_ops(jnp, "log log1p sqrt", POSITIVE)
declare_ops(jnp, "arcsin arctanh", SIGNED_UNIT_INTERVAL)
declare_ops(jnp, "logaddexp hypot arctan2 maximum convolve", ANY, ANY)
declare_ops(jnp, "power", POSITIVE, floats("n", min=-3, max=3))
declare_ops(jnp.linalg, "norm", ANY)
declare_ops(jnp.linalg, "det svdvals", MATRIX)
declare_ops(jnp.linalg, "cholesky inv eigvalsh", POSITIVE_DEFINITE)
declare_ops(linalg, "expm", MATRIX)
declare_ops(special, "erf erfc ndtr log_ndtr expit i0e i1e", ANY)
declare_ops(special, "gammainc", floats("n", min=1, max=10), floats("n", min=0, max=20), wrt=["y"], order=1)
declare_ops(special, "gammaln digamma entr", POSITIVE)
declare_ops(special, "logit ndtri erfinv", OPEN_UNIT_INTERVAL)
declare_ops(special, "xlogy xlog1py betaln rel_entr", floats("n", min=0, max=10), POSITIVE)
declare_ops(stats.norm, "logpdf cdf", BOUNDED, BOUNDED, floats("n", min=0.1, max=10))
declare_ops(optax.losses, "huber_loss l2_loss log_cosh", ANY, ANY)
declare_ops(optax.losses, "sigmoid_binary_cross_entropy sigmoid_focal_loss", ANY, floats("n", min=0, max=1))
declare_ops(optax.losses, "softmax_cross_entropy safe_softmax_cross_entropy kl_divergence", LOGITS, PROBABILITIES)
declare_ops(optax.losses, "softmax_cross_entropy_with_integer_labels", LOGITS, ints(2, below="n"))
declare_ops(optax.losses, "cosine_similarity", ANY, ANY)
declare_ops(optax.projections, "projection_simplex projection_l2_ball", ANY)
