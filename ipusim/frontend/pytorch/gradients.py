"""Where a module's gradients are not those of its arithmetic. The exporter, which serves inference, drops all that."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

_REGION = torch.ops.higher_order.wrap_with_set_grad_enabled


class Obstacles(torch.overrides.TorchFunctionMode):
    """Watches a forward pass for what the graph cannot express. Such a module runs, but has no gradients here."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []
        self._detached: dict[int, torch.Tensor] = {}

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # It reads the branches of torch.cond, and would read this too.
            return function(*args, **kwargs)
        is_tracking = kwargs.get("use_input_stats") and kwargs.get("running_mean") is not None
        if function is torch.nn.functional.instance_norm and is_tracking:
            self.found.append("an InstanceNorm tracks running statistics, which the trace does not show")
        if kwargs.get("scale_grad_by_freq"):
            self.found.append("an embedding has scale_grad_by_freq")
        if function is torch.Tensor.register_hook:
            self.found.append("the module registers a hook on a tensor's gradient")
        if torch.is_inference_mode_enabled():
            self.found.append("a part of the module runs under torch.inference_mode; use torch.no_grad")
        if function is torch.Tensor.detach and args[0].requires_grad:
            detached = function(args[0])
            return self._detached.setdefault(id(detached), detached)
        if not args or not self._is_hidden(args[0]):
            return function(*args, **kwargs)
        version, result = args[0]._version, function(*args, **kwargs)
        if args[0]._version != version:
            self.found.append(f"{function.__name__} changes a tensor that takes a gradient, unseen by autograd")
        return result

    def _is_hidden(self, x: object) -> bool:
        """Whether it is part of the gradients' graph, and autograd would not record a change of it."""
        if not isinstance(x, torch.Tensor):
            return False
        return not torch.is_grad_enabled() if x.requires_grad else bool({id(x), id(x._base)} & self._detached.keys())

    def look_behind(self, outputs: Iterable[torch.Tensor]) -> None:
        """Only the forward half of an autograd.Function is traced."""
        pending, seen = [output.grad_fn for output in outputs], {None}
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += (earlier for earlier, _ in node.next_functions)
                function = getattr(node, "_forward_cls", None)
                if function and not function.__module__.startswith("torch._higher_order_ops"):  # Such as torch.cond.
                    self.found.append(f"the autograd.Function {function.__name__} has a backward of its own")


def detach_no_grad_results(program: torch.export.ExportedProgram) -> None:
    """The exporter is about to dissolve the `torch.no_grad` blocks, but it keeps `detach`."""
    for module in program.graph_module.modules():
        graph = module.graph
        regions = [node for node in graph.nodes if node.target is _REGION and not node.args[0]]
        for result in [each for region in regions for each in region.users if each.target is operator.getitem]:
            if isinstance(value := result.meta.get("val"), torch.Tensor) and value.is_floating_point():
                readers = list(result.users)
                with graph.inserting_after(result):
                    detached = graph.call_function(torch.ops.aten.detach.default, (result,))
                detached.meta.update(result.meta)
                for reader in readers:
                    reader.replace_input_with(result, detached)
                program.graph_signature.replace_all_uses(result.name, detached.name)
        module.recompile()
