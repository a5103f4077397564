"""Joins what exporters write out in parts, so that it is computed, and costs, as the one operator would."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from ipusim.ir.operators import Op, OperatorGraph, Origin
from ipusim.ir.tensor import Tensor
from ipusim.ir.uses import Uses
from ipusim.options import Options
from ipusim.passes.idioms.activations import find_gelu, find_log_of_softmax, find_softmax
from ipusim.passes.idioms.attention import find_attention
from ipusim.passes.idioms.division import find_division
from ipusim.passes.idioms.matching import Build, Idiom
from ipusim.passes.idioms.norms import find_norm
from ipusim.tracing.rewriter import Rewriter, rewritten

#: Each is asked about every op, and knows its idiom by one telling op. Of two that overlap, the earlier here wins.
_FINDERS: tuple[Callable[[Uses, Op], Idiom | None], ...] = (
    find_gelu,
    find_norm,
    find_softmax,
    find_log_of_softmax,
    find_attention,
    find_division,
)


def join_idioms(graph: OperatorGraph, options: Options) -> OperatorGraph:
    builds = dict(_builds(Uses(graph), options["pins"])) if options["idioms"] else {}

    def rule(new: Rewriter, op: Op) -> Tensor | None:
        if op not in builds or new.is_constant(new.tensor(op.outputs[0])):
            return None
        origin, build = builds[op]
        with new.attributed(origin):
            return build(new)

    return rewritten(graph, options, rule) if builds else graph


def _builds(uses: Uses, pins: Mapping[str, int]) -> Iterator[tuple[Op, tuple[Origin, Build]]]:
    taken: set[Op] = set()
    for find in _FINDERS:
        for op in uses.ops:
            if not (idiom := find(uses, op)) or not taken.isdisjoint(idiom.builds):
                continue
            origins = [each.origin for each in idiom.members]
            # Nodes that the user puts on different chips stay apart, and no pin drags a product along.
            chips = {origin.pin(pins) for origin in origins}
            if len(chips if idiom.has_products else chips - {None}) > 1:
                continue
            taken.update(idiom.members)
            row = replace(origins[-1], type=idiom.type, joined=tuple(dict.fromkeys(each.name for each in origins)))
            for old, build in idiom.builds.items():
                yield old, (replace(row, part=old.origin.name) if idiom.has_products else row, build)
