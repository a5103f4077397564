"""Users' own vertices."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ipusim.dtypes import Array, Shape, compute_type, is_float
from ipusim.errors import Error
from ipusim.kernels.vertices import Cycles, NumpyKernel, Work
from ipusim.targets import Target


@dataclass(frozen=True, eq=False)
class Vertex:
    """A kind of vertex: a NumPy function of one vertex's inputs, and its cycles.

    `cycles` is a number, or a function of the shapes of one vertex's inputs. Narrow floats arrive as float32.
    A `vectorized` function gets many vertices at once along a first axis, and must treat each by itself.
    """

    function: Callable[..., ArrayLike]
    cycles: float | Callable[..., float]
    vectorized: bool = False

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "vertex")


@dataclass(frozen=True)
class Custom(NumpyKernel):
    """The last axis of each operand numbers the vertices."""

    vertex: Vertex

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        # Copies, since the function may write to what it is given.
        blocks = [np.moveaxis(x, -1, 0).astype(compute_type(x.dtype), order="C") for x in inputs]
        out = np.moveaxis(outputs[0], -1, 0)
        if self.vertex.vectorized:
            self._call(blocks, out)
        else:
            for number in range(len(out)):
                self._call([block[number, ...] for block in blocks], out[number, ...])

    def _call(self, inputs: Sequence[Array], out: Array) -> None:
        try:
            result = np.asarray(self.vertex.function(*inputs))
        except Exception as error:
            raise Error(f"the vertex {self.vertex.name} raised {type(error).__name__}: {error}") from error
        if result.shape != out.shape or not (is_float(out.dtype) or np.can_cast(result.dtype, out.dtype, "same_kind")):
            raise Error(
                f"the vertex {self.vertex.name} returned {result.dtype}{list(result.shape)}, "
                f"but its output is {out.dtype}{list(out.shape)}"
            )
        out[...] = result

    def cycles(self, target: Target, work: Work) -> Cycles:
        estimate = self.vertex.cycles
        each = estimate(*(shape[:-1] for shape in work.input_shapes)) if callable(estimate) else estimate
        if not isinstance(each, numbers.Real) or not 0 <= float(each) < math.inf:
            raise Error(f"the cycles of the vertex {self.vertex.name} must be a number, 0 or more, not {each!r}")
        return work.elements(target) * float(each)
