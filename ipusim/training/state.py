"""What stays on the tiles from step to step, beside the model's own weights."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from ipusim.dtypes import FLOAT16, FLOAT32, DType, compute_type
from ipusim.ir.builder import Builder
from ipusim.ir.operators import Loader
from ipusim.ir.precision import storage_of
from ipusim.ir.tensor import Tensor
from ipusim.ops.primitives.assign import map_alike


def master_name(name: str) -> str:
    return f"{name} (master)"


def scalar(graph: Builder, name: str, initial: float = 0, dtype: DTypeLike = FLOAT32) -> Tensor:
    return graph.new_state((), dtype, lambda: np.array(initial, dtype), f"({name})", wide=True)


def has_half_state(graph: Builder) -> bool:
    return graph.options["optimizer_precision"] == "float16"


@dataclass(frozen=True)
class Weight:
    """A weight that the forward pass has mapped. What belongs to it is mapped alike.

    That is in full precision, unless it `may_be_half` and the optimiser's precision is float16.
    """

    name: str
    tensor: Tensor

    def temporary(self, role: str, *, may_be_half: bool = False) -> Tensor:
        return self._alike(f"{self.name} ({role})", self._type(may_be_half=may_be_half), None)

    def zeros(self, role: str, *, may_be_half: bool = False) -> Tensor:
        dtype = self._type(may_be_half=may_be_half)
        return self._alike(
            f"{self.name} ({role})", dtype, lambda: np.broadcast_to(np.zeros((), dtype), self.tensor.shape)
        )

    def master(self) -> Tensor:
        """What the optimiser updates: a float32 copy if the weight is narrower, which would lose small updates."""
        graph, dtype = self.tensor.graph, compute_type(self.tensor.dtype)
        if has_half_state(graph) or storage_of(self.tensor.dtype, graph.options) == dtype:
            return self.tensor
        load = graph.state[self.tensor.view.variables[0]]
        return self._alike(master_name(self.name), dtype, lambda: load().astype(dtype, copy=False))

    def _type(self, *, may_be_half: bool) -> DType:
        return FLOAT16 if may_be_half and has_half_state(self.tensor.graph) else compute_type(self.tensor.dtype)

    def _alike(self, name: str, dtype: DType, load: Loader | None) -> Tensor:
        graph, shape = self.tensor.graph, self.tensor.shape
        tensor = (
            graph.new_state(shape, dtype, load, name, wide=True) if load else graph.new(shape, dtype, name, wide=True)
        )
        return map_alike(tensor, self.tensor)
