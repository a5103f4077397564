"""onnxruntime's operators for decoders."""

import numpy as np
import pytest

import ipusim
from support.contrib import contrib, normal
from support.models import onnxruntime_outputs
from support.nodes import Constant, assert_matches_onnxruntime, one_node, run_model

TILES = pytest.mark.parametrize("tiles", [1, 3, 16])
HEADS, GROUPS, SIZE = 4, 2, 16


def angles(rows, pairs):
    turns = np.arange(rows)[:, None] * 0.7 ** np.arange(pairs)
    return Constant(np.cos(turns), np.float32), Constant(np.sin(turns), np.float32)


def grouped(length, room, lasts, *optional, is_packed=False, heads=HEADS, size=SIZE, dtype=np.float32, **attributes):
    """The past has `room`, and the places after each row's earlier tokens are zeros."""
    rows, lasts, random = len(lasts), np.array(lasts, np.int32), np.random.default_rng(0)
    three = [random.standard_normal((rows, length, n * size)).astype(dtype) for n in (heads, GROUPS, GROUPS)]
    is_filled = (np.arange(room or 0) <= lasts[:, None] - length)[:, None, :, None]
    pasts = (random.standard_normal((2, rows, GROUPS, room or 0, size)) * is_filled).astype(dtype)
    inputs = [np.concatenate(three, -1), None, None] if is_packed else three
    inputs += [*([None, None] if room is None else pasts), lasts, np.int32(max(lasts.max() + 1, length)), *optional]
    return contrib("GroupQueryAttention", *inputs, outputs=3, num_heads=heads, kv_num_heads=GROUPS, **attributes)


GROUPED = {
    "a first prompt": grouped(5, None, [4, 4]),
    "an empty past": grouped(5, 0, [4]),
    "a growing past": grouped(1, 6, [6, 6]),
    "a later chunk": grouped(3, 6, [8]),
    "a shared buffer with rows of their own lengths": grouped(1, 12, [3, 9, 1]),
    "a chunk in a shared buffer": grouped(4, 12, [8]),
    "packed": grouped(3, 12, [7], is_packed=True),
    "rotary": grouped(1, 12, [3, 9], *angles(12, 8), do_rotary=1),
    "interleaved": grouped(3, 4, [6], *angles(12, 8), do_rotary=1, rotary_interleaved=1, is_packed=True),
    "partly rotary": grouped(3, 9, [6], *angles(12, 8), size=32, do_rotary=1),
    "position_ids": grouped(1, 12, [3, 9], *angles(12, 8), np.array([[7], [2]]), do_rotary=1),
    "position_ids of a chunk": grouped(3, 12, [5], *angles(12, 8), np.array([[7, 2, 4]]), do_rotary=1),
    "position_ids of a first prompt": grouped(
        3, 12, [2, 2], *angles(12, 8), np.array([[7, 2, 4], [1, 5, 0]]), do_rotary=1
    ),
    "a window": grouped(5, 12, [9], local_window_size=3),
    "a window in decoding": grouped(1, 12, [9, 1], local_window_size=4),
    # Here onnxruntime leaves unfilled places of the present uninitialised, so there are none.
    "a windowed cache with room for all": grouped(2, 10, [9], local_window_size=3, sliding_window_cache=1),
    "a cap and a scale": grouped(3, 12, [7], softcap=1.5, scale=0.7),
    "a bias": grouped(3, 12, [7], None, None, None, normal(1, HEADS, 3, 8)),
    "a bias for each row": grouped(1, 7, [7, 4], None, None, None, normal(2, 1, 1, 8)),
}


@TILES
@pytest.mark.parametrize("case", GROUPED)
def test_group_query_attention(case, tiles):
    assert_matches_onnxruntime(*GROUPED[case], tiles=tiles)


def test_a_padded_first_prompt_gives_each_row_its_own_tokens():
    model, feeds = grouped(5, 8, [4, 1], *angles(8, 8), do_rotary=1)
    found, expected = run_model(model, feeds), onnxruntime_outputs(model, feeds)
    for row, count in enumerate([5, 2]):
        for name in found:
            np.testing.assert_allclose(found[name][row, ..., :count, :], expected[name][row, ..., :count, :], atol=1e-5)


def test_a_shared_buffer_is_state_that_one_program_updates_in_place():
    model, feeds = grouped(1, 12, [3, 3])
    with ipusim.Session(model, tiles=4, state={"y1": "x3", "y2": "x4"}) as session:
        for step, last in enumerate([3, 4, 5]):
            feeds |= {"x5": np.array([last, last], np.int32), "x6": np.array(last + 1, np.int32)}
            expected = onnxruntime_outputs(model, feeds)
            given = {name: x for name, x in feeds.items() if not step or name not in ("x3", "x4")}
            np.testing.assert_allclose(session.run(given)["y0"], expected["y0"], atol=1e-5)
            feeds |= {"x3": expected["y1"], "x4": expected["y2"]}
        assert [step.name for step in session.profile.steps].count(
            "update"
        ) == 1  # Of the keys and the values together.


def score_products(model, feeds, **options):
    with ipusim.Session(model, **options) as session:
        return session.run(feeds)["y0"], sum("mat_mul" in line for line in session.operator_graph()) // 2


@pytest.mark.parametrize(
    ("last", "attributes"), [(599, {}), (40, {}), (599, {"local_window_size": 20}), (300, {"softcap": 2.0})]
)
def test_long_contexts_go_in_blocks_of_which_some_may_be_all_masked(last, attributes):
    model, feeds = grouped(24, 600, [last], heads=8, **attributes)
    assert_matches_onnxruntime(model, feeds, tiles=2)
    expected = onnxruntime_outputs(model, feeds)["y0"]
    half, blocks = score_products(model, feeds, tiles=2, precision="float16")
    np.testing.assert_allclose(half, expected, atol=1e-2)
    assert (blocks, score_products(model, feeds, tiles=16)[1]) == (5, 1)


