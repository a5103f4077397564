"""Derives the exchange before a compute set from what its vertices read and where that lies."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ipusim.dtypes import Ints, bytes_of
from ipusim.graph.mappings import Mappings
from ipusim.kernels.vertices import Vertices
from ipusim.layout.boxes import Boxes
from ipusim.layout.mappings import ceil_div
from ipusim.layout.memo import memo
from ipusim.layout.regions import align, coalesce, disjoint, meet, overlay, stack
from ipusim.layout.views import Variable, View
from ipusim.scheduler.mesh import MeshTraffic, mesh_traffic
from ipusim.scheduler.offchip import offchip_bytes
from ipusim.scheduler.schedule import Exchange


def needs_of(reads: Iterable[tuple[View, Boxes]]) -> dict[Variable, Boxes]:
    """What these reads need of each variable."""
    tables = defaultdict(list)
    for view, boxes in reads:
        for variable, need in view.pull_variables(boxes):
            tables[variable].append(need)
    return {variable: needs[0] if len(needs) == 1 else stack(needs) for variable, needs in tables.items()}


def exchange_of(vertices: Sequence[Vertices], mappings: Mappings, tiles: int, mesh_width: int = 0) -> Exchange:
    """Without a `mesh_width`, it is not routed over wires."""
    needs = {}
    received_bytes, sent_bytes = np.zeros((2, tiles), np.int64)
    for variable, need in needs_of(read for each in vertices for read in each.reads(each.boxes)).items():
        if moved := traffic(mappings.of(variable), need, tiles):
            needs[variable] = need
            if not variable.is_offchip:  # Any tile reaches off-chip memory directly.
                received_bytes += bytes_of(moved[0], variable.storage)
                sent_bytes += bytes_of(moved[1], variable.storage)
    mesh = _routed(needs, mappings, tiles, mesh_width) if mesh_width and received_bytes.any() else None
    return Exchange(needs, received_bytes, sent_bytes, offchip_bytes=offchip_bytes(vertices), mesh=mesh)


def _routed(needs: Mapping[Variable, Boxes], mappings: Mappings, tiles: int, width: int) -> MeshTraffic:
    loads, hops = np.zeros((4, ceil_div(tiles, width), width), np.int64), np.zeros(tiles, np.int64)
    for variable in (each for each in needs if not each.is_offchip):
        own = mesh_traffic(mappings.of(variable), needs[variable], tiles, width)
        loads += bytes_of(own.loads, variable.storage)
        np.maximum(hops, own.hops, out=hops)
    return MeshTraffic(loads, hops)


@memo
def traffic(mapping: Boxes, need: Boxes, tiles: int) -> tuple[Ints, Ints] | None:
    """The elements that each tile receives and sends, or None if none moves.

    A tile receives its distinct need, less what it owns. It sends what it owns and another tile needs, once however
    many need it: that is all it owns that is needed, less what it alone needs.
    """
    if need == mapping:
        return None
    need, mapping = align([need, mapping])
    need = disjoint(need)
    local, _ = meet(need, mapping, same_label=True)
    received = need.count(tiles) - local.count(tiles)
    if not received.any():
        return None
    cells, _, cell = overlay(need.relabel(0))
    alone = cells.take(np.bincount(cell) == 1)
    return received, _within(mapping, cells, tiles) - _within(local, alone, tiles)


def _within(table: Boxes, region: Boxes, tiles: int) -> Ints:
    """How many of each tile's elements lie in a region of disjoint boxes."""
    inside = table if region.volumes.sum() == region.size else meet(table, coalesce(region))[0]
    return inside.count(tiles)
