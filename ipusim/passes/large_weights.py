"""Cuts each weight that is too large for a chip into pieces, with a product or a lookup for each."""

import itertools
from dataclasses import replace

from ipusim.deployment import Deployment
from ipusim.ir.operators import Op, OperatorGraph
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.layout.shares import Share
from ipusim.layout.views import Variable, View
from ipusim.ops.primitives.lookup import Lookup, lookup_in_pieces
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.matmul import MatMul, grouped_matmul
from ipusim.ops.primitives.pieces import is_too_large, may_cut, piece_length, piece_scope
from ipusim.options import Options
from ipusim.tracing.rewriter import Rewriter, rewritten
from ipusim.tracing.tracer import Tracer

# A weight that trains brings a gradient and two moments with it.
_COPIES_IN_TRAINING = 4


def cut_large_weights(graph: OperatorGraph, options: Options) -> OperatorGraph:
    if not may_cut(options):
        return graph
    graph, joined = _with_state_in_pieces(graph, options)

    def rule(new: Rewriter, op: Op) -> Tensor | None:
        if not isinstance(op.primitive, MatMul | Lookup):
            return None
        a, b = (new.tensor(view) for view in op.inputs)
        if not joined.keys().isdisjoint(op.reads):
            return _piece_by_piece(op, a, b)
        if isinstance(op.primitive, MatMul):
            return grouped_matmul(a, b) if is_too_large(a) or is_too_large(b) else None
        return lookup_in_pieces(a, b) if is_too_large(a) else None

    return rewritten(graph, options, rule, joined)


def _with_state_in_pieces(graph: OperatorGraph, options: Options) -> tuple[OperatorGraph, dict[Variable, View]]:
    """Cuts the columns of the large weights that train. Returns, for each, its pieces side by side."""
    new, joined = Tracer(options, replace(graph, ops=())), dict[Variable, View]()
    for variable, load in graph.state.items() if Deployment.of(options).chips > 1 else ():
        weight = Tensor(new, View.of(variable))
        if weight.ndim == 2 and (step := piece_length(weight, 1, _COPIES_IN_TRAINING)) < weight.shape[1]:
            (rows, columns), pieces = weight.shape, []
            for start in range(0, columns, step):
                share = Share(weight.shape, (rows, columns, 1), min(step, columns - start), start)
                piece = replace(variable, index=new.next_number(), shape=(rows, share.length), shares=(share,))
                pieces.append(new.keep(new.state, piece, load))
            joined[variable] = concatenate(pieces, 1).view
            del new.state[variable]
    return replace(graph, state=new.state, next_number=new.next_number()), joined


def _piece_by_piece(op: Op, *operands: Tensor) -> Tensor | None:
    """None unless the pieces of an operand lie side by side along an axis that the op can divide."""
    graph = operands[0].graph
    ways = [*op.primitive.lanes(*operands), *((None, axes) for _, axes in op.primitive.reductions(*operands))]
    for (result_axis, axes), side in itertools.product(ways, range(2)):
        if (axis := axes[side]) is None or not (cuts := _cuts(operands[side], axis)):
            continue
        results: list[Tensor] = []
        for number, (start, stop) in enumerate(cuts):
            with piece_scope(graph, op.origin, number, len(cuts)):
                own = (x if at is None else x.slice(at, start, stop) for x, at in zip(operands, axes, strict=True))
                results += graph.apply(op.primitive, *own)
                if result_axis is None and number:
                    results = [map(lambda a, b: a + b, *results)]
        return concatenate(results, result_axis or 0)
    return None


def _cuts(x: Tensor, axis: int) -> list[tuple[int, int]]:
    """The range of each piece along the axis, if they lie so."""
    pieces = x.view.variables
    if len(pieces) < 2 or not all(piece.shares for piece in pieces):
        return []
    ends = list(itertools.accumulate((piece.size for piece in pieces), initial=0))
    cuts = list(itertools.pairwise(end * x.shape[axis] // ends[-1] for end in ends))
    lie_so = all(x.slice(axis, *cut).view.variables == (piece,) for cut, piece in zip(cuts, pieces, strict=True))
    return cuts if lie_so else []
