"""Traces one call of a module, notes what the trace does not show, and leaves the module as it was."""

import contextlib
import copy
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.fx.experimental._config as shape_settings

from ipusim.errors import Error
from ipusim.frontend.pytorch.calls import Call, named_outputs
from ipusim.frontend.pytorch.gradients import Obstacles, detach_no_grad_results
from ipusim.frontend.pytorch.names import keep_names_in_blocks
from ipusim.frontend.pytorch.sizes import TRACED_SIZE, Axes, Conditions
from ipusim.frontend.pytorch.substitutes import Substitutes
from ipusim.frontend.pytorch.weights import named_tensors

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)


class Trace:
    """The outputs of `program` are the module's, and then the last value of each of its buffers.

    The exporter would drop the update of a buffer that is no output.
    """

    def __init__(self, module: torch.nn.Module, call: Call, axes: Axes) -> None:
        self._call = call
        self.conditions, self.obstacles = Conditions(), Obstacles()
        self.outputs: list[str] = []
        self.buffers = [name for name, _ in module.named_buffers()]
        #: The buffers that the module assigns anew. PyTorch reports only those that it changes in place.
        self.assigned: set[str] = set()
        tensors = tuple(_stand_ins(module, call, axes))
        dynamic = tuple(dict.fromkeys(axes.get(name, ()), torch.export.Dim.AUTO) for name in call.inputs)
        # Without the setting, the trace takes symbolic sizes to be at least 2 and does not say where it did so.
        with _restoring(module), shape_settings.patch(backed_size_oblivious=True):
            wrapper = _Wrapper(module, self)
            self.program = torch.export.export(wrapper, tensors, dynamic_shapes=(dynamic,) if axes else None)
        # With these, the exporter would trace its own checks of the inputs, and so narrow the sizes for no reason.
        self.program.example_inputs = None
        detach_no_grad_results(self.program)
        keep_names_in_blocks(self.program)

    def forward(self, module: torch.nn.Module, tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        args, kwargs = self._call.arguments(iter(tensors))
        before = {name: module.get_buffer(name) for name in self.buffers}
        with self.conditions.watching(), self.obstacles, Substitutes():
            outputs = named_outputs(module(*args, **kwargs))
        if not outputs:
            raise Error(f"{type(module).__name__}.forward returns no tensor, so there is nothing to compute")
        self.obstacles.look_behind(outputs.values())
        self.outputs = list(outputs)
        return *outputs.values(), *(self._last(name, old, module.get_buffer(name)) for name, old in before.items())

    def _last(self, name: str, old: torch.Tensor, new: torch.Tensor | None) -> torch.Tensor:
        if new is old:
            return old
        if new is None or (str(new.shape), new.dtype) != (str(old.shape), old.dtype):  # == would fix symbolic sizes.
            self.obstacles.found.append(f"the forward pass gives the buffer {name} another shape or type")
            return old
        self.assigned.add(name)
        return new


class _Wrapper(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, trace: Trace) -> None:
        super().__init__()
        self.module, self.trace = module, trace

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.trace.forward(self.module, tensors)


def _stand_ins(module: torch.nn.Module, call: Call, axes: Axes) -> Iterator[torch.Tensor]:
    """New tensors for the inputs, since two that are one object would be traced as one."""
    weight = next(iter(named_tensors(module).values()), None)
    for name, example in call.inputs.items():
        own = axes.get(name, {})
        shape = [max(size, TRACED_SIZE) if axis in own else size for axis, size in enumerate(example.shape)]
        yield torch.empty(shape, dtype=example.dtype, device=(example if weight is None else weight).device)


@contextlib.contextmanager
def _restoring(module: torch.nn.Module) -> Iterator[None]:
    """A forward pass that keeps results, as in `self.attention = ...`, would leave tensors without values there."""
    attributes = [vars(each) for each in module.modules()]
    held = (value for each in attributes for value in each.values() if type(value) in _CONTAINERS)
    saved: list[tuple[Any, Any]] = [(container, copy.copy(container)) for container in (*attributes, *held)]
    try:
        yield
    finally:
        for container, contents in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
