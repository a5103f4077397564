"""A language model as a source of programs. The number of tokens in a step tells prefill from decoding."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ipusim.dtypes import Array, Shape
from ipusim.eager.graph import Graph
from ipusim.frontend.inputs import Input
from ipusim.frontend.language import INDEX, LAST, POSITIONS, TOKENS, LanguageModel
from ipusim.frontend.onnx.load import Model
from ipusim.ir.operators import OperatorGraph, Residence
from ipusim.options import Options, all_options
from ipusim.sessions.sources import on_tiles
from ipusim.support.progress import Progress
from ipusim.tracing.tracer import lowering_tracer


class DecoderSource:
    def __init__(self, model: LanguageModel, options: Options, batch: int) -> None:
        self.name, self.options = model.files.name, options
        tokens = Input(INDEX, (batch, "tokens"))
        self.inputs: Mapping[str, Input] = {TOKENS: tokens, POSITIONS: tokens, LAST: Input(INDEX, (batch,))}
        self.default_dims: Mapping[str, int] = {}
        self.onnx_model: Model | None = None

        @functools.cache
        def lowered(shape: Shape) -> OperatorGraph:
            return model.step(lowering_tracer(options), shape)

        self.lowered = lowered
        #: That of prefill, once it is compiled.
        self.residence = Residence()

    def graph(
        self, shapes: Mapping[str, Shape], feeds: Mapping[str, Array], progress: Progress, **changes: Any
    ) -> Graph:
        lowered = replace(
            self.lowered(shapes[TOKENS]), residence=Residence() if changes else self.residence, keeps_weights_still=True
        )
        return on_tiles(lowered, all_options({**self.options, **changes}), progress)
