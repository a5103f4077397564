"""What each family's config and checkpoint say, in the terms of `Decoder`. The defaults are those of transformers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ipusim.errors import Error
from ipusim.frontend.checkpoints.config import Config
from ipusim.frontend.checkpoints.decoder import Decoder, Experts
from ipusim.frontend.checkpoints.rotary import Rotary, plain_frequencies, rotary_of
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.composites.arithmetic import gelu

_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    **dict.fromkeys(("silu", "swish"), lambda x: x * expr.sigmoid(x)),
    "gelu": partial(gelu, is_approximate=False),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), partial(gelu, is_approximate=True)),
    "relu": lambda x: expr.maximum(x, 0),
}
_QKV, _MLP = ("query", "key", "value"), ("gate", "up", "down")


def _within(prefix: str, **modules: str) -> dict[str, str]:
    return {role: f"{prefix}.{module}" for role, module in modules.items()}


def _gpt2(config: Config, context: int) -> Decoder:
    config.refuse("add_cross_attention")
    hidden, heads, layers = config.count("n_embd"), config.count("n_head"), config.count("n_layer")
    if hidden % heads:
        raise Error(f"the config's n_embd, {hidden}, must be a multiple of n_head, {heads}")
    if context > (positions := config.count("n_positions")):
        raise Error(f"the model has {positions:,} positions, so the context cannot be {context:,}")
    scale = (hidden // heads) ** -0.5 if config.flag("scale_attn_weights", otherwise=True) else 1.0
    by_layer = config.flag("scale_attn_by_inverse_layer_idx")
    block = dict.fromkeys(_QKV, "attn.c_attn") | {"output": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
    return Decoder(
        vocabulary=config.count("vocab_size"),
        hidden=hidden,
        layers=layers,
        heads=heads,
        key_heads=heads,
        head_size=hidden // heads,
        feed_forward=config.count("n_inner", 4 * hidden),
        activation=config.choice("activation_function", _ACTIVATIONS, "gelu_new"),
        norm="layer",
        epsilon=config.number("layer_norm_epsilon", 1e-5),
        modules=_within("transformer", embedding="wte", positions="wpe", final_norm="ln_f")
        | _within("transformer.h.{layer}", attention_norm="ln_1", mlp_norm="ln_2", **block)
        | {"head": "lm_head"},
        biased=block.keys(),
        is_tied=config.flag("tie_word_embeddings"),
        scales=tuple(scale / (layer + 1) if by_layer else scale for layer in range(layers)),
        windows=(0,) * layers,
        positions=positions,
        stores_inputs_first=True,
    )


def _gptj(config: Config, context: int) -> Decoder:
    """Without a norm of its own, the feed-forward network reads what attention reads."""
    like = _gpt2(config.changed(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False), context)
    if (width := config.count("rotary_dim", like.head_size)) > like.head_size:
        raise Error(f"the config's rotary_dim, {width}, is more than a head's {like.head_size} elements")
    block = _within("attn", query="q_proj", key="k_proj", value="v_proj", output="out_proj")
    block |= {"attention_norm": "ln_1", "up": "mlp.fc_in", "down": "mlp.fc_out"}
    modules = {role: like.modules[role] for role in ("embedding", "final_norm", "head")}
    return replace(
        like,
        modules=modules | _within("transformer.h.{layer}", **block),
        biased=("up", "down", "head"),
        rotary=Rotary(plain_frequencies(10_000, width), is_interleaved=True),
        stores_inputs_first=False,
    )


def _llama(config: Config, context: int, activation: str = "hidden_act", **others: str) -> Decoder:
    """`others` are the modules of a block that a family names otherwise, or has besides."""
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    layers, head_size = config.count("num_hidden_layers"), config.count("head_dim", hidden // heads)
    block = _within("self_attn", query="q_proj", key="k_proj", value="v_proj", output="o_proj")
    block |= _within("mlp", gate="gate_proj", up="up_proj", down="down_proj")
    block |= {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm", **others}
    return Decoder(
        vocabulary=config.count("vocab_size"),
        hidden=hidden,
        layers=layers,
        heads=heads,
        key_heads=config.count("num_key_value_heads", heads),
        head_size=head_size,
        feed_forward=config.count("intermediate_size"),
        activation=config.choice(activation, _ACTIVATIONS, "silu"),
        norm="rms",
        epsilon=config.number("rms_norm_eps", 1e-6),
        modules=_within("model", embedding="embed_tokens", final_norm="norm")
        | _within("model.layers.{layer}", **block)
        | {"head": "lm_head"},
        biased=(*_QKV, "output") * config.flag("attention_bias") + _MLP * config.flag("mlp_bias"),
        is_tied=config.flag("tie_word_embeddings"),
        scales=(head_size**-0.5,) * layers,
        windows=(0,) * layers,
        rotary=rotary_of(config, head_size, context, is_phi=config.get("model_type") == "phi3"),
    )


def _sliding(like: Decoder, config: Config, slides: Callable[[int], bool] = lambda _: True) -> Decoder:
    """`slides` tells the layers with a window, unless the config lists them."""
    kinds = {"sliding_attention": True, "full_attention": False}
    listed = [
        Config({"layer_types": each}).choice("layer_types", kinds) for each in config.items("layer_types", like.layers)
    ]
    window = config.count("sliding_window", 0, least=0)
    return replace(like, windows=tuple(window * each for each in listed or map(slides, range(like.layers))))


def _mistral(config: Config, context: int, **others: str) -> Decoder:
    return replace(_sliding(_llama(config, context, **others), config), biased=())


def _phi3(config: Config, context: int) -> Decoder:
    fused = dict.fromkeys(_QKV, "self_attn.qkv_proj") | dict.fromkeys(("gate", "up"), "mlp.gate_up_proj")
    return _mistral(config.changed(layer_types=None), context, **fused)


def _qwen(config: Config, context: int, **others: str) -> Decoder:
    like, first = _llama(config.changed(mlp_bias=False), context, **others), config.count("max_window_layers", least=0)
    return _sliding(like, config, lambda layer: layer >= first) if config.flag("use_sliding_window") else like


def _qwen2(config: Config, context: int) -> Decoder:
    return replace(_qwen(config, context), biased=_QKV)


def _qwen3(config: Config, context: int, **others: str) -> Decoder:
    return _qwen(config, context, **_within("self_attn", query_norm="q_norm", key_norm="k_norm"), **others)


def _gemma2(config: Config, context: int) -> Decoder:
    config.refuse("use_bidirectional_attention")
    norms = {"attended_norm": "post_attention", "mlp_norm": "pre_feedforward", "mixed_norm": "post_feedforward"}
    norms = {role: f"{name}_layernorm" for role, name in norms.items()}
    like = _llama(config.changed(mlp_bias=False), context, "hidden_activation", **norms)
    return replace(
        _sliding(like, config, lambda layer: layer % 2 == 0),
        norm="rms from zero",
        scales=(config.count("query_pre_attn_scalar") ** -0.5,) * like.layers,
        embedding_scale=like.hidden**0.5,
        score_cap=config.number("attn_logit_softcapping", 0),
        logit_cap=config.number("final_logit_softcapping", 0),
    )


def _mixtral(config: Config, context: int) -> Decoder:
    experts = _within("block_sparse_moe.experts.{expert}", expert_gate="w1", expert_up="w3", expert_down="w2")
    like = _mistral(config.changed(layer_types=None), context, router="block_sparse_moe.gate", **experts)
    counts = config.count("num_local_experts"), config.count("num_experts_per_tok")
    return replace(like, experts=Experts(*counts, like.feed_forward, True, range(like.layers)))


def _qwen3_moe(config: Config, context: int) -> Decoder:
    experts = _within("mlp.experts.{expert}", **{f"expert_{role}": f"{role}_proj" for role in _MLP})
    like = _qwen3(config, context, router="mlp.gate", **experts)
    step, dense = config.count("decoder_sparse_step", 1), config.items("mlp_only_layers")
    layers = {layer for layer in range(step - 1, like.layers, step) if layer not in dense}
    count = config.count("num_local_experts" if config.get("num_local_experts") else "num_experts")
    sizes = count, config.count("num_experts_per_tok"), config.count("moe_intermediate_size")
    like = replace(like, experts=Experts(*sizes, config.flag("norm_topk_prob"), layers))
    return _sliding(like, config.changed(layer_types=None)) if config.flag("use_sliding_window") else like


def _rope(theta: float, positions: int, **others: object) -> dict[str, object]:
    return {"rope_theta": theta, "max_position_embeddings": positions, **others}


_QWEN = _rope(1e4, 32_768, num_key_value_heads=32, sliding_window=4096, max_window_layers=28)
_GEMMA = {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True, "query_pre_attn_scalar": 256}
_GEMMA |= {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
FAMILIES: dict[str, tuple[Callable[[Config, int], Decoder], Mapping[str, object]]] = {
    "gpt2": (_gpt2, {"n_positions": 1024, "tie_word_embeddings": True}),
    "gptj": (_gptj, {"n_positions": 2048, "rotary_dim": 64}),
    "llama": (_llama, _rope(1e4, 2048)),
    "mistral": (_mistral, _rope(1e4, 131_072, num_key_value_heads=8, sliding_window=4096)),
    "qwen2": (_qwen2, _QWEN),
    "qwen3": (_qwen3, _QWEN | {"head_dim": 128}),
    "gemma2": (_gemma2, _rope(1e4, 8192, num_key_value_heads=4, head_dim=256, sliding_window=4096, **_GEMMA)),
    "phi3": (_phi3, _rope(1e4, 4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5)),
    "mixtral": (_mixtral, _rope(1e6, 131_072, num_key_value_heads=8, rms_norm_eps=1e-5)),
    "qwen3_moe": (_qwen3_moe, _QWEN | {"num_key_value_heads": 4}),
}


def decoder_of(values: Mapping[str, Any], context: int) -> Decoder:
    """For the values of a config.json."""
    Config(values).refuse("quantization_config", "per_layer_config")
    if not Config(values).flag("is_causal", otherwise=True):
        raise Error("the config sets is_causal to false, but a token of a decoder sees only those before it")
    describe, defaults = Config(values).choice("model_type", FAMILIES)
    decoder: Decoder = describe(Config(values, defaults), context)
    return decoder