def test_blocks_do_not_overflow_half_precision_where_all_keys_count_alike():
    model, feeds = grouped(24, 600, [599], heads=8, dtype=np.float16)
    feeds |= {"x0": 0 * feeds["x0"]} | {name: np.full_like(feeds[name], 1000) for name in ("x2", "x4")}
    found, blocks = score_products(model, feeds, tiles=2, partials="float32")
    assert blocks > 1
    np.testing.assert_allclose(found, 1000, rtol=2e-3)


def multi_head(*optional, length=3, keys=3, outputs=1, **attributes):
    three = normal(2, length, 16), normal(2, keys, 16)[::-1], normal(2, keys, 16)[:, ::-1]
    return contrib("MultiHeadAttention", *three, *optional, outputs=outputs, num_heads=2, **attributes)


PASTS = normal(2, 2, 4, 8), -normal(2, 2, 4, 8)[::-1]
MASK = np.array([[1, 1, 0, 0, 1, 1, 1], [1, 0, 1, 1, 1, 1, 1]], np.int32)
IDS = np.array([[4, 0, 7], [1, 2, 3]])
X, SKIP, GAMMA, BETA = normal(2, 3, 32), normal(2, 3, 32)[::-1], normal(32), normal(32)[::-1]
OTHERS = {
    "cross attention": multi_head(normal(48), keys=5, scale=0.3),
    "causal attention": multi_head(unidirectional=1),
    "a masked past": multi_head(None, MASK, None, *PASTS, outputs=3, unidirectional=1),
    "a mask for each query": multi_head(None, np.tril(np.ones((2, 3, 3), np.int32)), mask_filter_value=-2.0),
    "a biased past": multi_head(None, None, normal(2, 1, 3, 7), *PASTS, outputs=3),
    "rotary": contrib("RotaryEmbedding", X, IDS, *angles(8, 4)),
    "rotary from an offset": contrib("RotaryEmbedding", X, np.array([2]), *angles(8, 4), interleaved=1),
    "rotary in heads": contrib("RotaryEmbedding", normal(2, 4, 3, 8), IDS, *angles(8, 4)),
    "partly rotary": contrib("RotaryEmbedding", X, IDS, *angles(8, 4), num_heads=2, rotary_embedding_dim=8),
    "rms": one_node("SimplifiedLayerNormalization", X, GAMMA, epsilon=0.1),
    "rms of two axes": one_node("SimplifiedLayerNormalization", X / 300, normal(3, 32), axis=1),
    "skip": contrib("SkipLayerNormalization", X / 1e6, SKIP / 1e6, GAMMA),
    "skip with all": contrib("SkipLayerNormalization", X, SKIP[0], GAMMA, BETA, X[0, 0], outputs=4, without=[1, 2]),
    "skip rms": contrib("SkipSimplifiedLayerNormalization", X[0] / 1e6, SKIP[0] / 1e6, GAMMA),
    "skip rms with all": contrib(
        "SkipSimplifiedLayerNormalization", X, SKIP[:1], GAMMA, BETA, outputs=4, without=[1, 2], epsilon=0.2
    ),
}


@TILES
@pytest.mark.parametrize("case", OTHERS)
def test_other_operators(case, tiles):
    assert_matches_onnxruntime(*OTHERS[case], tiles=tiles)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (grouped(1, 4, [2], *[None] * 4, normal(HEADS)), "the input head_sink is not supported"),
        (grouped(1, 4, [2], *[None] * 9, np.ones(1, np.int32)), "the input query_seqlens is not supported"),
        (grouped(1, 4, [2], smooth_softmax=1), "the attribute smooth_softmax = 1 is not supported"),
        (grouped(1, 4, [2], k_quant_type="PER_TENSOR"), "k_quant_type"),
        (grouped(1, 4, [2], causal=0), "causal"),
        (grouped(1, 4, [9], local_window_size=2, sliding_window_cache=1), "sliding_window_cache"),
        (grouped(1, 4, [2], local_window_size=0), "local_window_size is 0"),
        (grouped(1, 4, [2], softcap="high"), "softcap must be float"),
        (grouped(1, 4, [2], do_rotary=1), "cos_cache is missing"),
        (grouped(1, 4, [2], *angles(4, 16), do_rotary=1), "turns 32 elements"),
        (grouped(1, 4, [2], heads=3), "multiple of kv_num_heads"),
        (grouped(1, 4, [-1]), "seqlens_k is -1"),
        (multi_head(None, np.array([3, 2, 1], np.int32)), "key_padding_mask must have the shape"),
        (multi_head(*[None] * 5, np.int32(1)), "past_sequence_length is not supported"),
        (contrib("RotaryEmbedding", X, IDS, *angles(8, 4), is_packed_batching=1), "is_packed_batching"),
        (contrib("RotaryEmbedding", X, IDS, *angles(8, 8), num_heads=2, rotary_embedding_dim=8), "has 8 angles"),
        (contrib("RotaryEmbedding", X, -IDS, *angles(8, 4)), "position_ids is -"),
        (contrib("SkipLayerNormalization", X, SKIP, GAMMA[:4]), r"gamma must have the shape \[32\]"),
        (contrib("SkipLayerNormalization", X, SKIP.astype(np.float16), GAMMA), "skip is float16"),
        (contrib("SkipLayerNormalization", X, SKIP, GAMMA, outputs=2), "output 1 .* is not supported"),
    ],
)
def test_what_is_lacking_or_wrong_is_refused_by_name(case, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*case)
