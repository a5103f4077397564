"""A checkpoint's tokenizer, its end tokens and its chat template."""

import json
import re
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn

import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ipusim.errors import Error
from ipusim.frontend.checkpoints.files import Checkpoint

# With this tag, some templates mark the assistant's part for training. It changes no text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


class Text:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    @cached_property
    def end_tokens(self) -> set[int]:
        given = self._checkpoint.table("generation_config.json").get("eos_token_id")
        given = self._checkpoint.config.get("eos_token_id") if given is None else given
        return {each for each in (given if isinstance(given, list) else [given]) if isinstance(each, int)}

    def encode(self, prompt: str, *, is_chat: bool) -> list[int]:
        if self._tokenizer is None:
            raise Error(
                f"{self._checkpoint.name} has no tokenizer.json, so give the prompt as a list of token ids "
                "(in Python). To size the model, use --estimate with --prompt-tokens in place of a prompt"
            )
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise Error("the prompt is not valid Unicode text") from None
        # A template writes the special tokens itself.
        encoded = self._tokenizer.encode(self._as_chat(prompt) if is_chat else prompt, add_special_tokens=not is_chat)
        return list(encoded.ids)

    def continuation(self, prompt: Sequence[int], tokens: Sequence[int]) -> str | None:
        """What the tokens add to the prompt's text, which may begin with a space. None without a tokenizer."""
        if self._tokenizer is None:
            return None
        before, whole = (str(self._tokenizer.decode(list(each))) for each in (prompt, [*prompt, *tokens]))
        return whole[len(before) :] if whole.startswith(before) else str(self._tokenizer.decode(list(tokens)))

    @cached_property
    def _tokenizer(self) -> Any:
        if (text := self._checkpoint.text("tokenizer.json")) is None:
            return None
        try:
            tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library has no class of its own for this.
            raise Error(f"tokenizer.json of {self._checkpoint.name} is damaged: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def _as_chat(self, prompt: str) -> str:
        name, settings = self._checkpoint.name, self._checkpoint.table("tokenizer_config.json")
        template = self._checkpoint.text("chat_template.jinja") or settings.get("chat_template")
        if not template:
            raise Error(f"{name} has no chat template; give the prompt as plain text")

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **keywords: json.dumps(value, **{"ensure_ascii": False, **keywords})
        jinja.globals |= {"raise_exception": refuse, "strftime_now": time.strftime, "tools": None, "documents": None}
        try:
            if isinstance(template, list):
                template = {each["name"]: each["template"] for each in template}["default"]
            template = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), template)
            tokens = {key: value for key, value in settings.items() if key.endswith("_token") and value}
            tokens = {key: value["content"] if isinstance(value, dict) else value for key, value in tokens.items()}
            messages = [{"role": "user", "content": prompt}]
            return jinja.from_string(template).render(tokens, messages=messages, add_generation_prompt=True)
        except Exception as error:  # A template can fail in any way.
            raise Error(f"the chat template of {name} failed: {error}") from error
