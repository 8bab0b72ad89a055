"""A tensor-parallel linear layer on a mesh of four devices. opcheck creates CPU devices if the machine has fewer."""

import jax
from jax.sharding import PartitionSpec as P

import opcheck
from opcheck import floats

X_SPEC, W_SPEC, OUT_SPEC = P("data", None), P(None, "model"), P("data", "model")


@opcheck.op(
    mesh={"data": 2, "model": 2},
    inputs={"x": floats("b 3", sharding=X_SPEC), "w": floats("3 f", sharding=W_SPEC)},
    dims={"b": 4, "f": [2, 6]},
)
def sharded_linear(x, w):
    return jax.shard_map(lambda x, w: x @ w, in_specs=(X_SPEC, W_SPEC), out_specs=OUT_SPEC)(x, w)


@sharded_linear.grad
def compute_vjp(g, x, w):
    def compute_shard_gradients(g, x, w):
        # Each input is replicated over the mesh axis that does not split it, so its gradient is summed over that axis.
        return jax.lax.psum(g @ w.T, "model"), jax.lax.psum(x.T @ g, "data")

    in_specs = (OUT_SPEC, X_SPEC, W_SPEC)
    return jax.shard_map(compute_shard_gradients, in_specs=in_specs, out_specs=(X_SPEC, W_SPEC))(g, x, w)
