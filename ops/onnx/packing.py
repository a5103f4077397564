"""Pack and Unpack, where a word holds whole codes. ONNX's bodies, which work bit by bit, serve the other cases."""

import numpy as np

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.layout.mappings import ceil_div
from ipusim.ops.onnx.elementwise import single
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, onnx_type, operator


def _code_bits(node: Node) -> int | None:
    """The width of a code, if it divides a byte."""
    bits: int | None = node.get("bits")
    return bits if bits in (1, 2, 4, 8) and not {"radix", "group_size"} & node.attributes.keys() else None


@operator("Pack")
def _pack(node: Node, x: Tensor) -> Tensor:
    dtype = onnx_type(node["output_type"])
    if dtype not in (np.uint8, np.uint32):
        raise Error(f"output_type must be uint8 or uint32, not {dtype}")
    if not (bits := _code_bits(node)):
        return NotImplemented  # type: ignore[no-any-return]
    x, per_word = x.move_axis(node["axis"], -1), 8 * dtype.itemsize // bits
    *rows, count = x.shape
    x = x.pad([(0, 0)] * len(rows) + [(0, -count % per_word)]).reshape(*rows, ceil_div(count, per_word), per_word)
    places = iota(node.graph, x.shape, -1, dtype)
    shifted = map(lambda code, place: expr.cast(code & (1 << bits) - 1, dtype) << place * bits, x, places)
    return reduce(shifted, "sum", -1).move_axis(-1, node["axis"])


@operator("Unpack")
def _unpack(node: Node, x: Tensor, codes: Tensor) -> Tensor:
    if not (bits := _code_bits(node)):
        return NotImplemented  # type: ignore[no-any-return]
    x, per_word = x.move_axis(node["axis"], -1), 8 * x.dtype.itemsize // bits
    *rows, words = x.shape
    count = int(node.value(single(codes, "count")))
    if count < 0 or ceil_div(count, per_word) != words:
        raise Error(f"{count} codes of {bits} bit(s) do not pack into {words} {x.dtype} word(s)")
    places = iota(node.graph, (*x.shape, per_word), -1, x.dtype)
    fields = map(lambda word, place: expr.cast(word >> place * bits & (1 << bits) - 1, np.uint8), x[..., None], places)
    return fields.reshape(*rows, words * per_word)[..., :count].move_axis(-1, node["axis"])
