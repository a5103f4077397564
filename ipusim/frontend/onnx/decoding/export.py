"""What the inputs and outputs of an exported decoder mean, and the lowering of its nodes for one step."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx

from ipusim.dtypes import DType, Shape, is_float
from ipusim.errors import Error
from ipusim.frontend.onnx.lower import Frame, Lowering
from ipusim.frontend.onnx.model import OnnxModel
from ipusim.frontend.onnx.order import node_inputs
from ipusim.frontend.steps import last_tokens
from ipusim.ir.tensor import Tensor
from ipusim.ops.primitives.map import cast

IDS, MASK, POSITION_IDS, _BRANCH, _LOGITS = "input_ids", "attention_mask", "position_ids", "use_cache_branch", "logits"
GROUPED = "GroupQueryAttention"
_PAST = re.compile(r"past_key_values\.(\d+\.(?:key|value))")
_AGAIN = "export it with a cache, as Optimum's task text-generation-with-past does"


class Feeds(NamedTuple):
    """Tokens and positions are [row, token], and the mask is [row, key]. Each past has room for so many tokens."""

    tokens: Tensor
    positions: Tensor
    mask: Tensor
    room: int
    #: Makes the input of this name, shape and type.
    past: Callable[[str, Shape, DType], Tensor]
    #: For each row, which token's logits are wanted.
    last: Tensor


class Results(NamedTuple):
    #: [row, vocabulary]
    logits: Tensor
    #: Each past, with its present.
    caches: dict[str, tuple[Tensor, Tensor]]


class Export:
    def __init__(self, model: OnnxModel) -> None:
        self.model, self.name = model, model.model.name
        self._inputs = {name: spec for name, spec in model.inputs.items() if not spec.optional}
        self._presents = {name: f"present.{found[1]}" for name in self._inputs if (found := _PAST.fullmatch(name))}
        #: Whether each past is one buffer with its present. Otherwise the model appends to its pasts.
        self.shares_buffers = any(node.op_type == GROUPED for node in model.nodes)
        self.has_positions = POSITION_IDS in self._inputs
        self._check()
        size = (self._inputs[IDS].shape or ("rows",))[0]
        #: The rows that the export is fixed to, if it is.
        self.rows = size if isinstance(size, int) else None

    def _check(self) -> None:
        inputs, name = self._inputs, self.name
        if not self._presents:
            raise Error(f"{name} has no input like past_key_values.0.key, so it is no decoder with a cache; {_AGAIN}")
        for each in sorted(inputs.keys() - {IDS, MASK, POSITION_IDS, _BRANCH, *self._presents}):
            raise Error(f"{name} has the input {each}, for which generation has no value")
        for each in (each for each in (IDS, MASK) if each not in inputs):
            raise Error(f"{name} lacks the input {each}; {_AGAIN}")
        for each in (each for each in (_LOGITS, *self._presents.values()) if each not in self.model.outputs):
            raise Error(f"{name} lacks the output {each}; {_AGAIN}")
        for each in (each for each in (IDS, MASK, POSITION_IDS) if each in inputs):
            shape = inputs[each].shape or ("rows", "tokens")
            if len(shape) != 2 or isinstance(shape[1], int):
                raise Error(f"the input {each} of {name} is {inputs[each]}, but must be [batch, any number of tokens]")
        for each in self._presents:
            shape = inputs[each].shape or ()
            if (
                len(shape) != 4
                or not is_float(inputs[each].dtype)
                or (isinstance(shape[2], int) and not self.shares_buffers)
            ):
                wanted = "floats of [batch, heads, any number of tokens, size]"
                raise Error(f"the input {each} of {name} is {inputs[each]}, but must be {wanted}")

    def lower(self, lowering: Lowering, feeds: Feeds) -> Results:
        graph, values, (rows, length) = lowering.graph, lowering.main.values, feeds.tokens.shape
        read = {name for node in self.model.nodes for name in node_inputs(node)}
        values |= {
            name: lowering.constant(each, name) for name, each in self.model.initializers.items() if name in read
        }
        for name, x in {IDS: feeds.tokens, MASK: feeds.mask, POSITION_IDS: feeds.positions}.items():
            if name in self._inputs:
                with graph.scope(name, "Cast"):
                    values[name] = cast(x, self._inputs[name].dtype)
        if spec := self._inputs.get(_BRANCH):
            values[_BRANCH] = graph.constant(np.ones([1] * len(spec.shape or ()), spec.dtype))
        pasts: dict[str, Tensor] = {}
        head, is_picked = self._head(), False
        for node in self.model.nodes:
            for name in (name for name in node_inputs(node) if name in self._presents and name not in pasts):
                heads, size = self._head_shape(name, node, lowering.main)
                values[name] = pasts[name] = feeds.past(name, (rows, heads, feeds.room, size), self._inputs[name].dtype)
            if node is head and _is_by_token(lowering, node, (rows, length)):
                x, is_picked = _tensor(lowering.main, node.input[0]), True
                with graph.scope("last", "Gather"):
                    x = last_tokens(x, feeds.last)
                lower_with(lowering.node, node, lowering.main, {node.input[0]: x})
            else:
                lowering.node(node, lowering.main)
        logits = _tensor(lowering.main, _LOGITS)
        if logits.ndim != 3 or logits.shape[:2] != (rows, 1 if is_picked else length) or not is_float(logits.dtype):
            found = f"{logits.dtype}{list(logits.shape)} for {length} tokens"
            raise Error(f"{self.name} must give logits of [batch, token, vocabulary], but gives {found}")
        with graph.scope("last", "Gather"):
            logits = last_tokens(logits, feeds.last)[:, 0]
        return Results(logits, {name: (x, _tensor(lowering.main, self._presents[name])) for name, x in pasts.items()})

    def _head(self) -> onnx.NodeProto | None:
        """The product that gives the logits. It is spared the tokens whose logits nobody reads."""
        name = _LOGITS
        for node in reversed(self.model.nodes):
            if name in node_inputs(node):
                return None
            if name in node.output:
                if node.op_type != "Cast":
                    return node if node.op_type in ("MatMul", "MatMulNBits") else None
                name = node.input[0]
        return None

    def _head_shape(self, name: str, reader: onnx.NodeProto, frame: Frame) -> tuple[int, int]:
        """A past's heads and their size. Where the export leaves those open, its attention tells."""
        _, heads, _, size = self._inputs[name].shape or ()
        if isinstance(heads, int) and isinstance(size, int):
            return heads, size
        counts = {each.name: each.i for each in reader.attribute}
        if reader.op_type == GROUPED and min(counts.get("num_heads", 0), groups := counts.get("kv_num_heads", 0)) > 0:
            in_query = counts["num_heads"] + (0 if any(reader.input[1:2]) else 2 * groups)
            return groups, sum(_tensor(frame, reader.input[0]).shape[-1:]) // in_query
        if isinstance(heads, int) and len(self._declared_head_sizes) == 1:
            return heads, min(self._declared_head_sizes)
        raise Error(f"{self.name} does not say how many heads the input {name} has, and of what size")

    @functools.cached_property
    def _declared_head_sizes(self) -> set[int]:
        declared = {each.name: each.type.tensor_type.shape.dim for each in self.model.model.proto.graph.value_info}
        return {
            declared[node.output[0]][-1].dim_value // each.i
            for node in self.model.nodes
            if node.op_type == "MultiHeadAttention" and declared.get(node.output[0])
            for each in node.attribute
            if each.name == "num_heads" and each.i
        } - {0}


def lower_with(
    lower: Callable[[onnx.NodeProto, Frame], None], node: onnx.NodeProto, frame: Frame, others: dict[str, Tensor]
) -> None:
    """Lowers a node with other values for some of its inputs."""
    own = {name: frame.values[name] for name in others}
    frame.values.update(others)
    lower(node, frame)
    frame.values.update(own)


def _is_by_token(lowering: Lowering, product: onnx.NodeProto, tokens: Shape) -> bool:
    x, weight = (lowering.main.values.get(name) for name in [*product.input, "", ""][:2])
    if not isinstance(x, Tensor) or not isinstance(weight, Tensor):
        return False
    return x.shape[:-1] == tokens and (weight.ndim == 2 or product.op_type == "MatMulNBits")


def _tensor(frame: Frame, name: str) -> Tensor:
    if not isinstance(value := frame.values.get(name), Tensor):
        raise Error(f"the model's value {name!r} is no tensor")
    return value
