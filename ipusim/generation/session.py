"""The session that generates text."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self, Unpack

import numpy as np

from ipusim.deployment import Deployment
from ipusim.dtypes import FLOAT16, FLOAT32, Array
from ipusim.errors import DoesNotFitError, Error
from ipusim.generation.estimate import GenerationEstimate, stored_bytes
from ipusim.generation.opening import open_language_model
from ipusim.generation.programs import Programs
from ipusim.generation.sampling import Sampling
from ipusim.generation.subject import DecoderSubject
from ipusim.generation.text import Text
from ipusim.layout.mappings import ceil_div
from ipusim.layout.memo import compiling
from ipusim.numerics.findings import Numerics
from ipusim.numerics.search import examine
from ipusim.options import Options, all_options, check_not_for_training, chip_of, given_options
from ipusim.profiling.fit import why_not
from ipusim.profiling.profile import Profile, Request, Suggestion
from ipusim.runtime.home import Home
from ipusim.scheduler.costs.pricing import with_changes
from ipusim.search.advice import Subject, suggestions
from ipusim.search.space import BATCH, Point
from ipusim.search.trial import Trial, attempt
from ipusim.sessions.compiler import trial_of
from ipusim.sessions.session import operator_lines
from ipusim.sessions.turns import in_turn
from ipusim.support.arguments import check_types
from ipusim.support.kinds import is_whole, whole
from ipusim.support.progress import Progress, silent

MAX_CONTEXT, MAX_BATCH = 1 << 20, 1 << 16
# The tokens of a row in one step of prefill. Where weights crowd the chips, many leave no room for partial sums.
_CHUNK, _SHORT_CHUNK = 128, 32


@dataclass(frozen=True, eq=False)
class Generation:
    """What followed a prompt, with the end token if one came."""

    tokens: list[int]
    #: None if the model has no tokenizer.
    text: str | None
    #: For each token, those that it was chosen from.
    logits: Array


class GenerationSession:
    """A decoder on simulated tiles. `model` is a Hugging Face folder, hub id or config.json, or an ONNX file.

    The cache has room for `context` tokens of each of `batch_size` prompts, and prefill takes `chunk_tokens` of each at
    once. The precision is float16 unless given. The other keywords are those of `Session`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        context: int = 256,
        batch_size: int | None = None,
        chunk_tokens: int | None = None,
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
        self._options = all_options({"precision": "float16", **given})
        home = Home(backend, actors, address, threads)
        parts = Deployment.of(self._options).parts
        whole(1, MAX_CONTEXT).check("context", context)
        whole(1, MAX_BATCH).check("batch_size", batch_size := parts if batch_size is None else batch_size)
        if batch_size % parts:
            raise Error(f"a batch of {batch_size} cannot be cut into {parts} parts, for the micro-batches and replicas")
        self._path, self._context, self._batch = model, int(context), int(batch_size)
        self._model = open_language_model(model, self._context)
        self._given_chunk = chunk_tokens
        if chunk_tokens is None:
            is_large = self._model.parameters * FLOAT16.itemsize > chip_of(self._options).memory_bytes / 2
            chunk_tokens = _SHORT_CHUNK if is_large and "weights" not in self._options["offload"] else _CHUNK
        whole(1, MAX_CONTEXT).check("chunk_tokens", chunk_tokens)
        self._chunk, self._text = min(int(chunk_tokens), self._model.longest_step), Text(self._model.files)
        self._programs = Programs(self._model, self._options, self._batch, self._chunk, home, progress)
        self._progress, self._allow_oom, self._turns = progress, allow_oom, self._programs.runner.turns
        self._is_telling = False

    @in_turn
    @compiling()
    def estimate(self, prompt_tokens: int = 1) -> GenerationEstimate:
        """The profiles of prefill and decoding for a prompt of so many tokens. It needs no weights."""
        whole(1, self._context).check("prompt_tokens, which must fit the context,", prompt_tokens)
        model, programs, chunks = self._model, self._programs, ceil_div(prompt_tokens, self._chunk)
        both = {"prefill": programs.prefill.profile, "decode": programs.decode.profile}
        cycles = (profile.cycles.total for profile in both.values())
        request = Request(int(prompt_tokens), int(chunks), int(self._context - prompt_tokens), *cycles)
        prefill, decode = (self._labelled(profile, program, request) for program, profile in both.items())
        sizes_bytes = stored_bytes(programs.source.lowered((self._batch, 1)), model.weights, self._options)
        return GenerationEstimate(prefill, decode, chunks, model.parameters, *sizes_bytes)

    @in_turn
    def advice(self, prompt_tokens: int = 1) -> tuple[Suggestion, ...]:
        """Changes with which both programs fit or, if they do, decoding is faster. The figures are decoding's."""
        whole(1, self._context).check("prompt_tokens, which must fit the context,", prompt_tokens)
        first = decoder_trial(self)

        def estimate(point: Point) -> Trial:
            keywords = {"batch_size" if name == BATCH else name: value for name, value in point.items()}
            return attempt(
                point, lambda: decoder_trial(GenerationSession(self._path, progress=self._progress, **keywords)).figures
            )

        settled = {"ipus": first.point["ipus"]} if self._options["ipus"] == "auto" else {}
        with compiling():
            return suggestions(
                Subject(first, estimate, lambda size: {"batch_size": size}, True, settled, prompt_tokens)
            )

    def remedies(self, prompt_tokens: int = 1) -> tuple[Suggestion, ...]:
        """The `advice` for a model that does not fit, and otherwise nothing."""
        return () if self.estimate(prompt_tokens).summary()["fits"] else self.advice(prompt_tokens)

    @in_turn
    def operator_graph(self) -> list[str]:
        """The operator graphs of prefill and of decoding. They are for people, and their form may change."""
        prefill, decode = map(operator_lines, (self._programs.prefill, self._programs.decode))
        return ["Prefill:", *prefill, "", "Decoding:", *decode]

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
        if outside := [token for token in tokens if not 0 <= token < self._model.vocabulary]:
            raise Error(f"the token {outside[0]} is outside the model's vocabulary, 0 to {self._model.vocabulary - 1}")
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
        self._check_not_generating()
        check_types(ignore_eos=ignore_eos, chat=chat, on_token=on_token)
        whole(1, MAX_CONTEXT).check("max_new_tokens", max_new_tokens)
        sampling, ends = Sampling(temperature, top_k, top_p), set() if ignore_eos else self._text.end_tokens
        rows = self._rows(prompts, chat)
        if rows and not self._allow_oom and not (profile := self._programs.fuller.profile).memory.fits:
            needed = min(max(map(len, rows)) + max_new_tokens, self._context)
            raise DoesNotFitError(why_not(profile, self.remedies(needed)))
        new: list[list[int]] = [[] for _ in rows]
        # Room for logits doubles when it is used up, so that each token's `Generation` can be a view.
        chosen_from = [np.empty((1, self._model.vocabulary), FLOAT32) for _ in rows]

        def so_far(row: int) -> Generation:
            text = self._text.continuation(rows[row], new[row])
            return Generation(list(new[row]), text, chosen_from[row][: len(new[row])])

        def goes_on(row: int) -> bool:
            has_room = len(new[row]) < max_new_tokens and len(rows[row]) + len(new[row]) <= self._context
            return has_room and new[row][-1] not in ends

        for first in range(0, len(rows), self._batch):
            active = list(range(first, min(first + self._batch, len(rows))))
            # Each prompt draws numbers of its own, so that the others in its batch do not change its text.
            randoms = {row: np.random.default_rng([self._options["seed"], row]) for row in active}
            logits = self._programs.start([rows[row] for row in active])
            while active:
                for row in active:
                    if len(new[row]) == len(chosen_from[row]):
                        chosen_from[row] = np.tile(chosen_from[row], (2, 1))
                    chosen_from[row][len(new[row])] = logits[row - first]
                    new[row].append(sampling.choose(logits[row - first], randoms[row]))
                    if on_token:
                        self._tell(on_token, row, so_far(row))
                if active := list(filter(goes_on, active)):
                    logits = self._programs.advance(
                        {row - first: (new[row][-1], len(rows[row]) + len(new[row]) - 1) for row in active}
                    )
        return [so_far(row) for row in range(len(rows))]

    @in_turn
    def numerics(
        self, prompts: str | Iterable[str | Sequence[int]], *, chat: bool = False, suggest: bool = True
    ) -> Numerics:
        """As `Session.numerics`, for the prompts of the first batch. The outputs are the logits that follow them."""
        check_types(suggest=suggest)
        if not (rows := self._rows(prompts, chat)[: self._batch]):
            raise Error("the numerics need a prompt to follow")
        threads = self._programs.runner.threads
        subject = DecoderSubject(self._model, self._options, rows, self._batch, self._chunk, threads)
        return examine(subject, self._progress, suggest=suggest)

    def _tell(self, on_token: Callable[[int, Generation], object], row: int, so_far: Generation) -> None:
        self._is_telling = True
        try:
            on_token(row, so_far)
        finally:
            self._is_telling = False

    def _check_not_generating(self) -> None:
        if self._is_telling:
            raise Error("on_token cannot generate with its own session or close it; to stop, raise an exception")

    def _rows(self, prompts: str | Iterable[str | Sequence[int]], chat: bool) -> list[list[int]]:
        """The prompts' tokens. The weights are checked too, so that any fault shows before long work."""
        if not isinstance(prompts, Iterable):
            raise Error(f"the prompts are a list of texts, or of lists of token ids, not {prompts!r:.80}")
        rows = [self.tokenize(prompt, chat=chat) for prompt in ([prompts] if isinstance(prompts, str) else prompts)]
        self._model.check()
        return rows

    def _labelled(self, profile: Profile, program: str, request: Request) -> Profile:
        """The profile, with which program it is of, the sizes that the session has, and the user's own target."""
        settings = ("context", str(self._context)), ("batch_size", str(self._batch))
        # The programs' own target was changed, to have room for the code of both.
        chip = with_changes(profile.chip, chip_of(self._options))
        return replace(profile, chip=chip, settings=(*settings, *profile.settings), program=program, request=request)

    @in_turn
    def close(self) -> None:
        """Frees the tiles, and stops a Ray that the session started."""
        self._check_not_generating()
        self._programs.runner.forget_state()  # No later prompt reads the cache.
        self._programs.runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def decoder_trial(session: GenerationSession) -> Trial:
    """The session as a trial of the search, whose point has the session's keywords."""
    programs = session._programs
    fuller = programs.fuller
    trial = trial_of(programs.decode, session._batch, fuller)
    sizes = {"context": session._context, "chunk_tokens": session._given_chunk, BATCH: session._batch}
    return replace(trial, point={**session._options, "ipus": trial.point["ipus"], **sizes})
