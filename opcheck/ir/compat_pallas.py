"""The private names of Pallas that opcheck uses. Import this module lazily: only an op with a kernel needs it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax._src.pallas import core as pallas_core
from jax._src.pallas import hlo_interpreter
from jax._src.pallas import primitives as pallas_primitives
from jax._src.state import indexing
from jax._src.state import types as state_types

# These primitives only order, prefetch or annotate, so they do nothing when a kernel runs sequentially.
SYNCHRONIZATION_PRIMITIVES = frozenset(
    """add_dependency async_prefetch barrier_arrive barrier_arrive_and_wait barrier_wait commit_group commit_smem delay
    dma_wait griddepcontrol_launch_dependents griddepcontrol_wait print_layout set_max_registers trace_value
    wait_gmem_to_smem wait_smem_to_gmem wgmma_wait""".split()
)
IDENTITY_PRIMITIVES = frozenset({"layout_cast", "multiple_of", "with_memory_space_constraint"})
# The parameters that hold the tree of each ref operand's transforms, whose leaves follow the other operands.
_TRANSFORM_TREES = {
    "get": (1, ["tree"]),
    "load": (1, ["tree"]),
    "swap": (2, ["tree"]),
    "store": (2, ["tree"]),
    "addupdate": (2, ["tree"]),
    "copy_gmem_to_smem": (3, ["src_transforms_treedef", "dst_transforms_treedef"]),
    "copy_smem_to_gmem": (2, ["src_transforms_treedef", "dst_transforms_treedef"]),
    "wgmma_ref": (3, ["acc_transforms_tree", "a_transforms_tree", "b_transforms_tree"]),
}
MEMORY_PRIMITIVES = frozenset({*_TRANSFORM_TREES, "dma_start", "wgmma_accumulator_deref"})
# These change addresses, and not the logical array. In JAX 0.11, tiling changes the shape of a ref too.
_LAYOUT_TRANSFORMS = ("UnswizzleRef", "UntilingTransform") if jax.__version_info__ >= (0, 12) else ("UnswizzleRef",)

get_uninitialized_value = pallas_primitives.uninitialized_value


@dataclass(frozen=True)
class Window:
    """The block of one operand that a grid step sees."""

    shape: tuple[int, ...]
    squeezed_axes: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]  # Of the operand, before and after each axis.
    block_mapping: Any = None  # None if the window is the whole operand.

    def compute_start_indices(self, grid_indices: Sequence[Any], scalars: Sequence[Any]) -> Sequence[Any]:
        return self.block_mapping.compute_start_indices_interpret(grid_indices, *scalars)


@dataclass(frozen=True)
class Launch:
    """A `pallas_call` or an `mpmd_map`. `body` takes refs: the operands, then the outputs, then scratch memory."""

    body: Any
    grid: list[Any]  # A dynamic size is a tracer.
    axis_names: dict[Any, int]  # The grid axis of each argument of `program_id` or `axis_index`.
    operands: Sequence[Any]
    scalar_count: int  # The number of leading `operands` that index maps read.
    windows: list[Window]  # For each operand and output.
    aliases: dict[int, int]  # From an output index to an operand index.


def read_launch(eqn: Any, args: Sequence[Any]) -> Launch:
    aliases = {output: operand for operand, output in dict(eqn.params["input_output_aliases"]).items()}
    if eqn.primitive.name == "mpmd_map":
        (body,), (mesh,) = eqn.params["jaxprs"], eqn.params["meshes"]
        if (getattr(mesh, "num_threads", None) or 1) * math.prod(getattr(mesh, "cluster", ())) > 1:
            raise NotImplementedError("Threads that wait for each other cannot run sequentially.")
        windows = [_build_whole_window(var.aval.shape) for var in (*eqn.invars, *eqn.outvars)]
        axis_names = {name: axis for axis, name in enumerate(mesh.shape)}
        return Launch(body, list(mesh.shape.values()), axis_names, args, 0, windows, aliases)

    mapping = eqn.params["grid_mapping"]
    dynamic_sizes, operands = iter(args), args[mapping.num_dynamic_grid_bounds :]
    grid = [size if isinstance(size, int) else next(dynamic_sizes) for size in mapping.grid]
    user_axes = [axis for axis in range(len(grid)) if axis not in mapping.vmapped_dims]
    axis_names = dict(enumerate(user_axes)) | dict(zip(mapping.grid_names or (), user_axes))
    scalar_count = mapping.num_index_operands
    windows = [_build_whole_window(scalar.shape) for scalar in operands[:scalar_count]]
    windows += map(_read_window, mapping.block_mappings)
    return Launch(eqn.params["jaxpr"], grid, axis_names, operands, scalar_count, windows, aliases)


def _build_whole_window(shape: tuple[int, ...]) -> Window:
    return Window(shape, (), ((0, 0),) * len(shape))


def _read_window(block_mapping: Any) -> Window:
    dimensions, array_shape = block_mapping.block_shape, block_mapping.array_aval.shape
    shape = pallas_core._get_block_shape(dimensions)
    squeezed_axes = tuple(axis for axis, item in enumerate(dimensions) if isinstance(item, pallas_core.Squeezed))
    padding = []
    for dimension, block_size, size in zip(dimensions, shape, array_shape):
        low, high = dimension.padding if isinstance(dimension, pallas_core.Element) else (0, 0)
        padding.append((low, high + -(low + size + high) % max(block_size, 1)))
    if shape == array_shape and not squeezed_axes and not any(map(any, padding)):
        return _build_whole_window(shape)
    return Window(shape, squeezed_axes, tuple(padding), block_mapping)


def get_kernel_body(eqn: Any) -> Any:
    return eqn.params["jaxprs"][0] if eqn.primitive.name == "mpmd_map" else eqn.params["jaxpr"]


def get_kernel_name(eqn: Any) -> str:
    return eqn.params["name"] or get_kernel_body(eqn).debug_info.func_name


def get_kernel_platform(eqn: Any) -> str | None:
    """Return "tpu" or "cuda" if the kernel's parameters belong to one backend."""
    for param in (*eqn.params.get("meshes", ()), eqn.params.get("compiler_params")):
        module = type(param).__module__
        if "mosaic_gpu" in module or "triton" in module:
            return "cuda"
        if "mosaic" in module:
            return "tpu"
    return None


