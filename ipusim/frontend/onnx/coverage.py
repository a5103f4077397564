"""Finds out, before any work, whether every operator of a model can be lowered."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import onnx

from ipusim.errors import Error
from ipusim.frontend.onnx.order import node_label
from ipusim.frontend.onnx.schemas import has_body
from ipusim.frontend.onnx.versions import is_understood, nearest_schema
from ipusim.ops.registry import OPERATORS, REFUSALS, REFUSED_DOMAINS
from ipusim.support.listing import listed

#: A domain, a name and an overload.
FunctionKey = tuple[str, str, str]


def domain_of(holder: onnx.NodeProto | onnx.OperatorSetIdProto | onnx.FunctionProto) -> str:
    return "" if holder.domain == "ai.onnx" else holder.domain


def opsets_of(holder: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    """Files from before IR version 3 declare none, and mean opset 1."""
    if isinstance(holder, onnx.ModelProto) and holder.ir_version in (1, 2) and not holder.opset_import:
        return {"": 1}
    return {domain_of(opset): opset.version for opset in holder.opset_import}


def local_functions(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(domain_of(function), function.name, function.overload): function for function in model.functions}


def function_key(node: onnx.NodeProto) -> FunctionKey:
    return domain_of(node), node.op_type, node.overload


def check_supported(model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """Raises one error that lists every operator that cannot be lowered, in subgraphs and functions too."""
    uncalled, local = local_functions(model), local_functions(model).keys()
    pending = [(nodes, opsets_of(model))]
    refused = defaultdict(list)
    while pending:
        members, opsets = pending.pop()
        for node in members:
            pending += [(each.g.node, opsets) for each in node.attribute if each.HasField("g")]
            if function := uncalled.pop(function_key(node), None):
                pending.append((function.node, opsets | opsets_of(function)))
            elif function_key(node) not in local and (reason := _refusal(node, opsets)) is not None:
                refused[".".join(filter(None, (domain_of(node), node.op_type))) + reason].append(node_label(node))
    if refused:
        lines = [f"  {kind}: node {listed(labels, 1)}" for kind, labels in sorted(refused.items())]
        raise Error("\n".join(["the model has operators that ipusim does not support:", *lines]))


def _refusal(node: onnx.NodeProto, opsets: Mapping[str, int]) -> str | None:
    domain = domain_of(node)
    operator, opset = OPERATORS.get((domain, node.op_type)), opsets.get(domain, 0)
    schema = nearest_schema(domain, node.op_type, opset)
    if operator is None:
        reason = REFUSED_DOMAINS.get(domain) if domain else REFUSALS.get(node.op_type)
        return None if has_body(schema) else f" ({reason})" if reason else ""
    if domain:
        return None
    if schema is None:  # a user's operator in ONNX's own domain, or one that meant something else before its opset
        return f" (not in opset {opset})" if onnx.defs.has(node.op_type) else None
    return (
        None if is_understood(schema) else f" (at opset {opset}; convert the model to opset {operator.since} or later)"
    )
