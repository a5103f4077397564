"""Prefill and decoding share the weights and the cache, and sizes follow from a config."""

import json
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ipusim
from support import decoders
from support.decoders import PROMPTS, assert_as_transformers, greedy, session

SYSTEMS = [
    {"tiles": 7, "spread": True},
    {"ipus": 3, "micro_batches": 3},
    {"ipus": 9},
    {"ipus": 2, "tensor_parallel": 2},
    {"ipus": 2, "quantize": "int4"},
    {"offload": ["weights", "cache"]},
]


def llama(folder, **sizes):
    config = {"model_type": "llama", "vocab_size": 512, "num_attention_heads": 4, "num_hidden_layers": 4}
    config |= {"hidden_size": 128, "intermediate_size": 448}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    return folder


@pytest.mark.parametrize("options", SYSTEMS, ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_both_programs_have_each_weight_and_the_cache_on_the_same_tiles(family, options):
    programs = session(family, batch_size=3, **options)._programs

    def places(compiled):
        held = (v for v in compiled.schedule.resident if programs._is_weight(v) or v.name.endswith(("keys", "values")))
        return Counter((variable.likeness, compiled.schedule.mappings[variable]) for variable in held)

    assert len(places(programs.prefill)) > 20
    assert places(programs.prefill) == places(programs.decode)


def test_each_weight_is_read_once_and_each_program_is_compiled_once(monkeypatch):
    phases, reads = Counter(), Counter()
    opened = session("mistral", batch_size=3, progress=lambda name, done, _: phases.update([name] * (done == 1)))
    files = opened._model.files
    read = files.read
    monkeypatch.setattr(files, "read", lambda stored: reads.update([stored]) or read(stored))
    for _ in range(2):
        assert_as_transformers(greedy(opened), "mistral")
    assert set(reads.values()) == {1}
    assert phases["Planning operators"] == 2


@pytest.mark.parametrize("chunk_tokens", [1, 2, 5, 99])
def test_the_length_of_a_chunk_changes_no_result(chunk_tokens):
    opened = session("gemma2", batch_size=3, chunk_tokens=chunk_tokens)
    assert_as_transformers(greedy(opened), "gemma2")
    assert opened.estimate(7).chunks == -(-7 // chunk_tokens)


@pytest.mark.parametrize("family", decoders.FAMILIES)
def test_quantised_decoders_stay_near_and_do_not_depend_on_the_chips(family):
    exact = np.load(decoders.FOLDER / family / "logits.npy")[:, 0]
    errors = {}
    for kind in ("int8", "int4"):
        alone = greedy(session(family, batch_size=3, quantize=kind), steps=2)
        errors[kind] = np.linalg.norm(alone[:, 0] - exact) / np.linalg.norm(exact)
    spread = greedy(session(family, batch_size=3, quantize="int4", ipus=2, tensor_parallel=2), steps=2)
    np.testing.assert_allclose(spread, alone, atol=1e-4)
    assert 1e-4 < errors["int8"] < min(0.05, errors["int4"] / 4)


@pytest.mark.parametrize("experts", [1, 3])
def test_experts_in_several_bundles(experts, monkeypatch):
    monkeypatch.setattr("ipusim.frontend.checkpoints.step._BUNDLE_ELEMENTS", experts * 16 * 8)
    opened = session("qwen3_moe", batch_size=3)
    assert_as_transformers(greedy(opened), "qwen3_moe")
    assert sum(each.name.endswith("experts.2/up") for each in opened.estimate().decode.operators) == 1


def test_numerics_show_what_quantising_loses_and_keeping_nodes_wins_it_back():
    opened = session("qwen3", batch_size=3, quantize="int4")
    exact = np.load(decoders.FOLDER / "qwen3" / "logits.npy")[:, 0]
    nodes = opened.numerics(PROMPTS, suggest=False).nodes
    lost = np.linalg.norm(greedy(opened, steps=1)[:, 0] - exact) / np.linalg.norm(exact)
    assert next(node.error for node in nodes if node.name == "/head") == pytest.approx(lost, rel=1e-3)
    blamed = [node.name for node in nodes if node.own_error > 1e-4]
    assert_as_transformers(greedy(session("qwen3", batch_size=3, quantize="int4", keep_float32=blamed)), "qwen3")


def test_a_prompt_that_overflows_leaves_nothing_behind(tmp_path):
    weights = load_file(path := decoders.copied("qwen3", tmp_path) / "model.safetensors")
    weights["model.embed_tokens.weight"][39] = np.inf
    save_file(weights, path)
    opened = session(tmp_path, chunk_tokens=2)
    before = greedy(opened, [[1, 2]], 3)
    with pytest.raises(ipusim.Error, match="not finite"):
        greedy(opened, [[1] * 9 + [39]])
    assert opened.numerics([[1] * 9 + [39]], suggest=False).first_fault.kind == "nan"
    np.testing.assert_array_equal(greedy(opened, [[1, 2]], 3), before)


@pytest.mark.parametrize("misuse", [lambda opened: opened.close(), lambda opened: opened.generate([[1]])])
def test_the_callback_cannot_disturb_its_own_session(misuse):
    opened = session("llama", batch_size=3)
    with pytest.raises(ipusim.Error, match="on_token cannot"):
        opened.generate(PROMPTS, on_token=lambda *_: misuse(opened))
    assert_as_transformers(greedy(opened), "llama")


def test_bytes_of_weights_and_cache(tmp_path):
    def sizes(**options):
        found = ipusim.GenerationSession(llama(tmp_path), context=64, batch_size=2, tiles=16, **options).estimate()
        return found.parameters, found.weight_bytes, found.cache_bytes

    norms, matrices, cached = 9 * 128, 2 * 512 * 128 + 4 * (4 * 128 + 3 * 448) * 128, 2 * 4 * 2 * 64 * 128
    plain = norms + matrices, 2 * (norms + matrices), 2 * cached
    assert sizes() == sizes(ipus=2, replicas=2, tensor_parallel=2) == sizes(offload=["weights", "cache"]) == plain
    assert sizes(quantize="int4")[1] == 2 * norms + matrices // 2 + matrices // 16
    assert sizes(quantize="int8", precision="float32")[1:] == (4 * norms + matrices + matrices // 8, 4 * cached)


@pytest.mark.parametrize("layers", [4, 18])
def test_matrices_of_almost_half_a_chip_are_cut_so_that_few_chips_are_wasted(layers, tmp_path):
    target = ipusim.load_target(overrides={"tiles": 8, "tile_memory_bytes": 480_000})
    folder = llama(tmp_path, hidden_size=512, intermediate_size=1792, num_hidden_layers=layers)
    found = ipusim.GenerationSession(folder, context=32, target=target, ipus="auto").estimate().summary()
    assert found["fits"]
    assert found["total_ipus"] <= 1.35 * (found["weight_bytes"] + found["cache_bytes"]) / target.memory_bytes
    given = ipusim.GenerationSession(folder, context=32, target=target, ipus=found["total_ipus"])
    assert given.estimate().summary() == found
