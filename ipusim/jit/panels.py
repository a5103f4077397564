"""Packs a factor of a product into panels of a few lines, in which the elements of one k are neighbours.

Tables of offsets say where the elements lie, so the same code packs a transposed matrix or a convolution's patches.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import DType, Ints
from ipusim.jit.code import Code, Pointer, Value
from ipusim.jit.conversions import decoded, encoded, memory_type
from ipusim.jit.regions import Region
from ipusim.jit.routines import Recorder, Table
from ipusim.layout.mappings import ceil_div

_ITEM_ELEMENTS = 1 << 15


class Packing(NamedTuple):
    """How a factor is packed. The offsets are from the region's first element."""

    source: Region
    #: Only one, if all groups have the same factor.
    groups: Ints
    lines: Ints
    #: How many k there are, and their offsets or, if they are evenly spaced, their stride.
    inner: int
    terms: Ints | int
    #: Equal for packings of one region that have equal offsets.
    name: Hashable
    #: Of a panel.
    width: int
    dtype: DType

    @property
    def panel_bytes(self) -> int:
        return self.inner * self.width * self.dtype.itemsize

    @property
    def group_bytes(self) -> int:
        return ceil_div(len(self.lines), self.width) * self.panel_bytes

    def record(self, recorder: Recorder, groups: slice, lines: slice) -> Region:
        """Gives some of the groups and lines as (group, panel, k, line)."""
        groups = groups if len(self.groups) > 1 else slice(0, 1)
        firsts, offsets = self.source.offset + self.groups[groups], self.lines[lines]
        dense, is_even = are_dense(offsets, self.width), isinstance(self.terms, int)
        panels = recorder.scratch((len(firsts), len(dense), self.inner, self.width), self.dtype, is_worth_keeping=True)
        count, step = len(firsts) * len(dense), max(_ITEM_ELEMENTS // (self.inner * self.width), 1)
        lists = firsts, padded(offsets, self.width), dense, np.atleast_1d(self.terms)
        table = Table(lists, (self.inner, len(dense), count, step))
        recipe = _write_packing, self.source.dtype, self.dtype, self.width, is_even
        name = self.name, groups.start, lines.start
        recorder.compiled(name, recipe, table, [self.source], panels, ceil_div(count, step), panels.size)
        return panels


def padded(offsets: Ints, width: int) -> Ints:
    """A short last panel repeats its last line."""
    return np.append(offsets, [offsets[-1]] * rest) if (rest := -len(offsets) % width) else offsets


def are_dense(offsets: Ints, width: int) -> Ints:
    """For each panel, whether its lines are neighbours in memory."""
    found: Ints = (np.diff(padded(offsets, width).reshape(-1, width)) == 1).all(axis=1).astype(np.int64)
    return found


def _write_packing(code: Code, dtype: DType, stored: DType, width: int, is_even: bool) -> None:
    (groups, lines, dense, terms), numbers = Table.read(code, 4)
    inner, panels, count, step, stride = *(numbers[each] for each in range(4)), terms[0]
    source, out = code.buffer(0, memory_type(dtype)), code.buffer(1, memory_type(stored))
    with code.loop(code.first * step, (code.last * step).at_most(count)) as each:
        panel, first = each.index.remainder(panels), out + each.index * inner * width
        group, offsets = source + groups[each.index / panels], lines + panel * width

        def fill(load: Callable[[Pointer], Value]) -> None:
            with code.loop(0, inner) as k:
                value = load(group + (k.index * stride if is_even else terms[k.index]))
                (first + k.index * width).store(value if dtype == stored else encoded(decoded(value, dtype), stored))

        def at_once(row: Pointer) -> Value:
            return (row + offsets[0]).load(width)

        def one_by_one(row: Pointer) -> Value:
            return code.vector([row[offsets[line]] for line in range(width)])

        code.branch(dense[panel].differs(0), lambda: fill(at_once), lambda: fill(one_by_one))
