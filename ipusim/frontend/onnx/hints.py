"""What `from_torch` knows of a module and ONNX has no field for. It lies in the model's metadata, so files keep it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field

import onnx

from ipusim.dtypes import Shape
from ipusim.errors import Error
from ipusim.frontend.inputs import Input, symbol_sizes
from ipusim.support.listing import listed

_KEY = "ipusim.hints"


@dataclass(frozen=True)
class Hints:
    #: The example's size along each symbolic dimension.
    sizes: Mapping[str, int] = field(default_factory=dict)
    #: The least and the most that a dimension may be. Beyond them, the module would have been traced otherwise.
    least: Mapping[str, int] = field(default_factory=dict)
    most: Mapping[str, int] = field(default_factory=dict)
    #: The initializers that take gradients. None if the model does not say.
    parameters: Sequence[str] | None = None
    #: The initializers that the forward pass changes, each with the value that replaces it.
    updates: Mapping[str, str] = field(default_factory=dict)
    #: Why the graph's gradients are not the module's, if they are not.
    no_gradients: str = ""
    #: Why the batch is not symbolic, if that was tried.
    why_fixed: str = ""

    def write(self, proto: onnx.ModelProto) -> None:
        proto.metadata_props.add(key=_KEY, value=json.dumps(asdict(self)))

    def check_sizes(self, inputs: Mapping[str, Input], shapes: Mapping[str, Shape]) -> None:
        for dimension, size in symbol_sizes(inputs, shapes).items():
            least, most = self.least.get(dimension, 0), self.most.get(dimension, size)
            if not least <= size <= most:
                bound = f"at least {least}" if size < least else f"at most {most}"
                raise Error(
                    f"the dimension {dimension} is {size}, but the module was traced for {bound}, and may work "
                    "otherwise beyond that; give from_torch an example of this size"
                )

    def notes_on_a_run(self) -> Iterator[str]:
        if self.why_fixed:
            yield (
                f"The inputs have the example's shapes, since a symbolic batch failed: {self.why_fixed}. "
                "If the batch is along other axes, name them with dynamic_axes."
            )
        if self.updates:
            names = listed(self.updates, 1)
            yield (
                f"The module's forward pass changes its buffers ({names}), as it does in training mode. "
                "Only training keeps those changes; each run starts from the values that the module had."
            )

    def check_gradients(self) -> None:
        if self.no_gradients:
            raise Error(f"the model runs, but its gradients would not be PyTorch's: {self.no_gradients}")


def hints_of(proto: onnx.ModelProto) -> Hints:
    text = next((entry.value for entry in proto.metadata_props if entry.key == _KEY), "{}")
    try:
        hints = Hints(**json.loads(text))
        sizes = [*hints.sizes.values(), *hints.least.values(), *hints.most.values()]
        names = [*(hints.parameters or ()), *hints.updates.values(), hints.no_gradients, hints.why_fixed]
        if all(type(size) is int and size >= 0 for size in sizes) and all(isinstance(name, str) for name in names):
            return hints
    except (AttributeError, RecursionError, TypeError, ValueError):
        pass
    raise Error(f"the model's metadata {_KEY} is damaged, or from a newer ipusim; convert the module again")
