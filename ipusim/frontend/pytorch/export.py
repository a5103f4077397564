"""From a module to an ONNX model: the trace, the translation, and what the model keeps of the module."""

import contextlib
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir
import torch
import torch.fx.experimental._config as shape_settings

from ipusim.errors import Error
from ipusim.frontend.pytorch.calls import Call, free_name, named_outputs
from ipusim.frontend.pytorch.failures import exporting
from ipusim.frontend.pytorch.gradients import Obstacles, detach_no_grad_results
from ipusim.frontend.pytorch.names import keep_names_in_blocks, name_nodes, name_values, own_name
from ipusim.frontend.pytorch.sizes import TRACED_SIZE, Axes, Conditions, batch_axes, checked_axes, size_hints
from ipusim.frontend.pytorch.translations import OPSET, TRANSLATIONS, finish_translations
from ipusim.frontend.pytorch.weights import check_weights, first_names, leave_out_meta_values, named_tensors

# Tracing changes PyTorch's global state.
_exporting = threading.RLock()


class _Wrapper(torch.nn.Module):
    """Takes and gives flat tensors. The buffers follow the outputs, or the exporter would drop their updates."""

    def __init__(self, module: torch.nn.Module, call: Call) -> None:
        super().__init__()
        self.module, self.call = module, call
        self.conditions, self.obstacles = Conditions(), Obstacles()
        # The exporter undoes what a forward pass does to a module's attributes, but not to a closure's list.
        names: list[str] = []
        self.note_outputs, self.output_names = names.extend, names.copy

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = self.call.arguments(iter(tensors))
        with self.conditions.watching(), self.obstacles:
            outputs = named_outputs(self.module(*args, **kwargs))
        if not outputs:
            raise Error(f"{type(self.module).__name__}.forward returns no tensor, so there is nothing to compute")
        self.obstacles.look_behind(outputs.values())
        self.note_outputs(outputs)
        return *outputs.values(), *self.module.buffers()


def converted(module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any], axes: Axes | None) -> onnx.ModelProto:
    check_weights(module)
    call = Call(module, args, kwargs)
    if axes is not None:
        return _converted(module, call, checked_axes(axes, call.inputs))
    if batch := batch_axes(call.inputs):
        with contextlib.suppress(Error):  # If the batch was not the cause, the error comes again.
            return _converted(module, call, batch)
    return _converted(module, call, {})


def _converted(module: torch.nn.Module, call: Call, axes: Axes) -> onnx.ModelProto:
    wrapper = _Wrapper(module, call)
    with _exporting, exporting(module), torch.inference_mode(False), torch.enable_grad():
        program = _traced(wrapper, axes)
        detach_no_grad_results(program)
        keep_names_in_blocks(program)
        # The optimiser would fold norms into weights, merge equal weights, and read those on the meta device.
        exported = torch.onnx.export(
            program, opset_version=OPSET, custom_translation_table=TRANSLATIONS, optimize=False, verbose=False
        )
        hints = size_hints(exported.exported_program, call.inputs, axes, wrapper.conditions)
    model, changed = exported.model, exported.exported_program.graph_signature.buffers_to_mutate.values()
    updates = _take_updates(model.graph, module, {own_name(name) for name in changed})
    finish_translations(model)
    _name_weights(model.graph, module)
    _name_ends(model.graph, call, axes, wrapper.output_names())
    name_nodes(model.graph, module)
    name_values(model.graph, {*model.graph.inputs, *model.graph.outputs, *model.graph.initializers.values()})
    leave_out_meta_values(model.graph)
    model.graph.name = type(module).__name__
    model.graph.metadata_props.clear()

    weights = model.graph.initializers
    proto: onnx.ModelProto = ir.to_proto(model)
    replace(
        hints,
        parameters=[name for name, each in module.named_parameters() if each.requires_grad and name in weights],
        updates={name: value.name for name, value in updates.items()},
        no_gradients=next(iter(wrapper.obstacles.found), ""),
    ).write(proto)
    return proto


def _traced(wrapper: _Wrapper, axes: Axes) -> torch.export.ExportedProgram:
    """The inputs are new tensors, since two that are one object would be traced as one."""
    weight = next(iter(named_tensors(wrapper.module).values()), None)
    tensors, dynamic = [], []
    for name, example in wrapper.call.inputs.items():
        own = axes.get(name, {})
        shape = [max(size, TRACED_SIZE) if axis in own else size for axis, size in enumerate(example.shape)]
        device = weight.device if weight is not None and (weight.is_meta or example.is_meta) else example.device
        tensors.append(torch.empty(shape, dtype=example.dtype, device=device))
        dynamic.append(dict.fromkeys(own, torch.export.Dim.AUTO))
    # Without this setting, the trace takes symbolic sizes to be at least 2 and does not say where it did so.
    with shape_settings.patch(backed_size_oblivious=True):
        return torch.export.export(wrapper, tuple(tensors), dynamic_shapes=(tuple(dynamic),) if axes else None)


def _take_updates(graph: ir.Graph, module: torch.nn.Module, changed: set[str]) -> dict[str, ir.Value]:
    """Takes the buffers out of the outputs. The nodes that give the new values of the changed ones stay."""
    names, firsts = [name for name, _ in module.named_buffers()], first_names(module)
    values = dict(zip(reversed(names), (graph.outputs.pop() for _ in names), strict=True))
    return {firsts[name]: values[firsts[name]] for name in sorted(changed)}


def _name_weights(graph: ir.Graph, module: torch.nn.Module) -> None:
    """As in the module's `state_dict`. A tied weight is there once."""
    firsts, values = first_names(module), list(graph.initializers.values())
    graph.initializers.clear()
    for value in values:
        name = firsts.get(own_name(value.name), own_name(value.name))
        if name in graph.initializers:
            value.replace_all_uses_with(graph.initializers[name], replace_graph_outputs=True)
        else:
            value.name = value.const_value.name = name
            graph.initializers[name] = value


def _name_ends(graph: ir.Graph, call: Call, axes: Axes, output_names: list[str]) -> None:
    """Names the inputs, the outputs and their dimensions."""
    taken, dimensions = set(graph.initializers), {}
    for name, value in zip(call.inputs, graph.inputs, strict=True):
        dimensions |= {value.shape[axis].value: dimension for axis, dimension in axes.get(name, {}).items()}
        value.name = free_name(name, taken)
        taken.add(value.name)
    for position, name in enumerate(output_names):
        value = graph.outputs[position]
        if value.producer() is None or value in graph.outputs[:position]:  # It has a name already.
            graph.append(copy := ir.node("Identity", [value], outputs=[ir.Value(type=value.type, shape=value.shape)]))
            graph.outputs[position] = value = copy.outputs[0]
        value.name = free_name(name, taken)
        taken.add(value.name)
    ends = {*graph.inputs, *graph.outputs}
    for value in (*graph.inputs, *(each for node in graph.all_nodes() for each in node.outputs)):
        if value in ends and value.shape is not None:
            value.shape = ir.Shape(
                [size if isinstance(size, int) else dimensions.get(size.value) for size in value.shape]
            )
        else:
            value.shape = value.type = None
