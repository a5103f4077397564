"""NonMaxSuppression. In each trip of a loop, every image and class takes its best box and drops those it overlaps."""

import math

from ipusim.dtypes import BOOL, FLOAT32, INT64
from ipusim.errors import Error
from ipusim.ir.operators import Op
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.onnx.elementwise import single
from ipusim.ops.onnx.selection import positions_of
from ipusim.ops.primitives.assign import Store, assign_all
from ipusim.ops.primitives.check import checked
from ipusim.ops.primitives.control import Loop, new_like
from ipusim.ops.primitives.lookup import gather, lookup
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, operator


@operator("NonMaxSuppression")
def _non_max_suppression(
    node: Node,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None = None,
    overlap: Tensor | None = None,
    least: Tensor | None = None,
) -> Tensor:
    graph = node.graph
    if boxes.ndim != 3 or scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise Error(
            f"boxes must be (image, box, 4) and scores (image, class, box), not {boxes.shape} and {scores.shape}"
        )
    if node["center_point_box"] not in (0, 1):
        raise Error(f"center_point_box must be 0 or 1, not {node['center_point_box']}")
    most = min(int(node.value(single(limit, "max_output_boxes_per_class"))), scores.shape[2]) if limit else 0
    if most <= 0 or not scores.size:
        return graph.full((0, 3), 0, INT64)
    overlap = single(overlap, "iou_threshold") if overlap else graph.full((), 0, FLOAT32)
    least = single(least, "score_threshold") if least else None
    is_candidate = map(lambda score, least: score > least, scores, least) if least else map(lambda x: x == x, scores)
    loop = _picking(_corners(boxes, is_centred=node["center_point_box"]), scores, is_candidate, overlap, most)
    (picks,) = graph.tensors(loop.outputs)
    places, classes = positions_of(node, map(lambda pick: pick >= 0, picks).flatten()), scores.shape[1]
    graph.revise(loop, Loop(min(most, places.size), 1))  # For estimates: no class has more boxes than all have.
    images, kinds = map(lambda at: at / (most * classes), places), map(lambda at: at / most % classes, places)
    return concatenate([each[:, None] for each in (images, kinds, gather(picks.flatten(), places))], 1)


def _corners(boxes: Tensor, *, is_centred: bool) -> Tensor:
    """(image, box, 4), with the low corner first."""
    a, b = boxes[..., :2], boxes[..., 2:]
    ways = (lambda a, b: a - b / 2, lambda a, b: a + b / 2) if is_centred else (expr.minimum, expr.maximum)
    return concatenate([map(way, a, b, wide=is_centred) for way in ways], 2)


def _overlap(*corners: Expr) -> Expr:
    """The intersection of two boxes over their union. It is 0 if either is empty."""
    (top, left, bottom, right), (y0, x0, y1, x1) = corners[:4], corners[4:]
    height = expr.minimum(bottom, y1) - expr.maximum(top, y0)
    width = expr.minimum(right, x1) - expr.maximum(left, x0)
    union = (bottom - top) * (right - left) + (y1 - y0) * (x1 - x0) - height * width
    return expr.where((height > 0) & (width > 0), height * width / union, 0)


def _picking(corners: Tensor, scores: Tensor, is_candidate: Tensor, overlap: Tensor, most: int) -> Op:
    """Its result is (image, class, most): the boxes that are kept, best first, then -1. Of equals the first wins."""
    graph, (images, classes, count) = scores.graph, scores.shape
    is_left, picks = new_like(is_candidate), graph.new((images, classes, most), INT64)
    trip, goes_on, positions = graph.new((), INT64), graph.new((), BOOL), iota(graph, scores.shape, 2)

    def any_of(flags: Tensor) -> Tensor:
        return reduce(map(lambda flag: expr.cast(flag, INT64), flags).flatten(), "max", 0)

    def others(left: Expr, at: Expr, pick: Expr, overlap: Expr, *corners: Expr) -> Expr:
        return expr.where(_overlap(*corners) > overlap, False, left & (at != pick))

    with graph.body() as start:
        is_valid = map(lambda x: expr.cast((x >= 0) & (x <= 1), INT64), overlap)
        assign_all(
            "start",
            Store(is_left, lambda x: x, [is_candidate]),
            Store(picks, lambda x: x, [graph.full(picks.shape, -1, INT64)]),
            Store(trip, lambda one: one - 1, [checked(is_valid, "whether iou_threshold is from 0 to 1", 1, 1)]),
            Store(goes_on, lambda found: found > 0, [any_of(is_candidate)]),
        )
    with graph.body() as body:
        best = reduce(map(lambda left, x: expr.where(left, x, -math.inf), is_left, scores), "max", 2, keepdims=True)
        ties = map(
            lambda left, x, best, at: expr.where(left & (x == best), at, count), is_left, scores, best, positions
        )
        pick = map(lambda at: expr.where(at < count, at, -1), reduce(ties, "min", 2, keepdims=True))
        picked = lookup(corners, pick[..., 0])
        sides = [*(corners[:, None, :, side] for side in range(4)), *(picked[:, :, side, None] for side in range(4))]
        rest = map(others, is_left, positions, pick, overlap, *sides)
        slots = iota(graph, picks.shape, 2)
        assign_all(
            "carry",
            Store(is_left, lambda x: x, [rest]),
            Store(picks, lambda old, new, slot, trip: expr.where(slot == trip, new, old), [picks, pick, slots, trip]),
            Store(trip, lambda trip: trip + 1, [trip]),
            Store(goes_on, lambda found, trip: (found > 0) & (trip + 1 < most), [any_of(rest), trip]),
        )
    return graph.append(graph.op(Loop(most, 1), [goes_on], [picks], start, body))
