"""Every private or version-dependent JAX name that opcheck uses. Review this module when JAX is upgraded.

The primitive names and equation parameters here are the same in JAX 0.11.2 and 0.12.2.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import jax
from jax._src.interpreters import partial_eval
from jax._src.lax.lax import _ragged_dot_general_impl, eq_to_p, le_to_p, lt_to_p
from jax._src.state import AbstractRef, discharge
from jax.extend import core, linear_util, source_info_util

CUSTOM_RULE_CALLS = ("custom_jvp_call", "custom_vjp_call")
PLAIN_CALLS = ("jit", "eval_jaxpr")
CHECKPOINT_CALL = "remat2"
OPTIMIZED_FORWARD_CALL = "remat_opt"  # The forward of a rule that was defined with `optimize_remat=True`.
CUSTOM_VMAP_CALL = "custom_vmap_call"
HI_PRIMITIVE_CALL = "call_hi_primitive"  # A `jax.experimental.hijax` primitive, which expands to ordinary ones.
LINEAR_SOLVE = "custom_linear_solve"
KERNEL_CALLS = ("pallas_call", "mpmd_map")
RAGGED_DOT = "ragged_dot_general"
SCALED_MATMUL = "scaled_matmul_wrapper"
CUDNN_ATTENTION = "dot_product_attention_fwd_wrapper"
CUDNN_ATTENTION_VJP = "dot_product_attention_bwd_wrapper"
EXPORTED_CALL = "call_exported"
CUDA_ONLY_CALLS = (CUDNN_ATTENTION, CUDNN_ATTENTION_VJP)
FOREIGN_CALLS = ("pure_callback", "io_callback", "buffer_callback", "ffi_call", "custom_partitioning")
REF_PRIMITIVES = ("new_ref", "empty_ref", "get", "swap", "addupdate", "run_state")
# The primitives of these packages run code that JAX cannot promote.
_FOREIGN_PACKAGES = ("jax._src.pallas", "jax._src.cudnn", "jax._src.export")
WITHOUT_FLOAT64 = ("select_and_gather_add",)  # It packs two values into one word, so it has no 64-bit form.
# By StableHLO's name. Under these NaN is greatest, and -0 is less than 0.
TOTAL_ORDER_COMPARISONS = {"EQ": eq_to_p.bind, "LE": le_to_p.bind, "LT": lt_to_p.bind}
# Where jax.custom_gradient, lax.custom_root and Equinox's filtered rules wrap a function of the user's.
RULE_WRAPPER_FILES = ("jax/_src/custom_derivatives.py", "jax/_src/lax/control_flow/solves.py", "equinox/_ad.py")
# JAX 0.11 gives every equation of a custom rule the source line of the forward call.
LOSES_RULE_SOURCE_LINES = jax.__version_info__ < (0, 12)


@contextmanager
def keep_rule_source_lines() -> Iterator[None]:
    """While tracing in this context, an equation of a custom rule gets its own source line on JAX 0.11 too."""
    user_context = source_info_util.user_context
    with mock.patch("jax._src.source_info_util.user_context", lambda _, **options: user_context(None, **options)):
        yield


def is_pallas_imported() -> bool:
    return "jax._src.pallas.pallas_call" in sys.modules


def is_debug_primitive(primitive: core.Primitive) -> bool:
    return primitive.name.startswith("debug_")


def is_builtin_primitive(primitive: core.Primitive) -> bool:
    """Whether JAX itself defines `primitive`, outside Pallas, cuDNN and `jax.export`."""
    return primitive in _collect_builtin_primitives()


@functools.cache
def _collect_builtin_primitives() -> set[core.Primitive]:
    primitives: set[core.Primitive] = set()
    for name, module in list(sys.modules.items()):
        if name.startswith("jax._src.") and not name.startswith(_FOREIGN_PACKAGES):
            primitives.update(value for value in vars(module).values() if isinstance(value, core.Primitive))
    return primitives


def is_lowered_for(eqn: core.JaxprEqn, platform: str) -> bool:
    """Whether JAX can compile `eqn`, which is not a kernel, for `platform`."""
    if eqn.primitive.name == EXPORTED_CALL:
        return platform in eqn.params["exported"].platforms
    return platform == "cuda" or eqn.primitive.name not in CUDA_ONLY_CALLS


def get_default_device() -> Any:
    """Return the argument of the enclosing `jax.default_device`: a device, a platform name or None."""
    return jax.config.jax_default_device


def get_lowering_platform(device: Any) -> str:
    """Return the name that `lax.platform_dependent` uses for `device`, whose `platform` is "gpu" for CUDA and ROCm."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def discharge_refs(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Return `jaxpr` without refs. One that it closes over keeps its current value, and writes to it are dropped."""
    constants = [value[...] if isinstance(jax.typeof(value), AbstractRef) else value for value in jaxpr.consts]
    discharged = discharge.discharge_state(partial_eval.convert_constvars_jaxpr(jaxpr))

    def call_discharged(*args: Any) -> list[Any]:
        return core.jaxpr_as_fun(discharged)(*constants, *args)[: len(jaxpr.outvars)]

    return jax.make_jaxpr(call_discharged)(*jaxpr.in_avals)


