"""Walks a graph's nodes: what each reads, its subgraphs, and the order in which they run."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import onnx

from ipusim.errors import Error

_CYCLE_NODES_SHOWN = 6


def node_label(node: onnx.NodeProto) -> str:
    """What messages and profiles call a node: its name, or else its first output."""
    return node.name or next(filter(None, node.output), node.op_type)


def node_inputs(node: onnx.NodeProto) -> list[str]:
    """The names that a node reads: its inputs, less the omitted ones, and then what its subgraphs capture."""
    inputs = [name for name in node.input if name]
    captured = dict.fromkeys(name for graph in subgraphs(node) for name in _captures(graph))
    for name in inputs:
        captured.pop(name, None)
    return [*inputs, *captured]


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Each node, followed by those of its subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def model_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Those of the main graph and of the functions, with their subgraphs."""
    return all_nodes(node for owner in (model.graph, *model.functions) for node in owner.node)


def sorted_nodes(
    graph: onnx.GraphProto, outer: Collection[str] = (), also: Collection[str] = ()
) -> list[onnx.NodeProto]:
    """The nodes that the graph's outputs need, each after those it reads, and otherwise in their stored order.

    `outer` holds the names that enclosing graphs give a subgraph; the subgraph's own names hide them. The values in
    `also` count as outputs.
    """
    nodes = list(graph.node)
    given = _given_names(graph)
    producers = _producers(nodes, given)

    def sources(names: Sequence[str], reader: onnx.NodeProto | None) -> list[int]:
        for name in names:
            if name not in producers and name not in given and name not in outer:
                use = "the graph outputs" if reader is None else f"node {node_label(reader)!r} reads"
                raise Error(f"{use} {name!r}, but no node, input or initializer has that name; check its spelling")
        return sorted(producers[name] for name in names if name in producers)

    dependencies: dict[int, list[int]] = {}
    pending = sources([*(output.name for output in graph.output), *also], None)
    while pending:
        index = pending.pop()
        if index not in dependencies:
            dependencies[index] = sources(node_inputs(nodes[index]), nodes[index])
            pending += dependencies[index]
    return [nodes[index] for index in _postorder(nodes, dependencies)]


def _postorder(nodes: Sequence[onnx.NodeProto], dependencies: dict[int, list[int]]) -> list[int]:
    """A depth-first search on a stack of its own, since a chain of nodes can be longer than Python's."""
    done: dict[int, None] = {}
    for start in range(len(nodes)):
        if start in done or start not in dependencies:
            continue
        path = [(start, iter(dependencies[start]))]
        depths = {start: 0}
        while path:
            index, unvisited = path[-1]
            source = next(unvisited, None)
            if source is None:
                done[index] = None
                path.pop()
            elif source not in done:
                if source in depths:
                    raise _cycle_error([nodes[member] for member, _ in reversed(path[depths[source] :])])
                depths[source] = len(path)
                path.append((source, iter(dependencies[source])))
    return list(done)


def _cycle_error(cycle: Sequence[onnx.NodeProto]) -> Error:
    labels = [repr(node_label(node)) for node in cycle[:_CYCLE_NODES_SHOWN]]
    if len(cycle) > _CYCLE_NODES_SHOWN:
        labels.append("...")
    return Error(f"the graph has a cycle, {' -> '.join([*labels, labels[0]])}; write repetition with Loop or Scan")


def _producers(nodes: Sequence[onnx.NodeProto], given: Collection[str]) -> dict[str, int]:
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers or name in given:
                first = "an input or initializer" if name in given else f"node {node_label(nodes[producers[name]])!r}"
                raise Error(f"{name!r} is produced twice, by {first} and by node {node_label(node)!r}; rename one")
            producers[name] = index
    return producers


def _given_names(graph: onnx.GraphProto) -> set[str]:
    return {
        *(value.name for value in graph.input),
        *(tensor.name for tensor in graph.initializer),
        *(sparse.values.name for sparse in graph.sparse_initializer),
    }


def _captures(graph: onnx.GraphProto) -> list[str]:
    own = _given_names(graph).union(*(node.output for node in graph.node))
    read = [name for node in graph.node for name in node_inputs(node)] + [output.name for output in graph.output]
    return [name for name in read if name not in own]
