"""Packs a factor of a product into panels of a few lines, in which the elements of one k are neighbours.

Tables of offsets say where the elements lie, so the same code packs a transposed matrix or a convolution's patches.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import DType, Ints
from ipusim.jit.code import Code, Pointer, Value
from ipusim.jit.conversions import decoded, encoded, memory_type
from ipusim.jit.regions import Region
from ipusim.jit.routines import Recorder

_ITEM_ELEMENTS = 1 << 15


class Packing(NamedTuple):
    """How a factor is packed. The offsets are from the region's first element."""

    source: Region
    groups: Ints
    lines: Ints
    terms: Ints
    #: Equal for packings of one region that have equal offsets.
    name: Hashable
    #: Of a panel.
    width: int
    dtype: DType

    @property
    def panel_bytes(self) -> int:
        return len(self.terms) * self.width * self.dtype.itemsize

    @property
    def group_bytes(self) -> int:
        return -(-len(self.lines) // self.width) * self.panel_bytes

    def record(self, recorder: Recorder, groups: slice, lines: slice) -> Region:
        """Gives some of the groups and lines as (group, panel, k, line)."""
        firsts, offsets, inner = self.source.offset + self.groups[groups], self.lines[lines], len(self.terms)
        dense = are_dense(offsets, self.width)
        panels = recorder.scratch((len(firsts), len(dense), inner, self.width), self.dtype, is_worth_keeping=True)
        count, step = len(firsts) * len(dense), max(_ITEM_ELEMENTS // (inner * self.width), 1)
        table = joined([inner, len(dense), count, step], [firsts, padded(offsets, self.width), dense, self.terms])
        recipe, name = (
            (_write_packing, self.source.dtype, self.dtype, self.width),
            (self.name, groups.start, lines.start),
        )
        recorder.compiled(name, recipe, table, [self.source], panels, -(-count // step), panels.size)
        return panels


def padded(offsets: Ints, width: int) -> Ints:
    """A short last panel repeats its last line."""
    return offsets[np.minimum(np.arange(len(offsets) + -len(offsets) % width), len(offsets) - 1)]


def are_dense(offsets: Ints, width: int) -> Ints:
    """For each panel, whether its lines are neighbours in memory."""
    found: Ints = (np.diff(padded(offsets, width).reshape(-1, width)) == 1).all(axis=1).astype(np.int64)
    return found


def joined(head: Sequence[int], tables: Sequence[Ints | Sequence[int]]) -> Ints:
    """Where each of the tables starts, then the head, and then the tables."""
    starts = np.cumsum([len(tables) + len(head), *map(len, tables[:-1])])
    return np.concatenate([starts, head, *tables])


def parted(code: Code, tables: int, head: int) -> tuple[list[Pointer], list[Value]]:
    """What `joined` put together."""
    return [code.table + code.table[n] for n in range(tables)], [code.table[tables + n] for n in range(head)]


def _write_packing(code: Code, dtype: DType, stored: DType, width: int) -> None:
    (groups, lines, dense, terms), (inner, panels, count, step) = parted(code, 4, 4)
    source, out = code.buffer(0, memory_type(dtype)), code.buffer(1, memory_type(stored))
    with code.loop(code.first * step, (code.last * step).at_most(count)) as each:
        panel, first = each.index.remainder(panels), out + each.index * inner * width
        group, offsets = source + groups[each.index / panels], lines + panel * width

        def fill(load: Callable[[Pointer], Value]) -> None:
            with code.loop(0, inner) as k:
                value = load(group + terms[k.index])
                (first + k.index * width).store(value if dtype == stored else encoded(decoded(value, dtype), stored))

        def at_once(row: Pointer) -> Value:
            return (row + offsets[0]).load(width)

        def one_by_one(row: Pointer) -> Value:
            return code.vector([row[offsets[line]] for line in range(width)])

        code.branch(dense[panel].differs(0), lambda: fill(at_once), lambda: fill(one_by_one))
