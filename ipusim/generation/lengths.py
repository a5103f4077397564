"""The lengths that commands and sweeps take for a prompt and a context that are not given."""

from ipusim.generation.session import MAX_CONTEXT
from ipusim.support.kinds import whole

_PROMPT_TOKENS = 128


def lengths(context: int | None, prompt_tokens: int | None, new_tokens: int = 20) -> tuple[int, int]:
    """The context and the prompt's tokens. A context that is not given has room for the prompt and `new_tokens`."""
    for name, value in (("context", context), ("prompt_tokens", prompt_tokens), ("max_new_tokens", new_tokens)):
        if value is not None:
            whole(1, MAX_CONTEXT).check(name, value)
    prompt_tokens = prompt_tokens or min(_PROMPT_TOKENS, context or _PROMPT_TOKENS)
    return context or min(prompt_tokens + new_tokens, MAX_CONTEXT), prompt_tokens
