"""An index that is added to the start of a sample's rows may lead out of them, which only a run can show."""

from collections.abc import Mapping

from ipusim.dtypes import INT64
from ipusim.ir.operators import Op, OperatorGraph
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.primitives.check import checked
from ipusim.ops.primitives.lookup import Lookup, Scatter
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.tables import iota
from ipusim.options import Options
from ipusim.tracing.rewriter import Rewriter, rewritten

_WHAT = "with micro-batches or replicas a sample may index only its own rows, but the distance to the sample it reads"


def check_own_rows(
    graph: OperatorGraph, options: Options, nodes: Mapping[str, tuple[int, int]], samples: int
) -> OperatorGraph:
    """For the graph of a part of so many samples. `nodes` has each node's rows and indices in a row for one sample."""

    def rule(new: Rewriter, op: Op) -> Tensor | None:
        if op.origin.name not in nodes or not isinstance(op.primitive, Lookup | Scatter):
            return None
        (rows, run), (table, indices, *updates) = nodes[op.origin.name], [new.tensor(view) for view in op.inputs]
        if indices.size % (samples * run):
            return None
        owners = iota(new, (indices.size // (samples * run), samples, run), 1).reshape(indices.shape)

        def distance(index: Expr, owner: Expr) -> Expr:
            index = expr.cast(index, INT64)
            return expr.where(index < 0, -1, index / rows % samples - owner)

        zeros = checked(map(distance, indices, owners), _WHAT, 0, 0)
        indices = map(lambda index, zero: expr.cast(index, INT64) + zero, indices, zeros)
        return new.apply(op.primitive, table, indices, *updates)[0]

    return rewritten(graph, options, rule) if nodes else graph
