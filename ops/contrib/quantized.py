"""onnxruntime's operators for weights of 4 and 8 bits."""

import copy
import weakref
from collections.abc import Sequence

import numpy as np

from ipusim.dtypes import FLOAT32, Array, is_float, packed_type
from ipusim.errors import Error
from ipusim.ir.builder import Builder
from ipusim.ir.tensor import Tensor, normal_axis
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.layout.mappings import ceil_div
from ipusim.layout.views import View
from ipusim.ops.composites.arithmetic import add
from ipusim.ops.composites.packed import Packed, dequantize
from ipusim.ops.contrib.signatures import MICROSOFT, contrib, floats, settings, shaped
from ipusim.ops.primitives.lookup import gather
from ipusim.ops.primitives.matmul import matmul
from ipusim.ops.primitives.packed import unpacked
from ipusim.ops.registry import Node, operator

_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
# The levels of bitsandbytes' two types. NF4's are quantiles of the normal distribution (Dettmers et al., 2023).
_LEVELS = (
    (*_FP4, *(-level for level in _FP4)),
    (
        *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ),
)
# The halves of each constant of bytes, so that an embedding and the head that is tied to it stay one weight.
_halves = weakref.WeakKeyDictionary[Builder, dict[object, View]]()


def _codes(x: Tensor, bits: int, rows: int, length: int, what: str, *, is_high_first: bool = False) -> Tensor:
    """The first `length` codes of each of the rows of some bytes. A byte has two codes of 4 bits."""
    if bits not in (4, 8):
        raise Error(f"bits is {bits}, but ipusim has only codes of 4 and 8 bits")
    if x.dtype != np.uint8 or not rows or x.size % rows or x.size // rows * 8 < length * bits:
        raise Error(f"{what}, {x.dtype}{list(x.shape)}, cannot hold {rows:,} rows of {length:,} codes of {bits} bits")
    graph, x = x.graph, x.reshape(rows, -1)
    if bits == 8:
        return x[:, :length]
    if not graph.is_constant(x) or not x.view.variables:
        raise Error(f"{what} must be a constant, since it has two codes in a byte")
    snapshot, known = copy.copy(graph), _halves.setdefault(graph, {})

    def load() -> Array:
        pairs = snapshot.value(x)
        halves = [pairs >> 4, pairs & 15] if is_high_first else [pairs & 15, pairs >> 4]
        return np.stack(halves, axis=-1).reshape(rows, -1)[:, :length]

    if (key := (x.view, length, is_high_first)) not in known:
        name = x.view.variables[0].name
        known[key] = graph.packed_constant((rows, length), x.dtype, packed_type("uint4"), load, name).view
    return Tensor(graph, known[key])


def _matrix(node: Node, data: Tensor, scales: Tensor, zeros: Tensor | None, rows: int, length: int) -> Tensor:
    """[row, length], with blocks along the rows."""
    bits, block = node.get("bits", 4), node.get("block_size", 128)
    if block < 1 or scales.size != rows * (blocks := ceil_div(length, block)) or not is_float(scales.dtype):
        raise Error(f"the scales, {scales.dtype}{list(scales.shape)}, do not suit {rows:,} rows in blocks of {block}")
    codes = _codes(data, bits, rows, length, "the weight")
    if zeros is None:
        zeros = node.graph.full((rows, blocks), 1 << bits - 1, np.uint8)
    elif not is_float(zeros.dtype):
        zeros = _codes(zeros, bits, rows, blocks, "the zero points")
    return dequantize((1, block), scales.dtype, codes, scales.reshape(rows, blocks), zeros.reshape(rows, blocks))


@operator("MatMulNBits", domain=MICROSOFT, since=1, note="4 and 8 bits; the activations are never quantised")
def _matmul_bits(
    node: Node,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    if groups or node.get("weight_prepacked"):
        raise Error("g_idx and weight_prepacked are not supported; export the model without them")
    y = matmul(a, _matrix(node, b, scales, zeros, node["N"], node["K"]).transpose())
    return add(y, bias) if bias else y


def _level(code: Expr, levels: Sequence[float], first: int = 0) -> Expr:
    if not (half := len(levels) // 2):
        return expr.literal(levels[0], FLOAT32)
    lower, upper = _level(code, levels[:half], first), _level(code, levels[half:], first + half)
    return expr.where(code < first + half, lower, upper)


@contrib("MatMulBnb4")
def _matmul_levels(node: Node, a: Tensor, b: Tensor, absmax: Tensor) -> Tensor:
    """A code picks one of 16 levels, and the blocks run on from one row to the next."""
    given = settings(node, K=0, N=0, block_size=0, quant_type=0, transB=1, training_mode=0)
    floats(A=a, absmax=absmax)
    rows, length, block = node["N"], node["K"], node["block_size"]
    if min(rows, length, block) < 1 or node["quant_type"] not in (0, 1):
        raise Error("N, K and block_size must be at least 1, and quant_type must be 0 for FP4 or 1 for NF4")
    codes, levels = _codes(b, 4, 1, rows * length, "the weight", is_high_first=True)[0], _LEVELS[node["quant_type"]]
    parts = Packed((codes, shaped("absmax", absmax.flatten(), ceil_div(codes.size, block))), (block,)).stretched()
    weight = unpacked(lambda code, scale: expr.cast(_level(code, levels) * scale, a.dtype), *parts)
    return matmul(a, weight.reshape(rows, length).move_axis(0, int(bool(given["transB"]))))


@operator("GatherBlockQuantized", domain=MICROSOFT, since=1, note="4 and 8 bits; an index out of range is an error")
def _gather_blocks(node: Node, data: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    along, axis = (normal_axis(node.get(*each), data.ndim) for each in (("quantize_axis", 1), ("gather_axis", 0)))
    if data.view.storage != np.uint8:
        block = tuple(node.get("block_size", 128) or size if n == along else 1 for n, size in enumerate(data.shape))
        return gather(dequantize(block, scales.dtype, data, scales, *([zeros] if zeros else [])), indices, axis)
    if (data.ndim, along, axis) != (2, 1, 0):
        raise Error("a table of bytes must be a matrix that is gathered by rows and quantised along them")
    rows, length = data.shape[0], data.shape[1] * 8 // (node.get("bits", 4) or 1)
    return gather(_matrix(node, data, scales, zeros, rows, length), indices)
