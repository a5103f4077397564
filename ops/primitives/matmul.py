"""The matrix product."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import BOOL, FLOAT32, DType, Ints, Shape
from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.ir.operators import Result
from ipusim.ir.tensor import Tensor, broadcast_shape, check_tensors
from ipusim.kernels import matrix
from ipusim.kernels.vertices import Cycles
from ipusim.layout.mappings import ceil_div
from ipusim.ops.emitting.blocks import launch_blocks, rearranged
from ipusim.ops.primitives.map import cast, zeros
from ipusim.ops.primitives.operation import Gradients, operation
from ipusim.ops.primitives.pieces import in_pieces, is_too_large
from ipusim.planning.products import Axis, Multiplying
from ipusim.planning.search import emit_product
from ipusim.targets.target import Target


@dataclass(frozen=True)
class GroupedProduct(Multiplying):
    """(group, row, inner) by (group, inner, column)."""

    def axes(self, a: Tensor, b: Tensor) -> tuple[Axis, ...]:
        groups, rows, inner = a.shape
        return (
            Axis("groups", groups, 0, 0, 0),
            Axis("rows", rows, 1, None, 1),
            Axis("inner", inner, 2, 1, None, has_vectors=True),
            Axis("columns", b.shape[2], None, 2, 2, has_vectors=True),
        )

    def tile_cycles(self, target: Target, types: tuple[DType, DType], lengths: Ints) -> Cycles:
        return matrix.matmul_cycles(target, types, *lengths)

    def launch(self, graph: Graph, y: Tensor, operands: tuple[Tensor, ...], block: Shape, partials: DType) -> None:
        (groups, rows, inner, columns), (a, b) = block, operands
        kernel, shape = matrix.MatMul(rows, inner, columns), (ceil_div(a.shape[2], inner), *y.shape)
        launch_blocks(graph, "matmul", kernel, y, rearranged(graph, a, b), shape, (1, groups, rows, columns), partials)

    def emit(self, graph: Graph, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return emit_product(graph, self, y, a, b) if a.size and b.size else zeros(y, y.shape)


@dataclass(frozen=True)
class MatMul(GroupedProduct):
    """(group, row, inner) by (group, inner, column), in the type of the first."""

    def results(self, a: Tensor, b: Tensor) -> Result:
        check_factors(a, b)
        return Result((*a.shape[:2], b.shape[2]), a.dtype)

    def gradient(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        return [lambda: grouped_matmul(dy, b.transpose(0, 2, 1)), lambda: grouped_matmul(a.transpose(0, 2, 1), dy)]


@dataclass(frozen=True)
class Float8MatMul(GroupedProduct):
    """As a MatMul of FP8, but its sums stay float32."""

    def results(self, a: Tensor, b: Tensor) -> Result:
        return Result((*a.shape[:2], b.shape[2]), FLOAT32, True)

    def gradient(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        return [
            lambda: cast(grouped_matmul(dy, cast(b, FLOAT32).transpose(0, 2, 1)), a.dtype),
            lambda: cast(grouped_matmul(cast(a, FLOAT32).transpose(0, 2, 1), dy), b.dtype),
        ]


def check_factors(a: Tensor, b: Tensor) -> None:
    is_narrower_integer = b.dtype.kind in "iu" and a.dtype.kind in "iu" and np.can_cast(b.dtype, a.dtype)
    if (a.dtype != b.dtype and not is_narrower_integer) or a.dtype == BOOL:
        raise Error(f"cannot multiply {a.dtype} by {b.dtype} elements; cast them to one type of number")


def grouped_matmul(a: Tensor, b: Tensor) -> Tensor:
    return in_pieces(lambda a: in_pieces(lambda b: a.graph.apply(MatMul(), a, b)[0], b, 2, 2), a, 1, 1)


@operation
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's matmul, split over tiles by the planner. An operand with no mapping yet is laid out for it."""
    return _in_groups(grouped_matmul, a, b)


def float8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """The product of two FP8 tensors, in float32. Weights that must be cut among chips are multiplied as float32."""
    if is_too_large(a) or is_too_large(b):
        return matmul(cast(a, FLOAT32), cast(b, FLOAT32))
    return _in_groups(lambda a, b: a.graph.apply(Float8MatMul(), a, b)[0], a, b)


def _in_groups(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    check_tensors(a, b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise Error(f"cannot multiply shapes {a.shape} and {b.shape}: their inner sizes must agree")
    batch, inner = broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-1]
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    a, b = a if rows else a[None], b if columns else b[:, None]
    # Trailing batch axes along which b repeats are only more rows of a.
    own = (1,) * (len(batch) + 2 - b.ndim) + b.shape[:-2]
    split = max((axis + 1 for axis, size in enumerate(own) if size != 1), default=0)
    groups = math.prod(batch[:split])
    a = a.broadcast_to(batch + a.shape[-2:]).reshape(groups, math.prod(batch[split:] + rows), inner)
    b = b.broadcast_to(batch[:split] + own[split:] + b.shape[-2:]).reshape(groups, inner, b.shape[-1])
    return multiply(a, b).reshape(batch + rows + columns)
