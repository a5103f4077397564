"""Checks that an export gives the same result from a cache with unfilled places as from an exact past.

It is lowered both ways for a few tokens, with the mask and the positions as constants. Whatever follows from those
and from shapes, and is then combined with the tokens' values, must be the same for the filled places.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx

from ipusim.dtypes import Array, is_float
from ipusim.errors import Error
from ipusim.frontend.language import INDEX
from ipusim.frontend.onnx.decoding.export import GROUPED, IDS, MASK, POSITION_IDS, Export, Feeds
from ipusim.frontend.onnx.decoding.positions import StepLowering
from ipusim.frontend.onnx.lower import Frame
from ipusim.frontend.onnx.order import node_inputs, node_label
from ipusim.ir.tensor import Tensor
from ipusim.options import all_options
from ipusim.tracing.tracer import lowering_tracer

_PAST_TOKENS = 2
# Their inputs after the first only decide shapes.
_VIEWS = frozenset({"Reshape", "Expand", "Slice", "Split", "Squeeze", "Unsqueeze", "Tile", "Pad"})
# GroupQueryAttention's input that only has to be large enough.
_TOTAL_LENGTH = 6
_LEAST_MASK = 1000


class _Use(NamedTuple):
    node: str
    type: str
    input: int


class Probe(StepLowering):
    """The export, lowered for `length` tokens after two earlier ones, with a mask for so many `keys`."""

    def __init__(self, export: Export, length: int, keys: int) -> None:
        graph, rows, count = lowering_tracer(all_options({})), export.rows or 1, _PAST_TOKENS + length
        is_shared = export.shares_buffers and keys > count
        room = keys if is_shared else keys - length
        #: `filled` are the keys that belong to the tokens.
        self.length, self.keys, self.filled = (
            length,
            keys,
            np.r_[:count] if is_shared else np.r_[:_PAST_TOKENS, room:keys],
        )
        positions = graph.constant(np.tile(np.arange(_PAST_TOKENS, count), (rows, 1)), INDEX)
        mask = graph.constant(np.tile(np.isin(np.arange(keys), self.filled), (rows, 1)))
        feeds = Feeds(
            graph.input(IDS, (rows, length), INDEX), positions, mask, room, graph.input, graph.full(rows, 0, INDEX)
        )
        super().__init__(export, graph, feeds)
        #: The constants that follow from the inputs, by where they meet the tokens' values.
        self.operands: dict[_Use, Tensor] = {}
        #: The attributes of the nodes that mask their scores themselves.
        self.attentions: list[tuple[str, Mapping[str, int]]] = []
        self._derived: set[object] = set()
        self._values = functools.cache(lambda view: graph.value(Tensor(graph, view)))
        self.results = export.lower(self, feeds)

    def value(self, x: Tensor) -> Array:
        return self._values(x.view)

    def node(self, node: onnx.NodeProto, frame: Frame) -> None:
        self._derived.update(self.main.values[name] for name in (MASK, POSITION_IDS) if name in self.main.values)
        super().node(node, frame)
        if not any(self._is_derived(frame.values.get(name)) for name in node_inputs(node)):
            return
        results = [x for name in node.output if isinstance(x := frame.values.get(name), Tensor)]
        self._derived.update(results)
        if node.op_type in ("Attention", "MultiHeadAttention"):
            self.attentions.append((node_label(node), {each.name: each.i for each in node.attribute}))
        if node.op_type in _VIEWS or all(map(self.graph.is_constant, results)):
            return
        for number, x in enumerate(map(frame.values.get, node.input)):
            is_length = (node.op_type, number) == (GROUPED, _TOTAL_LENGTH)
            if isinstance(x, Tensor) and x in self._derived and self.graph.is_constant(x) and not is_length:
                self.operands[_Use((frame.prefix or "") + node_label(node), node.op_type, number)] = x

    def _is_derived(self, x: object) -> bool:
        return isinstance(x, Tensor) and (x in self._derived or not self.graph.is_constant(x))


def exact_probe(export: Export) -> Probe:
    """For two new tokens, or for one if the export fails with more, or lets them see those after them."""
    with contextlib.suppress(Error):
        probe = Probe(export, 2, _PAST_TOKENS + 2)
        if export.shares_buffers or _is_causal(probe):
            return probe
    return Probe(export, 1, _PAST_TOKENS + 1)


def _is_causal(probe: Probe) -> bool:
    if any(each.get("is_causal") or each.get("unidirectional") for _, each in probe.attentions):
        return True
    masks = (probe.value(x) for x in probe.operands.values() if x.shape[-2:] == (2, probe.keys))
    return any(_hides(mask[..., 0, -1], mask[..., 1, -1]) for mask in masks)


def _hides(hidden: Array, seen: Array) -> bool:
    """Whether two elements of a mask differ as flags do, or by so much that a softmax makes one of them 0."""
    if not is_float(hidden.dtype):
        return bool((hidden != seen).all())
    return bool((hidden.astype(np.float64) < seen.astype(np.float64) - _LEAST_MASK).all())


def check_padding(export: Export, exact: Probe, context: int, length: int) -> None:
    """For steps of up to `length` tokens."""
    keys = max(context if export.shares_buffers else context + length, exact.keys + 1)
    subject = f"{export.name} cannot run on a cache of {context:,} tokens, for which it sees {keys:,} at once"
    try:
        padded = Probe(export, exact.length, keys)
    except Error as error:
        raise Error(f"{subject}. If its causal mask or another table is shorter, lower the context. {error}") from error
    masks = []
    for use, x in padded.operands.items():
        found = padded.value(x)
        wanted = exact.value(exact.operands[use]) if use in exact.operands else None
        if wanted is None or not _agree(found, wanted, padded):
            cause = _cause(export, has_keys=wanted is not None and found.shape != wanted.shape)
            raise Error(f"{subject}: what its {use.type} node {use.node} reads depends on that number. {cause}")
        masks += [found] if found.shape[-1:] == (keys,) != wanted.shape[-1:] else []
    for label, attributes in padded.attentions:
        if 0 <= attributes.get("left_window_size", -1) < keys:
            raise Error(f"{subject}: its node {label} has a shorter sliding window; lower the context")
    if not export.shares_buffers and not any(_hides(mask[..., _PAST_TOKENS], mask[..., 0]) for mask in masks):
        raise Error(f"{export.name} does not hide what its {MASK} masks, so it would attend to unfilled places")


def _agree(found: Array, wanted: Array, padded: Probe) -> bool:
    for axis, sizes in enumerate(zip(found.shape, wanted.shape, strict=False)):
        found = found.take(padded.filled, axis) if sizes == (padded.keys, len(padded.filled)) else found
    return np.array_equal(found, wanted)


def _cause(export: Export, *, has_keys: bool) -> str:
    if has_keys:
        return "A sliding window or a bias by distance does so; lower the context, or use the model's checkpoint"
    if export.has_positions or export.shares_buffers:
        return "Rotary scaling for long texts does so; lower the context, or use the model's checkpoint"
    return "It takes its positions from the length of its past; export it with the input position_ids"
