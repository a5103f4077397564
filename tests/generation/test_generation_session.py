import shutil

import numpy as np
import pytest

import ipusim
from support.decoders import FOLDER, PROMPTS, assert_as_transformers, copied, greedy, mistral_logits, reciter, session


@pytest.fixture(scope="module")
def pair():
    """A session with room for two prompts, which the tests share."""
    with session("mistral", batch_size=2) as opened:
        yield opened


def assert_as_the_oracle(folder, prompt, result):
    expected = mistral_logits(folder, prompt + result.tokens[:-1])[len(prompt) - 1 :]
    np.testing.assert_allclose(result.logits, expected, atol=1e-4, rtol=0)
    assert result.tokens == expected.argmax(axis=-1).tolist()


def test_the_oracle_agrees_with_transformers():
    tokens = np.load(FOLDER / "mistral" / "logits.npy")[0].argmax(axis=-1).tolist()
    assert_as_transformers(mistral_logits(FOLDER / "mistral", PROMPTS[0] + tokens[:-1])[-12:], "mistral", 0)


@pytest.mark.parametrize("window", [150, pytest.param(None, marks=pytest.mark.thorough)])
def test_prompts_of_several_chunks_and_text_up_to_the_end_of_the_context(window, tmp_path):
    """The context is no multiple of the chunk, and the prompts end on both sides of a chunk's edge."""
    folder, random = copied("mistral", tmp_path, sliding_window=window), np.random.default_rng(0)
    prompts = [random.integers(40, size=length).tolist() for length in (297, 128, 129, 3, 300, 256)]
    opened = session(folder, context=300, batch_size=3, tiles=16)
    results = opened.generate(prompts, 6, ignore_eos=True)
    assert [len(each.tokens) for each in results] == [4, 6, 6, 6, 1, 6]
    for prompt, result in zip(prompts, results, strict=True):
        assert_as_the_oracle(folder, prompt, result)
    one, three = (opened.estimate(length).summary() for length in (128, 297))
    assert three["time_to_first_token_seconds"] == pytest.approx(3 * one["time_to_first_token_seconds"])


def test_more_prompts_than_the_batch_and_calls_that_leave_nothing_behind(pair):
    (long,) = pair.generate([[7] * 20], 100, ignore_eos=True)
    assert len(long.tokens) == 5
    assert_as_the_oracle(FOLDER / "mistral", [7] * 20, long)
    assert_as_transformers(logits := greedy(pair), "mistral")
    pair.close()
    assert greedy(pair, PROMPTS[::-1])[::-1].tobytes() == logits.tobytes()
    assert pair.generate([]) == []


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tensor_parallel": 2}),
        ("qwen3", {"offload": ["weights", "cache"]}),
        ("gpt2", {"replicas": 3}),
        *(
            pytest.param(family, options, marks=pytest.mark.thorough)
            for family in ("gpt2", "gemma2", "phi3", "qwen3_moe")
            for options in (
                {"tensor_parallel": 2, "ipus": 2, "micro_batches": 3},
                {"tensor_parallel": 4, "offload": "cache"},
                {"offload": "weights", "io_tiles": 1, "replicas": 3},
            )
        ),
    ],
    ids=str,
)
def test_systems_give_the_same_logits(family, options):
    opened = session(family, batch_size=3, **options)
    assert_as_transformers(greedy(opened), family)
    summary = opened.estimate().summary()
    assert summary["total_ipus"] == np.prod([options.get(name, 1) for name in ("ipus", "replicas", "tensor_parallel")])
    assert bool(summary["decode"]["offchip_bytes"]) == ("offload" in options)


