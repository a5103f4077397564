"""An ONNX decoder with a cache as a `LanguageModel`. Its pasts have the length of the context in every step."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ipusim.dtypes import BOOL, DType, Shape
from ipusim.errors import Error
from ipusim.frontend.checkpoints.files import Checkpoint
from ipusim.frontend.language import INDEX, LAST, POSITIONS, TOKENS
from ipusim.frontend.onnx.decoding.export import GROUPED, MASK, Export, Feeds
from ipusim.frontend.onnx.decoding.padding import check_padding, exact_probe
from ipusim.frontend.onnx.decoding.positions import StepLowering
from ipusim.frontend.onnx.decoding.weights import weights_of
from ipusim.frontend.onnx.external import external_tensors, location_of
from ipusim.frontend.onnx.model import OnnxModel
from ipusim.frontend.steps import finished_step, new_cache, step_input
from ipusim.ir.operators import Op, OperatorGraph
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.ops.composites.attention import written
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.tables import iota
from ipusim.tracing.tracer import Tracer


class OnnxDecoder:
    def __init__(self, model: OnnxModel, files: Checkpoint, context: int) -> None:
        self._export, self._context, self.files = Export(model), context, files
        self._exact, self._checked_length = exact_probe(self._export), 0
        self.longest_step = context if self._exact.length > 1 else 1
        counts = weights_of(model.model.proto)
        self.vocabulary, self.parameters = self._exact.results.logits.shape[1], sum(counts.values())
        self.weights: Collection[str] = counts.keys()

    def check(self) -> None:
        if data := (model := self._export.model.model).files:
            for location in dict.fromkeys(location_of(tensor) for tensor in external_tensors(model.proto)):
                with data.open(data.path(location)):
                    pass  # A missing file shows now. One that is cut short shows when it is read.

    def step(self, graph: Tracer, shape: Shape) -> OperatorGraph:
        export, (batch, length) = self._export, shape
        tokens, positions = (step_input(graph, name, shape) for name in (TOKENS, POSITIONS))
        if export.rows not in (None, rows := tokens.shape[0]):
            raise Error(f"{export.name} is fixed to a batch of {export.rows}, so it cannot take {rows} prompts at once")
        if length > self._checked_length:
            check_padding(export, self._exact, self._context, length)
            self._checked_length = length

        def past(name: str, shape: Shape, dtype: DType) -> Tensor:
            return new_cache(graph, name, (batch, *shape[1:]), dtype)

        feeds = Feeds(tokens, positions, self._mask(positions), self._context, past, step_input(graph, LAST, (batch,)))
        lowering = StepLowering(export, graph, feeds)
        with graph.body() as ops:
            logits, caches = export.lower(lowering, feeds)
        if export.shares_buffers:
            for name in (name for name, (cache, present) in caches.items() if present.view != cache.view):
                raise Error(f"{export.name} must pass {name} straight through {GROUPED} to its present")
        graph.extend(ops if export.shares_buffers else self._with_updates(graph, ops, caches, positions))
        return replace(finished_step(graph, logits), notes=lowering.notes.lines())

    def _mask(self, positions: Tensor) -> Tensor:
        """The new tokens are in their places in a shared buffer, and otherwise behind the whole context."""
        graph = positions.graph
        with graph.scope(MASK, "Less"):
            places = iota(graph, (self._context,), 0, INDEX)
            if self._export.shares_buffers:
                return map(lambda place, last: place <= last, places, positions[:, -1:])
            is_filled = map(lambda place, first: place < first, places, positions[:, :1])
            return concatenate([is_filled, graph.full(positions.shape, True, BOOL)], 1)

    def _with_updates(
        self, graph: Tracer, ops: Sequence[Op], caches: Mapping[str, tuple[Tensor, Tensor]], positions: Tensor
    ) -> list[Op]:
        """The new tokens' part of each present joins the cache once that has been read, so that it is not kept long."""
        last_uses = {variable: number for number, op in enumerate(ops) for variable in (*op.reads, *op.writes)}
        updates: dict[int, list[Op]] = defaultdict(list)
        for name, (cache, present) in caches.items():
            shape = *cache.shape[:2], self._context + positions.shape[1], cache.shape[3]
            if (present.shape, present.dtype) != (shape, cache.dtype):
                found = f"{list(cache.shape)} becomes {present.dtype}{list(present.shape)}"
                raise Error(f"{self._export.name} must append the new tokens to {name}, but {found}")
            new = present[:, :, self._context :]
            with graph.body() as update, graph.scope(f"{name}.state", "State"):
                written(cache, new, positions)
            updates[
                max(last_uses.get(each, len(ops) - 1) for each in (*cache.view.variables, *new.view.variables))
            ] += update
        return [each for number, op in enumerate(ops) for each in (op, *updates[number])]
