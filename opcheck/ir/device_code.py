"""The equations whose behavior depends on the device that runs them."""

from opcheck.ir import compat
from opcheck.ir.graph import Eqn, Graph, is_opaque, list_subjaxprs

# The signs of their vectors are unspecified, as is the basis for a repeated value. LAPACK and cuSOLVER differ in both.
NONUNIQUE_DECOMPOSITIONS = frozenset({"eig", "eigh", "geqp3", "geqrf", "qr", "schur", "svd"})
# These select code by platform, or name a device.
_PLACEMENT_PRIMITIVES = frozenset({"device_put", "platform_index", "reshard", "shard_map", "sharding_constraint"})
_EXTERNAL_CALLS = ("ffi_call", "buffer_callback")  # The latter launches CuPy or Numba kernels.
_HOST_CALLBACKS = ("pure_callback", "io_callback")


def is_device_kernel(eqn: Eqn) -> bool:
    """Whether `eqn` runs code on the device that XLA did not generate."""
    return is_opaque(eqn) and eqn.primitive.name not in (*_HOST_CALLBACKS, *compat.WITHOUT_FLOAT64, "shard_map")


def calls_external_kernel(graph: Graph) -> bool:
    """`graph.primitives` omits those inside a Pallas kernel, which are not JAX's ordinary ones either."""
    return any(eqn.primitive.name in graph.primitives and _is_external_kernel(eqn) for eqn in graph.equations)


def _is_external_kernel(eqn: Eqn) -> bool:
    """Whether `eqn` is a kernel with no jaxpr, which only a sanitizer can inspect. JAX's cuDNN calls are excluded."""
    is_external = eqn.primitive.name in _EXTERNAL_CALLS or not compat.is_builtin_primitive(eqn.primitive)
    return is_device_kernel(eqn) and is_external and not list_subjaxprs(eqn)


def get_kernel_name(eqn: Eqn) -> str:
    return str(eqn.params.get("target_name") or eqn.params.get("name") or eqn.primitive.name)


def has_placement(graph: Graph) -> bool:
    return not _PLACEMENT_PRIMITIVES.isdisjoint(graph.primitives)


def is_portable(graph: Graph) -> bool:
    """Whether every device computes the same function from `graph`, up to rounding."""
    # An explicit choice, such as the Jacobi SVD, may have no CPU lowering.
    selects_algorithm = any(eqn.params.get("algorithm") or eqn.params.get("implementation") for eqn in graph.equations)
    return not (selects_algorithm or has_placement(graph) or graph.primitives & NONUNIQUE_DECOMPOSITIONS)
