"""Advice on `dims` for an op that fails at default sizes which do not fit its kernels' blocks."""

import json

from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.generation.space import Space
from opcheck.ir import compat
from opcheck.ir.graph import Eqn
from opcheck.journal import UserCodeError
from opcheck.settings import SpecError
lazy from opcheck.ir import compat_pallas

_SMALL_SIZES = (2, 8, 16, 32, 64)
_BLOCK_SIZES = (128, 256, 512, 1024)
_MAX_DIMENSION_COUNT = 5


def suggest_kernel_dims(instance: OpInstance) -> str | None:
    """Return the smallest sizes, among powers of two, at which the op traces and its blocks divide its arrays."""
    choice = dict(instance.signature.choice or {})
    if not compat.is_pallas_imported() or not choice or instance.is_host or _has_fitting_blocks(instance):
        return None
    space = Space(instance.op)
    names = [name for name in space.dims if name not in instance.op.dims and not name.startswith("_")]
    if not 0 < len(names) <= _MAX_DIMENSION_COUNT or _has_no_kernel(instance):
        return None

    def is_fitting(sizes: dict[str, int]) -> bool:
        try:
            return _has_fitting_blocks(
                OpInstance(instance.op, space.build_signature(choice | sizes), instance.placement)
            )
        except SpecError, UserCodeError:  # The inputs are too large, or `via` rejects the sizes.
            return False

    # Batch and head axes usually come first. They stay small where the inputs would otherwise be too large.
    candidates = (
        {name: size if index >= small_count else 2 for index, name in enumerate(names)}
        for size in _BLOCK_SIZES
        for small_count in range(len(names))
    )
    sizes = next(filter(is_fitting, candidates), None)
    if sizes is None:
        return None
    for name in names:
        smaller_sizes = (size for size in (*_SMALL_SIZES, *_BLOCK_SIZES) if size < sizes[name])
        sizes[name] = next((size for size in smaller_sizes if is_fitting(sizes | {name: size})), sizes[name])
    dims = {name: [size, 2 * size] for name, size in sizes.items() if size > _SMALL_SIZES[0]}
    if not dims:
        return None
    return (
        "The default sizes do not fit the kernel's blocks. "
        f"If it is meant for whole blocks only, declare dims={json.dumps(dims)}."
    )


def _list_kernels(instance: OpInstance) -> list[Eqn]:
    evaluators = instance.build_evaluators()
    return [kernel for item in evaluators if isinstance(item, TracedEvaluator) for kernel in item.graph.kernels]


def _has_no_kernel(instance: OpInstance) -> bool:
    try:
        return not _list_kernels(instance)
    except UserCodeError:  # A kernel's wrapper may have rejected the sizes.
        return False


def _has_fitting_blocks(instance: OpInstance) -> bool:
    try:
        kernels = _list_kernels(instance)
    except UserCodeError:
        return False
    return bool(kernels) and all(
        compat_pallas.count_grid_steps(kernel) and not compat_pallas.has_partial_blocks(kernel) for kernel in kernels
    )
