"""The passes over the operator graph. Each is a function of a graph and the options that gives another graph."""

from collections.abc import Callable

from ipusim.ir.operators import OperatorGraph
from ipusim.options import Options
from ipusim.passes.batch_norm import fold_batch_norms
from ipusim.passes.composites import expand_composites
from ipusim.passes.constants import fold_constants
from ipusim.passes.dead_code import drop_dead_code
from ipusim.passes.gradients import add_gradients
from ipusim.passes.idioms import join_idioms
from ipusim.passes.large_weights import cut_large_weights
from ipusim.passes.offload import offload
from ipusim.passes.packing import pack_weights
from ipusim.passes.precision import narrow_precision
from ipusim.passes.state import keep_state
from ipusim.passes.tensor_parallel import share_tensors

#: In the order in which they run.
PASSES: tuple[Callable[[OperatorGraph, Options], OperatorGraph], ...] = (
    join_idioms,
    fold_batch_norms,
    pack_weights,
    cut_large_weights,
    add_gradients,
    expand_composites,
    keep_state,
    fold_constants,
    drop_dead_code,
    share_tensors,
    narrow_precision,
    offload,
)


def run_passes(graph: OperatorGraph, options: Options) -> OperatorGraph:
    for each in PASSES:
        graph = each(graph, options)
    return graph
