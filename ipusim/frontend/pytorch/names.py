"""Names inputs and outputs after the call, nodes after their modules, and other values after their nodes."""

import ast
from collections.abc import Collection, Iterator

import onnx_ir as ir
import torch

from ipusim.frontend.pytorch.calls import free_name
from ipusim.frontend.pytorch.sizes import Axes

# What the traced wrapper calls the user's module.
_ROOT = "module"
_SCOPES = "pkg.torch.onnx.name_scopes"
_BLOCKS = (torch.ops.higher_order.wrap_with_set_grad_enabled, torch.ops.higher_order.wrap_with_autocast)
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "GRU", "LSTM", "RNN")
_PLUMBING = {
    *("Cast", "CastLike", "Concat", "Constant", "ConstantOfShape", "Detach", "Expand", "Identity", "Reshape"),
    *("Shape", "Size", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
}


def own_name(path: str) -> str:
    """A name within the user's module, for one within the wrapper."""
    return "" if path == _ROOT else path.removeprefix(f"{_ROOT}.")


def keep_names_in_blocks(program: torch.export.ExportedProgram) -> None:
    """The exporter traces `no_grad` and `autocast` blocks again, and only an interpreter hands on their modules."""
    for owner in program.graph_module.modules():
        for node in owner.graph.nodes:
            if node.target in _BLOCKS:
                block = getattr(owner, next(each.target for each in node.all_input_nodes if each.op == "get_attr"))
                block.forward = torch.fx.Interpreter(block).run


def name_ends(graph: ir.Graph, inputs: list[str], outputs: list[str], axes: Axes) -> None:
    """Names the inputs, the outputs and their dimensions."""
    taken, shapes = set(graph.initializers), dict(zip(inputs, (each.shape for each in graph.inputs), strict=True))
    dimensions = {shapes[name][axis].value: each for name, own in axes.items() for axis, each in own.items()}
    for position, value in enumerate(list(graph.outputs)):
        if value.producer() is None or value in graph.outputs[:position]:  # It has another name.
            graph.append(copy := ir.node("Identity", [value], outputs=[ir.Value(type=value.type, shape=value.shape)]))
            graph.outputs[position] = copy.outputs[0]
    for name, value in zip((*inputs, *outputs), (*graph.inputs, *graph.outputs), strict=True):
        value.name = free_name(name, taken)
        taken.add(value.name)
        if value.shape is not None:
            value.shape = ir.Shape([s if isinstance(s, int) else dimensions.get(s.value) for s in value.shape])


def name_nodes(graph: ir.Graph, module: torch.nn.Module) -> None:
    """A module without children gives its name to its main node. Any other node is MODULE.Type."""
    modules = dict(module.named_modules(remove_duplicate=False))
    nodes = list(graph.all_nodes())
    paths = {node: _path(node, modules) for node in nodes}
    mains: dict[str, ir.Node] = {}
    for node in _likeliest_first(nodes):
        if (path := paths[node]) and next(modules[path].children(), None) is None:
            mains.setdefault(path, node)
    taken = set(modules)
    for node in nodes:
        path = paths[node]
        node.name = path if mains.get(path) is node else free_name(f"{path}.{node.op_type}".lstrip("."), taken)
        taken.add(node.name)
        # The exporter's notes hold stack traces, with the paths of the user's files.
        node.metadata_props.clear()


def name_values(graph: ir.Graph) -> None:
    """The outputs of a node are NODE:0, NODE:1 and so on. Their shapes go, being in the exporter's symbols."""
    kept = {*graph.inputs, *graph.outputs, *graph.initializers.values()}
    taken = {value.name for value in kept}
    for node in graph.all_nodes():
        for position, value in enumerate(node.outputs):
            if value not in kept and value.name:
                value.name = free_name(f"{node.name}:{position}", taken)
                value.shape = value.type = None
            value.metadata_props.clear()
    for value in kept:
        value.metadata_props.clear()


def _path(node: ir.Node, modules: Collection[str]) -> str:
    """Of the innermost module that was running."""
    *scopes, _ = ast.literal_eval(node.metadata_props.get(_SCOPES, "['']"))
    return next((path for path in map(own_name, reversed(scopes)) if path in modules), "")


def _likeliest_first(nodes: list[ir.Node]) -> Iterator[ir.Node]:
    """To be a module's main node: a product or a norm, else the first that computes, else the last of all."""
    yield from (node for node in nodes if node.op_type in _PRODUCTS or node.op_type.endswith("Normalization"))
    yield from (node for node in nodes if node.op_type not in _PLUMBING)
    yield from reversed(nodes)
