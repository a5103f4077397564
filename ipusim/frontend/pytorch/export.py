"""From a module to an ONNX model: the trace, its translation, and what the model keeps of the module."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir
import torch

from ipusim.errors import Error
from ipusim.frontend.pytorch.calls import Call
from ipusim.frontend.pytorch.failures import exporting
from ipusim.frontend.pytorch.names import name_ends, name_nodes, name_values, own_name
from ipusim.frontend.pytorch.sizes import Axes, batch_axes, checked_axes, size_hints
from ipusim.frontend.pytorch.trace import Trace
from ipusim.frontend.pytorch.translations import OPSET, TRANSLATIONS, finish_translations
from ipusim.frontend.pytorch.weights import check_module, first_names, leave_out_meta_values, name_weights

# Tracing changes PyTorch's global state.
_exporting = threading.RLock()


def converted(module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any], axes: Axes | None) -> onnx.ModelProto:
    with _exporting:
        check_module(module)
        call, cause = Call(module, args, kwargs), ""
        if axes is None and (batch := batch_axes(module, call.inputs)):
            try:
                return _converted(module, call, batch)
            except Error as error:  # If the batch was not the cause, the error comes again.
                cause = str(error).partition("\n")[0]
        return _converted(module, call, checked_axes({} if axes is None else axes, call.inputs), cause)


def _converted(module: torch.nn.Module, call: Call, axes: Axes, why_fixed: str = "") -> onnx.ModelProto:
    with exporting(module), torch.inference_mode(False), torch.enable_grad():
        trace = Trace(module, call, axes)
        # The optimiser would fold norms into weights, merge equal weights, and read those on the meta device.
        exported = torch.onnx.export(
            trace.program, opset_version=OPSET, custom_translation_table=TRANSLATIONS, optimize=False, verbose=False
        )
        hints = size_hints(exported.exported_program, call.inputs, axes, trace.conditions)
    graph, signature, firsts = exported.model.graph, exported.exported_program.graph_signature, first_names(module)
    changed = trace.assigned | {firsts[own_name(name)] for name in signature.buffers_to_mutate.values()}
    lasts = zip(trace.buffers, graph.outputs[len(trace.outputs) :], strict=True)
    updates = {name: value for name, value in lasts if name in changed}
    for _ in trace.buffers:  # The nodes that give the new values stay.
        graph.outputs.pop()
    overwritten = map(own_name, signature.parameters_to_mutate.values())
    obstacles = [*(f"the forward pass changes the parameter {name}" for name in overwritten), *trace.obstacles.found]

    finish_translations(exported.model)
    name_weights(graph, module, updates.keys())
    name_ends(graph, list(call.inputs), trace.outputs, axes)
    name_nodes(graph, module)
    name_values(graph)
    leave_out_meta_values(graph)
    graph.name = type(module).__name__
    graph.metadata_props.clear()

    proto: onnx.ModelProto = ir.to_proto(exported.model)
    replace(
        hints,
        parameters=[name for name, each in module.named_parameters() if each.requires_grad],
        updates={name: value.name for name, value in updates.items()},
        no_gradients=next(iter(obstacles), ""),
        why_fixed=why_fixed,
    ).write(proto)
    return proto
