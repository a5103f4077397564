"""A decoder and its prompts, as `--numerics` examines them."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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
        tokens, lasts = padded([each[: self.model.longest_step] for each in self.prompts], self.batch, 1)
        with compiling():
            graph = self._programs({**changes, **ON_ONE_CHIP}, progress).source.graph(
                {TOKENS: tokens.shape}, {}, progress
            )
            return diagnose(graph, step_feeds(tokens, 0, lasts), progress)

    def run(self, changes: Mapping[str, Any], progress: Progress) -> Run:
        programs = self._programs(changes, progress)
        prefill, decode = programs.prefill.profile, programs.decode.profile
        with contextlib.closing(programs.runner):
            logits = programs.start(self.prompts)[: len(self.prompts)]
            programs.runner.forget_state()
        return Run({LOGITS: logits}, decode, prefill)

    def _programs(self, changes: Mapping[str, Any], progress: Progress) -> Programs:
        options, home = all_options({**self.options, **changes}), Home("local", None, None, self.threads)
        return Programs(self.model, options, self.batch, self.chunk, home, progress)
