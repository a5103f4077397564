"""Checks of a model as a whole, before any work on it: its text, its opsets, its depth and its size."""

from collections.abc import Iterable, Iterator

import onnx

from ipusim.errors import Error
from ipusim.frontend.onnx.coverage import FunctionKey, function_key, local_functions
from ipusim.frontend.onnx.order import subgraphs
from ipusim.frontend.onnx.schemas import MAX_OPSET
from ipusim.ops.expansion import check_nodes

MAX_NESTING = 40


def check_structure(model: onnx.ModelProto) -> None:
    _Walk(model).size(model.graph.node, 0)
    _check_text(_names(model.graph))
    _check_text(name for each in model.functions for name in (each.name, each.domain, *each.input, *each.output))
    for opset in (*model.opset_import, *(opset for each in model.functions for opset in each.opset_import)):
        _check_text([opset.domain])
        if not 0 <= opset.version <= MAX_OPSET:
            raise Error(f"{opset.version} is not the number of an opset, so the model is damaged; export it again")


class _Walk:
    """Visits each function once, however often it is called."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = local_functions(model)
        self._sizes: dict[FunctionKey, tuple[int, int]] = {}

    def size(self, nodes: Iterable[onnx.NodeProto], depth: int) -> tuple[int, int]:
        """How many nodes these expand to, and how deep below them the deepest lies."""
        check_depth(depth)
        count, height = 0, 0
        for node in nodes:
            _check_text((node.name, node.op_type, node.domain, node.overload, *node.input, *node.output))
            inner = [self._call(key, depth + 1)] if (key := function_key(node)) in self._functions else []
            for attribute in node.attribute:
                _check_text((attribute.name, attribute.ref_attr_name))
            for graph in subgraphs(node):
                _check_text(_names(graph))
                inner.append(self.size(graph.node, depth + 1))
            count += 1 + sum(size for size, _ in inner)
            height = max([height, *(below + 1 for _, below in inner)])
            check_nodes(count)
        check_depth(depth + height)
        return count, height

    def _call(self, key: FunctionKey, depth: int) -> tuple[int, int]:
        if key not in self._sizes:
            self._sizes[key] = self.size(self._functions[key].node, depth)
        return self._sizes[key]


def check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise Error(f"subgraphs and functions are nested more than {MAX_NESTING} deep; does a function call itself?")


def _names(graph: onnx.GraphProto) -> Iterator[str]:
    yield graph.name
    yield from (tensor.name for tensor in (*graph.initializer, *(each.values for each in graph.sparse_initializer)))
    for value in (*graph.input, *graph.output):
        yield value.name
        yield from (dim.dim_param for dim in value.type.tensor_type.shape.dim)


def _check_text(names: Iterable[object]) -> None:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    for name in names:
        if isinstance(name, bytes):
            raise Error(f"the name {name!r} is not UTF-8 text, so the model is damaged; export it again")
