"""Published checkpoints on all 1,472 tiles, against the tokens that transformers gives. They come from the hub."""

import pytest

import ipusim

pytestmark = pytest.mark.thorough

SMOL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"


def tokens(text):
    return [int(word) for word in text.split()]


@pytest.mark.parametrize(
    ("model", "parameters", "prompt", "expected"),
    [
        (
            SMOL,
            134_515_008,
            "504 3575 282 4649 314",
            "7042 30 7042 314 260 3995 2240 281 4649 284 260 3575 282 260 3432 6151 282 260 414 11602",
        ),
        (
            "distilbert/distilgpt2",
            81_912_576,
            "464 3139 286 4881 318",
            "262 3139 286 262 4141 2066 13 383 3139 286 4881 318 262 3139 286 262 4141 2066 13 383",
        ),
    ],
    ids=["SmolLM2", "distilgpt2"],
)
def test_twenty_greedy_tokens_in_float32(model, parameters, prompt, expected):
    with ipusim.GenerationSession(model, context=32, precision="float32") as session:
        assert session.tokenize(PROMPT) == tokens(prompt)
        assert session.generate([PROMPT], 20)[0].tokens == tokens(expected)
        assert session.estimate().parameters == parameters


def test_a_published_chat_template():
    expected = "1 9690 198 2683 359 253 5356 5646 11173 3365 3511 308 34519 28 7018 411 407 19712 8182 2 198"
    expected += " 1 4093 198 26843 2 198 1 520 9531 198"
    assert ipusim.GenerationSession(SMOL).tokenize("Hi", chat=True) == tokens(expected)
