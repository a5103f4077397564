"""Sequences and optionals inside a model. They exist only while it compiles: the tiles see their tensors."""

import itertools

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, concatenate, normal_axis
from ipusim.layout.mappings import ceil_div
from ipusim.layout.views import check_parts
from ipusim.ops.registry import Node, NoValue, TensorSequence, Value, operator


def _position(node: Node, position: Tensor | None, sequence: TensorSequence, *, inserting: bool = False) -> int:
    size = len(sequence.items)
    last = size if inserting else size - 1
    index = last if position is None else int(node.value(position.reshape(())))
    if not -size <= index <= last:
        raise Error(f"position {index} is outside a sequence of {size}")
    return index + size if index < 0 else index


@operator("SequenceEmpty", "SequenceConstruct")
def _construct(node: Node, *items: Tensor) -> TensorSequence:
    return TensorSequence(items)


@operator("SequenceLength")
def _length(node: Node, sequence: TensorSequence) -> Tensor:
    return node.graph.constant(len(sequence.items))


@operator("SequenceAt")
def _at(node: Node, sequence: TensorSequence, position: Tensor) -> Tensor:
    return sequence.items[_position(node, position, sequence)]


@operator("SequenceInsert")
def _insert(node: Node, sequence: TensorSequence, item: Tensor, position: Tensor | None = None) -> TensorSequence:
    index = _position(node, position, sequence, inserting=True)
    return TensorSequence((*sequence.items[:index], item, *sequence.items[index:]))


@operator("SequenceErase")
def _erase(node: Node, sequence: TensorSequence, position: Tensor | None = None) -> TensorSequence:
    index = _position(node, position, sequence)
    return TensorSequence(sequence.items[:index] + sequence.items[index + 1 :])


@operator("SequenceMap")
def _map(node: Node, first: TensorSequence, *others: Value) -> list[TensorSequence]:
    size = len(first.items)
    columns = [each.items if isinstance(each, TensorSequence) else [each] * size for each in (first, *others)]
    if any(len(column) != size for column in columns):
        raise Error("its sequences must have one length")
    rows = []
    for number, items in enumerate(zip(*columns, strict=True)):
        with node.expansion.trip(number, size):
            rows.append(node["body"](*items))
    return [TensorSequence(tuple(row[output] for row in rows)) for output in range(node["body"].outputs)]


@operator("SplitToSequence")
def _split(node: Node, x: Tensor, split: Tensor | None = None) -> TensorSequence:
    axis = normal_axis(node["axis"], x.ndim)
    size, sizes = x.shape[axis], node.ints("split", split)
    if split is None or sizes is None or (split.ndim == 0 and sizes[0] > 0):
        part = sizes[0] if sizes else 1
        check_parts(ceil_div(size, part))
        sizes = [min(part, size - start) for start in range(0, size, part)]
    if sum(sizes) != size or min(sizes, default=0) < 0:
        raise Error(f"cannot split an axis of size {size} into {sizes}")
    node.expansion.spend(len(sizes))
    parts = [x.slice(axis, *ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
    return TensorSequence(tuple(part if split or node["keepdims"] else part.squeeze(axis) for part in parts))


@operator("ConcatFromSequence")
def _concat(node: Node, sequence: TensorSequence) -> Tensor:
    return concatenate([x.unsqueeze(node["axis"]) if node["new_axis"] else x for x in sequence.items], node["axis"])


@operator("Optional")
def _optional(node: Node, value: Value | None = None) -> Value:
    return value or NoValue()


@operator("OptionalHasElement")
def _has_element(node: Node, value: Value | None = None) -> Tensor:
    return node.graph.constant(value is not None and not isinstance(value, NoValue))


@operator("OptionalGetElement")
def _get_element(node: Node, value: Value) -> Value:
    if isinstance(value, NoValue):
        raise Error("the optional is empty")
    return value
