"""Maps that have names."""

import math

from ipusim.dtypes import FLOAT64, is_float
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.operation import operation

GELU_CUBIC = 0.044715


def gelu(x: expr.Expr, *, is_approximate: bool) -> expr.Expr:
    if is_approximate:
        # 1 + tanh(u) = 2 sigmoid(2u)
        return x * expr.sigmoid(math.sqrt(8 / math.pi) * (x + GELU_CUBIC * x**3))
    return x * expr.normal_cdf(x)


def aligned(x: Tensor, y: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    """Views that put the lower-rank operand's first dimension at `axis`."""
    if axis is None or axis < 0:
        return x, y
    spare = abs(x.ndim - y.ndim)
    if axis > spare:
        raise Error(f"axis {axis} is out of range for shapes {x.shape} and {y.shape}: it must be in [0, {spare}]")
    ones = (1,) * (spare - axis)
    return (x.reshape(x.shape + ones), y) if x.ndim < y.ndim else (x, y.reshape(y.shape + ones))


@operation
def add(x: Tensor, y: Tensor, axis: int | None = None, *, out: Tensor | None = None) -> Tensor:
    """`axis` is where the lower-rank operand's first dimension sits; absent or negative means NumPy's alignment."""
    return map(lambda x, y: x + y, *aligned(x, y, axis), out=out)


@operation
def scale(x: Tensor, factor: float, *, out: Tensor | None = None) -> Tensor:
    """Multiplies by a number, which is not rounded to the tensor's type first."""
    return map(lambda x: expr.cast((x if is_float(x.dtype) else expr.cast(x, FLOAT64)) * factor, x.dtype), x, out=out)


@operation
def atan(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    return map(expr.atan, x, out=out)
