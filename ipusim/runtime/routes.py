"""From tiles to groups: which slabs a group holds, and what it sends to another.

Group `g` has the tiles from `bounds[g]` up to `bounds[g + 1]`. The host counts as one more group, after the last.
Sender and receiver derive a message's layout alike, so a message is nothing but elements.
"""

from collections.abc import Mapping

import numpy as np

from ipusim.dtypes import Array
from ipusim.layout.boxes import Boxes
from ipusim.layout.memo import memo
from ipusim.layout.regions import coalesce, meet, union
from ipusim.layout.views import Variable
from ipusim.scheduler.exchange import needs_of
from ipusim.scheduler.schedule import Schedule

Bounds = tuple[int, ...]
#: Elements of some variables, flat.
Message = Mapping[Variable, Array]


def host_rank(bounds: Bounds) -> int:
    return len(bounds) - 1


def _by_group(table: Boxes, bounds: Bounds) -> Boxes:
    return union(table.relabel(np.searchsorted(bounds, table.label, side="right") - 1))


@memo
def slabs(partition: Boxes, bounds: Bounds) -> Boxes:
    """A partition over tiles, or some of its boxes, merged into a few dense boxes for each group."""
    is_all_in_one = host_rank(bounds) == 1 and partition.volumes.sum() == partition.size
    return Boxes.whole(partition.dims) if is_all_in_one else _by_group(partition, bounds)


@memo
def memory_layout(mapping: Boxes, bounds: Bounds) -> Boxes:
    """Where each group keeps its elements of a variable, in its one buffer for it."""
    return slabs(mapping, bounds).simplify().packed()


@memo
def own_layout(mapping: Boxes, bounds: Bounds, rank: int) -> Boxes:
    layout = memory_layout(mapping, bounds)
    return layout.take(layout.label == rank)


@memo
def _messages(mapping: Boxes, need: Boxes, bounds: Bounds) -> Boxes:
    wanted, held = meet(_by_group(need, bounds), memory_layout(mapping, bounds))
    pairs = wanted.relabel(held.label * len(bounds) + wanted.label).take(held.label != wanted.label)
    return coalesce(pairs).packed()


@memo
def outgoing(mapping: Boxes, need: Boxes, bounds: Bounds, rank: int) -> dict[int, Boxes]:
    """The layout of a group's message to each group that needs some of its elements."""
    messages = _messages(mapping, need, bounds)
    labels = set(messages.label[messages.label // len(bounds) == rank].tolist())
    return {label % len(bounds): messages.take(messages.label == label) for label in labels}


@memo
def incoming(mapping: Boxes, need: Boxes, bounds: Bounds, rank: int) -> Boxes:
    """The layout of the messages to a group, labelled by sender."""
    messages = _messages(mapping, need, bounds)
    mine = messages.take(messages.label % len(bounds) == rank)
    return mine.relabel(mine.label // len(bounds))


def output_needs(schedule: Schedule) -> dict[Variable, Boxes]:
    """What the host reads, as the need of a tile after the last."""
    views = schedule.outputs.values()
    return needs_of((view, Boxes.whole(view.shape).relabel(schedule.target.tiles)) for view in views)
