"""The inputs, caches and logits of a `LanguageModel`'s step. Shapes are the whole batch's, and tensors one part's."""

from dataclasses import replace
from functools import partial

import numpy as np

from ipusim.dtypes import DType, Shape
from ipusim.frontend.language import INDEX, LOGITS
from ipusim.ir.operators import HostInput, OperatorGraph
from ipusim.ir.tensor import Tensor
from ipusim.layout.cuts import Cut
from ipusim.ops.primitives.lookup import lookup
from ipusim.tracing.tracer import Tracer

# The node that picks each row's last token, in a checkpoint and in an export. A step of one token needs none.
_PICKING_LAST = ("/last", "last")


def step_input(graph: Tracer, name: str, shape: Shape) -> Tensor:
    return graph.batch_input(name, _of_part(graph, shape), INDEX, Cut(shape))


def new_cache(graph: Tracer, name: str, shape: Shape, dtype: DType) -> Tensor:
    """State that starts as zeros, and is carried from step to step."""
    own = _of_part(graph, shape)
    cache = graph.new_state(own, dtype, partial(np.broadcast_to, np.zeros((), dtype), own), name)
    graph.carried = {**graph.carried, name: HostInput(cache.view.variables[0], cut=Cut(shape))}
    return cache


def last_tokens(x: Tensor, last: Tensor) -> Tensor:
    """Of [row, token, element], each row's token that `last` names. The axis of tokens stays."""
    return lookup(x, last[:, None]) if x.shape[1] > 1 else x


def finished_step(graph: Tracer, logits: Tensor) -> OperatorGraph:
    batch = logits.shape[0] * graph.deployment.parts
    graph.output(LOGITS, logits)
    graph.cuts[LOGITS] = Cut((batch, logits.shape[1]))
    return replace(graph.finished(), carried=graph.carried, samples=batch, idle_nodes=_PICKING_LAST)


def _of_part(graph: Tracer, shape: Shape) -> Shape:
    return shape[0] // graph.deployment.parts, *shape[1:]
