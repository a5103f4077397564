"""Tiny decoders: those that transformers saved, one that recites a text, and an oracle in NumPy."""

import json
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401  It lets safetensors read bfloat16.
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, processors

import ipusim

FOLDER = Path(__file__).parents[1] / "data" / "decoders"
FAMILIES = sorted(path.name for path in FOLDER.iterdir() if path.is_dir())
PROMPTS = json.loads((FOLDER / "prompts.json").read_text())
STEPS = 12


def session(model, **keywords):
    """For a family's name, or a path."""
    model = FOLDER / model if isinstance(model, str) else model
    return ipusim.GenerationSession(model, **{"context": 24, "precision": "float32", "tiles": 2} | keywords)


def greedy(opened, prompts=PROMPTS, steps=STEPS):
    """[prompt, step, token]"""
    return np.stack([each.logits for each in opened.generate(prompts, steps, ignore_eos=True)])


def assert_as_transformers(logits, family, rows=slice(None)):
    np.testing.assert_allclose(logits, np.load(FOLDER / family / "logits.npy")[rows], atol=1e-4, rtol=0)


def copied(family, folder, **changes):
    """A copy of a family's checkpoint, with some values of its config changed."""
    shutil.copytree(FOLDER / family, folder, dirs_exist_ok=True)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


def mistral_logits(folder, tokens):
    """After each token, in float64, from the whole text at once and with no cache."""
    config = json.loads((folder / "config.json").read_text())
    weights = {name: each.astype(np.float64) for name, each in load_file(folder / "model.safetensors").items()}
    heads, size, places = config["num_attention_heads"], config["head_dim"], np.arange(len(tokens))
    turns = np.exp(1j * np.outer(places, config["rope_parameters"]["rope_theta"] ** (-np.arange(0, size, 2) / size)))
    distances = places[:, None] - places
    is_seen = (distances >= 0) & (distances < (config["sliding_window"] or np.inf))

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def norm(x, name):
        return weights[f"{name}.weight"] * x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"])

    def by_head(x):
        x = x.reshape(len(tokens), -1, size).transpose(1, 0, 2)
        return x.repeat(heads // len(x), axis=0)

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        normed = norm(x, f"{layer}.input_layernorm")
        query, key, value = (by_head(linear(normed, f"{layer}.self_attn.{each}_proj")) for each in "qkv")
        query, key = ((each[..., : size // 2] + 1j * each[..., size // 2 :]) * turns for each in (query, key))
        shares = np.exp(np.einsum("hqe,hke->hqk", query, key.conj()).real / np.sqrt(size)) * is_seen
        mixed = (shares / shares.sum(-1, keepdims=True)) @ value
        x = x + linear(np.concatenate(mixed, axis=-1), f"{layer}.self_attn.o_proj")
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(normed, f"{layer}.mlp.{each}_proj") for each in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


#: The reciting model follows each of these with the next. Three bytes spell the euro sign.
PIECES = ["<unk>", "<s>", "a", "▁", "b", "<0xE2>", "<0x82>", "<0xAC>", "\t", "\x1b", "c", "\n", "d", "</s>", "e", "f"]
END = PIECES.index("</s>")
#: What it says after "a".
RECITED = " b€\t\x1bc\nd"


def reciter(folder, **tokenizer_config):
    """A checkpoint with a tokenizer. Its one block adds nothing, and its head maps each token to the next."""
    count, tokenizer = len(PIECES), Tokenizer(models.BPE({x: n for n, x in enumerate(PIECES)}, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    # Like Llama's, it drops a space at the start of a text.
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    same, block = np.eye(count, dtype=np.float32), "model.layers.0"
    matrices = [f"self_attn.{each}" for each in "qkvo"] + [f"mlp.{each}" for each in ("gate", "up", "down")]
    norms = [f"{block}.input_layernorm", f"{block}.post_attention_layernorm", "model.norm"]
    weights = {f"{block}.{name}_proj": 0 * same for name in matrices} | {name: same.sum(0) for name in norms}
    weights |= {"model.embed_tokens": same, "lm_head": np.roll(same, 1, axis=0)}
    config = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), count)
    config |= {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1, "eos_token_id": END}
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file({f"{name}.weight": each for name, each in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return folder
