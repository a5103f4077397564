"""onnxruntime's rotary embedding."""

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.ops.composites.attention import rotated
from ipusim.ops.contrib.signatures import MICROSOFT, floats, in_heads, needed, settings, shaped
from ipusim.ops.primitives.check import checked
from ipusim.ops.primitives.lookup import gather
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, operator


def turns_at(positions: Tensor, cosines: Tensor | None, sines: Tensor | None, x: Tensor) -> list[Tensor]:
    """The cosines and the sines for `x`, which is [row, token, head, element]."""
    floats(input=x, cos_cache=cosines, sin_cache=sines)
    cosines = shaped("cos_cache", cosines, None, None)
    if not 0 < 2 * cosines.shape[1] <= x.shape[3]:
        raise Error(f"cos_cache turns {2 * cosines.shape[1]} elements, but a head has {x.shape[3]}")
    return [gather(each, positions)[:, :, None] for each in (cosines, shaped("sin_cache", sines, *cosines.shape))]


def given_positions(ids: Tensor, cosines: Tensor | None) -> Tensor:
    """A lookup would count a negative position from the table's end."""
    if ids.dtype.kind != "i":
        raise Error(f"position_ids must be integers, not {ids.dtype}")
    return checked(ids, "position_ids", 0, shaped("cos_cache", cosines, None, None).shape[0] - 1)


@operator("RotaryEmbedding", domain=MICROSOFT, since=1)
def _rotary_embedding(node: Node, x: Tensor, ids: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    fixed = {"is_packed_batching": 0, "scale": 1.0}
    given = settings(node, fixed, interleaved=0, num_heads=0, rotary_embedding_dim=0)
    x, ids, pairs = needed("input", x), needed("position_ids", ids), shaped("cos_cache", cosines, None, None).shape[1]
    if x.ndim == 4:
        heads = x.transpose(0, 2, 1, 3)
    else:
        count = given["num_heads"] or shaped("input", x, None, None, None).shape[2] // max(2 * pairs, 1)
        heads = in_heads("input", x, count)
    if (turned := given["rotary_embedding_dim"] or heads.shape[3]) != 2 * pairs:
        raise Error(f"cos_cache has {pairs} angles, but {turned} elements of each head are to be turned in pairs")
    positions = given_positions(ids, cosines)
    if ids.size == 1:  # It is the first token's, in every row.
        positions = map(lambda first, n: first + n, positions.reshape(()), iota(node.graph, heads.shape[:2], 1))
    turns = turns_at(shaped("position_ids", positions, *heads.shape[:2]), cosines, sines, heads)
    y = rotated(heads, *turns, is_interleaved=bool(given["interleaved"]))
    return y.transpose(0, 2, 1, 3) if x.ndim == 4 else y.reshape(x.shape)
