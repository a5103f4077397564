"""What attention over a checkpoint's cache costs, and that blocks do not change it."""

import json
from pathlib import Path

import numpy as np
import pytest

import ipusim

DATA = Path(__file__).parents[1] / "data" / "decoders"


def attention_steps(profile):
    return [step for step in profile.steps if profile.operators[step.operator].type == "Attention"]


def estimate(folder, context):
    """Of one layer with the attention of Llama 2 7B."""
    config = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 1}
    config |= {"intermediate_size": 64, "vocab_size": 64, "max_position_embeddings": 32768}
    (folder / "config.json").write_text(json.dumps(config))
    with ipusim.GenerationSession(folder, context=context, chunk_tokens=128) as session:
        return session.estimate()


def test_decoding_reads_the_cache_where_it_lies(tmp_path):
    found = estimate(tmp_path, 2048)
    steps = attention_steps(found.decode)
    assert sum(int(step.received_bytes.sum()) for step in steps) < found.cache_bytes / 10
    assert "rearrange" not in [step.name for step in steps]
    assert [step.name for step in attention_steps(found.prefill)].count("matmul") == 2


def test_scores_take_no_more_memory_at_a_longer_context(tmp_path):
    """All at once, those of the longer one would take 268 MB, and their powers as much again."""
    short, long = (estimate(tmp_path, context) for context in (4096, 32768))
    peaks = [
        max(int(step.live_bytes.sum()) for step in each.prefill.steps) - each.cache_bytes for each in (short, long)
    ]
    assert long.summary()["fits"]
    assert peaks[1] < 1.25 * peaks[0]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_blocks_give_the_logits_of_transformers(tmp_path, family):
    config = json.loads((DATA / family / "config.json").read_text()) | {"max_position_embeddings": 512}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").symlink_to(DATA / family / "model.safetensors")
    prompts = json.loads((DATA / "prompts.json").read_text())
    with ipusim.GenerationSession(
        tmp_path, context=400, batch_size=3, tiles=4, precision="float32", allow_oom=True
    ) as session:
        logits = [each.logits for each in session.generate(prompts, 12, ignore_eos=True)]
        assert [step.name for step in attention_steps(session.estimate().prefill)].count("matmul") >= 2 * 2 * 4
    np.testing.assert_allclose(logits, np.load(DATA / family / "logits.npy"), atol=1e-4)
