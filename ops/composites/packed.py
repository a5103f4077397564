"""Weights as small integer codes, with a scale and maybe a zero point for each block of them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from ipusim.dtypes import FLOAT32, DType, Shape
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.layout.mappings import ceil_div
from ipusim.ops.primitives.composite import composite
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.pieces import own_constant


class Packed(NamedTuple):
    """`parts` are the codes, the scales and any zero points. A block of the codes has the lengths `block`."""

    parts: tuple[Tensor, ...]
    block: Shape

    def check(self) -> None:
        codes, *others = self.parts
        for each in others:
            if min(self.block, default=1) < 1 or each.shape != tuple(
                ceil_div(*pair) for pair in zip(codes.shape, self.block, strict=True)
            ):
                shapes = f"{each.shape} does not suit {codes.shape} in blocks of {self.block}"
                raise Error(f"a scale or zero point of shape {shapes}")

    def stretched(self) -> list[Tensor]:
        """Each part as a view of the codes' shape."""
        return list(functools.reduce(Packed.stretched_along, range(len(self.block)), self).parts)

    def stretched_along(self, axis: int) -> "Packed":
        (codes, *others), size = self.parts, self.parts[0].shape[axis]
        others = [_repeated(each, axis, min(self.block[axis], size)).slice(axis, 0, size) for each in others]
        return Packed((codes, *others), (*self.block[:axis], 1, *self.block[axis + 1 :]))

    def transposed(self) -> "Packed":
        return Packed(tuple(each.transpose() for each in self.parts), self.block[::-1])

    def piece(self, axis: int, start: int, stop: int, label: str) -> "Packed":
        """Some of an axis, in constants of their own. It starts where a block does, unless all is one block."""
        lengths = 1, *[self.block[axis]] * (len(self.parts) - 1)
        slices = (x.slice(axis, start // n, ceil_div(stop, n)) for x, n in zip(self.parts, lengths, strict=True))
        return Packed(tuple(own_constant(each, label) for each in slices), self.block)


def _repeated(x: Tensor, axis: int, count: int) -> Tensor:
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    stretched = x.unsqueeze(axis + 1).broadcast_to((*before, count, *after))
    return stretched.reshape(*before[:-1], before[-1] * count, *after)


def unpacking(dtype: DType) -> Callable[..., Expr]:
    """The formula for one weight, from its parts."""

    def weight(code: Expr, scale: Expr, *zero: Expr) -> Expr:
        steps = expr.cast(code, FLOAT32)
        return expr.cast((steps - expr.cast(zero[0], FLOAT32) if zero else steps) * expr.cast(scale, FLOAT32), dtype)

    return weight


@composite
def dequantize(block: Shape, dtype: DType, *parts: Tensor) -> Tensor:
    """The weights that a `Packed` stands for. The pass `pack_weights` keeps them packed on the tiles."""
    (packed := Packed(parts, block)).check()
    return map(unpacking(dtype), *packed.stretched())
