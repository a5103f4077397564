"""Keeps small weights packed on the tiles: those that a file has so and, with the option `quantize`, the others."""

import copy
import functools
from collections.abc import Callable
from functools import partial

import numpy as np

from ipusim.dtypes import FLOAT32, Array, DType, is_float, packed_type
from ipusim.ir.operators import Op, OperatorGraph, all_ops
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.ir.uses import Uses
from ipusim.layout.mappings import ceil_div, round_up
from ipusim.layout.views import View
from ipusim.ops.composites.packed import Packed, dequantize, unpacking
from ipusim.ops.primitives.composite import Composite, is_call_of
from ipusim.ops.primitives.convolution import Convolution
from ipusim.ops.primitives.lookup import Lookup, lookup
from ipusim.ops.primitives.map import map, traced
from ipusim.ops.primitives.matmul import MatMul
from ipusim.ops.primitives.packed import PackedMatMul, Unpack
from ipusim.ops.primitives.pieces import is_too_large, label_of, piece_length, piece_scope
from ipusim.options import Options
from ipusim.tracing.rewriter import Rewriter, rewritten

# So many of the inputs of one output share a scale.
_GROUP = 32
# With fewer inputs than this, the scales would take most of what is saved.
_LEAST_INPUTS = 16
# Other nodes multiply by constants too, such as those of a Fourier transform, which are no weights.
_WITH_WEIGHTS = ("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "RNN", "GRU", "LSTM")


def pack_weights(graph: OperatorGraph, options: Options) -> OperatorGraph:
    if options["quantize"] == "none" and not any(is_call_of(op, dequantize) for op in all_ops(graph.ops)):
        return graph
    return rewritten(graph, options, _Packer(graph, options).rule)


class _Packer:
    def __init__(self, graph: OperatorGraph, options: Options) -> None:
        self._uses, self._options = Uses(graph), options
        lookups = (op for op in all_ops(graph.ops) if type(op.primitive) is Lookup and op.origin.type == "Gather")
        tables = (op.inputs[0] for op in lookups if all(v in graph.constants for v in op.inputs[0].variables))
        #: A language model's tokens. Smaller tables, such as those of positions, would lose more than they save.
        self._embedding = max(tables, key=lambda table: table.size, default=None)
        self._quantized: dict[tuple[View, int], Packed] = {}
        # The parts of a weight are loaded one after another.
        self._rounded = functools.lru_cache(maxsize=1)(_rounded)

    def rule(self, new: Rewriter, op: Op) -> Tensor | None:
        if not isinstance(op.primitive, MatMul | Lookup | Convolution):
            return None
        a, b = (new.tensor(view) for view in op.inputs)
        if not (a.size and b.size):
            return None
        has_weights = op.origin.type in _WITH_WEIGHTS
        if isinstance(op.primitive, Lookup):
            if len(a.view.variables) != 1 or a.shape[0] > 1:
                return None
            packed = self._packed(op, a[0], 1, op.inputs[0] == self._embedding)
            return packed and _in_pieces(partial(_looked_up, b, a.dtype), packed, a[0])
        if isinstance(op.primitive, MatMul) and a.shape[0] == 1:
            if packed := self._packed(op, b[0], 0, has_weights):
                return _in_pieces(partial(_multiplied, a), packed, b[0])
            if packed := self._packed(op, a[0].transpose(), 0, has_weights):
                return _in_pieces(partial(_multiplied, b.transpose(0, 2, 1)), packed, a[0].transpose()).transpose(
                    0, 2, 1
                )
        # Any other weight is unpacked just before its product. A filter's inputs are its channels and taps.
        filters = b.reshape(b.shape[0] * b.shape[1], -1) if isinstance(op.primitive, Convolution) else b
        packed = self._from_file(new, b.view) or self._packed(op, filters, 1, has_weights)
        if not packed:
            return None
        formula, parts = traced(unpacking(b.dtype), stretched := packed.stretched(), stretched[0].shape)
        (weight,) = new.apply(Unpack(formula, stretched[0].shape, wide=False), *parts)
        if self._from_file(new, b.view):
            weight = Tensor(new, b.view.substitute(lambda variable: weight.view.reshape(variable.shape)))
        return new.apply(op.primitive, a, weight.reshape(b.shape))[0]

    def _from_file(self, new: Rewriter, view: View) -> Packed | None:
        """The packed form of the variable that a view shows, if the model has one."""
        op = self._uses.source(view)
        if not op or not is_call_of(op, dequantize):
            return None
        assert isinstance(op.primitive, Composite)
        parts = tuple(new.tensor(each) for each in op.inputs)
        return Packed(parts, op.primitive.arguments[0]) if all(new.is_constant(x) for x in parts) else None

    def _packed(self, op: Op, weight: Tensor, inputs_axis: int, may_quantize: bool) -> Packed | None:
        new, view = weight.graph, weight.view
        assert isinstance(new, Rewriter)
        if packed := self._from_file(new, view):
            shape = packed.parts[0].shape
            if view.whole and view.shape == shape:
                return packed
            return packed.transposed() if weight.transpose().view.whole and view.shape == shape[::-1] else None
        is_kept = any(op.origin.answers_to(pattern) for pattern in self._options["keep_float32"])
        is_weight = is_float(weight.dtype) and new.is_constant(weight) and weight.shape[inputs_axis] >= _LEAST_INPUTS
        is_repeated = weight.size > sum(variable.size for variable in view.variables)
        if self._options["quantize"] == "none" or not may_quantize or is_kept or is_repeated or not is_weight:
            return None
        if weight.ndim == 2 and (tied := self._quantized.get((weight.transpose().view, 1 - inputs_axis))):
            return tied.transposed()
        if (view, inputs_axis) not in self._quantized:
            self._quantized[view, inputs_axis] = self._quantize(weight, inputs_axis)
        return self._quantized[view, inputs_axis]

    def _quantize(self, weight: Tensor, axis: int) -> Packed:
        """The codes keep the weight's type, and are rounded when they are stored, as half precision is."""
        graph, name, storage = weight.graph, weight.view.variables[0].name, packed_type(self._options["quantize"])
        block = tuple(_GROUP if each == axis else 1 for each in range(weight.ndim))
        load = partial(self._rounded, partial(copy.copy(graph).value, weight), axis, self._options["quantize"])
        codes = graph.packed_constant(weight.shape, FLOAT32, storage, lambda: load()[0], name)
        shape = tuple(ceil_div(*pair) for pair in zip(weight.shape, block, strict=True))
        scales = graph.lazy_constant(shape, weight.dtype, lambda: load()[1], f"{name} scales")
        return Packed((codes, scales), block)


def _rounded(load: Callable[[], Array], axis: int, kind: str) -> tuple[Array, Array]:
    """A weight in steps of its scales, and those. The largest of a group becomes the lowest code, which is exact."""
    weight = np.moveaxis(load(), axis, -1)
    *outer, size = weight.shape
    groups = np.pad(weight.astype(FLOAT32), [(0, 0)] * len(outer) + [(0, -size % _GROUP)]).reshape(*outer, -1, _GROUP)
    low, high = groups.min(axis=-1, keepdims=True), groups.max(axis=-1, keepdims=True)
    scales = (np.where(-low >= high, low, high) / (-8 if kind == "int4" else -128)).astype(weight.dtype)
    with np.errstate(all="ignore"):
        steps = np.where(np.isfinite(scales) & (scales != 0), groups / scales, 0).reshape(*outer, -1)[..., :size]
    return np.ascontiguousarray(np.moveaxis(steps, -1, axis)), np.moveaxis(scales[..., 0], -1, axis)


def _multiplied(a: Tensor, packed: Packed) -> Tensor:
    primitive = PackedMatMul(tuple(each.view.storage for each in packed.parts))
    return a.graph.apply(primitive, a, *(each[None] for each in packed.stretched()))[0]


def _looked_up(indices: Tensor, dtype: DType, packed: Packed) -> Tensor:
    """Only the rows that are asked for are unpacked."""
    graph, shape = indices.graph, (1, indices.shape[1], packed.parts[1].shape[1])
    rows = tuple(
        lookup(x[None], indices) if (same := graph.scalar(x)) is None else graph.full(shape, same, x.dtype)
        for x in packed.stretched_along(0).parts[1:]
    )
    rows = lookup(packed.parts[0][None], indices), *rows
    return map(unpacking(dtype), *Packed(rows, (1, 1, packed.block[1])).stretched())


def _in_pieces(run: Callable[[Packed], Tensor], packed: Packed, weight: Tensor) -> Tensor:
    """As `in_pieces` for the columns of a packed matrix."""
    graph, codes = weight.graph, packed.parts[0]
    if not is_too_large(codes):
        return run(packed)
    columns, length = weight.shape[1], packed.block[1]
    step = round_up(piece_length(codes, 1), length if length < columns else 1)
    starts, whole, results = range(0, columns, step), graph.origin(), []
    for number, start in enumerate(starts):
        with piece_scope(graph, whole, number, len(starts)):
            results.append(run(packed.piece(1, start, min(start + step, columns), label_of(number, len(starts)))))
    return concatenate(results, 2)
