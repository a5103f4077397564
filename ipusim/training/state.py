"""What stays on the chips from step to step, beside the model's own weights."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from ipusim.dtypes import FLOAT16, FLOAT32, DType, compute_type
from ipusim.ir.builder import Builder
from ipusim.ir.operators import Loader
from ipusim.ir.precision import storage_of
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.formula import ExprFunction
from ipusim.layout.mappings import ceil_div
from ipusim.layout.shares import Group, Share
from ipusim.layout.views import Role, Variable
from ipusim.ops.primitives.assign import assign, map_alike
from ipusim.ops.primitives.collectives import gathered, own_share, reduced, scattered
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.sliding import replaced


def master_name(name: str) -> str:
    return f"{name} (master)"


def scalar(graph: Builder, name: str, initial: float = 0, dtype: DTypeLike = FLOAT32) -> Tensor:
    return graph.new_state((), dtype, lambda: np.array(initial, dtype), f"({name})", wide=True, role="optimizer")


def wide_scalar(graph: Builder, name: str, function: ExprFunction, *scalars: Tensor) -> Tensor:
    """Unlike `ops.map`, this is never folded to a constant, which would be stored in half precision."""
    return assign(graph.new((), FLOAT32, f"({name})", wide=True), function, *scalars)


def has_half_state(graph: Builder) -> bool:
    return graph.options["optimizer_precision"] == "float16"


def is_sharded(graph: Builder) -> bool:
    """Whether each replica has only its share of the gradients' sums and of the optimiser's state."""
    return graph.options["shard_optimizer"] and graph.deployment.replicas > 1


def over_shares(x: Tensor, operation: str) -> Tensor:
    """Completes a reduction of gradients or of the optimiser's state."""
    return reduced(x, "replicas", operation) if is_sharded(x.graph) else x


@dataclass(frozen=True)
class Weight:
    """A weight that the forward pass has mapped, or one piece of it. What belongs to it is mapped alike.

    That is in full precision, unless it `may_be_half` and the optimiser's precision is float16.
    """

    name: str
    tensor: Tensor

    @property
    def variable(self) -> Variable:
        return self.tensor.view.variables[0]

    def temporary(self, label: str, *, may_be_half: bool = False) -> Tensor:
        dtype, name = self._type(may_be_half=may_be_half), f"{self.name} ({label})"
        return map_alike(self.tensor.graph.new(self._like.shape, dtype, name, wide=True), self._like)

    def zeros(self, label: str, *, may_be_half: bool = False, role: Role = "optimizer") -> Tensor:
        dtype, shape = self._type(may_be_half=may_be_half), self.variable.whole_shape
        return self._state(f"{self.name} ({label})", dtype, lambda: np.broadcast_to(np.zeros((), dtype), shape), role)

    def master(self) -> Tensor:
        """What the optimiser updates: a float32 copy if the weight is narrower, which would lose small updates."""
        graph, dtype = self.tensor.graph, compute_type(self.tensor.dtype)
        if has_half_state(graph) or storage_of(self.tensor.dtype, graph.options) == dtype:
            return self._own_values()
        load = graph.state[self.variable]
        return self._state(master_name(self.name), dtype, lambda: load().astype(dtype, copy=False), "optimizer")

    def take(self, master: Tensor) -> None:
        """Gives the weight the values of its updated master."""
        if master is not self.tensor:
            assign(self.tensor, lambda x: x, master)

    @property
    def _like(self) -> Tensor:
        return self.tensor

    @property
    def _shares(self) -> tuple[Share, ...]:
        return self.variable.shares

    def _own_values(self) -> Tensor:
        return self.tensor

    def _type(self, *, may_be_half: bool) -> DType:
        return FLOAT16 if may_be_half and has_half_state(self.tensor.graph) else compute_type(self.tensor.dtype)

    def _state(self, name: str, dtype: DType, load: Loader, role: Role) -> Tensor:
        graph = self.tensor.graph
        is_offchip = role == "optimizer" and "optimizer" in graph.options["offload"]
        (variable,) = graph.new(self._like.shape, dtype, name, wide=True).view.variables
        variable = replace(variable, is_offchip=is_offchip, shares=self._shares, role=role)
        return map_alike(graph.keep(graph.state, variable, load), self._like)


_GROUP: Group = "replicas"


@dataclass(frozen=True)
class SharedWeight(Weight):
    """A weight of which this replica updates every so many positions along an axis. Zeros fill up the last round."""

    axis: int
    #: This replica's share of the sum of all replicas' gradients.
    gradient: Tensor

    @staticmethod
    def of(weight: Weight, gradient: Tensor) -> "SharedWeight":
        """Appends the reduce-scatter of the gradient."""
        shape, replicas = weight.tensor.shape or (1,), gradient.graph.deployment.replicas
        axis = min(range(len(shape)), key=lambda axis: -shape[axis] % replicas / shape[axis])
        own = replaced(shape, axis, ceil_div(shape[axis], replicas))
        share = scattered(_filled_up(gradient, axis), _GROUP, math.prod(shape[axis + 1 :]), own)
        return SharedWeight(weight.name, weight.tensor, axis, share)

    def take(self, master: Tensor) -> None:
        if master.view.variables[0].is_wide:  # It is sent as the weight is stored.
            master = map(lambda x: expr.cast(x, self.tensor.dtype), master)
        shape = _filled_up(self.tensor, self.axis).shape
        whole = gathered(master, _GROUP, self._inner, shape)
        length = (self.tensor.shape or (1,))[self.axis]
        assign(self.tensor, lambda x: x, whole.slice(self.axis, stop=length).reshape(self.tensor.shape))

    @property
    def _inner(self) -> int:
        return math.prod(self.tensor.shape[self.axis + 1 :])

    @property
    def _like(self) -> Tensor:
        return self.gradient

    @property
    def _shares(self) -> tuple[Share, ...]:
        shape, replicas = self.tensor.shape or (1,), self.tensor.graph.deployment.replicas
        seen = math.prod(shape[: self.axis]), shape[self.axis], self._inner
        share = Share(self.tensor.shape, seen, self.gradient.shape[self.axis], 0, replicas, _GROUP)
        return (*self.variable.shares, share)

    def _own_values(self) -> Tensor:
        values = own_share(_filled_up(self.tensor, self.axis), _GROUP, self._inner, self.gradient.shape)
        own = map_alike(values.graph.new(values.shape, values.dtype, f"{self.name} (share)"), self.gradient)
        return assign(own, lambda x: x, values)


def _filled_up(x: Tensor, axis: int) -> Tensor:
    x = x.reshape(x.shape or (1,))
    missing = -x.shape[axis] % x.graph.deployment.replicas
    return x.pad([(0, missing * (each == axis)) for each in range(x.ndim)])
