"""What a config.json alone says, and what is refused."""

import json
from dataclasses import fields

import numpy as np
import pytest
from safetensors.numpy import load_file

import ipusim
from ipusim.frontend.checkpoints.families import decoder_of
from support.decoders import FAMILIES, FOLDER, copied, session

_7B = {"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_70B = {"vocab_size": 128256, "hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_FACTORS = {"short_factor": [1.0, 1.5], "long_factor": [2.0, 3.0]}


def described(family, file="config.json", **changes):
    """All that decides the arithmetic."""
    decoder = decoder_of(json.loads((FOLDER / family / file).read_text()) | changes, 24)
    found = {field.name: getattr(decoder, field.name) for field in fields(decoder)}
    return found | {"rotary": decoder.rotary and decoder.rotary.table(24).tolist()}


@pytest.mark.parametrize(
    ("config", "parameters"),
    [
        (_7B | {"model_type": "llama", "intermediate_size": 11008}, 6_738_415_616),
        (_70B | {"model_type": "llama", "intermediate_size": 28672, "num_key_value_heads": 8}, 70_553_706_496),
        (_7B | _EXPERTS | {"model_type": "mixtral", "intermediate_size": 14336}, 46_702_792_704),
    ],
    ids=["llama-2-7b", "llama-3-70b", "mixtral-8x7b"],
)
def test_the_parameters_of_large_models(config, parameters):
    assert decoder_of(config, 2048).parameters == parameters


@pytest.mark.parametrize("family", FAMILIES)
def test_both_versions_of_a_config_describe_the_saved_weights(family):
    assert described(family, "config4.json") == described(family)
    saved = [each for file in (FOLDER / family).glob("*.safetensors") for each in load_file(file).values()]
    config = json.loads((FOLDER / family / "config.json").read_text())
    assert decoder_of(config, 24).parameters == sum(map(np.size, saved))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phi3", {"rope_scaling": {"type": "su", **_FACTORS}}),
        ("phi3", {"rope_scaling": {"type": "yarn", **_FACTORS}}),
        ("gptj", {"scale_attn_weights": False}),
        ("qwen3", {"mlp_bias": True}),
        ("llama", {"sliding_window": 3}),
    ],
)
def test_older_names_and_the_settings_of_other_families_change_nothing(family, changes):
    assert described(family, **changes) == described(family)


def test_only_some_families_list_the_layers_that_have_a_window():
    listed = {"sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"]}
    assert described("mistral", **listed)["windows"] == described("gemma2", **listed)["windows"] == (0, 3)
    assert described("mixtral", **listed)["windows"] == described("phi3", **listed)["windows"] == (3, 3)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"model_type": "mamba"}, "model_type is 'mamba', but ipusim has only gpt2, gptj, llama"),
        ("llama", {"quantization_config": {"bits": 4}}, "sets quantization_config"),
        ("llama", {"per_layer_config": {"0": {"head_dim": 2}}}, "sets per_layer_config"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
        ("llama", {"rope_parameters": {"rope_type": "proportional"}}, "rope_type is 'proportional'"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "the same for all layers"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic"}, "max_position_embeddings": 8}, "past 8"),
        ("llama", {"num_key_value_heads": 3}, "cannot share 3"),
        ("llama", {"hidden_size": "16"}, "hidden_size must be a whole number"),
        ("phi3", {"original_max_position_embeddings": 8}, "longrope .* after 8 tokens"),
        ("gemma2", {"use_bidirectional_attention": True}, "sets use_bidirectional_attention"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("gpt2", {"add_cross_attention": True}, "sets add_cross_attention"),
        ("gpt2", {"n_positions": 8}, "has 8 positions"),
        ("mixtral", {"num_experts_per_tok": 4}, "4 of 3 experts"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, changes, cause, tmp_path):
    with pytest.raises(ipusim.Error, match=cause):
        session(copied(family, tmp_path, **changes))
