"""The operators on floats that onnxruntime's optimisers write."""

import numpy as np
import pytest

import ipusim
from support.chips import text_model
from support.contrib import TILES, contrib, normal
from support.models import onnxruntime_outputs
from support.nodes import Constant, assert_gradients_match_differences, assert_matches_onnxruntime, run_model


def ints(*values):
    return np.array(values, np.int32)


def attention(*optional, length=3, columns=48, dtype=np.float32, **attributes):
    x, w, b = normal(2, length, 12, dtype=dtype), normal(12, columns, dtype=dtype) / 3, normal(columns, dtype=dtype)
    return contrib("Attention", x, Constant(w), Constant(b), *optional, num_heads=2, **attributes)


def multi_head(*inputs, **attributes):
    return contrib("MultiHeadAttention", *inputs, num_heads=2, **attributes)


def embed(*optional, ids=None, segments=True, **attributes):
    words, positions, kinds, gamma = (Constant(normal(*shape)) for shape in ((11, 8), (6, 8), (2, 8), (8,)))
    ids = IDS if ids is None else ids
    inputs = ids, ids % 2 if segments else None, words, positions, kinds if segments else None, gamma, normal(1, 8)[0]
    return contrib("EmbedLayerNormalization", *inputs, *optional, **attributes)


def conv(*optional, **attributes):
    return contrib("FusedConv", IMAGE, Constant(normal(6, 2, 3, 3) / 4), *optional, group=2, **attributes)


X, BIAS, IMAGE, PAST = normal(2, 3, 16), normal(16), normal(2, 4, 5, 5), normal(2, 2, 2, 4, 8)
KEYS, VALUES = normal(2, 5, 16), normal(2, 5, 16)[::-1]
IDS, MASK = ints([4, 0, 10], [1, 2, 3]), ints([1, 1, 0, 0, 1, 1, 1], [1, 0, 1, 1, 1, 1, 1])
CASES = {
    "attention": attention(),
    "lengths as a mask": attention(ints(2, 3), scale=0.2),
    "ends and starts as a mask": attention(ints(3, 2, 1, 0)),
    "a row that is all masked": attention(ints(0, 2), mask_filter_value=-3.4e38),
    "a mask of keys": attention(MASK[:, :3], mask_filter_value=-2.0),
    "a mask that is dropped": attention(ints([0], [1])),
    "a mask for each query": attention(np.triu(np.ones((2, 3, 3), np.int32))),
    "causal, with a present": attention(unidirectional=1, outputs=2),
    "causal and padded on the left": attention(ints([0, 1, 1], [0, 0, 1]), unidirectional=1),
    "causal, with a past": attention(MASK, PAST, unidirectional=1, outputs=2),
    "one token after a past": attention(ints(5, 4), PAST, length=1, unidirectional=1, outputs=2),
    "values of another size": attention(columns=44, qkv_hidden_sizes=[16, 16, 12]),
    "an attention bias": attention(MASK[:, :3], None, normal(1, 2, 3, 3)),
    "lengths of keys": multi_head(X, KEYS, VALUES, normal(48), ints(4, 2)),
    "cached keys and values": multi_head(X, PAST[0], PAST[1], normal(48), MASK[:, :4]),
    "embedding": embed(outputs=2),
    "a masked embedding": embed(ints([1, 1, 0], [1, 0, 1]), outputs=3, epsilon=0.1),
    "given positions": embed(None, ints([5, 1, 2], [0, 0, 3]), segments=False, outputs=2),
    "one row of positions": embed(None, ints([5, 1, 2]), outputs=3, mask_index_type=0),
    "Gelu": contrib("Gelu", X),
    "BiasGelu": contrib("BiasGelu", X, BIAS),
    "FastGelu": contrib("FastGelu", X),
    "FastGelu with a bias": contrib("FastGelu", X, BIAS),
    "QuickGelu": contrib("QuickGelu", X),
    "SiLU": contrib("QuickGelu", X, alpha=1.0),
    "a scaled product": contrib("FusedMatMul", X, KEYS, transB=1, alpha=0.25),
    "transposed factors": contrib("FusedMatMul", X, normal(4, 3), transA=1, transB=1, alpha=3.0),
    "transposed batches": contrib(
        "FusedMatMul", normal(5, 2, 3, 4), normal(6, 2, 3, 5), transBatchA=1, transA=1, transBatchB=1, transB=1
    ),
    "a vector factor": contrib("TransposeMatMul", BIAS, KEYS, transA=1, transB=1),
    "Gemm and Relu": contrib("FusedGemm", X[0], KEYS[0], BIAS[:5], transB=1, beta=0.5, activation="Relu"),
    "Gemm and LeakyRelu": contrib("FusedGemm", X[0], X[1], transA=1, activation="LeakyRelu", activation_alpha=0.3),
    "Gemm and Selu": contrib(
        "FusedGemm", X[0], X[1].T, alpha=0.3, activation="Selu", activation_alpha=1.5, activation_gamma=0.7
    ),
    "Conv and Tanh": conv(activation="Tanh", strides=[2, 1], auto_pad="SAME_UPPER"),
    "Conv and Clip": conv(normal(6), activation="Clip", activation_params=[0.0, 0.6], pads=[1, 0, 1, 2]),
    "Conv and HardSigmoid": conv(activation="HardSigmoid", activation_params=[0.3, 0.4]),
    "Conv, a sum and Relu": conv(normal(6), normal(2, 6, 3, 3), activation="Relu"),
    "Conv and a sum": conv(None, normal(2, 6, 3, 3)),
}