def uses_hlo_interpreter(eqn: Any) -> bool:
    """Whether the user chose `interpret=True`, and JAX supports that for this kind of kernel."""
    return eqn.params["interpret"] is True and eqn.primitive.name == "pallas_call"


def run_hlo_interpreter(eqn: Any, *args: Any) -> list[Any]:
    """Do what `interpret=True` does. JAX's own lowering first imports both of its simulators, which takes 0.5 s."""
    params = {name: value for name, value in eqn.params.items() if name != "interpret"}
    return hlo_interpreter.pallas_call_hlo_interpret(*args, **params)


def is_compiled_for(eqn: Any, platform: str) -> bool:
    """Whether JAX compiles the kernel for `platform`. From JAX 0.12, a `pallas_call` compiles only for a TPU."""
    if eqn.params["interpret"] or platform == "cpu":
        return False
    if get_kernel_platform(eqn) is None:
        return platform == "tpu" or jax.__version_info__ < (0, 12)
    return get_kernel_platform(eqn) == ("tpu" if platform == "tpu" else "cuda")


def list_block_index_maps(eqn: Any) -> list[Any]:
    """Return the jaxpr from grid indices to block indices for each window, or None where that indexes elements."""
    return [
        mapping.index_map_jaxpr
        if all(isinstance(item, pallas_core.Blocked | pallas_core.Squeezed) for item in mapping.block_shape)
        else None
        for mapping in eqn.params["grid_mapping"].block_mappings
    ]


def read_basic_indexers(eqn: Any, indices: Sequence[int]) -> list[list[int | slice]] | None:
    """Return the indexers that a ref access applies in turn, given its dynamic `indices`. None for other transforms."""
    transforms = eqn.params["tree"].unflatten(indices)
    if not all(type(transform) is indexing.NDIndexer for transform in transforms):
        return None

    def convert_index(index: Any) -> int | slice:
        if not isinstance(index, indexing.Slice):
            return index
        return slice(index.start, index.start + (index.size - 1) * index.stride + 1, index.stride)

    return [list(map(convert_index, transform.indices)) for transform in transforms]


def _get_static_grid(eqn: Any) -> list[int]:
    sizes = eqn.params["meshes"][0].shape.values() if "meshes" in eqn.params else eqn.params["grid_mapping"].grid
    return [size for size in sizes if isinstance(size, int)]


def count_grid_steps(eqn: Any) -> int:
    """A dynamic size counts as 1."""
    return math.prod(_get_static_grid(eqn))


def has_partial_blocks(eqn: Any) -> bool:
    mappings = eqn.params["grid_mapping"].block_mappings if eqn.primitive.name == "pallas_call" else ()
    return any(
        block and size % block
        for item in mappings
        for size, block in zip(item.array_aval.shape, _read_window(item).shape)
    )


def has_scalar_operands(eqn: Any) -> bool:
    """Whether an operand determines the size of the grid or the index of a block."""
    mapping = eqn.params.get("grid_mapping")
    return bool(mapping and mapping.num_index_operands + mapping.num_dynamic_grid_bounds)


def find_read_inputs(jaxpr: Any) -> set[int]:
    """Return the indices of the refs whose contents `jaxpr` may use."""
    return _find_affected_inputs(jaxpr, state_types.ReadEffect | state_types.AccumEffect)


def find_written_inputs(jaxpr: Any) -> set[int]:
    return _find_affected_inputs(jaxpr, state_types.WriteEffect | state_types.AccumEffect)


def _find_affected_inputs(jaxpr: Any, effect_type: Any) -> set[int]:
    variables = {effect.input for effect in jaxpr.effects if isinstance(effect, effect_type)}
    return {index for index, var in enumerate(jaxpr.invars) if var in variables}


def is_ref(value: Any) -> bool:
    return isinstance(jax.typeof(value), state_types.AbstractRef)


def read_ref_operands(eqn: Any, args: Sequence[Any]) -> list[Any]:
    """Return the leading operands of a memory access, with each ref's indices applied and its layout removed."""
    if eqn.primitive.name == "dma_start":
        return _read_dma_operands(eqn, args)
    operand_count, tree_names = _TRANSFORM_TREES[eqn.primitive.name]
    operands, leaves = list(args[:operand_count]), iter(args[operand_count:])
    for index, tree in enumerate(eqn.params[name] for name in tree_names):
        transforms = tree.unflatten([next(leaves) for _ in range(tree.num_leaves)]) if tree else ()
        logical_transforms = tuple(item for item in transforms if type(item).__name__ not in _LAYOUT_TRANSFORMS)
        if logical_transforms:
            operands[index] = state_types.TransformedRef(operands[index], logical_transforms)
    return operands


def _read_dma_operands(eqn: Any, args: Sequence[Any]) -> list[Any]:
    source, destination, _, _, device_id = eqn.params["tree"].unflatten(args)
    if device_id is not None:
        raise NotImplementedError("A copy to another device cannot run sequentially.")
    return [source, destination]
