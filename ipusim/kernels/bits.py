"""The kernel that reads an element's bits as another type."""

from collections.abc import Sequence
from dataclasses import dataclass

from ipusim.dtypes import Array, DType, Shape
from ipusim.kernels.elementwise import Map
from ipusim.kernels.formula import Formula
from ipusim.kernels.vertices import Cycles, NumpyKernel, Work
from ipusim.targets import Target


@dataclass(frozen=True)
class Reinterpret(NumpyKernel):
    """It is no formula, since those widen narrow floats, which changes the bits of a NaN. It costs a copy."""

    source: DType

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], origin: Shape) -> None:
        outputs[0][...] = inputs[0].astype(self.source, copy=False).view(outputs[0].dtype)

    def rounds(self, work: Work) -> bool:
        return False

    def cycles(self, target: Target, work: Work) -> Cycles:
        return Map(Formula.trace(lambda x: x, self.source)).cycles(target, work)
