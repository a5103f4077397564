"""A module's parameters and buffers, on their way into a model and back."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir
import torch

from ipusim.dtypes import Array, is_float, is_foreign
from ipusim.errors import Error
from ipusim.frontend.onnx.external import META_DEVICE
from ipusim.frontend.pytorch.names import own_name
from ipusim.support.torch_values import untensored


def named_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A tied one is there under each of its names, in the order of the module's `state_dict`."""
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def first_names(module: torch.nn.Module) -> dict[str, str]:
    """For each name of a tensor, the one by which `named_parameters` knows it."""
    firsts: dict[int, str] = {}
    return {name: firsts.setdefault(id(tensor), name) for name, tensor in named_tensors(module).items()}


def check_module(module: torch.nn.Module) -> None:
    for each in module.modules():
        if isinstance(each, torch.jit.ScriptModule):
            raise Error(f"PyTorch cannot export TorchScript; give the {each.original_name} that it was made from")
    for name, tensor in named_tensors(module).items():
        if torch.nn.parameter.is_lazy(tensor):
            raise Error(f"{name} belongs to a lazy module and has no shape yet; call the module once first")


def name_weights(graph: ir.Graph, module: torch.nn.Module, updated: Iterable[str]) -> None:
    """As in the module's `state_dict`. A tied weight is there once, and so is a buffer that is only written."""
    firsts, values = first_names(module), list(graph.initializers.values())
    graph.initializers.clear()
    for value in values:
        name = firsts.get(own_name(value.name), own_name(value.name))
        if name in graph.initializers:
            value.replace_all_uses_with(graph.initializers[name], replace_graph_outputs=True)
        else:
            value.name = value.const_value.name = name
            graph.initializers[name] = value
    for name in updated:
        if name not in graph.initializers:
            tensor = ir.tensor(module.get_buffer(name), name=name)
            graph.initializers[name] = ir.val(name, const_value=tensor)


def leave_out_meta_values(graph: ir.Graph) -> None:
    """They become external data that is nowhere, which an estimate does without."""
    for name, value in graph.initializers.items():
        tensor = value.const_value
        if isinstance(tensor.raw, torch.Tensor) and tensor.raw.is_meta:
            value.const_value = ir.ExternalTensor(META_DEVICE, None, None, tensor.dtype, shape=tensor.shape, name=name)


def load_weights(module: torch.nn.Module, weights: Mapping[str, Array]) -> None:
    if not isinstance(weights, Mapping):
        raise Error(f"the weights are a mapping, as from session.weights(), not a {type(weights).__name__}")
    tensors, arrays = named_tensors(module), {name: np.asarray(untensored(array)) for name, array in weights.items()}
    for name, array in arrays.items():
        if name not in tensors:
            raise Error(f"the module has no parameter or buffer called {name}")
        if tensors[name].is_meta:
            raise Error(f"{name} is on the meta device, where it cannot hold values; call module.to_empty first")
        if array.shape != _real(tensors[name]).shape or not (is_float(array.dtype) or array.dtype.kind in "biu"):
            own = f"{tensors[name].dtype}{list(tensors[name].shape)}"
            raise Error(f"{name} is {own} in the module, but {array.dtype}{list(array.shape)} among the weights")
    with torch.no_grad():
        for name, array in arrays.items():
            # PyTorch does not read NumPy's bfloat16 and FP8, and float32 holds them exactly.
            readable = array.astype(np.float32 if is_foreign(array.dtype) else array.dtype)
            _real(tensors[name]).copy_(torch.from_numpy(readable))


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """The exporter stores a complex number as a last axis of two."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
