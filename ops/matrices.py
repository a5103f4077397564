"""Operators on stacks of matrices: determinants, and products with a matrix chosen at run time."""

import math

from ipusim.errors import Error
from ipusim.graph.tensor import Tensor
from ipusim.kernels.lines import Determinant
from ipusim.ops.elementwise import add, map
from ipusim.ops.indexing import checked, gather, lookup
from ipusim.ops.linear import matmul
from ipusim.ops.lines import launch_lines
from ipusim.ops.primitive import Gradients, gradient_of, primitive
from ipusim.ops.registry import Node, operator


@primitive
def determinants(x: Tensor) -> Tensor:
    """Of (matrix, row, column). Each matrix is eliminated on one tile, so it must fit there."""
    if not x.size:
        return map(lambda one: one, x.graph.full(x.shape[0], 1, x.dtype))
    result = x.graph.variable(x.shape[0], x.dtype)
    launch_lines("determinant", Determinant(), [x], [result])
    return result


@primitive
def cofactors(x: Tensor) -> Tensor:
    result = x.graph.variable(x.shape, x.dtype)
    launch_lines("cofactors", Determinant(cofactors=True), [x], [result])
    return result


@gradient_of(determinants)
def _determinant_gradient(dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
    return [lambda: map(lambda cofactor, dy: cofactor * dy, cofactors(x), dy[:, None, None])]


@operator("Det")
def _det(node: Node, x: Tensor) -> Tensor:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise Error(f"the last two axes of {x.shape} must be a square matrix")
    return determinants(x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])).reshape(x.shape[:-2])


@operator("GroupedMatMul")
def _grouped_matmul(node: Node, x: Tensor, weights: Tensor, choices: Tensor, bias: Tensor | None = None) -> Tensor:
    if (x.ndim, weights.ndim, choices.ndim) != (2, 3, 2) or choices.shape[0] != x.shape[0]:
        raise Error(f"shapes {x.shape}, {weights.shape} and {choices.shape} must be [M, K], [G, K, N] and [M, S]")
    weights = weights.transpose(0, 2, 1) if node["transB"] else weights
    groups, inner, columns = weights.shape
    if bias and bias.shape != (groups, columns):
        raise Error(f"the bias has the shape {bias.shape}, but must have {(groups, columns)}")
    choices = checked(choices, "a group index", 0, groups - 1)
    # The schedule cannot follow the choices: either each brings its matrix, or every row meets every matrix.
    if choices.size < groups:
        y = matmul(x[:, None, None], gather(weights, choices))[:, :, 0]
    else:
        products = matmul(x, weights.transpose(1, 0, 2).reshape(inner, groups * columns))
        y = lookup(products.reshape(x.shape[0], groups, columns), choices)
    return add(y, gather(bias, choices)) if bias else y
