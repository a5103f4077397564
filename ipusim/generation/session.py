"""The session that generates text."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, Unpack

import numpy as np

from ipusim.deployment import Deployment
from ipusim.dtypes import FLOAT32, Array
from ipusim.errors import DoesNotFitError, Error
from ipusim.frontend.language import INDEX, LAST, LOGITS, POSITIONS, TOKENS
from ipusim.generation.estimate import GenerationEstimate, stored_bytes
from ipusim.generation.opening import open_language_model
from ipusim.generation.remedies import decoder_remedies
from ipusim.generation.sampling import Sampling
from ipusim.generation.source import DecoderSource
from ipusim.generation.text import Text
from ipusim.ir.printer import graph_lines
from ipusim.layout.mappings import ceil_div
from ipusim.options import Options, all_options, check_not_for_training, given_options
from ipusim.profiling.fit import Remedy, why_not
from ipusim.profiling.profile import Profile
from ipusim.profiling.words import printable
from ipusim.runtime.home import Home
from ipusim.sessions.compiler import Compiled, Compiler
from ipusim.sessions.runner import Runner
from ipusim.sessions.turns import Turns, in_turn
from ipusim.support.arguments import check_types
from ipusim.support.kinds import is_whole, whole
from ipusim.support.progress import Progress, silent

MAX_CONTEXT, MAX_BATCH = 1 << 20, 1 << 16
# The tokens of a row in one step of prefill. Scores take memory for this many times the context.
_CHUNK = 128


@dataclass(frozen=True, eq=False)
class Generation:
    """What followed a prompt, with the end token if one came."""

    tokens: list[int]
    #: None if the model has no tokenizer.
    text: str | None
    #: For each token, those that it was chosen from.
    logits: Array


class GenerationSession:
    """A Hugging Face decoder on simulated tiles. `model` is a folder, a config.json, or an id on the hub.

    The cache has room for `context` tokens of each of `batch_size` prompts. The precision is float16 unless given.
    The other keywords are those of `Session`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        context: int = 256,
        batch_size: int | None = None,
        backend: str = "local",
        actors: int | None = None,
        address: str | None = None,
        threads: int | None = None,
        allow_oom: bool = False,
        progress: Progress = silent,
        **options: Unpack[Options],
    ) -> None:
        check_types(allow_oom=allow_oom, progress=progress)
        check_not_for_training(given := given_options(options))
        if given.get("state"):
            raise Error("state is for ONNX models; a decoder keeps its own cache")
        self._options, self._home = (
            all_options({"precision": "float16", **given}),
            Home(backend, actors, address, threads),
        )
        parts = Deployment.of(self._options).parts
        whole(1, MAX_CONTEXT).check("context", context)
        whole(1, MAX_BATCH).check("batch_size", batch_size := parts if batch_size is None else batch_size)
        if batch_size % parts:
            raise Error(f"a batch of {batch_size} cannot be cut into {parts} parts, for the micro-batches and replicas")
        self._context, self._batch, self._chunk = int(context), int(batch_size), min(int(context), _CHUNK)
        self._path, self._model = model, open_language_model(model, self._context)
        self._text = Text(self._model.files)
        self._progress, self._allow_oom, self._turns = progress, allow_oom, Turns()

    @in_turn
    def estimate(self, prompt_tokens: int = 1) -> GenerationEstimate:
        """It needs no weights."""
        whole(1, self._context).check("prompt_tokens, which must fit the context,", prompt_tokens)
        prefill, decode = (self._compiled(self._runner.compiler, length) for length in (self._chunk, 1))
        model, chunks = self._model, ceil_div(prompt_tokens, self._chunk)
        sizes_bytes = stored_bytes(self._source(self._options).lowered((self._batch, 1)), model.weights, self._options)
        profiles = self._labelled(prefill, "prefill"), self._labelled(decode, "decode")
        return GenerationEstimate(*profiles, chunks, model.parameters, *sizes_bytes)

    @in_turn
    def remedies(self, prompt_tokens: int = 1) -> tuple[Remedy, ...]:
        """If the model does not fit: changes of keywords with which it was estimated again, and does."""
        whole(1, self._context).check("prompt_tokens, which must fit the context,", prompt_tokens)
        if (misfit := self._fuller()).profile.memory.fits:
            return ()
        own = {**self._options, "ipus": misfit.graph.deployment.chips}
        own |= {"context": self._context, "batch_size": self._batch, "progress": self._progress}

        def estimate(changes: Mapping[str, Any]) -> Compiled:
            keywords: dict[str, Any] = {**own, **changes}
            return GenerationSession(self._path, **keywords)._fuller()

        return decoder_remedies(estimate, misfit, self._batch, self._context, prompt_tokens)

    @in_turn
    def operator_graph(self) -> list[str]:
        """The operator graphs of prefill and of decoding. They are for people, and their form may change."""
        lines = []
        for heading, length in (("Prefill:", self._chunk), ("Decoding:", 1)):
            graph = self._compiled(self._runner.compiler, length).graph
            lines += [heading, *map(printable, graph_lines(graph.emitted or graph.finished())), ""]
        return lines[:-1]

    def tokenize(self, prompt: str | Sequence[int], *, chat: bool = False) -> list[int]:
        """A prompt's token ids, checked against the vocabulary and the context."""
        if isinstance(prompt, str):
            tokens = self._text.encode(prompt, is_chat=chat) if prompt else []
        elif chat or not isinstance(prompt, Iterable) or not all(map(is_whole, tokens := list(prompt))):
            raise Error(f"a prompt is text{' or a list of token ids' * (not chat)}, not {prompt!r:.80}")
        if not tokens:
            raise Error("a prompt is empty; the model needs at least one token to go on from")
        if len(tokens) > self._context:
            raise Error(f"a prompt has {len(tokens):,} tokens, but the context is {self._context:,}; raise that")
        for token in (token for token in tokens if not 0 <= token < self._model.vocabulary):
            raise Error(f"the token {token} is outside the model's vocabulary, 0 to {self._model.vocabulary - 1}")
        return list(map(int, tokens))

    @in_turn
    def generate(
        self,
        prompts: str | Iterable[str | Sequence[int]],
        max_new_tokens: int = 20,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        ignore_eos: bool = False,
        chat: bool = False,
        on_token: Callable[[int, Generation], object] | None = None,
    ) -> list[Generation]:
        """Continues each prompt until the end token, `max_new_tokens` or the end of the context.

        After each token, `on_token` is given the number of its prompt, and what has followed that so far.
        """
        check_types(ignore_eos=ignore_eos, chat=chat, on_token=on_token)
        whole(1, MAX_CONTEXT).check("max_new_tokens", max_new_tokens)
        sampling, ends = Sampling(temperature, top_k, top_p), set() if ignore_eos else self._text.end_tokens
        if not isinstance(prompts, Iterable):
            raise Error(f"the prompts are a list of texts, or of lists of token ids, not {prompts!r:.80}")
        rows = [self.tokenize(prompt, chat=chat) for prompt in ([prompts] if isinstance(prompts, str) else prompts)]
        self._model.check()
        if rows and not self._allow_oom and not (profile := self._fuller().profile).memory.fits:
            needed = min(max(map(len, rows)) + max_new_tokens, self._context)
            raise DoesNotFitError(why_not(profile, self.remedies(needed)))
        new: list[list[int]] = [[] for _ in rows]
        chosen_from: list[list[Array]] = [[] for _ in rows]

        def so_far(row: int) -> Generation:
            return Generation(list(new[row]), self._text.continuation(rows[row], new[row]), np.stack(chosen_from[row]))

        def goes_on(row: int) -> bool:
            has_room = len(new[row]) < max_new_tokens and len(rows[row]) + len(new[row]) <= self._context
            return has_room and new[row][-1] not in ends

        for first in range(0, len(rows), self._batch):
            active = list(range(first, min(first + self._batch, len(rows))))
            # Each prompt draws numbers of its own, so that the others in its batch do not change its text.
            randoms = {row: np.random.default_rng([self._options["seed"], row]) for row in active}
            logits = self._prefill([rows[row] for row in active])
            while active:
                for row in active:
                    chosen_from[row].append(logits[row - first].copy())
                    new[row].append(sampling.choose(logits[row - first], randoms[row]))
                    if on_token:
                        on_token(row, so_far(row))
                if active := list(filter(goes_on, active)):
                    logits = self._decode(
                        {row - first: (new[row][-1], len(rows[row]) + len(new[row]) - 1) for row in active}
                    )
        return [so_far(row) for row in range(len(rows))]

    def _prefill(self, prompts: Sequence[Sequence[int]]) -> Array:
        """Fills the cache, and returns the logits after each prompt.

        What pads a short prompt lies after it, where no token looks before decoding has written over it.
        """
        chunk, lasts = self._chunk, np.zeros(self._batch, INDEX)
        tokens = np.zeros((self._batch, max(chunk, *map(len, prompts))), INDEX)
        for row, prompt in enumerate(prompts):
            tokens[row, : len(prompt)], lasts[row] = prompt, len(prompt) - 1
        logits = np.zeros((self._batch, self._model.vocabulary), FLOAT32)
        for start in range(0, tokens.shape[1], chunk):
            first = min(start, tokens.shape[1] - chunk)  # The last chunk overlaps, so that it ends inside the context.
            positions = np.broadcast_to(np.arange(first, first + chunk, dtype=INDEX), (self._batch, chunk))
            found = self._step(tokens[:, first : first + chunk], positions, (lasts - first).clip(0, chunk - 1))
            logits[lasts >= start] = found[lasts >= start]
        return logits

    def _decode(self, rows: dict[int, tuple[int, int]]) -> Array:
        """Takes a token and its position for each row that goes on. The others idle."""
        tokens, positions = np.array([rows.get(row, (0, 0)) for row in range(self._batch)], INDEX).T
        return self._step(tokens[:, None], positions[:, None], np.zeros(self._batch, INDEX))

    def _step(self, tokens: Array, positions: Array, last: Array) -> Array:
        compiled = self._compiled(self._runner.compiler, tokens.shape[1])
        return self._runner.run(compiled, {TOKENS: tokens, POSITIONS: positions, LAST: last})[LOGITS]

    def _compiled(self, compiler: Compiler, length: int) -> Compiled:
        return compiler.compile({TOKENS: np.zeros((self._batch, length), INDEX)})

    def _fuller(self) -> Compiled:
        """The program that does not fit, or else the one that needs more of a tile."""
        prefill = self._compiled(self._runner.compiler, self._chunk)
        decode = self._compiled(self._runner.compiler, 1) if prefill.profile.memory.fits else prefill
        return max(prefill, decode, key=lambda each: each.profile.memory.max_tile_bytes)

    def _labelled(self, compiled: Compiled, program: str) -> Profile:
        """Pages show these settings, and advice tells a decoder by the first."""
        settings = ("program", program), ("context", str(self._context)), ("batch_size", str(self._batch))
        return replace(compiled.profile, settings=(*settings, *compiled.profile.settings))

    def _source(self, options: Options) -> DecoderSource:
        return DecoderSource(self._model, options, self._batch)

    @cached_property
    def _runner(self) -> Runner:
        options = self._options.copy()
        if options["ipus"] == "auto":  # Prefill needs the more memory.
            compiled = self._compiled(Compiler(self._source(options), None, self._progress), self._chunk)
            options["ipus"] = compiled.graph.deployment.chips
        return Runner(
            self._source(options), self._home, None, self._progress, allow_oom=self._allow_oom, keeps_state=True
        )

    @in_turn
    def close(self) -> None:
        """Frees the tiles, and stops a Ray that the session started."""
        if "_runner" in vars(self):
            self._runner.restore(())  # No later prompt reads the cache.
            self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
