"""Operators on stacks of matrices: determinants, and products with a matrix chosen at run time."""

import math

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.ops.composites.arithmetic import add
from ipusim.ops.primitives.check import checked
from ipusim.ops.primitives.determinant import Determinant
from ipusim.ops.primitives.lookup import gather, lookup
from ipusim.ops.primitives.matmul import matmul
from ipusim.ops.registry import Node, operator


@operator("Det")
def _det(node: Node, x: Tensor) -> Tensor:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise Error(f"the last two axes of {x.shape} must be a square matrix")
    return x.graph.apply(Determinant(), x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]))[0].reshape(x.shape[:-2])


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