def test_float16_is_the_default_and_halves_the_bytes(pair):
    half = ipusim.GenerationSession(FOLDER / "mistral", context=24, batch_size=2, tiles=2)
    expected = np.load(FOLDER / "mistral" / "logits.npy")[:, :1]
    assert 0 < np.linalg.norm(greedy(half, steps=1) - expected) < 0.01 * np.linalg.norm(expected)
    # Keys and values, of 2 layers, 2 prompts, 2 heads, 24 positions and 4 elements.
    for opened, element_bytes in ((half, 2), (pair, 4)):
        summary = opened.estimate().summary()
        assert summary["weight_bytes"] == element_bytes * summary["parameters"]
        assert summary["cache_bytes"] == element_bytes * 2 * 2 * 2 * 2 * 24 * 4


def test_an_estimate_needs_only_the_config(pair, tmp_path):
    alone = session(tmp_path / shutil.copy(FOLDER / "mistral" / "config.json", tmp_path), batch_size=2)
    summary = alone.estimate(5).summary()
    assert summary == pair.estimate(5).summary()
    assert summary["tokens_per_second"] == pytest.approx(2 / summary["time_per_token_seconds"])
    assert summary["time_to_first_token_seconds"] > summary["time_per_token_seconds"] == summary["decode"]["seconds"]
    with pytest.raises(ipusim.Error, match=r"no model\.safetensors, so it can only be estimated"):
        alone.generate(PROMPTS)


def test_a_prompt_samples_by_the_seed_whatever_is_in_its_batch(pair):
    def sampled(opened, prompts):
        return [each.tokens for each in opened.generate(prompts, 6, temperature=3.0, ignore_eos=True)]

    first, second = sampled(pair, [[8], [8]])
    assert first != second
    assert sampled(pair, [[8], [21, 4]])[0] == first
    assert sampled(session("mistral"), [[8], [8]]) == [first, second]
    assert sampled(session("mistral", seed=1), [[8]]) != [first]


def test_each_remedy_fits_both_programs(tmp_path):
    model, keywords = reciter(tmp_path), {"batch_size": 4, "context": 64, "tiles": 1}
    needed_bytes = session(model, **keywords).estimate().prefill.memory.max_tile_bytes
    target = ipusim.load_target(overrides={"tile_memory_bytes": needed_bytes * 3 // 4})
    misfit = session(model, target=target, **keywords)
    remedies = misfit.remedies(20)
    assert {"context", "batch_size", "precision"} <= {name for remedy in remedies for name in remedy.options}
    for remedy in remedies:
        assert session(model, target=target, **keywords | remedy.options).estimate(20).summary()["fits"]
    assert remedies[0].options == {"context": 32}
    with pytest.raises(ipusim.DoesNotFitError, match="--batch-size") as refusal:
        misfit.generate([[1] * 60])
    assert "--context" not in str(refusal.value)


@pytest.mark.parametrize(
    ("prompts", "keywords", "cause"),
    [
        ([[1] * 25], {}, "25 tokens, but the context is 24"),
        ([[]], {}, "a prompt is empty"),
        ("", {}, "a prompt is empty"),
        ([[40]], {}, "the token 40 is outside the model's vocabulary, 0 to 39"),
        ([[-1]], {}, "the token -1 is outside"),
        ([[1.5]], {}, "text or a list of token ids"),
        ([1, 2], {}, "text or a list of token ids"),
        (None, {}, "the prompts are a list"),
        ("words", {}, r"no tokenizer\.json"),
        ([[1]], {"chat": True}, "a prompt is text, not"),
        ([[1]], {"max_new_tokens": 0}, "max_new_tokens must be"),
    ],
)
def test_a_bad_prompt_says_why(pair, prompts, keywords, cause):
    with pytest.raises(ipusim.Error, match=cause):
        pair.generate(prompts, **keywords)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"context": 0}, "context must be"),
        ({"batch_size": 3, "micro_batches": 2}, "a batch of 3 cannot be cut into 2"),
        ({"state": {"a": "b"}}, "keeps its own cache"),
        ({"clip_norm": 1.0}, "is for training"),
    ],
)
def test_a_bad_keyword_says_why(keywords, cause):
    with pytest.raises(ipusim.Error, match=cause):
        session("llama", **keywords)
