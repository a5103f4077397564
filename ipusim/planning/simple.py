"""The planners of lookups, scatters and windows, which go by the quick formulas alone."""

import numpy as np

from ipusim.dtypes import INT64, Array, DType, Ints, Shape, device_bytes
from ipusim.kernels.gather import lookup_cycles, scatter_cycles
from ipusim.kernels.vertices import Cycles
from ipusim.kernels.window import Sliding, count_taps, window_cycles
from ipusim.layout.boxes import column
from ipusim.layout.mappings import ceil_div, piece_shape
from ipusim.layout.memo import memo
from ipusim.planning.grids import Limits, best_block, combining, even_grids
from ipusim.scheduler.costs.flows import Flow
from ipusim.scheduler.costs.steps import exchange_cycles


@memo
def plan_window(shape: Shape, sliding: tuple[Sliding, ...], dtype: DType, limits: Limits, results: int = 1) -> Shape:
    """A tile's block of the windows, each of which gives so many results."""
    target, size = limits.target, device_bytes(dtype)
    grains = [limits.grain(dtype) if axis == 1 else 1 for axis in range(len(shape))]
    lengths, parts = even_grids(shape, target.tiles, grains)
    spans = (lengths - 1) * column(axis.stride for axis in sliding) + column(axis.extent for axis in sliding)
    received_bytes = spans.prod(axis=0) * float(size)
    outputs_bytes = np.maximum(lengths.prod(axis=0) * results * size, target.tile.min_mapped_bytes)
    cycles = window_cycles(target, dtype, outputs_bytes // size, count_taps(sliding), count_taps(sliding))
    moved_bytes = np.maximum(received_bytes, target.tile.min_mapped_bytes)
    cycles += exchange_cycles(target, moved_bytes, 0.0, [Flow(moved_bytes, parts.prod(axis=0))])
    return best_block(limits, lengths, parts, cycles, received_bytes + outputs_bytes)


# A table that is laid out here stays for the whole program, so no tile may get much more than an even share of it.
_MAX_IMBALANCE = 1.2
_SLACK_BYTES = 2048


@memo
def plan_lookup(
    sizes: Shape, dtype: DType, limits: Limits, own: Shape | None, *, is_mapped: bool, shared_indices: bool
) -> Shape:
    """A tile's block: the table's rows, the outer axis, the indices and the inner axis.

    `own` is the block with which each tile looks into just the part of the table that it holds, if there is one.
    """
    target, size = limits.target, device_bytes(dtype)
    lengths, parts = even_grids(sizes, target.tiles)
    if own:
        lengths = np.concatenate([lengths, column(own)], axis=1)
        parts = -(-column(sizes) // lengths)
    if not is_mapped:
        owned_bytes = lengths[[0, 1, 3]].prod(axis=0) * size / parts[2]
        is_even = owned_bytes <= max(_MAX_IMBALANCE * owned_bytes.min(), owned_bytes.min() + _SLACK_BYTES)
        lengths, parts = lengths[:, is_even], parts[:, is_even]
    rows, outer, indices, inner = lengths
    table_bytes, outputs = rows * outer * inner * size, outer * indices * inner
    index_bytes = indices * (1 if shared_indices else outer) * device_bytes(np.dtype(np.int32))
    # A table without a mapping is dealt out among the tiles that share each block.
    moves = (lengths != column(own)).any(axis=0) if own else 1.0 if is_mapped else 1 - 1 / parts[2]
    received_bytes = table_bytes * moves + index_bytes * 1.0
    sent_bytes = np.where(parts[2] > 1, table_bytes / parts[2], 0.0)
    combine_cycles, combine_bytes = combining(target, outputs, parts[0], dtype)
    used = parts.prod(axis=0)
    flows = Flow(table_bytes * moves, used, parts[2]), Flow(index_bytes, used, parts[0] * parts[3])
    cycles = exchange_cycles(target, received_bytes, sent_bytes, flows)
    cycles += lookup_cycles(target, outer * indices, inner * size)
    memory_bytes = outputs * size + np.maximum(received_bytes, combine_bytes)
    return _with_few_copies(limits, lengths, parts, cycles + combine_cycles, memory_bytes, table_bytes * (parts[2] > 1))


def _with_few_copies(
    limits: Limits, lengths: Ints, parts: Ints, cycles: Cycles, memory_bytes: Cycles, copied_bytes: Array
) -> Shape:
    """Tiles that share out the indices each need a copy of their rows. Those are small, unless nothing else fits."""
    least_bytes = copied_bytes.min(where=memory_bytes <= limits.temporary_bytes, initial=copied_bytes.max())
    allowed = copied_bytes <= max(limits.target.lookup.copied_bytes, least_bytes)
    return best_block(limits, lengths[:, allowed], parts[:, allowed], cycles[allowed], memory_bytes[allowed])


def plan_offchip_lookup(shape: Shape, tiles: int) -> Shape:
    """A tile's block of the result (outer, index, inner). It fetches its rows itself, so the table's are not split."""
    outer, inner = piece_shape((shape[0], shape[2]), tiles)
    return outer, ceil_div(shape[1], tiles // (ceil_div(shape[0], outer) * ceil_div(shape[2], inner))), inner


@memo
def plan_update(shape: Shape, dtype: DType, limits: Limits) -> Shape:
    """A tile's block of a table (outer, row, inner) that is updated in place: even, and of as few columns as may be."""
    lengths, _ = even_grids(shape, limits.target.tiles, (1, 1, limits.grain(dtype)))
    owned_bytes = lengths.prod(axis=0) * device_bytes(dtype)
    least_bytes = 1 if limits.spread else limits.target.tile.min_mapped_bytes
    is_even = owned_bytes <= max(_MAX_IMBALANCE * owned_bytes.min(), least_bytes)
    return tuple(lengths[:, np.where(is_even, lengths[0] * lengths[2], np.inf).argmin()].tolist())


@memo
def plan_cache(shape: Shape, dtype: DType, limits: Limits) -> Shape:
    """As `plan_update`, but of whole rows of one head if it can, and of a length into which products cut rows too."""
    lengths, parts = even_grids(shape, limits.target.tiles, (1, limits.grain(dtype), limits.grain(dtype)))
    owned_bytes = lengths.prod(axis=0) * device_bytes(dtype)
    least_bytes = 1 if limits.spread else limits.target.tile.min_mapped_bytes
    is_uneven = owned_bytes > max(_MAX_IMBALANCE * owned_bytes.min(), least_bytes)
    is_rounded = lengths[1] != -(-shape[1] // parts[1])
    return tuple(lengths[:, np.lexsort((owned_bytes, lengths[0], is_rounded, -lengths[2], is_uneven))[0]].tolist())


@memo
def plan_scatter(sizes: Shape, dtype: DType, limits: Limits, *, shared_indices: bool, replaces: bool) -> Shape:
    """A tile's block: the indices, the outer axis, the table's rows and the inner axis."""
    target, size = limits.target, device_bytes(dtype)
    lengths, parts = even_grids(sizes, target.tiles)
    indices, outer, rows, inner = lengths
    table_bytes = outer * rows * inner * size
    index_bytes = indices * (1 if shared_indices else outer) * device_bytes(INT64)
    received_bytes = table_bytes + index_bytes + outer * indices * inner * float(size)
    combine_cycles, combine_bytes = combining(target, outer * rows * inner, parts[0], dtype)
    used = parts.prod(axis=0)
    flows = Flow(table_bytes, used, parts[0]), Flow(received_bytes - table_bytes, used, parts[2])
    cycles = exchange_cycles(target, received_bytes, 0.0, flows)
    cycles += scatter_cycles(target, table_bytes, outer * indices, inner * size, replaces=replaces)
    # Replacements have no partials to combine. In parts they take a scatter, a lookup and a map.
    cycles = (cycles + combine_cycles) * np.where(replaces & (parts[0] > 1), 3, 1)
    memory_bytes = received_bytes + table_bytes + combine_bytes
    return _with_few_copies(limits, lengths, parts, cycles, memory_bytes, table_bytes * (parts[0] > 1))
