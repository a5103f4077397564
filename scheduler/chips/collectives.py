"""The all-reduce of the replicas' totals, and what any collective moves. Every chip of a group gets the same bits."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ipusim.deployment import Deployment
from ipusim.dtypes import device_bytes
from ipusim.errors import Error
from ipusim.graph.mappings import tile_counts
from ipusim.graph.tile_graph import Place, Task, TileGraph
from ipusim.ir.operators import Origin, Pass
from ipusim.kernels.collective import Collective, in_pieces
from ipusim.kernels.vertices import Vertices
from ipusim.layout.boxes import Boxes
from ipusim.layout.views import Variable, View
from ipusim.scheduler.schedule import Exchange

# The terms that arrive need a buffer, so the variables go in batches of about this share of a chip.
_BATCH_SHARE = 1 / 32


def all_reduce(
    graph: TileGraph, deployment: Deployment, variables: Sequence[Variable], homes: Mapping[Variable, int]
) -> Iterator[Task]:
    """It counts to the last pass that the program has, since that needs the totals."""
    passes = {task.shares[-1][0].pass_name for task in graph.tasks}
    last: Pass = "optimizer" if "optimizer" in passes else "backward" if "backward" in passes else "forward"
    shares = ((Origin("all-reduce", "AllReduce", -1, pass_name=last), 1.0),)
    for chip in range(deployment.chips):
        for batch in _batches(graph, [variable for variable in variables if homes[variable] == chip]):
            for kernel in in_pieces("replicas", deployment.replicas, "sum"):
                vertices = (
                    Vertices(kernel, v.shape, graph.mappings.of(v), (View.of(v),), (View.of(v),)) for v in batch
                )
                place = Place(chip, collective=kernel)
                yield Task(kernel.kind, shares, tuple(vertices), (), dict.fromkeys(batch, False), place)


def _batches(graph: TileGraph, variables: list[Variable]) -> list[list[Variable]]:
    batches: dict[float, list[Variable]] = {}
    before_bytes, batch_bytes = 0, _BATCH_SHARE * graph.target.memory_bytes
    for variable in variables:
        batches.setdefault(before_bytes // batch_bytes, []).append(variable)
        before_bytes += variable.chip_bytes
    return list(batches.values())


def check_in_step(graph: TileGraph, tasks: Sequence[Task]) -> None:
    """The chips of tensor parallelism run as one, so no branch or loop may go by what they have a share of."""
    if not (flags := {flag: task for task in tasks for flag in task.flags}):
        return
    own = {v for v in (*graph.resident, *graph.inputs.values()) if any(s.group == "tensor_parallel" for s in v.shares)}
    steps = [(task.place.collective, each) for task in tasks for each in task.vertices]
    before = -1
    while len(own) > before:
        before = len(own)
        for kernel, each in steps:
            if kernel and kernel.group == "tensor_parallel":
                differs = kernel.kind == "reduce-scatter" and not kernel.is_in_pieces
            else:
                differs = any(not own.isdisjoint(view.variables) for view in each.inputs)
            own.update(variable for view in each.outputs if differs for variable in view.variables)
    for flag in own.intersection(flags):
        raise Error(
            f"whether {flags[flag].shares[-1][0].name} runs depends on a chip's own share of the data, but all chips "
            "must take the same path; agree on the condition with ops.all_reduce"
        )


def collective_exchange(kernel: Collective, vertices: Sequence[Vertices], tiles: int) -> Exchange:
    """What the first member's tiles receive and send. Round a ring, each leg carries all the shares but one."""
    (own, whole), needs, wire_bytes = np.zeros((2, tiles), np.int64), dict[Variable, Boxes](), 0
    members = kernel.members
    for each in vertices:
        element_bytes = device_bytes(each.inputs[0].storage)
        needs |= dict.fromkeys(each.inputs[0].variables, each.boxes)
        own += tile_counts(kernel.boxes_of(0, each.boxes), tiles) * element_bytes
        whole += tile_counts(each.boxes, tiles) * element_bytes * (1 if kernel.is_in_pieces else members)
        smallest = int(kernel.boxes_of(members - 1, each.boxes).volumes.sum())
        wire_bytes += (each.boxes.size * (1 if kernel.is_in_pieces else members) - smallest) * element_bytes
    if kernel.kind == "reduce-scatter":
        return Exchange(needs, own * (members - 1), whole - own, wire_bytes)
    return Exchange(needs, whole - own, own, wire_bytes)
