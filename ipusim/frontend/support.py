"""Finds out, before any work, whether every operator of a model can be lowered."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import onnx

from ipusim.errors import Error
from ipusim.frontend.order import node_label
from ipusim.frontend.schemas import find_schema
from ipusim.ops.registry import OLDEST_OPSET, OPERATORS


def domain_of(holder: onnx.NodeProto | onnx.OperatorSetIdProto | onnx.FunctionProto) -> str:
    return "" if holder.domain == "ai.onnx" else holder.domain


def opsets_of(holder: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(opset): opset.version for opset in holder.opset_import}


def check_supported(nodes: Iterable[onnx.NodeProto], opsets: Mapping[str, int]) -> None:
    """Raises one error that lists every operator that cannot be lowered."""
    refused = defaultdict(list)
    for node in nodes:
        if (reason := _refusal(node, opsets)) is not None:
            refused[".".join(filter(None, (domain_of(node), node.op_type))) + reason].append(node_label(node))
    if refused:
        lines = [f"  {kind}: {_examples(labels)}" for kind, labels in sorted(refused.items())]
        raise Error("\n".join(["the model has operators that ipusim does not support:", *lines]))


def _examples(labels: list[str]) -> str:
    return f"node {labels[0]}" + (f" and {len(labels) - 1} more" if len(labels) > 1 else "")


def _refusal(node: onnx.NodeProto, opsets: Mapping[str, int]) -> str | None:
    domain = domain_of(node)
    operator = OPERATORS.get((domain, node.op_type))
    if operator is None:
        return ""
    if domain:
        return None
    opset = opsets.get(domain, 0)
    schema, oldest = (find_schema(domain, node.op_type, version) for version in (opset, max(opset, operator.since)))
    if schema is None or oldest is None:
        return f" (not in opset {opset})"
    if schema.since_version != oldest.since_version:
        return f" (at opset {opset}; convert the model to opset {OLDEST_OPSET} or later)"
    return None
