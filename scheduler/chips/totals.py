"""A total whose terms arise on several chips, as a tied weight's gradient does, is summed on each before it crosses."""

from dataclasses import replace

from ipusim.graph.tile_graph import Place, Task, TileGraph
from ipusim.kernels.collective import combining
from ipusim.kernels.vertices import Vertices
from ipusim.layout.views import Variable, View
from ipusim.scheduler.passes.twins import twin, with_twins


def with_local_totals(
    graph: TileGraph, body: list[Task], homes: dict[Variable, int]
) -> tuple[list[Task], list[Task], list[Variable]]:
    """The body with a total on each chip that adds a term; the tasks that add those up after it; and the new totals."""
    totals, local = set(graph.totals), dict[tuple[Variable, int], Variable]()
    tasks, merges = [], []
    for task in body:
        chip, away = task.place.chip, [v for v in task.writes if v in totals and homes[v] != task.place.chip]
        for total in (total for total in away if (total, chip) not in local):
            local[total, chip] = own = twin(graph, total)
            homes[own] = chip
            kernel, views = combining("sum", total.dtype, 2), (View.of(total), View.of(own))
            vertices = Vertices(kernel, total.shape, graph.mappings.of(total), views, views[:1])
            merges.append(replace(task, vertices=(vertices,), writes={total: True}, place=Place(homes[total])))
        tasks.append(with_twins(task, {total: local[total, chip] for total in away}))
    return tasks, merges, list(local.values())
