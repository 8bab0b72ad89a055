"""The private JAX names for meshes and `shard_map`. They are the same in JAX 0.11.2 and 0.12.2."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax._src import core, flattree
from jax._src.lib import xla_client

from opcheck.ir import compat

SHARD_MAP = "shard_map"


def bind_shard_map(eqn: Any, body: Callable[..., Sequence[Any]], args: Sequence[Any]) -> list[Any]:
    """Apply the `shard_map` equation `eqn` to `args`, with `body` in place of its jaxpr."""

    def call_body(*shards: Any) -> Any:
        return flattree.flatten(list(body(*shards))).with_aux(eqn.params["out_specs"])

    params = compat.get_bind_params(eqn) | {"subfuns": (call_body,)}
    with compat.restore_equation_context(eqn):
        return list(eqn.primitive.bind(*args, **params))


def has_side_effects(eqn: Any) -> bool:
    """JAX also records the use of a mesh axis as an effect, although a collective is a pure function of its shards."""
    return not all(isinstance(effect, core.NamedAxisEffect) for effect in eqn.effects)


@functools.cache
def create_cpu_devices(device_count: int) -> list[Any]:
    """Return the devices of a new CPU client.

    Unlike `jax_num_cpu_devices`, this works after JAX's backends have started, and does not change `jax.devices()`.
    """
    client: Any = xla_client.make_cpu_client(num_devices=device_count)
    return list(client.local_devices())
