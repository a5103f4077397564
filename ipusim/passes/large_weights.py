"""On several chips, cuts each constant that is too large for one into pieces, with a product or a lookup for each."""

from ipusim.deployment import Deployment
from ipusim.ir.operators import Op, OperatorGraph
from ipusim.ir.tensor import Tensor
from ipusim.ops.primitives.lookup import Lookup, lookup_in_pieces
from ipusim.ops.primitives.matmul import MatMul, grouped_matmul
from ipusim.ops.primitives.pieces import is_too_large
from ipusim.options import Options
from ipusim.tracing.rewriter import Rewriter, rewritten


def cut_large_weights(graph: OperatorGraph, options: Options) -> OperatorGraph:
    def rule(new: Rewriter, op: Op) -> Tensor | None:
        if not isinstance(op.primitive, MatMul | Lookup):
            return None
        a, b = (new.tensor(view) for view in op.inputs)
        if isinstance(op.primitive, MatMul):
            return grouped_matmul(a, b) if is_too_large(a) or is_too_large(b) else None
        return lookup_in_pieces(a, b) if is_too_large(a) else None

    return rewritten(graph, options, rule) if Deployment.of(options).chips > 1 else graph
