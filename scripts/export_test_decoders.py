"""Writes tests/data/decoders: a tiny random checkpoint of each family as transformers saves it, with its logits.

The files are committed, so the tests need no PyTorch. To write them again, in an environment of its own:

    pip install torch==2.13.0 transformers==4.57.6
    python scripts/export_test_decoders.py [FAMILY ...]      # config4.json, which is all that version 4 writes
    pip install transformers==5.27.1
    python scripts/export_test_decoders.py [FAMILY ...]
"""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

FOLDER = Path(__file__).parents[1] / "tests" / "data" / "decoders"
PROMPTS, STEPS = ([5, 17, 3, 30, 9, 22, 11], [8], [21, 4, 13]), 12

_TOKENS = {"vocab_size": 40, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_OLD = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
_NEW = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "max_position_embeddings": 32}
_NEW |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_LLAMA3 = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16}
_LONG = {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 3.0]}
FAMILIES = {
    "gpt2": _OLD | {"scale_attn_by_inverse_layer_idx": True},
    "gptj": _OLD | {"rotary_dim": 4},
    "llama": _NEW
    | {"head_dim": 8, "rope_theta": 50.0, "rope_scaling": {"rope_type": "llama3", **_LLAMA3}}
    | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "mistral": _NEW | {"sliding_window": 5},
    "qwen2": _NEW | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1, "rope_scaling": _YARN},
    "qwen3": _NEW | {"head_dim": 6, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "gemma2": _NEW
    | {"head_dim": 8, "sliding_window": 4, "query_pre_attn_scalar": 6}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "phi3": _NEW | {"max_position_embeddings": 128, "original_max_position_embeddings": 32, "rope_scaling": _LONG},
    "mixtral": _NEW | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen3_moe": _NEW
    | {"head_dim": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [0]},
}


def export(family: str, config: transformers.PretrainedConfig) -> None:
    """The weights of mistral are bfloat16, and those of qwen2 are in several files."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        is_scale = weight.ndim == 1 and name.endswith("weight") and family != "gemma2"
        weight.data = (0.3 * torch.randn_like(weight) + is_scale).bfloat16().float()
    saved = copy.deepcopy(model).to(torch.bfloat16 if family == "mistral" else torch.float32)
    saved.save_pretrained(FOLDER / family, max_shard_size="10kB" if family == "qwen2" else "1GB")
    logits = np.zeros((len(PROMPTS), STEPS, config.vocab_size), np.float32)
    for row, prompt in enumerate(PROMPTS):
        for step in range(STEPS):
            tokens = [*prompt, *logits[row, :step].argmax(axis=-1).tolist()]
            logits[row, step] = model(torch.tensor([tokens])).logits[0, -1].detach().numpy()
    np.save(FOLDER / family / "logits.npy", logits)


for name in sys.argv[1:] or FAMILIES:
    own = transformers.AutoConfig.for_model(name, **copy.deepcopy(_TOKENS | FAMILIES[name]))
    (FOLDER / name).mkdir(parents=True, exist_ok=True)
    if transformers.__version__.startswith("4."):
        own.to_json_file(FOLDER / name / "config4.json")
    else:
        export(name, own)
(FOLDER / "prompts.json").write_text(json.dumps(PROMPTS) + "\n")