def expand_ragged_dot(eqn: core.JaxprEqn, *operands: Any) -> list[Any]:
    """Compute a `ragged_dot` with masks and a dense product, as JAX does on a CPU."""
    names = ("ragged_dot_dimension_numbers", "precision", "preferred_element_type", "group_offset")
    return [_ragged_dot_general_impl(*operands, **{name: eqn.params[name] for name in names})]


def list_source_frames(eqn: core.JaxprEqn) -> list[tuple[str, int]]:
    """Return the file and line of each Python frame that was active when `eqn` was traced, innermost first."""
    traceback = eqn.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []


@contextmanager
def restore_equation_context(eqn: core.JaxprEqn) -> Iterator[None]:
    """Give new equations the traceback of `eqn`, and the configuration under which it was traced."""
    with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
        yield


def get_equation_context(eqn: core.JaxprEqn) -> Any:
    """Return the hashable configuration under which `eqn` was traced."""
    return eqn.ctx


def get_bind_params(eqn: core.JaxprEqn) -> dict[str, Any]:
    """Return the keyword arguments of `Primitive.bind` that reproduce `eqn`."""
    return eqn.primitive.get_bind_params(eqn.params)


def transform_custom_rule_params(
    eqn: core.JaxprEqn, transform: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> dict[str, Any]:
    """Return the bind parameters of a custom-rule call, with `transform` applied to its primal and to its rules."""
    params = get_bind_params(eqn)
    transformed = tuple(
        linear_util.wrap_init(transform(function.call_wrapped), debug_info=function.debug_info)
        for function in params["subfuns"]
    )
    return {**params, "subfuns": transformed}


def get_checkpoint_options(eqn: core.JaxprEqn) -> dict[str, Any]:
    """Return the keyword arguments of `jax.checkpoint` that reproduce `eqn`."""
    return {name: eqn.params[name] for name in ("prevent_cse", "policy")}


def get_scan_options(eqn: core.JaxprEqn) -> dict[str, Any]:
    """Return the keyword arguments of `lax.scan` that reproduce `eqn`."""
    return {name: eqn.params[name] for name in ("length", "reverse", "unroll")}


def get_scan_input_groups(eqn: core.JaxprEqn) -> Any:
    """Return three sized collections that stand for the constants, the carry and the scanned inputs."""
    return eqn.params["ft_in"].unpack()


def split_while_operands[T](eqn: core.JaxprEqn, operands: list[T]) -> tuple[list[T], list[T], list[T]]:
    """Return the constants of the condition, the constants of the body, and the initial carry."""
    body_start = eqn.params["cond_nconsts"]
    carry_start = body_start + eqn.params["body_nconsts"]
    return operands[:body_start], operands[body_start:carry_start], operands[carry_start:]


def select_solve_operands[T](eqn: core.JaxprEqn, operands: list[T]) -> list[T]:
    """Return the operands of a `custom_linear_solve` that its `solve` jaxpr takes: constants, then right-hand sides."""
    lengths = eqn.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    return operands[start : start + lengths.solve] + operands[sum(lengths) :]


def get_branch_platforms(eqn: core.JaxprEqn) -> Sequence[Sequence[str] | None] | None:
    """Return the platforms of each branch, if the `cond` comes from `lax.platform_dependent`. None is the default."""
    return eqn.params.get("branches_platforms")


def find_executed_jaxpr(eqn: core.JaxprEqn) -> core.Jaxpr | None:
    """Return the jaxpr that `eqn` runs, for the primitives whose parameters hold several jaxprs or none directly."""
    name = eqn.primitive.name
    if name == HI_PRIMITIVE_CALL:
        return _expand_hi_primitive(eqn)
    if name == CUSTOM_VMAP_CALL:
        return eqn.params["call"]
    if name == LINEAR_SOLVE:
        return eqn.params["jaxprs"].solve
    return None


def get_custom_rule_primal(eqn: core.JaxprEqn) -> core.Jaxpr | None:
    """Return the jaxpr of the primal function, if `eqn` calls a function that has a custom rule."""
    if eqn.primitive.name in CUSTOM_RULE_CALLS:
        return eqn.params["call_jaxpr"]
    if eqn.primitive.name != HI_PRIMITIVE_CALL:
        return None
    primitive = eqn.params["_prim"]
    while hasattr(primitive, "prim"):  # Each `vmap` adds a wrapper.
        primitive = primitive.prim
    has_custom_rule = type(primitive).__name__.startswith(("CustomVJP", "CustomJVP"))
    return primitive.traced.jaxpr if has_custom_rule else None


def _expand_hi_primitive(eqn: Any) -> core.Jaxpr:
    # The expansion is cached when its graph is traced, because x64 may be enabled by the time it is interpreted.
    hi_primitive = eqn.params["_prim"]
    if not hasattr(hi_primitive, "opcheck_body"):
        expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
        hi_primitive.opcheck_body = jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars))
    return hi_primitive.opcheck_body
