"""The option `gradients`: a backward pass whose results are further outputs."""

from collections.abc import Mapping, Sequence

from ipusim.dtypes import is_float
from ipusim.errors import Error
from ipusim.ir.builder import Builder
from ipusim.ir.tensor import Tensor
from ipusim.ops.autodiff.backward import gradients_from
from ipusim.ops.primitives.assign import total_over_parts
from ipusim.ops.primitives.map import cast, map


def output_gradients(graph: Builder, tensors: Mapping[str, Tensor], names: Sequence[str]) -> None:
    """Gives each float output y the input y.grad, and each of `names` the output NAME.grad."""
    for name in names:
        if name not in tensors:
            raise Error(f"there is no input or weight called {name} to take the gradient for")
        if not is_float(tensors[name].dtype):
            raise Error(f"{name} is {tensors[name].dtype}, and only floats have gradients")
    parts, seeds = graph.deployment.parts, []
    for name, y in graph.outputs.items():
        if is_float(y.dtype) and name not in graph.options["state"]:
            seed = graph.batch_input(f"{name}.grad", y.shape, y.dtype, graph.cuts.get(name), default=1)
            if parts > 1 and name not in graph.cuts:  # Each part computes all of it, and the parts' gradients add up.
                with graph.in_pass("backward"), graph.scope_for(name, "grad", "GradSum"):
                    seed = map(lambda seed: seed / parts, seed)
            seeds.append((Tensor(graph, y), seed))
    found = dict(zip(names, gradients_from(seeds, [tensors[name] for name in names]), strict=True))
    cuts = {name: cut for name in names if name in graph.inputs and (cut := graph.inputs[name].cut)}
    graph.cuts |= {f"{name}.grad": cut for name, cut in cuts.items()}
    shared = [name for name in names if parts > 1 and name not in cuts]
    for name in shared:
        with graph.in_pass("backward"), graph.scope_for(name, "accumulate", "Accumulate"):
            found[name] = total_over_parts(found[name])
    for name in shared:
        with graph.in_pass("backward"), graph.scope_for(name, "grad", "GradSum"):
            found[name] = cast(found[name], tensors[name].dtype)
    for name, gradient in found.items():
        graph.output(f"{name}.grad", gradient)
