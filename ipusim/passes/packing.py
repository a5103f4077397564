"""Keeps small weights packed on the tiles: those that a file has so and, with the option `quantize`, the others."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ipusim.dtypes import FLOAT32, Array, DType, is_float, packed_type
from ipusim.ir.operators import Op, OperatorGraph, all_ops, whole_name
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.ir.uses import Uses
from ipusim.layout.mappings import ceil_div, round_up
from ipusim.layout.views import Variable, View
from ipusim.ops.composites.packed import Packed, dequantize, unpacking
from ipusim.ops.primitives.composite import Composite, is_call_of
from ipusim.ops.primitives.convolution import Convolution
from ipusim.ops.primitives.lookup import Lookup, lookup
from ipusim.ops.primitives.map import Map, map
from ipusim.ops.primitives.matmul import MatMul
from ipusim.ops.primitives.packed import PackedMatMul, unpacked
from ipusim.ops.primitives.pieces import is_too_large, label_of, piece_length, piece_scope
from ipusim.options import Options
from ipusim.tracing.rewriter import Rewriter, rewritten

# So many of the inputs of one output share a scale.
_GROUP = 32
_SCALES = " scales"
# With fewer inputs than this, the scales would take most of what is saved.
_LEAST_INPUTS = 16
# Other nodes multiply by constants too, such as those of a Fourier transform, which are no weights.
_WITH_WEIGHTS = (
    *("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "RNN", "GRU", "LSTM"),
    *("Attention", "FusedConv", "FusedGemm", "FusedMatMul", "GemmFastGelu", "NhwcConv", "TransposeMatMul"),
)
_WITH_TABLES = ("Gather", "EmbedLayerNormalization")


def pack_weights(graph: OperatorGraph, options: Options) -> OperatorGraph:
    if options["quantize"] == "none" and not any(is_call_of(op, dequantize) for op in all_ops(graph.ops)):
        return graph
    packer = _Packer(graph, options)
    packed = rewritten(graph, options, packer.rule)
    if options["quantize"] == "none" or packer.quantized:
        return packed
    note = "--quantize changes nothing: the weights train, are spared, are too small or are packed already."
    return replace(packed, notes=(*packed.notes, note))


def weight_name(variable: Variable) -> str:
    """That of the weight whose piece, codes or scales a constant is."""
    return whole_name(variable.name).removesuffix(_SCALES)


class _Packer:
    def __init__(self, graph: OperatorGraph, options: Options) -> None:
        self._uses, self._options = Uses(graph), options
        lookups = (op for op in all_ops(graph.ops) if type(op.primitive) is Lookup and op.origin.type in _WITH_TABLES)
        tables = (op.inputs[0] for op in lookups if all(v in graph.constants for v in op.inputs[0].variables))
        #: A language model's tokens. Smaller tables, such as those of positions, would lose more than they save.
        self._embedding = max(tables, key=lambda table: table.size, default=None)
        self.quantized: dict[tuple[View, int], Packed] = {}
        # The parts of a weight are loaded one after another.
        self._rounded = functools.lru_cache(maxsize=1)(_rounded)

    def rule(self, new: Rewriter, op: Op) -> Tensor | None:
        if type(op.primitive) is Map:
            return self._mapped(new, op)
        if not isinstance(op.primitive, MatMul | Lookup | Convolution):
            return None
        a, b = (new.tensor(view) for view in op.inputs)
        if not (a.size and b.size):
            return None
        if isinstance(op.primitive, Lookup):
            packed = self._matrix(op, a[0], 1) if a.shape[0] == 1 else None
            return _in_pieces(partial(_looked_up, b, a.dtype), packed) if packed else None
        if isinstance(op.primitive, MatMul) and a.shape[0] == 1:
            if packed := self._matrix(op, b[0], 0):
                return _in_pieces(partial(_multiplied, a), packed)
            if packed := self._matrix(op, a[0].transpose(), 0):
                return _in_pieces(partial(_multiplied, b.transpose(0, 2, 1)), packed).transpose(0, 2, 1)
        operands = [self._unpacked(op, x, side) for side, x in enumerate((a, b))]
        return new.apply(op.primitive, operands[0] or a, operands[1] or b)[0] if any(operands) else None

    def _mapped(self, new: Rewriter, op: Op) -> Tensor | None:
        """A map that runs on the tiles, such as the sum with a table of positions, unpacks what a file has packed."""
        inputs = [new.tensor(view) for view in op.inputs]
        found = [self._from_file(x) for x in inputs]
        if not any(found) or all(new.is_constant(x) for x in inputs):
            return None
        operands = (_temporary(x, packed) if packed else x for x, packed in zip(inputs, found, strict=True))
        return new.apply(op.primitive, *operands)[0]

    def _matrix(self, op: Op, weight: Tensor, inputs_axis: int) -> Packed | None:
        """The packed form of a matrix that an op can read as it is."""
        view = weight.view
        if packed := self._from_file(weight):
            shape = packed.parts[0].shape
            if view.whole and view.shape == shape:
                return packed
            return packed.transposed() if weight.transpose().view.whole and view.shape == shape[::-1] else None
        if view.repeats:
            return None
        return self._by_option(op, weight, inputs_axis)

    def _unpacked(self, op: Op, x: Tensor, side: int) -> Tensor | None:
        """Any other view of a packed weight is of a temporary, which is filled just before its product."""
        if len(x.view.variables) != 1:
            return None
        whole = Tensor(x.graph, View.of(x.view.variables[0]))
        if isinstance(op.primitive, Convolution):  # A filter's inputs are its channels and taps.
            filters = x.shape[0] * x.shape[1] if x.view.whole else whole.shape[0]
            packed = self._from_file(whole) or (self._by_option(op, whole.reshape(filters, -1), 1) if side else None)
        else:
            packed = self._from_file(whole) or self._by_option(op, whole, max(whole.ndim - 1 - side, 0))
        return _temporary(x, packed) if packed else None

    def _from_file(self, x: Tensor) -> Packed | None:
        """The packed form of the variable that a tensor shows, if the model has one."""
        op, new = self._uses.source(x.view), x.graph
        if not op or not is_call_of(op, dequantize):
            return None
        assert isinstance(op.primitive, Composite)
        assert isinstance(new, Rewriter)
        parts = tuple(new.tensor(each) for each in op.inputs)
        return Packed(parts, op.primitive.arguments[0]) if all(new.is_constant(x) for x in parts) else None

    def _by_option(self, op: Op, weight: Tensor, inputs_axis: int) -> Packed | None:
        is_wanted = op.inputs[0] == self._embedding if type(op.primitive) is Lookup else op.origin.type in _WITH_WEIGHTS
        is_kept = any(op.origin.answers_to(pattern) for pattern in self._options["keep_float32"])
        if self._options["quantize"] == "none" or not is_wanted or is_kept or not is_float(weight.dtype):
            return None
        if not weight.graph.is_constant(weight) or not weight.ndim or weight.shape[inputs_axis] < _LEAST_INPUTS:
            return None
        if weight.ndim == 2 and (tied := self.quantized.get((weight.transpose().view, 1 - inputs_axis))):
            return tied.transposed()
        if (key := (weight.view, inputs_axis)) not in self.quantized:
            self.quantized[key] = self._quantize(weight, inputs_axis)
        return self.quantized[key]

    def _quantize(self, weight: Tensor, axis: int) -> Packed:
        """The codes keep the weight's type, and are rounded when they are stored, as half precision is."""
        graph, name, storage = weight.graph, weight.view.variables[0].name, packed_type(self._options["quantize"])
        block = tuple(_GROUP if each == axis else 1 for each in range(weight.ndim))
        load = partial(self._rounded, partial(copy.copy(graph).value, weight), axis, self._options["quantize"])
        codes = graph.packed_constant(weight.shape, FLOAT32, storage, lambda: load()[0], name)
        shape = tuple(ceil_div(*pair) for pair in zip(weight.shape, block, strict=True))
        scales = graph.lazy_constant(shape, weight.dtype, lambda: load()[1], name + _SCALES)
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


def _temporary(x: Tensor, packed: Packed) -> Tensor:
    """The same view as `x`, of a variable that the tiles unpack."""
    weight = unpacked(unpacking(x.dtype), *packed.stretched())
    return Tensor(x.graph, x.view.substitute(lambda variable: weight.view.reshape(variable.shape)))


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


def _in_pieces(run: Callable[[Packed], Tensor], packed: Packed) -> Tensor:
    """As `in_pieces` for the columns of a packed matrix."""
    graph, codes = packed.parts[0].graph, packed.parts[0]
    if not is_too_large(codes):
        return run(packed)
    columns, length = codes.shape[1], packed.block[1]
    step = round_up(piece_length(codes, 1), length if length < columns else 1)
    starts, whole, results = range(0, columns, step), graph.origin(), []
    for number, start in enumerate(starts):
        with piece_scope(graph, whole, number, len(starts)):
            results.append(run(packed.piece(1, start, min(start + step, columns), label_of(number, len(starts)))))
    return concatenate(results, 2)
