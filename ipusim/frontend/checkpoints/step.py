"""The operator graph of one step of a decoder: some tokens of each row join its cache, and one of them gets logits."""

import functools
from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from ipusim.dtypes import FLOAT32, Array, Shape
from ipusim.frontend.checkpoints.decoder import Decoder, Stored
from ipusim.frontend.checkpoints.families import decoder_of
from ipusim.frontend.checkpoints.files import Checkpoint
from ipusim.frontend.language import LAST, POSITIONS, TOKENS
from ipusim.frontend.steps import finished_step, last_tokens, new_cache, step_input
from ipusim.ir.operators import OperatorGraph
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.layout.mappings import ceil_div
from ipusim.ops import gather, map, matmul, reduce, softmax, top_k
from ipusim.ops.composites.attention import Scoring, attend, capped, rotated
from ipusim.ops.composites.norms import normalize, rms_normalize
from ipusim.ops.primitives.tables import iota
from ipusim.tracing.tracer import Tracer

# Small experts go side by side in matrices of up to this size, since a product for each would leave most tiles idle.
_BUNDLE_ELEMENTS = 60_000_000
_QKV = "query", "key", "value"


class CheckpointModel:
    """A Hugging Face checkpoint as a `LanguageModel`."""

    def __init__(self, files: Checkpoint, context: int) -> None:
        self._decoder, self._context = decoder_of(files.config, context), context
        self.files, self.vocabulary, self.parameters = files, self._decoder.vocabulary, self._decoder.parameters
        self.longest_step = context
        self.weights: Collection[str] = self._decoder.weights.keys()

    def check(self) -> None:
        self.files.check(self._decoder.weights.values())

    def step(self, graph: Tracer, shape: Shape) -> OperatorGraph:
        return _Step(self._decoder, self.files.read, graph, shape, self._context).finished()


