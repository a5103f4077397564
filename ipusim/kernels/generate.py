"""The random kernel. An element's draw follows from a key, a count of draws and its position, and not from its tile."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import FLOAT32, Array, DType, Shape
from ipusim.kernels.dealing import UNDEALT, Dealing
from ipusim.kernels.elementwise import whole_rounds
from ipusim.kernels.rates import function_cycles
from ipusim.kernels.rounding import random_bits
from ipusim.kernels.vertices import Cycles, NumpyKernel, Reaches, Work
from ipusim.layout.boxes import strides_of
from ipusim.targets import Target

# The temporaries for this many elements stay in the host's caches.
_CHUNK_ELEMENTS = 1 << 17


def _chunks(shape: Shape) -> Iterator[tuple[slice, ...]]:
    """Indices that cut an array into runs of its elements, and keep its rank."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= _CHUNK_ELEMENTS)
    step = _CHUNK_ELEMENTS // math.prod(shape[axis + 1 :])
    outer = [[slice(i, i + 1) for i in range(size)] for size in shape[:axis]]
    return itertools.product(*outer, [slice(first, first + step) for first in range(0, shape[axis], step)])


def _uniform(bits: Array, dtype: DType) -> Array:
    """The middles of equal parts of (0, 1), so never 0 or 1."""
    digits = int(np.finfo(dtype).nmant)
    fraction: Array = ((bits >> (64 - digits)).astype(dtype) + 0.5) * 2.0**-digits
    return fraction


def _normal(bits: Array, dtype: DType) -> Array:
    """The Box-Muller transform. NumPy may round a lone element differently, so that is drawn twice."""
    if bits.size == 1:
        return _normal(np.repeat(bits, 2), dtype)[:1].reshape(bits.shape)
    radius = np.sqrt(-2 * np.log(_uniform(bits, dtype)))
    angle = 2 * math.pi * _uniform(random_bits(bits, np.zeros(1, np.uint64)), dtype)
    result: Array = radius * np.cos(angle)
    return result


@dataclass(frozen=True)
class Generate(NumpyKernel):
    """Fills a float32 or float64 tensor of `shape`. Its input is the number of earlier draws, as a vector of one."""

    key: int
    shape: Shape
    is_normal: bool
    dealing: Dealing = UNDEALT

    pointwise = False

    def reaches(self) -> tuple[Reaches, ...]:
        return ((None,),)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        (draws,), (out,) = inputs, outputs
        key = random_bits(np.array([self.key], np.uint64), draws)
        axes = zip(origin, out.shape, strides_of(self.shape), strict=True)
        offsets = [np.arange(start, start + size, dtype=np.uint64) * int(stride) for start, size, stride in axes]
        for chunk in _chunks(out.shape):
            cut = [*(each[part] for each, part in zip(offsets, chunk, strict=False)), *offsets[len(chunk) :]]
            positions = np.asarray(sum(np.meshgrid(*cut, indexing="ij", sparse=True)))
            bits = random_bits(key, np.asarray(self.dealing.in_whole(positions)))
            out[chunk] = (_normal if self.is_normal else _uniform)(bits, out.dtype)

    def cycles(self, target: Target, work: Work) -> Cycles:
        """A tile's hardware generator gives a vector of either distribution in one instruction, as an add does."""
        elements = work.elements(target)
        cycles = function_cycles(target, "add", FLOAT32) * whole_rounds(elements, target, work.output_types[0])
        return np.where(elements, target.tile.map_vertex_cycles + cycles, 0.0)