@TILES
@pytest.mark.parametrize("case", CASES)
def test_against_onnxruntime(case, tiles):
    assert_matches_onnxruntime(*CASES[case], tiles=tiles)


def written_out(text, **constants):
    return text_model(f"g () => (float[] y) {{ {text} }}", **constants), {}


def last(x):
    return np.moveaxis(x, 1, -1)


def group_norm(x, more="y = Identity(n)"):
    text = f"m = InstanceNormalization(x, one, zero) r = Reshape(m, shape) s = Mul(r, g) n = Add(s, b) {more}"
    one, scales = np.ones(2, np.float32), {"g": GAMMA[:, None, None], "b": BETA[:, None, None]}
    return written_out(text, x=x.reshape(2, 2, -1), one=one, zero=0 * one, shape=np.array(x.shape), **scales)


def softmax(x):
    return written_out("y = Softmax(x)", x=x)


GAMMA, BETA, W = normal(4), normal(4)[::-1], normal(6, 4, 3, 2)
QKV, SQUARE = normal(2, 3, 2, 3, 8), np.random.default_rng(0).integers(2, size=(2, 1, 9, 9), dtype=np.int32)
Q, K, V = (QKV[:, :, :, n].reshape(2, 3, 16) for n in range(3))
TO_LAST = "y = Transpose <perm = [0, 2, 3, 1]>"
# onnxruntime has these only for GPUs. Each comes with a model of the same meaning that it can run.
EQUIVALENTS = {
    "packed queries, keys and values": (multi_head(QKV), multi_head(Q, K, V)),
    "packed keys and values": (multi_head(X, QKV[:, :, :, 1:]), multi_head(X, K, V)),
    "a mask for the longest text": (
        attention(SQUARE, PAST, outputs=2),
        attention(SQUARE[:, 0, 4:7, :7], PAST, outputs=2),
    ),
    "an inner bias": (contrib("BiasSoftmax", X, X[:, :1], axis=2, is_inner_broadcast=1), softmax(X + X[:, :1])),
    "an outer bias": (contrib("BiasSoftmax", X, X[1], axis=-1, is_inner_broadcast=0), softmax(X + X[1])),
    "BiasAdd": (contrib("BiasAdd", X, BIAS, Q), written_out("y = Sum(x, b, s)", x=X, b=BIAS, s=Q)),
    "BiasSplitGelu": (
        contrib("BiasSplitGelu", X, BIAS),
        written_out("a, b = Split <axis = 2, num_outputs = 2> (x) g = Gelu(b) y = Mul(a, g)", x=X + BIAS),
    ),
    "GemmFastGelu": (contrib("GemmFastGelu", X, KEYS[0].T, BIAS[:5]), contrib("FastGelu", X @ KEYS[0].T, BIAS[:5])),
    "NhwcConv": (
        contrib("NhwcConv", last(IMAGE), last(W), normal(6), strides=[1, 2]),
        written_out(f"c = Conv <strides = [1, 2]> (x, w, b) {TO_LAST} (c)", x=IMAGE, w=W, b=normal(6)),
    ),
    "GroupNorm": (contrib("GroupNorm", IMAGE, GAMMA, BETA, groups=2, activation=0, channels_last=0), group_norm(IMAGE)),
    "SkipGroupNorm and SiLU": (
        contrib("SkipGroupNorm", last(IMAGE), GAMMA, BETA, normal(2, 4), BIAS[:4], groups=2, activation=1),
        group_norm(IMAGE + (normal(2, 4) + BIAS[:4])[..., None, None], f"t = Sigmoid(n) u = Mul(n, t) {TO_LAST} (u)"),
    ),
}


