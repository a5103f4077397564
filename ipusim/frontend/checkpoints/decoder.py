"""The one description of a decoder, and where its checkpoint keeps each weight."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from ipusim.dtypes import Shape
from ipusim.errors import Error
from ipusim.frontend.checkpoints.rotary import Rotary
from ipusim.kernels.expr import Expr

_MAX_MODULES = 200_000


class Stored(NamedTuple):
    """A weight of `shape`, which is (inputs, outputs) for a matrix, as some outputs of a checkpoint's tensor."""

    name: str
    shape: Shape
    first_output: int
    all_outputs: int
    #: Whether the checkpoint has the outputs first, as PyTorch's Linear does.
    is_transposed: bool
    #: For a tensor that holds a matrix for each expert, the position of this one.
    expert: int | None = None

    @property
    def stored_shape(self) -> Shape:
        shape = (*self.shape[:-1], self.all_outputs)
        return shape[::-1] if self.is_transposed else shape

    def stacked(self) -> "Stored":
        """Where it is if transformers 5 saved its own layout: a layer's experts in two tensors, with gate before up."""
        name = self.name.replace(".block_sparse_moe.", ".mlp.")
        if not (match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.weight", name)):
            return self._replace(name=name)
        experts, expert, width = match[1], int(match[2]), self.all_outputs
        if match[3] in ("down_proj", "w2"):
            return self._replace(name=f"{experts}.down_proj", expert=expert)
        first = width if match[3] in ("up_proj", "w3") else 0
        return self._replace(name=f"{experts}.gate_up_proj", first_output=first, all_outputs=2 * width, expert=expert)


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    width: int
    #: Whether the chosen experts' shares are scaled to add up to 1.
    is_normalized: bool
    layers: Collection[int]


@dataclass(frozen=True)
class Decoder:
    """A stack of pre-norm blocks of attention and a feed-forward network.

    A *role* is what a module does. A decoder has the roles that `modules` names, and no others.
    """

    vocabulary: int
    hidden: int
    layers: int
    heads: int
    key_heads: int
    head_size: int
    feed_forward: int
    activation: Callable[[Expr], Expr]
    norm: Literal["layer", "rms", "rms from zero"]
    epsilon: float
    #: The checkpoint's module for each role, with {layer} and {expert}. Roles that share one lie side by side in it.
    modules: Mapping[str, str]
    biased: Collection[str]
    is_tied: bool
    #: For each layer, what the scores are multiplied by, and how many positions a token sees; 0 is all before it.
    scales: tuple[float, ...]
    windows: tuple[int, ...]
    rotary: Rotary | None = None
    #: The rows of a table of positions, if it has one.
    positions: int = 0
    experts: Experts | None = None
    embedding_scale: float = 1.0
    #: The limits that the scores and the logits approach by a tanh; 0 is none.
    score_cap: float = 0.0
    logit_cap: float = 0.0
    #: Whether the blocks' matrices are stored with their inputs first.
    stores_inputs_first: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise Error(f"{self.heads} heads of queries cannot share {self.key_heads} of keys and values evenly")
        if self.experts and self.experts.per_token > self.experts.count:
            raise Error(f"a token cannot go to {self.experts.per_token} of {self.experts.count} experts")
        if self.layers * (self.experts.count if self.experts else 1) > _MAX_MODULES:
            raise Error(f"the layers and experts of the config are past the limit of {_MAX_MODULES:,}")

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    @cached_property
    def weights(self) -> dict[str, Stored]:
        """By names such as `/layer.3/query/weight`."""
        modules = [
            (f"{scope}/{role}", role, self.modules[role].format(**numbers), shape)
            for scope, numbers, shapes in self._scopes()
            for role, shape in shapes.items()
            if role in self.modules
        ]
        widths, taken, found = Counter[str](), Counter[str](), {}
        for _, _, module, shape in modules:
            widths[module] += shape[-1]
        for path, role, module, shape in modules:
            is_linear = len(shape) == 2 and role not in ("embedding", "positions")
            is_transposed = is_linear and (role == "head" or not self.stores_inputs_first)
            found[f"{path}/weight"] = Stored(f"{module}.weight", shape, taken[module], widths[module], is_transposed)
            if role in self.biased or (self.norm == "layer" and len(shape) == 1):
                found[f"{path}/bias"] = Stored(f"{module}.bias", shape[-1:], taken[module], widths[module], False)
            taken[module] += shape[-1]
        return {path: stored for path, stored in found.items() if not (self.is_tied and path == "/head/weight")}

    @property
    def parameters(self) -> int:
        return sum(math.prod(stored.shape) for stored in self.weights.values())

    def _scopes(self) -> Iterator[tuple[str, dict[str, int], dict[str, Shape]]]:
        """Each part of the model, its numbers, and the shapes of the roles that it may have."""
        hidden, queries, keys = self.hidden, self.heads * self.head_size, self.key_heads * self.head_size

        def feed_forward(prefix: str, width: int) -> dict[str, Shape]:
            return {f"{prefix}gate": (hidden, width), f"{prefix}up": (hidden, width), f"{prefix}down": (width, hidden)}

        ends = {"embedding": (self.vocabulary, hidden), "positions": (self.positions, hidden)}
        yield "", {}, {**ends, "final_norm": (hidden,), "head": (hidden, self.vocabulary)}
        block: dict[str, Shape] = {"query": (hidden, queries), "key": (hidden, keys), "value": (hidden, keys)}
        block |= {"output": (queries, hidden), "query_norm": (self.head_size,), "key_norm": (self.head_size,)}
        block |= dict.fromkeys(("attention_norm", "attended_norm", "mlp_norm", "mixed_norm"), (hidden,))
        for layer in range(self.layers):
            experts = self.experts if self.has_experts(layer) else None
            own = {"router": (hidden, experts.count)} if experts else feed_forward("", self.feed_forward)
            yield f"/layer.{layer}", {"layer": layer}, {**block, **own}
            for expert in range(experts.count) if experts else ():
                assert experts
                numbers = {"layer": layer, "expert": expert}
                yield f"/layer.{layer}/expert.{expert}", numbers, feed_forward("expert_", experts.width)
