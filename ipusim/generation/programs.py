"""Prefill and decoding: the two programs of a language model, which share its weights and its cache on the tiles."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ipusim.dtypes import FLOAT32, Array
from ipusim.frontend.language import INDEX, LAST, LOGITS, POSITIONS, TOKENS, LanguageModel
from ipusim.generation.source import DecoderSource
from ipusim.ir.operators import Residence
from ipusim.layout.views import Variable
from ipusim.options import Options, chip_of
from ipusim.passes.packing import weight_name
from ipusim.runtime.home import Home
from ipusim.sessions.compiler import Compiled
from ipusim.sessions.runner import Runner
from ipusim.support.progress import Progress

_MORE_CHIPS = 3


class Programs:
    """A step of prefill takes `chunk` tokens of each of `batch` rows, and a step of decoding one."""

    def __init__(
        self, model: LanguageModel, options: Options, batch: int, chunk: int, home: Home, progress: Progress
    ) -> None:
        self._model, self._batch, self._chunk = model, batch, chunk
        self.source = DecoderSource(model, _for_two_programs(options), batch)
        self.runner = Runner(
            self.source, home, None, progress, allow_oom=True, keeps_state=True, is_shared=self._is_weight
        )

    @cached_property
    def prefill(self) -> Compiled:
        """Prefill usually needs more memory, so it chooses the chips, and lays out the weights and the cache."""
        is_auto, prefill = self.source.options["ipus"] == "auto", self._compiled(self._chunk)
        # Decoding can be the fuller where the chips are full to the brim.
        for _ in range(_MORE_CHIPS if is_auto and prefill.profile.memory.fits else 0):
            deployment = prefill.graph.deployment
            if self._beside(prefill).profile.memory.fits or deployment.chips == deployment.most_chips:
                break
            self.source.options["ipus"], self.source.residence = deployment.chips + 1, Residence()
            self.runner.compiler.forget()
            prefill = self._compiled(self._chunk)
        return prefill

    @cached_property
    def decode(self) -> Compiled:
        return self._beside(self.prefill)

    @property
    def fuller(self) -> Compiled:
        """The program that does not fit, or else the one that needs more of a tile."""
        if not self.prefill.profile.memory.fits:
            return self.prefill
        return max(self.prefill, self.decode, key=lambda each: each.profile.memory.max_tile_bytes)

    def start(self, prompts: Sequence[Sequence[int]]) -> Array:
        """Fills the cache, and returns the logits after each prompt.

        A short prompt is padded at its end. Decoding overwrites those places before any token attends to them.
        """
        self.runner.forget_state()  # A mask would not hide a NaN that an earlier prompt left.
        chunk, (tokens, lasts) = self._chunk, padded(prompts, self._batch, self._chunk)
        logits = np.zeros((self._batch, self._model.vocabulary), FLOAT32)
        for start in range(0, tokens.shape[1], chunk):
            first = min(start, tokens.shape[1] - chunk)  # The last chunk overlaps, so that it ends inside the context.
            feeds = step_feeds(tokens[:, first : first + chunk], first, (lasts - first).clip(0, chunk - 1))
            logits[lasts >= start] = self.runner.run(self.prefill, feeds)[LOGITS][lasts >= start]
        return logits

    def advance(self, rows: Mapping[int, tuple[int, int]]) -> Array:
        """Takes a token and its position for each row that goes on. The others idle."""
        tokens, positions = np.array([rows.get(row, (0, 0)) for row in range(self._batch)], INDEX).T
        feeds = step_feeds(tokens[:, None], positions[:, None], np.zeros(self._batch, INDEX))
        return self.runner.run(self.decode, feeds)[LOGITS]

    def _beside(self, prefill: Compiled) -> Compiled:
        self.source.options["ipus"], self.source.residence = prefill.graph.deployment.chips, prefill.residence
        return self._compiled(1)

    def _compiled(self, length: int) -> Compiled:
        return self.runner.compile({TOKENS: np.zeros((self._batch, length), INDEX)})

    def _is_weight(self, variable: Variable) -> bool:
        """Only weights are shared. Other constants may differ between the programs, even under one name."""
        return weight_name(variable) in self._model.weights


def padded(prompts: Sequence[Sequence[int]], rows: int, least: int) -> tuple[Array, Array]:
    """The prompts as so many rows of at least so many tokens, and the position of each one's last."""
    tokens, lasts = np.zeros((rows, max(least, *map(len, prompts))), INDEX), np.zeros(rows, INDEX)
    for row, prompt in enumerate(prompts):
        tokens[row, : len(prompt)], lasts[row] = prompt, len(prompt) - 1
    return tokens, lasts


def step_feeds(tokens: Array, first: Array | int, last: Array) -> dict[str, Array]:
    positions = np.broadcast_to(first + np.arange(tokens.shape[1], dtype=INDEX), tokens.shape)
    return {TOKENS: tokens, POSITIONS: positions, LAST: last}


def _for_two_programs(options: Options) -> Options:
    """Both programs are on the tiles at once. Each counts the other's vertices and exchanges as much as its own."""
    chip = chip_of(options)
    code = replace(chip.code, vertex_bytes=2 * chip.code.vertex_bytes, exchange_bytes=2 * chip.code.exchange_bytes)
    return {**options, "target": replace(chip, code=code)}
