"""The reduction over any set of axes."""

from dataclasses import dataclass, field

from ipusim.dtypes import BOOL, Shape, compute_type
from ipusim.eager.graph import Graph
from ipusim.errors import Error
from ipusim.ir.operators import Lane, Primitive, Result
from ipusim.ir.tensor import Axes, Tensor, is_wide, normal_axes
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import ExprFunction
from ipusim.kernels.reduce import COMBINE, identity
from ipusim.ops.emitting.reduction_tree import reduce_into
from ipusim.ops.primitives.map import cast, map, map_to_type_of
from ipusim.ops.primitives.operation import Gradients, operation


@dataclass(frozen=True)
class Reduce(Primitive):
    operation: str
    axes: Shape
    keepdims: bool = field(repr=False)
    wide: bool = field(repr=False)

    def results(self, x: Tensor) -> Result:
        axes = self.axes
        shape = tuple(1 if n in axes else size for n, size in enumerate(x.shape) if self.keepdims or n not in axes)
        return Result(shape, compute_type(x.dtype) if self.wide else x.dtype, self.wide)

    def lanes(self, x: Tensor) -> list[Lane]:
        kept = (axis for axis in range(x.ndim) if axis not in self.axes)
        return [(axis if self.keepdims else position, (axis,)) for position, axis in enumerate(kept)]

    def reductions(self, x: Tensor) -> list[tuple[str, tuple[int | None, ...]]]:
        return [(self.operation, (axis,)) for axis in self.axes]

    def gradient(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        operation, axes = self.operation, self.axes
        dy, y = (_kept(each, x, axes) for each in (dy, y))

        def count(test: ExprFunction, *operands: Tensor) -> Tensor:
            flags = map(lambda *each: expr.cast(test(*each), compute_type(x.dtype)), *operands)
            return reduce(flags, "sum", axes, keepdims=True, wide=True)

        def of_extreme() -> Tensor:
            return map_to_type_of(x, extreme_gradient, x, y, dy, count(lambda x, y: x == y, x, y))

        def of_product() -> Tensor:
            rest = reduce(map(lambda x: expr.where(x == 0, 1, x), x), "product", axes, keepdims=True, wide=True)
            return map_to_type_of(x, product_gradient, x, dy, rest, count(lambda x: x == 0, x))

        if operation == "sum":
            return [lambda: cast(dy, x.dtype).broadcast_to(x.shape)]
        return [of_product if operation == "product" else of_extreme]

    def emit(self, graph: Graph, y: Tensor, x: Tensor) -> Tensor | None:
        if x.size == 0:
            x = graph.full(y.shape, identity(self.operation, x.dtype), x.dtype)
        if x.size == y.size:
            return map(lambda x: x, x.reshape(y.shape), wide=self.wide)
        reduce_into(graph, y, x, self.operation, self.axes)
        return None


def extreme_gradient(x: Expr, y: Expr, dy: Expr, ties: Expr) -> Expr:
    """For a term `x` of the maximum or minimum `y`. Terms that tie share the gradient equally."""
    return expr.where(x == y, dy / ties, 0)


def product_gradient(x: Expr, dy: Expr, nonzero: Expr, zeros: Expr) -> Expr:
    """For a factor `x`, given the product of the factors that are not zero and the count of those that are."""
    return dy * expr.where(zeros == 0, nonzero / x, expr.where((zeros == 1) & (x == 0), nonzero, 0))


@operation
def reduce(
    x: Tensor, operation: str, axes: Axes | None = None, *, keepdims: bool = False, wide: bool = False
) -> Tensor:
    """The sum, product, max, min, and or or of the elements along `axes` (default: all).

    Each tile first reduces what it holds, and a tree of tiles does the rest. Narrow floats accumulate in float32,
    and a `wide` result stays so.
    """
    if operation not in COMBINE:
        raise Error(f"a reduction is one of {', '.join(COMBINE)}, not {operation!r}")
    if operation not in ("max", "min") and (x.dtype == BOOL) != (operation in ("and", "or")):
        raise Error(f"the {operation} reduction does not take {x.dtype} elements; cast them first")
    # An extreme must equal one of the elements, or neither its gradient nor a softmax's shift would find it.
    wide = wide or (operation in ("max", "min") and is_wide(x))
    return x.graph.apply(Reduce(operation, reduced_axes(x, axes), bool(keepdims), wide), x)[0]


def reduced_axes(x: Tensor, axes: Axes | None) -> Shape:
    return tuple(range(x.ndim)) if axes is None else normal_axes(axes, x.ndim)


def _kept(reduced: Tensor, x: Tensor, axes: Axes | None) -> Tensor:
    """A reduction's result, with the reduced axes in place."""
    gone = reduced_axes(x, axes)
    return reduced.reshape([1 if axis in gone else size for axis, size in enumerate(x.shape)])
