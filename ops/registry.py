"""The table of ONNX operators, and what a lowering is told about its node."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from onnx import TensorProto, helper

from ipusim.dtypes import Array, DType, element_type
from ipusim.errors import Error
from ipusim.ir.builder import Builder
from ipusim.ir.tensor import Tensor
from ipusim.ops.expansion import Expansion
from ipusim.ops.notes import Notes


@dataclass(frozen=True)
class TensorSequence:
    """An ONNX sequence. Its length and its tensors' shapes are fixed when the model compiles."""

    items: tuple[Tensor, ...]


@dataclass(frozen=True)
class NoValue:
    """An ONNX optional that is empty. One that is not is just its value."""


Value = Tensor | TensorSequence | NoValue


class Subgraph(Protocol):
    """A graph attribute. Calling it appends its work to the program."""

    inputs: int
    outputs: int

    def __call__(self, *inputs: Value) -> list[Value]: ...


#: Takes a `Node` and the node's inputs, with None for those left out, and returns its outputs.
Lowering = Callable[..., Value | Sequence[Value | None]]
F = TypeVar("F", bound=Lowering)

#: Older nodes reach a lowering through the adapters in `ops/onnx/legacy.py`.
OLDEST_OPSET = 7
#: Why some of ONNX's operators have no lowering.
REFUSALS = {
    **dict.fromkeys(("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit"), "tiles hold no strings"),
    "ImageDecoder": "decoding an image is work for the host",
}
#: Why whole domains have none.
REFUSED_DOMAINS = dict.fromkeys(
    ("com.microsoft.nchwc", "com.ms.internal.nhwc"),
    "onnxruntime laid the model out for one processor; optimise the original with ORT_ENABLE_EXTENDED, not _ALL",
)
_MAX_LIST = 1 << 16


@dataclass(frozen=True)
class Operator:
    lower: Lowering
    #: The oldest opset whose meaning the lowering knows.
    since: int
    #: A restriction, for the list of operators.
    note: str = ""


#: By domain ("" is ONNX's own) and type.
OPERATORS: dict[tuple[str, str], Operator] = {}


def operator(*types: str, domain: str = "", since: int = OLDEST_OPSET, note: str = "") -> Callable[[F], F]:
    """Registers a lowering for these ONNX operators."""

    def register(lower: F) -> F:
        OPERATORS.update({(domain, op_type): Operator(lower, since, note) for op_type in types})
        return lower

    return register


def onnx_type(number: int) -> DType:
    """The element type that ONNX numbers so, if tiles can hold it."""
    if number == TensorProto.UNDEFINED or number not in TensorProto.DataType.values():
        raise Error(f"{number} is not one of ONNX's element types")
    return element_type(helper.tensor_dtype_to_np_dtype(number))


@dataclass(frozen=True)
class Node:
    """An ONNX node. `node["axis"]` is an attribute, or the specification's default for it.

    Strings are decoded, tensors are constants of the graph, and graphs are `Subgraph`s.
    """

    graph: Builder
    type: str
    opset: int
    attributes: Mapping[str, Any]
    #: How many outputs the node has, counting those left out before the last.
    outputs: int
    #: Whether a backward pass will follow.
    is_differentiated: bool = False
    #: Shared by all the nodes of a model.
    expansion: Expansion = field(default_factory=Expansion)
    #: Gives the values that decide shapes, if the graph cannot.
    read: Callable[[Tensor], Array] | None = None
    #: Shared by all the nodes of a model.
    notes: Notes = field(default_factory=Notes)

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise Error(f"the attribute {name} is missing")
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def note(self, what: str) -> None:
        """Tells the profile of something that the specification does not allow, but that has only one meaning."""
        self.notes.add("Nodes outside the specification run by their plain meaning", f"{self.type} with {what}")

    def note_training_mode(self) -> None:
        if not self.is_differentiated:
            kind = "Nodes in training mode give results that are random or depend on the batch, unlike inference"
            self.notes.add(kind, self.type)

    def choice(self, name: str, *allowed: str, synonyms: Mapping[str, str] | None = None) -> str:
        """A string attribute that must be one of these, or another opset's word for one. The first is the default."""
        value: str = self.get(name, allowed[0])
        if synonyms and value in synonyms:
            self.note(f"the {name} {value}, taken as {synonyms[value]}")
            value = synonyms[value]
        if value not in allowed:
            raise Error(f"{name} is {value!r}, but must be one of {', '.join(allowed)}")
        return value

    def value(self, tensor: Tensor, most: int | None = None) -> Array:
        """The value of an input that decides a shape. If it depends on data, an estimate may take it to be `most`."""
        if tensor.size > _MAX_LIST:
            raise Error(f"an input that decides a shape has {tensor.size:,} elements; the limit is {_MAX_LIST:,}")
        return self.read(tensor) if self.read else self.graph.read_size(tensor, most)

    def count(self, tensor: Tensor, most: int) -> int:
        """A number of elements that the tiles have counted."""
        return int(self.read(tensor) if self.read else self.graph.read_size(tensor, most, is_data=True))

    def ints(self, name: str, tensor: Tensor | None) -> list[int] | None:
        """A list that older opsets give as an attribute and newer ones as an input. None if it is neither."""
        values = self.get(name) if tensor is None else self.value(tensor).reshape(-1)
        return None if values is None else [int(value) for value in values]

    def required_ints(self, name: str, tensor: Tensor | None) -> list[int]:
        values = self.ints(name, tensor)
        if values is None:
            raise Error(f"{name} is missing")
        return values
