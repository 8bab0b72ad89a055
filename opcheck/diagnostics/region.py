"""Where the wrong elements of an array lie: as a subscript, in blocks, and as the data of a plot."""

import math
from dataclasses import dataclass

import numpy as np

from opcheck.findings import Finding, RegionPlot

_MIN_BLOCK_SIZE = 8  # Indices are multiples of a smaller size by chance.
_MIN_LAST_BLOCK_SIZE = 16  # A shorter range at the end of an axis is likelier to be a partial block.
_MIN_FILL = 0.5  # A range that is mostly correct would be misleading.
_MIN_BLOCK_FILL = 7 / 8  # A wrong block may have correct edges, as the first row of a causal gradient is.
_MIN_STRIDED_COUNT = 3  # Any two indices have a stride.
_MIN_PLOT_ELEMENTS = 16
_MAX_PLOT_CELLS = 32  # Along each axis.


@dataclass(frozen=True)
class Region:
    subscript: str | None  # Such as `dk[:, 384:512, :]`. None if the wrong elements are everywhere, or scattered.
    blocks: str | None  # Such as `block 3 of size 128 along axis 1`.
    plot: RegionPlot | None


def find_region(name: str, is_wrong: np.ndarray) -> Region:
    """`is_wrong` is a mask with the shape of the array `name`."""
    if not is_wrong.any() or is_wrong.all():
        return Region(None, None, None)
    axes = range(is_wrong.ndim)
    profiles = [is_wrong.any(tuple(other for other in axes if other != axis)) for axis in axes]
    slices = list(map(_find_slice, profiles))
    is_restricted = [axis_slice != slice(None) for axis_slice in slices]
    subscript = f"{name}[{', '.join(map(_format_slice, slices))}]" if any(is_restricted) else None
    blocks = [*filter(None, (_describe_blocks(slices[axis], is_wrong.shape[axis], axis) for axis in axes))]
    plot = _build_plot(name, is_wrong, is_restricted) if is_wrong.size >= _MIN_PLOT_ELEMENTS else None
    return Region(subscript, " and ".join(blocks) or None, plot)


def add_regions(finding: Finding, regions: list[Region]) -> Finding:
    diagnosis = [f"{region.subscript} is {region.blocks}." for region in regions if region.blocks]
    return finding.replace_fields(
        region=", ".join(region.subscript for region in regions if region.subscript) or None,
        region_plots=[region.plot for region in regions if region.plot],
        diagnosis=[*finding.diagnosis, *diagnosis],
    )


def _find_slice(is_wrong: np.ndarray) -> slice:
    """Return a slice that holds every wrong index of one axis."""
    indices, size = np.flatnonzero(is_wrong), len(is_wrong)
    start, stop = int(indices[0]), int(indices[-1]) + 1
    stride = int(np.gcd.reduce(np.diff(indices))) if len(indices) >= _MIN_STRIDED_COUNT else 1
    if stride > 1 and len(indices) == len(range(start, stop, stride)):
        return slice(start, stop, stride)
    if len(indices) < _MIN_FILL * (stop - start):
        return slice(None)
    if _infer_block_size(start, stop, size) is None:
        start, stop = _round_to_blocks(start, stop, size)
    return slice(None) if stop - start == size else slice(start, stop)


def _round_to_blocks(start: int, stop: int, size: int) -> tuple[int, int]:
    block_size = 2 ** size.bit_length()
    while (block_size := block_size // 2) >= _MIN_BLOCK_SIZE:
        block_start = start // block_size * block_size
        block_stop = min(math.ceil(stop / block_size) * block_size, size)
        if stop - start >= _MIN_BLOCK_FILL * (block_stop - block_start):
            return block_start, block_stop
    return start, stop


def _infer_block_size(start: int, stop: int, size: int) -> int | None:
    """Return the largest block size that the range is aligned with. The last block of the axis may be partial."""
    full_block_size = math.gcd(start, stop, size)
    padded_block_size = math.gcd(start, stop if stop < size else 0)
    block_sizes = (full_block_size, padded_block_size)
    return next((block_size for block_size in block_sizes if block_size and block_size % _MIN_BLOCK_SIZE == 0), None)


def _describe_blocks(axis_slice: slice, size: int, axis: int) -> str | None:
    start, stop, stride = axis_slice.indices(size)
    if stride > 1 or stop - start == size or not (block_size := _infer_block_size(start, stop, size)):
        return None
    first, last = start // block_size, (stop - 1) // block_size
    if stop == size and not _MIN_LAST_BLOCK_SIZE <= block_size <= stop - start:
        return None
    blocks = f"block {first}" if first == last else f"blocks {first} to {last}"
    return f"{blocks} along axis {axis}, in blocks of {block_size}"


def _format_slice(axis_slice: slice) -> str:
    if axis_slice == slice(None):
        return ":"
    return f"{axis_slice.start}:{axis_slice.stop}" + (f":{axis_slice.step}" if axis_slice.step else "")


def _build_plot(name: str, is_wrong: np.ndarray, is_restricted: list[bool]) -> RegionPlot:
    """Project onto the two axes that locate the errors best: the restricted ones, and then the longest."""
    ranked_axes = sorted(range(is_wrong.ndim), key=lambda axis: (is_restricted[axis], is_wrong.shape[axis]))
    axes = sorted(ranked_axes[-2:])
    fractions, labels = is_wrong, []
    for axis in axes:
        size = is_wrong.shape[axis]
        cell_size = 2 ** max(math.ceil(math.log2(size / _MAX_PLOT_CELLS)), 0)  # So that cells align with blocks.
        cells = [range(start, min(start + cell_size, size)) for start in range(0, size, cell_size)]
        parts = np.split(fractions, [cell.start for cell in cells[1:]], axis)
        fractions = np.concatenate([part.mean(axis, keepdims=True) for part in parts], axis)
        labels.append([f"{cell.start}:{cell.stop}" for cell in cells])
    matrix = np.atleast_2d(fractions.mean(tuple(ranked_axes[:-2])))
    directions = zip(axes[::-1], ("across", "down"))
    title = f"The wrong elements of {name}: " + ", ".join(f"axis {axis} {direction}" for axis, direction in directions)
    return RegionPlot(title, labels[0] if len(axes) > 1 else [""], labels[-1], matrix.tolist())
