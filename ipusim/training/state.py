"""What stays on the tiles from step to step, beside the model's own weights."""

from collections.abc import Callable
from dataclasses import dataclass

from numpy.typing import DTypeLike

from ipusim import ops
from ipusim.dtypes import FLOAT32, compute_type
from ipusim.graph.graph import Graph
from ipusim.graph.tensor import Tensor
from ipusim.kernels import expr


def master_name(name: str) -> str:
    return f"{name} (master)"


def scalar(graph: Graph, name: str, initial: float = 0, dtype: DTypeLike = FLOAT32) -> Tensor:
    return graph.variable((), dtype, f"({name})", initial=initial, full_precision=True)


def assign(out: Tensor, function: Callable[..., expr.Expr], *inputs: Tensor) -> Tensor:
    """Stores a map's result in `out`, on the tiles that hold `out`."""
    return ops.map(lambda *each: expr.cast(function(*each), out.dtype), *inputs, out=out)


@dataclass(frozen=True)
class Weight:
    """A weight that the forward pass has mapped. What belongs to it is mapped alike, and is never half precision."""

    name: str
    tensor: Tensor

    def temporary(self, role: str) -> Tensor:
        return self._alike(f"{self.name} ({role})", None)

    def zeros(self, role: str) -> Tensor:
        return self._alike(f"{self.name} ({role})", 0)

    def master(self) -> Tensor:
        """What the optimiser updates: a float32 copy if the weight is narrower, which would lose small updates."""
        if self.tensor.view.storage == compute_type(self.tensor.dtype):
            return self.tensor
        master, loaders = self._alike(master_name(self.name), None), self.tensor.graph.loaders
        load = loaders[self.tensor.view.variables[0]]
        loaders[master.view.variables[0]] = lambda: load().astype(master.dtype, copy=False)
        return master

    def _alike(self, name: str, initial: float | None) -> Tensor:
        graph, like = self.tensor.graph, self.tensor
        tensor = graph.variable(like.shape, compute_type(like.dtype), name, initial=initial, full_precision=True)
        graph.mappings.suggest(tensor.view, graph.mappings.of(like.view.variables[0]))
        return tensor