@TILES
@pytest.mark.parametrize("case", EQUIVALENTS)
def test_against_an_equivalent(case, tiles):
    own, equivalent = EQUIVALENTS[case]
    for found, expected in zip(
        run_model(*own, tiles=tiles).values(), onnxruntime_outputs(*equivalent).values(), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("is_bidirectional", "behind", "ahead"),
    [
        (1, [0, 1, 2, 2, 2, 2, 3, 3, 3, 3], [0, 5, 6, 6, 6, 6, 7, 7, 7, 7]),
        (0, [0, 1, 2, 3, 4, 4, 5, 5, 6, 6], [0] * 10),
    ],
)
def test_relative_positions_fall_in_the_buckets_of_t5(is_bidirectional, behind, ahead):
    by_head, length = normal(3, 8), np.array(10)
    inputs = Constant(by_head.reshape(8, 3)), Constant(length), Constant(length)
    y = run_model(*contrib("RelativePositionBias", *inputs, max_distance=15, is_bidirectional=is_bidirectional))["y"]
    np.testing.assert_array_equal(y[0, :, :, 0], by_head[:, behind])
    np.testing.assert_array_equal(y[0, :, 0], by_head[:, ahead])


def test_a_model_converted_to_float16_masks_with_its_own_lowest_value():
    case = attention(ints(0, 2), dtype=np.float16, mask_filter_value=-3.4e38)
    found = run_model(*case)["y"]
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found[1], onnxruntime_outputs(*case)["y"][1], atol=1e-2)


def test_attention_has_a_gradient():
    assert_gradients_match_differences(*attention(MASK, PAST.astype(float), dtype=float, unidirectional=1, outputs=2))


@pytest.mark.parametrize(
    "case",
    [
        contrib("Attention", normal(1, 3, 64), Constant(normal(64, 96)), num_heads=2),
        contrib("FusedConv", IMAGE, Constant(normal(64, 4, 3, 3)), activation="Relu"),
        contrib("FusedMatMul", normal(3, 64), Constant(normal(32, 64)), transB=1, alpha=0.5),
        contrib("EmbedLayerNormalization", IDS, None, Constant(normal(99, 32)), normal(3, 32), None, *normal(2, 32)),
    ],
)
def test_the_weights_of_fused_operators_can_be_quantised(case):
    (weight,) = case[0].graph.initializer
    assert (
        ipusim.estimate(case[0], tiles=1, quantize="int8").summary()["chips"][0]["resident_bytes"]
        < weight.ByteSize() / 3
    )


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (attention(do_rotary=1), "the attribute do_rotary = 1 is not supported"),
        (attention(None, PAST, past_present_share_buffer=1), "past_present_share_buffer"),
        (attention(None, PAST, None, ints(4)), "the input past_sequence_length is not supported"),
        (attention(np.ones(8, np.int32)), r"mask_index must have the shape \[2\], \[4\], \[2, 3\]"),
        (attention(normal(2, 3)), "mask_index must be integers"),
        (attention(columns=47), "47 columns"),
        (attention(qkv_hidden_sizes=[16.0]), "qkv_hidden_sizes must be a list of int"),
        (attention(columns=44, qkv_hidden_sizes=[16, 16, 12], outputs=2), "keys and values of one size"),
        (multi_head(QKV, None, None, normal(48)), "bias is not supported with packed"),
        (embed(ids=-IDS), "input_ids is -"),
        (embed(ids=np.zeros((1, 7), np.int32)), "7 tokens, but position_embedding has 6 rows"),
        (conv(activation="Mish"), "activation is 'Mish'"),
        (conv(activation="Clip"), "activation_params must give min and max"),
        (conv(output_padding=[1, 1]), "the attribute output_padding"),
        (conv(strides=2), "strides must be a list of int"),
        (contrib("BiasGelu", None, BIAS), "its input x is missing"),
        (contrib("BiasGelu", X, BIAS[:1]), r"bias must have the shape \[16\]"),
        (contrib("Gelu", X, approximate="tanh"), "the attribute approximate"),
        (contrib("GroupNorm", IMAGE, GAMMA, BETA, groups=2, activation=2), "activation is 2"),
    ],
)
def test_what_is_lacking_or_wrong_is_refused_by_name(case, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*case)