class _Step:
    def __init__(
        self, decoder: Decoder, read: Callable[[Stored], Array], graph: Tracer, shape: Shape, context: int
    ) -> None:
        self._decoder, self._read, self._graph, self._context = decoder, read, graph, context
        self._batch, self._rows, self._length = shape[0], shape[0] // graph.deployment.parts, shape[1]
        self._positions = self._input(POSITIONS, self._length)

    def finished(self) -> OperatorGraph:
        decoder, graph = self._decoder, self._graph
        with graph.scope("/embedding", "Gather"):
            table = self._weight("/embedding/weight")
            x = gather(table, self._input(TOKENS, self._length))
            x = x if decoder.embedding_scale == 1 else map(lambda x: x * decoder.embedding_scale, x)
        if "positions" in decoder.modules:
            with graph.scope("/positions", "Gather"):
                x = map(lambda x, place: x + place, x, gather(self._weight("/positions/weight"), self._positions))
        for layer in range(decoder.layers):
            x = self._block(f"/layer.{layer}", layer, x)
        with graph.scope("/last", "Gather"):
            x = last_tokens(x, self._input(LAST))[:, 0]
        logits = self._linear("/head", self._norm("/final_norm", x), table.transpose() if decoder.is_tied else None)
        with graph.scope("/head/cap", "Tanh"):
            logits = map(partial(capped, decoder.logit_cap), logits) if decoder.logit_cap else logits
        return finished_step(graph, logits)

    def _input(self, name: str, *shape: int) -> Tensor:
        return step_input(self._graph, name, (self._batch, *shape))

    def _weight(self, path: str, count: int = 1) -> Tensor:
        """With a `count`, the weights of the same size that follow it in its tensor come with it."""
        stored = self._decoder.weights[path]
        stored = stored._replace(shape=(*stored.shape[:-1], count * stored.shape[-1]))
        return self._graph.lazy_constant(stored.shape, FLOAT32, partial(self._read, stored), path)

    def _has(self, path: str) -> bool:
        return f"{path}/weight" in self._decoder.weights

    def _linear(self, path: str, x: Tensor, weight: Tensor | None = None, count: int = 1, name: str = "") -> Tensor:
        with self._graph.scope(name or path, "MatMul"):
            bias = self._weight(f"{path}/bias", count) if f"{path}/bias" in self._decoder.weights else None
            y = matmul(x, weight or self._weight(f"{path}/weight", count))
            return map(lambda y, bias: y + bias, y, bias) if bias else y

    def _projections(self, scope: str, x: Tensor) -> list[Tensor]:
        """Queries, keys and values. Where the checkpoint has them as thirds of one matrix, they are one product."""
        stored = [self._decoder.weights[f"{scope}/{role}/weight"] for role in _QKV]
        if len({(each.name, each.shape) for each in stored}) > 1:
            return [self._linear(f"{scope}/{role}", x) for role in _QKV]
        joined = self._linear(f"{scope}/query", x, count=len(_QKV), name=f"{scope}/query_key_value")
        return [joined.reshape(*x.shape[:-1], len(_QKV), -1)[..., number, :] for number in range(len(_QKV))]

    def _norm(self, path: str, x: Tensor) -> Tensor:
        """Nothing happens if the decoder has no such norm."""
        if not self._has(path):
            return x
        decoder, axes, scale = self._decoder, (x.ndim - 1,), self._weight(f"{path}/weight")
        if decoder.norm == "layer":
            with self._graph.scope(path, "LayerNormalization"):
                scale, bias = (each.broadcast_to(x.shape) for each in (scale, self._weight(f"{path}/bias")))
                return normalize(x, scale, bias, axes, decoder.epsilon)[0]
        with self._graph.scope(path, "RMSNormalization"):
            scale = map(lambda scale: scale + 1, scale) if decoder.norm == "rms from zero" else scale
            return rms_normalize(x, scale, axes, decoder.epsilon)

    def _added(self, path: str, x: Tensor, change: Tensor) -> Tensor:
        with self._graph.scope(path, "Add"):
            return map(lambda x, change: x + change, x, change)

    def _block(self, scope: str, layer: int, x: Tensor) -> Tensor:
        normed = self._norm(f"{scope}/attention_norm", x)
        attended = self._norm(f"{scope}/attended_norm", self._attention(scope, layer, normed))
        x = self._added(f"{scope}/attended", x, attended)
        normed = self._norm(f"{scope}/mlp_norm", x) if self._has(f"{scope}/mlp_norm") else normed
        mixed = self._experts(scope, normed) if self._decoder.has_experts(layer) else self._mlp(f"{scope}/", normed)
        return self._added(f"{scope}/mixed", x, self._norm(f"{scope}/mixed_norm", mixed))

    def _attention(self, scope: str, layer: int, x: Tensor) -> Tensor:
        decoder, rows, length, size = self._decoder, self._rows, self._length, self._decoder.head_size
        query, key, value = (
            self._norm(f"{scope}/{role}_norm", each.reshape(rows, length, -1, size))
            for role, each in zip(_QKV, self._projections(scope, x), strict=True)
        )
        if decoder.rotary:
            with self._graph.scope(f"{scope}/rotary", "RotaryEmbedding"):
                turns, is_interleaved = [self._turns[:, :, None, n] for n in (0, 1)], decoder.rotary.is_interleaved
                query, key = (rotated(each, *turns, is_interleaved=is_interleaved) for each in (query, key))
        shape = self._batch, decoder.key_heads, self._context, size
        caches = [new_cache(self._graph, f"{scope}/{role}", shape, FLOAT32) for role in ("keys", "values")]
        scoring = Scoring(decoder.scales[layer], decoder.score_cap, decoder.windows[layer])
        with self._graph.scope(f"{scope}/attention", "Attention"):
            heads = attend(query, (key, value), caches, self._positions, scoring)[0]
        return self._linear(f"{scope}/output", heads.reshape(rows, length, -1))

    @functools.cached_property
    def _turns(self) -> Tensor:
        """[row, token, cosine or sine, pair]"""
        rotary = self._decoder.rotary
        assert rotary
        shape = self._context, 2, len(rotary.frequencies)
        return gather(self._graph.lazy_constant(shape, FLOAT32, partial(rotary.table, self._context)), self._positions)

    def _mlp(self, prefix: str, x: Tensor) -> Tensor:
        activation, up = self._decoder.activation, self._linear(f"{prefix}up", x)
        gate = self._linear(f"{prefix}gate", x) if self._has(f"{prefix}gate") else None
        with self._graph.scope(f"{prefix}activation", "Activation"):
            active = map(lambda gate, up: activation(gate) * up, gate, up) if gate else map(activation, up)
        return self._linear(f"{prefix}down", active)

    def _experts(self, scope: str, x: Tensor) -> Tensor:
        """Each expert has room for every token of the step, so none is dropped. It adds to those that chose it."""
        experts, graph, logits = self._decoder.experts, self._graph, self._linear(f"{scope}/router", x)
        assert experts
        with graph.scope(f"{scope}/routing", "TopK"):
            best, chosen = top_k(logits if experts.is_normalized else softmax(logits), experts.per_token)
            best = softmax(best) if experts.is_normalized else best
            numbers = iota(graph, (experts.count, 1), 0, chosen.dtype)
            operands = numbers, chosen[:, :, None], best[:, :, None]
            shares = reduce(
                map(lambda number, chosen, share: expr.where(number == chosen, share, 0), *operands), "sum", -1
            )
        bundles = ceil_div(experts.count, max(_BUNDLE_ELEMENTS // (self._decoder.hidden * experts.width), 1))
        total, count = None, ceil_div(experts.count, bundles)
        for first in range(0, experts.count, count):
            y = self._bundle(scope, range(experts.count)[first : first + count], x, shares)
            total = self._added(f"{scope}/experts.{first}/sum", total, y) if total else y
        assert total
        return total

    def _bundle(self, scope: str, members: range, x: Tensor, shares: Tensor) -> Tensor:
        """Some experts side by side, as one wide network whose last product adds them up."""
        graph, name, weights = self._graph, f"{scope}/experts.{members[0]}", self._decoder.weights

        def product(role: str, x: Tensor, axis: int) -> Tensor:
            paths = [f"{scope}/expert.{expert}/expert_{role}/weight" for expert in members]
            shape = [size * len(paths) if each == axis else size for each, size in enumerate(weights[paths[0]].shape)]
            load = partial(_joined, self._read, [weights[path] for path in paths], axis)
            return self._linear(f"{name}/{role}", x, graph.lazy_constant(shape, FLOAT32, load, paths[0]))

        def weighted(gate: Expr, up: Expr, share: Expr) -> Expr:
            return expr.where(share == 0, 0, self._decoder.activation(gate) * up * share)

        gate, up = (product(role, x, 1).reshape(*x.shape[:-1], len(members), -1) for role in ("gate", "up"))
        with graph.scope(f"{name}/activation", "Activation"):
            active = map(weighted, gate, up, shares[..., members.start : members.stop, None])
        return product("down", active.reshape(*x.shape[:-1], -1), 0)


def _joined(read: Callable[[Stored], Array], parts: list[Stored], axis: int) -> Array:
    return np.concatenate([read(each) for each in parts], axis)
