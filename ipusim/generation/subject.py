"""A decoder and its prompts, as `--numerics` examines them."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipusim.dtypes import FLOAT32, Array
from ipusim.frontend.language import LOGITS, TOKENS, LanguageModel
from ipusim.generation.programs import Programs, padded, step_feeds
from ipusim.layout.memo import compiling
from ipusim.numerics.diagnosis import Diagnosis, diagnose
from ipusim.numerics.trials import ON_ONE_CHIP, Run
from ipusim.options import Options, all_options
from ipusim.runtime.home import Home
from ipusim.support.progress import Progress


@dataclass(frozen=True)
class DecoderSubject:
    model: LanguageModel
    options: Options
    prompts: Sequence[Sequence[int]]
    batch: int
    chunk: int
    threads: int | None

    def diagnose(self, changes: Mapping[str, Any], progress: Progress) -> Diagnosis:
        """For one step, which takes as much of the prompts as a step can."""
        # A step of one token lacks a node that prefill has.
        rows, least = [each[: self.model.longest_step] for each in self.prompts], min(2, self.chunk)
        tokens, lasts = padded(rows, self.batch, least)
        with compiling():
            source = self._programs({**changes, **ON_ONE_CHIP}, progress).source
            graph = source.graph({TOKENS: tokens.shape}, {}, progress)
            return diagnose(graph, step_feeds(tokens, 0, lasts), progress, _centred)

    def run(self, changes: Mapping[str, Any], progress: Progress) -> Run:
        programs = self._programs(changes, progress)
        prefill, decode = programs.prefill.profile, programs.decode.profile
        with contextlib.closing(programs.runner):
            logits = programs.start(self.prompts)[: len(self.prompts)]
            programs.runner.forget_state()
        return Run({LOGITS: _centred(logits)}, decode, prefill)

    def _programs(self, changes: Mapping[str, Any], progress: Progress) -> Programs:
        options, home = all_options({**self.options, **changes}), Home("local", None, None, self.threads)
        return Programs(self.model, options, self.batch, self.chunk, home, progress)


def _centred(logits: Array) -> Array:
    """What is added to all of a row's logits changes no probability, and would swamp or hide their real error."""
    wide = logits.astype(FLOAT32)
    centred: Array = wide - np.where(np.isfinite(wide), wide, 0).mean(axis=-1, keepdims=True)
    return centred
