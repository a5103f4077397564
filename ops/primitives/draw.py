"""Random numbers. Each run, and each trip of a loop, draws afresh; a new session repeats the draws."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import numpy as np

from ipusim.dtypes import Shape, compute_type
from ipusim.eager.graph import Graph
from ipusim.ir.builder import Builder
from ipusim.ir.operators import Op, Origin, PositionalLane, Primitive, Result
from ipusim.ir.tensor import Tensor
from ipusim.kernels.dealing import UNDEALT, Dealing
from ipusim.kernels.generate import Generate
from ipusim.kernels.vertices import Vertices
from ipusim.layout.views import Variable, View
from ipusim.ops.primitives.assign import copy_into
from ipusim.ops.primitives.map import map

# The variable in which each random node counts its draws. The copies of a node in an unrolled loop share one.
_COUNTERS: WeakKeyDictionary[Builder, dict[Origin, View]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Draw(Primitive):
    """Wide floats that lie beside its first input: uniform in (0, 1), or standard normal. The second counts draws."""

    stream: str
    is_normal: bool
    dealing: Dealing = field(default=UNDEALT, repr=False)

    is_pure = False
    why_not_static = "a shape depends on random numbers"

    def sources(self, op: Op) -> Iterable[Variable]:
        """To a gradient the noise is like an input: nothing lies behind it."""
        return ()

    def results(self, like: Tensor, draws: Tensor) -> Result:
        return Result(like.shape, compute_type(like.dtype), wide=True)

    def positional_lanes(self, like: Tensor, draws: Tensor) -> list[PositionalLane]:
        return [("", (axis, None, axis)) for axis in range(like.ndim)]

    def dealt(self, ranks: int, stride: int, like: Shape) -> "Draw":
        return replace(self, dealing=Dealing(ranks, stride))

    def emit(self, graph: Graph, y: Tensor, like: Tensor, draws: Tensor) -> None:
        digest = hashlib.blake2b(f"{graph.options['seed']} {self.stream}".encode(), digest_size=8).digest()
        kernel = Generate(int.from_bytes(digest, "little"), y.shape, self.is_normal, self.dealing)
        boxes = graph.mappings.best_spread([like.view], y.shape, y.dtype)
        graph.launch("random", Vertices(kernel, y.shape, boxes, (draws.view,), (y.view,)))


def draw(like: Tensor, seed: float | None, *, is_normal: bool = False) -> Tensor:
    """Nodes with the same `seed` draw the same numbers. Those with none are numbered in order."""
    graph, origin = like.graph, like.graph.origin()
    if not like.size:
        return graph.new(like.shape, compute_type(like.dtype))
    counters = _COUNTERS.setdefault(graph, {})
    if origin not in counters:
        counters[origin] = graph.new_state(1, np.uint64, lambda: np.zeros(1, np.uint64), f"{origin.name} draws").view
    stream = f"node {list(counters).index(origin)}" if seed is None else f"seed {seed}"
    draws = Tensor(graph, counters[origin])
    (noise,) = graph.apply(Draw(stream, is_normal), like.reshape(like.shape or (1,)), draws)
    copy_into(draws, map(lambda draws: draws + 1, draws))
    return noise.reshape(like.shape)
